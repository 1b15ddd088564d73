"""Chooses schedules by timing the most promising ones, and the vendor's library, on the GPU."""

import math
import random
import statistics
import sys
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from mlc import debug, pipeline
from mlc.collector import collector_paused
from mlc.dialects import core, fused, work
from mlc.dialects.expr import symbol
from mlc.dialects.functions import repeated_functions
from mlc.dialects.literals import Record, format_literal, freeze
from mlc.dialects.text import print_module
from mlc.dialects.types import DType, SizeType, type_of
from mlc.runtime import caching, timing
from mlc.runtime.executable import Executable
from mlc.runtime.kernels import arch_of
from mlc.targets import SECONDS_PER_VENDOR_CALL, target_of
from mlc.targets.emission import emit_files
from mlc.transforms.fusion.costs import SECONDS_PER_LAUNCH
from mlc.transforms.split_domains import SplitDomains
from mlc.transforms.vendor_kernels import hand_to_vendor, vendor_can_run

CANDIDATES = 10
VENDOR: Record = {"vendor": True}
"""Stands among the schedules for a vendor call, followed by the epilogue as a kernel."""
_TRIALS_PER_KERNEL = 2
_FLOPS_PER_SECOND, _BYTES_PER_SECOND = 600e12, 2.5e12
_LONG_MICROSECONDS = 30
_MAJOR_SHARE = 0.1
"""A kernel that is long, and takes this much of its program's time, is also timed under load."""
_FINALISTS = 3
_SUSTAINED_MICROSECONDS = (50_000, 30_000)
"""To warm up, and to time. Three rounds of the finalists and the model's choice take a second."""
_COLD_BYTES = 100 << 20
"""Inputs rotate through this much memory, because in a model they do not wait in the cache."""
_MOST_CALLS = 24


Timer = Callable[[int, int], float]
"""Warms up with some launches, then times some more, and gives the microseconds of one."""
Timers = Callable[[fused.KernelOp, Sequence[Record], torch.device], list[Timer]]


def tune(module: ModuleOp, device: torch.device, timers: Timers | None = None) -> None:
    """Gives unscheduled kernels their fastest schedules, or hands them to a vendor library.

    Results are remembered on disk. A kernel with little of the time is left to the cost model.
    """
    target, shares = target_of(module), _shares(module)
    # The gain is where the time goes, so the trials go there too.
    trials = CANDIDATES + _TRIALS_PER_KERNEL * len(shares)
    contests: list[tuple[fused.KernelOp, list[Record], str]] = []
    for kernel, share in shares.items():
        if not (rivals := round(share * trials)):
            continue
        candidates = target.schedules(kernel)[: min(1 + rivals, CANDIDATES)]
        candidates += [VENDOR] * vendor_can_run(kernel)
        if len(candidates) > 1:
            trial = print_module(_trial(kernel, candidates[0], 1))
            contest = repr((candidates, share >= _MAJOR_SHARE))
            parts = (trial, contest, timing.device_name(device), torch.__version__)
            key = caching.digest(*parts, *target.support_files().values())
            contests.append((kernel, candidates, key))
    if timers is None:
        new = {kernel: found for kernel, found, key in contests if not caching.find("tuning", key)}
        timers = partial(_timers, built=_build_trials(new, device))
    for number, (kernel, candidates, key) in enumerate(contests, 1):
        start = partial(timers, kernel, candidates, device)
        name = f"{number} of {len(contests)}, {kernel.symbol}"
        record = partial(_record_fastest, start, candidates, shares[kernel] >= _MAJOR_SHARE, name)
        _apply(module, kernel, candidates[int(caching.entry("tuning", key, record).read_text())])


