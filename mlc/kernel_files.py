"""Each kernel as a Python file that makes its own arguments and times itself."""

import argparse
from collections.abc import Sequence
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp

from mlc import autotuner, pipeline
from mlc.dialects import core, fused
from mlc.dialects.literals import Record, format_literal, freeze
from mlc.dialects.text import parse_module, print_module
from mlc.dialects.work import bytes_moved
from mlc.runtime import timing
from mlc.runtime.executable import Executable
from mlc.targets import target_of
from mlc.targets.emission import emit_files

_FILE = '''\
"""The kernel {name}, compiled by mlc.

Run this file to time the kernel on random inputs, or add --all to time each of its schedules.
"""

from mlc.kernel_files import run

IR = r"""
{text}"""

# This is what mlc emits for the IR's schedule. It is only here to be read.
SOURCE = r{quotes}
{source}{quotes}

if __name__ == "__main__":
    run(IR)
'''


def kernel_files(module: ModuleOp) -> dict[str, str]:
    """`module` is at the fused level, and its kernels have their schedules."""
    files = {}
    for kernel in (op for op in module.ops if isinstance(op, fused.KernelOp)):
        alone = _alone(kernel)
        text = print_module(alone)
        pipeline.lower_to(alone, "host")
        (source,) = (t for name, t in emit_files(alone).items() if Path(name).stem == kernel.symbol)
        quotes = "'''" if '"""' in source else '"""'
        content = _FILE.format(name=kernel.symbol, text=text, source=source, quotes=quotes)
        files[f"time_{kernel.symbol}.py"] = content
    return files


def _alone(kernel: fused.KernelOp) -> ModuleOp:
    return autotuner.module_of_calls(kernel, kernel.clone(), 1)


def run(text: str, argv: Sequence[str] | None = None) -> None:
    """What a kernel's file does when it is run."""
    parser = argparse.ArgumentParser(description="Times a kernel on random inputs.")
    parser.add_argument("--all", action="store_true", help="time each schedule of the target's")
    parser.add_argument("--top", metavar="N", type=int, help="with --all, only the first N")
    flags = parser.parse_args(argv)
    module, device = parse_module(text, "IR"), timing.default_device()
    (kernel,) = (op for op in module.ops if isinstance(op, fused.KernelOp))
    listed = target_of(module).schedules(kernel)
    own = kernel.schedule or listed[0]
    # The direction suits the kernel before this one, and makes no other schedule.
    others = [s for s in listed if freeze(s) != {k: v for k, v in own.items() if k != "backwards"}]
    schedules = [own, *others] if flags.all else [own]
    if flags.top:
        schedules = schedules[: max(flags.top, 1)]
    if device.type == "cuda":
        times = [time / 1000 for time in autotuner.microseconds(kernel, schedules, device)]
    else:
        times = [_emulated_milliseconds(kernel, schedule) for schedule in schedules]
    gigabytes = bytes_moved(kernel, core.Sizes(module)) / 1e9
    print(f"{kernel.symbol} on {timing.device_name(device)}")
    for time, schedule in zip(times, schedules):
        rate = gigabytes / time * 1000
        described = format_literal(freeze(schedule))
        print(f"{time:10.4f} ms {gigabytes:10.6f} GB {rate:10.2f} GB/s  {described}", flush=True)


def _emulated_milliseconds(kernel: fused.KernelOp, schedule: Record) -> float:
    kernel.schedule = schedule
    alone = _alone(kernel)
    sizes, device = core.Sizes(alone), torch.device("cpu")
    inputs = autotuner.random_inputs(kernel, sizes, device)
    pipeline.lower_to(alone, "host")
    main = Executable(emit_files(alone)).main
    return timing.milliseconds(lambda: main(device, *sizes.hints.values(), *inputs), device)
