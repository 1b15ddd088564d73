"""`mlc profile`: the time of each kernel within the whole program, from PyTorch's profiler."""

import json
import statistics
from argparse import Namespace
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile, record_function

import mlc
from mlc import compilation
from mlc.dialects import core, work
from mlc.dialects.kernel import kernels_of
from mlc.errors import KernelError
from mlc.runtime import timing
from mlc.runtime.arguments import Signature
from mlc.tools import inputs, progress
from mlc.tools.models import Model, device_named, load_model, refuse_flags_for_export

Row = dict[str, Any]
"""A `name` and its `ms` in one call; if known, its `launches`, `bytes`, `flops` and `source`."""


def main(flags: Namespace) -> dict[str, Any]:
    if Path(flags.model).is_dir():
        model = mlc.load(flags.model, flags.device and device_named(flags.device))
        rows = _measure_export(model, flags)
    else:
        model = load_model(flags)
        rows = measure(model, flags.iterations, flags.trace)
    print(f"On {timing.device_name(model.device)}:")
    _print_table(rows)
    if flags.trace:
        print(f"Wrote {flags.trace}; open it at https://ui.perfetto.dev")
    return {"device": timing.device_name(model.device), "ops": rows}


def _print_table(rows: Sequence[Row]) -> None:
    total = sum(row["ms"] for row in rows)
    print(f"{'ms':>10} {'share':>6} {'launches':>8} {'GB/s':>8} {'TFLOP/s':>8}  name")
    for row in sorted(rows, key=lambda row: -row["ms"]):
        ms = row["ms"] or float("nan")
        rates = " ".join(
            f"{row[key] / ms / unit:8.1f}" if key in row else " " * 8
            for key, unit in (("bytes", 1e6), ("flops", 1e9))
        )
        name = f"{row['name'][:70]}  {Path(row.get('source') or '').name}".rstrip()
        print(f"{ms:10.4f} {ms / (total or 1):6.1%} {row.get('launches', ''):8} {rates}  {name}")
    print(f"{total:10.4f} in all")


def measure(model: Model, iterations: int | None = None, trace: Path | None = None) -> list[Row]:
    """A row for each kernel, a vendor's too. On the CPU, an extern stands for its kernels."""
    progress.doing("compiling")
    module, arguments, device = model.program.module.clone(), model.flat_arguments(), model.device
    executable, signature = compilation.build(module), Signature(module)
    call = partial(signature.call, executable.main, arguments)
    for _ in range(3 if device.type == "cuda" else 1):  # The third replays a CUDA graph.
        call()
    kernels = {f"mlc_{name}": kernel for name, kernel in kernels_of(module).items()}
    if device.type == "cpu":
        loaded = executable.kernels.on(device)
        loaded |= {name: record_function(f"mlc_{name}")(run) for name, run in loaded.items()}
    externs = (op.operator.split(".") for op in module.walk() if isinstance(op, core.ExternOp))
    names = {*kernels, *(f"{space}::{name}" for space, name, _ in externs)}
    count = _iterations(iterations, device)
    rows, sizes = _timed(call, device, names, count, trace), core.Sizes(module)
    sizes.hints |= dict(signature.sizes(arguments))
    for row in rows:
        if kernel := kernels.get(row["name"].removesuffix("_wide")):
            row["bytes"] = row["launches"] * work.bytes_moved(kernel, sizes)
            row["flops"] = row["launches"] * work.flops(kernel, sizes)
            row["source"] = core.source_line(kernel.location)
    return rows


def _measure_export(model: Any, flags: Namespace) -> list[Row]:
    """The library times each launch by itself, so its trace has them end to end."""
    refuse_flags_for_export(flags)
    arguments = inputs.for_export(flags, model.manifest, model.device)
    progress.doing("timing")
    rows: dict[str, Row] = {}
    events, now = [], 0.0
    for launch in model.profile(*arguments, runs=_iterations(flags.iterations, model.device)):
        name, ms = launch["name"], launch["ms"]
        row = rows.setdefault(name, {"name": name, "ms": 0, "launches": 0})
        row |= {"ms": row["ms"] + ms, "launches": row["launches"] + 1}
        events.append({"name": name, "ph": "X", "pid": 1, "tid": 1, "ts": now, "dur": 1000 * ms})
        now += 1000 * ms
    if flags.trace:
        flags.trace.write_text(json.dumps({"traceEvents": events}))
    return list(rows.values())


def _iterations(given: int | None, device: torch.device) -> int:
    return given or (20 if device.type == "cuda" else 1)


def _timed(
    call: Callable[[], object],
    device: torch.device,
    cpu_names: Collection[str],
    iterations: int,
    trace: Path | None,
) -> list[Row]:
    on_gpu = device.type == "cuda"
    cached = torch.cuda.get_device_properties(device).L2_cache_size if on_gpu else 1
    # No model inverts 16-bit integers, so the flush's name also marks where an iteration ends.
    flush = torch.empty(2 * cached, dtype=torch.int16, device=device).bitwise_not_
    activities = [ProfilerActivity.CPU, ProfilerActivity.CUDA] if on_gpu else [ProfilerActivity.CPU]
    with profile(activities=activities) as profiler:
        flush()
        for _ in progress.counted("timing iteration", range(iterations)):
            call()
            flush()
    if trace:
        trace.touch()  # The profiler would only log that it cannot write there.
        profiler.export_chrome_trace(str(trace))
    events: list[Any] = sorted(profiler.events() or (), key=lambda event: event.time_range.end)
    events = [e for e in events if e.device_type.name.lower() == device.type and not e.cpu_parent]
    ends = [number for number, event in enumerate(events) if event.name == events[-1].name]
    if len(ends) < 2:
        raise KernelError("PyTorch's profiler recorded no kernels; is another profiler attached?")
    times: list[Counter[str]] = []
    launches = Counter[str]()
    for first, last in pairwise(ends):
        times.append(Counter())
        launches.clear()
        for before, event in pairwise(events[first:last]):
            if on_gpu or event.name in cpu_names:
                # A kernel may start early, and then waits for the one before it.
                start = max(before.time_range.end, event.time_range.start)
                times[-1][event.name] += event.time_range.end - start
                launches[event.name] += 1
    return [
        {"name": name, "ms": statistics.median(t[name] for t in times) / 1000, "launches": count}
        for name, count in launches.items()
    ]
