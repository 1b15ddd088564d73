"""Chooses schedules by timing the most promising ones on the GPU."""

import os
import random
import statistics
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block

from mlc import debug, pipeline
from mlc.collector import collector_paused
from mlc.dialects import core, fused
from mlc.dialects.expr import symbol
from mlc.dialects.literals import Record, format_literal, freeze
from mlc.dialects.text import print_module
from mlc.dialects.types import SizeType, type_of
from mlc.runtime import caching
from mlc.runtime.executable import Executable
from mlc.runtime.kernels import arch_of
from mlc.targets import target_of
from mlc.targets.emission import emit_files

CANDIDATES = 10
_COLD_BYTES = 100 << 20
"""Inputs rotate through this much memory, because in a model they do not wait in the cache."""
_MOST_CALLS = 24


def tune(module: ModuleOp, device: torch.device) -> None:
    """Gives each unscheduled kernel its fastest schedule. Results are remembered on disk."""
    target = target_of(module)
    kernels = [op for op in module.ops if isinstance(op, fused.KernelOp) and op.schedule is None]
    for number, kernel in enumerate(kernels, 1):
        candidates = target.schedules(kernel)[:CANDIDATES]
        if len(candidates) > 1:
            trial = print_module(_trial(kernel, candidates[0], 1))
            parts = (trial, repr(candidates), torch.cuda.get_device_name(device))
            key = caching.digest(*parts, *target.support_files().values())
            measure = partial(
                _record_fastest, kernel, candidates, device, f"{number} of {len(kernels)}"
            )
            kernel.schedule = candidates[int(caching.entry("tuning", key, measure).read_text())]


def _record_fastest(
    kernel: fused.KernelOp, candidates: list[Record], device: torch.device, count: str, path: Path
) -> None:
    print(f"mlc: tuning kernel {count}, {kernel.symbol}", file=sys.stderr)
    times = microseconds(kernel, candidates, device)
    for time, schedule in sorted(zip(times, candidates), key=lambda pair: pair[0]):
        debug.log(debug.TIMES, f"{time:9.2f} us  {format_literal(freeze(schedule))}")
    # The cost model's choice stays unless another is faster by more than the noise.
    path.write_text(str(0 if times[0] <= 1.01 * min(times) else times.index(min(times))))


def microseconds(
    kernel: fused.KernelOp, schedules: Sequence[Record], device: torch.device
) -> list[float]:
    """The time of one launch with each schedule, in a chain of launches."""
    module = kernel.parent_op()
    assert isinstance(module, ModuleOp)
    sizes = core.Sizes(module)
    buffers = [
        (sizes.hint(t.shape[0]), t.dtype) for t in map(type_of, kernel.body.args[: kernel.inputs])
    ]
    calls = min(
        max(_COLD_BYTES // max(sum(n * dtype.size for n, dtype in buffers), 1), 2), _MOST_CALLS
    )
    programs = []
    for schedule in schedules:
        pipeline.lower_to(trial := _trial(kernel, schedule, calls), "host")
        programs.append(Executable(emit_files(trial)))
    with collector_paused(), ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda program: program.kernels.binaries(arch_of(device)), programs))

    generator = torch.Generator(device).manual_seed(0)
    inputs = [
        # Zeros are valid as indices, but would let the tensor cores run faster than real data.
        torch.randn(count, generator=generator, device=device)
        .mul_(dtype.is_float)
        .to(getattr(torch, dtype.torch_name))
        for _ in range(calls)
        for count, dtype in buffers
    ]
    arguments = [device, *sizes.hints.values(), *inputs]
    times: dict[Executable, list[float]] = {program: [] for program in programs}
    for program in programs * 2:  # The second call makes the graph.
        program.main(*arguments)
    # The order changes, because the clock follows the power that recent kernels drew.
    for seed in range(5):
        for program in random.Random(seed).sample(programs, len(programs)):
            times[program].append(_time(program, arguments))
    return [statistics.median(found) / calls for found in times.values()]


def _time(program: Executable, arguments: list[object]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    for step in range(4):
        if step == 1:
            start.record()
        program.main(*arguments)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1000 / 3


def _trial(kernel: fused.KernelOp, schedule: Record, calls: int) -> ModuleOp:
    """A module that calls only this kernel, each time on other inputs."""
    module = kernel.parent_op()
    assert isinstance(module, ModuleOp)
    declarations = [
        op.clone() for op in module.ops if isinstance(op, core.ConfigOp | core.SymbolOp)
    ]
    copy = kernel.clone()
    copy.schedule, copy.symbol = schedule, kernel.symbol.rstrip("0123456789") + "trial"
    types = list(copy.body.arg_types)
    symbols = [SizeType(symbol(name)) for name in core.Sizes(module).symbols]
    body = Block(arg_types=[*symbols, *types[: copy.inputs] * calls])
    for call in range(calls):
        first = len(symbols) + call * copy.inputs
        body.add_op(
            fused.CallOp(
                body.args[first : first + copy.inputs], types[copy.inputs :], callee=copy.symbol
            )
        )
    body.add_op(core.ReturnOp())
    main = core.FuncOp(body=body, symbol="main", weights=[None] * len(body.args))
    return ModuleOp([*declarations, copy, main])