def _shares(module: ModuleOp) -> dict[fused.KernelOp, float]:
    """Roughly how the time of the unscheduled kernels divides among them."""
    ops = (op for function in repeated_functions(module) for op in function.body.ops)
    calls = Counter(op.callee for op in ops if isinstance(op, fused.CallOp))
    sizes, seconds = core.Sizes(module), {}
    for kernel in module.ops:
        if isinstance(kernel, fused.KernelOp) and calls[kernel.symbol] and kernel.schedule is None:
            is_f32 = kernel.anchor and type_of(kernel.anchor.operands[0]).dtype is DType.f32
            arithmetic = work.flops(kernel, sizes) * (6 if is_f32 else 1) / _FLOPS_PER_SECOND
            memory = work.bytes_moved(kernel, sizes) / _BYTES_PER_SECOND
            seconds[kernel] = calls[kernel.symbol] * (SECONDS_PER_LAUNCH + max(arithmetic, memory))
    total = sum(seconds.values())
    return {kernel: time / total for kernel, time in seconds.items()}


def _apply(module: ModuleOp, kernel: fused.KernelOp, candidate: Record) -> None:
    if candidate != VENDOR:
        kernel.schedule = candidate
    elif hand_to_vendor(module, kernel):
        pipeline.run_passes(module, [SplitDomains()])


def _record_fastest(
    start: Callable[[], list[Timer]],
    candidates: list[Record],
    is_major: bool,
    name: str,
    path: Path,
) -> None:
    print(f"mlc: tuning kernel {name}", file=sys.stderr)
    timers = dict(enumerate(start()))

    def scores(times: dict[int, float], manner: str) -> dict[int, float]:
        """The times with their handicaps, the best first."""
        for number in sorted(times, key=times.__getitem__):
            schedule = format_literal(freeze(candidates[number]))
            debug.log(debug.TIMES, f"{times[number]:9.2f} us {manner}  {schedule}")
        found = {n: _handicapped(time, n, candidates[n]) for n, time in times.items()}
        return dict(sorted(found.items(), key=lambda item: item[1]))

    bursts = _in_bursts(timers)
    ranked = scores(bursts, "in bursts")
    if is_major and _LONG_MICROSECONDS < min(bursts.values()) < math.inf:
        finalists = [n for n in (0, *list(ranked)[:_FINALISTS]) if bursts[n] < math.inf]
        ranked = scores(_sustained({n: timers[n] for n in finalists}, bursts), "sustained")
    path.write_text(str(next(iter(ranked))))


def _handicapped(time: float, number: int, candidate: Record) -> float:
    """The cost model's choice stays unless another is faster by more than the noise."""
    return time * (1.01 if number else 1) + 1e6 * SECONDS_PER_VENDOR_CALL * (candidate == VENDOR)


def _in_bursts(timers: dict[int, Timer]) -> dict[int, float]:
    return _interleaved({n: partial(timer, 1, 3) for n, timer in timers.items()}, 5)


def _sustained(timers: dict[int, Timer], bursts: dict[int, float]) -> dict[int, float]:
    """In a model, long kernels run at the card's power limit, which favours thrifty schedules."""
    runs = {
        n: partial(timer, *(math.ceil(span / bursts[n]) for span in _SUSTAINED_MICROSECONDS))
        for n, timer in timers.items()
    }
    return _interleaved(runs, 3)


def _interleaved(runs: dict[int, Callable[[], float]], rounds: int) -> dict[int, float]:
    """The order changes, because the clock follows the power that recent kernels drew."""
    times: dict[int, list[float]] = {number: [] for number in runs}
    for seed in range(rounds):
        for number in random.Random(seed).sample(list(runs), len(runs)):
            times[number].append(runs[number]())
    return {number: statistics.median(found) for number, found in times.items()}


def microseconds(
    kernel: fused.KernelOp, schedules: Sequence[Record], device: torch.device
) -> list[float]:
    """The time of one launch with each schedule, in a short chain of launches."""
    return list(_in_bursts(dict(enumerate(_timers(kernel, schedules, device, {})))).values())


def _sizes_and_calls(kernel: fused.KernelOp) -> tuple[core.Sizes, int]:
    module = kernel.parent_op()
    assert isinstance(module, ModuleOp)
    sizes = core.Sizes(module)
    buffers = map(type_of, kernel.body.args[: kernel.inputs])
    read = sum(sizes.hint(buffer.shape[0]) * buffer.dtype.size for buffer in buffers)
    return sizes, min(max(_COLD_BYTES // max(read, 1), 2), _MOST_CALLS)


def _build_trials(
    schedules: Mapping[fused.KernelOp, Sequence[Record]], device: torch.device
) -> dict[fused.KernelOp, list[Executable]]:
    """Each compiles while the next is lowered. All end before any is timed, on an idle host."""
    built: dict[fused.KernelOp, list[Executable]] = {kernel: [] for kernel in schedules}
    with collector_paused():
        for kernel, candidates in schedules.items():
            calls = _sizes_and_calls(kernel)[1]
            for schedule in candidates:
                pipeline.lower_to(trial := _trial(kernel, schedule, calls), "host")
                built[kernel].append(program := Executable(emit_files(trial)))
                program.kernels.prepare(device)
        for program in chain(*built.values()):
            program.kernels.binaries(arch_of(device))
    return built


def _timers(
    kernel: fused.KernelOp,
    schedules: Sequence[Record],
    device: torch.device,
    built: dict[fused.KernelOp, list[Executable]],
) -> list[Timer]:
    """Takes the programs out of `built`, so that their memory goes with the timers."""
    programs = built.pop(kernel, None) or _build_trials({kernel: schedules}, device)[kernel]
    sizes, calls = _sizes_and_calls(kernel)
    inputs = random_inputs(kernel, sizes, device, calls)
    arguments = [device, *sizes.hints.values(), *inputs]
    return [_timer(partial(program.main, *arguments), calls) for program in programs]


def _timer(run: Callable[[], object], launches_per_run: int) -> Timer:
    def time(warm_up: int, timed: int) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        runs = max(timed // launches_per_run, 3)
        for _ in range(max(warm_up // launches_per_run, 1)):
            run()
        start.record()
        for _ in range(runs):
            run()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1000 / (runs * launches_per_run)

    try:
        run()
        run()  # This one makes the graph.
    except torch.OutOfMemoryError:  # The vendor's attention may write out all the scores.
        return lambda warm_up, timed: math.inf
    return time


def random_inputs(
    kernel: fused.KernelOp, sizes: core.Sizes, device: torch.device, calls: int = 1
) -> list[torch.Tensor]:
    generator = torch.Generator(device).manual_seed(0)
    return [
        # Zeros are valid as indices, but would let the tensor cores run faster than real data.
        torch.randn(sizes.hint(buffer.shape[0]), generator=generator, device=device)
        .mul_(buffer.dtype.is_float)
        .to(getattr(torch, buffer.dtype.torch_name))
        for buffer in map(type_of, kernel.body.args[: kernel.inputs] * calls)
    ]


def module_of_calls(kernel: fused.KernelOp, copy: fused.KernelOp, calls: int) -> ModuleOp:
    """Calls only this `copy` of the kernel, each time on other inputs. A lone call returns."""
    module = kernel.parent_op()
    assert isinstance(module, ModuleOp)
    declarations = [
        op.clone() for op in module.ops if isinstance(op, core.ConfigOp | core.SymbolOp)
    ]
    types = list(copy.body.arg_types)
    symbols = [SizeType(symbol(name)) for name in core.Sizes(module).symbols]
    body = Block(arg_types=[*symbols, *types[: copy.inputs] * calls])
    results: Sequence[SSAValue] = ()
    for number in range(calls):
        operands = body.args[len(symbols) + number * copy.inputs :][: copy.inputs]
        body.add_op(call := fused.CallOp(operands, types[copy.inputs :], callee=copy.symbol))
        results = call.results if calls == 1 else ()
    body.add_op(core.ReturnOp(results))
    main = core.FuncOp(body=body, symbol="main", weights=[None] * len(body.args))
    return ModuleOp([*declarations, copy, main])


def _trial(kernel: fused.KernelOp, schedule: Record, calls: int) -> ModuleOp:
    copy = kernel.clone()
    copy.schedule, copy.symbol = None, kernel.symbol.rstrip("0123456789") + "trial"
    _apply(trial := module_of_calls(kernel, copy, calls), copy, schedule)
    pipeline.configure(trial, pipeline="remove overlap-launches")  # Each call is timed alone.
    return trial
