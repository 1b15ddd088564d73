"""Pointwise and reduction kernels."""

from mlc.dialects import core
from mlc.targets import KernelSource
from mlc.targets.integers import next_power_of_two
from mlc.targets.problem import Problem
from mlc.targets.triton.schedule import TritonSchedule
from mlc.targets.triton.tile_code import TileCode


def schedules(problem: Problem) -> list[TritonSchedule]:
    first = _by_rules(problem)
    others = (first.warps // 2, first.warps * 2, first.warps // 4)
    return [first, *(TritonSchedule(first.tile, warps) for warps in others if 1 <= warps <= 32)]


def _by_rules(problem: Problem) -> TritonSchedule:
    rows, columns, multiprocessors = problem.rows, problem.columns, problem.multiprocessors
    kernel, vector, is_large = problem.kernel, problem.widest_vector, problem.has_large_body
    width = next_power_of_two(columns)
    if kernel.anchor is None and rows > 1:
        return TritonSchedule({"m": 64, "n": min(64, width)}, 4)
    if kernel.anchor is None:
        return TritonSchedule({"m": 1, "n": min(128 * vector, width)}, 4)
    if problem.streams_along_rows():
        if columns <= 16:  # Threads walk a short column by themselves.
            return TritonSchedule({"m": min(128 * vector, next_power_of_two(rows)), "n": 1}, 4)
        vectors = 32 if rows >= 256 * multiprocessors else 8
        stacked = min(next_power_of_two(rows), vector * vectors)
        width = min(width, 2048 // stacked)
    else:
        is_persistent = width <= 8192 and problem.has_static_columns
        width = width if is_persistent else min(width, 2048)
        stacked = max(min(1024 // width, next_power_of_two(rows // (4 * multiprocessors))), 1)
    warps = stacked * width // (32 * vector * (1 if is_large else 2))
    return TritonSchedule({"m": stacked, "n": width}, min(max(warps, 1), 32 if is_large else 16))


def emit(code: TileCode) -> KernelSource:
    kernel, schedule = code.kernel, TritonSchedule.of(code.kernel)
    code.split("block", {f"tile_{name}": count for name, count in kernel.tile_counts.items()})
    for name in "m" if kernel.has_loops else "mn":
        code.span(name, f"tile_{name} * {kernel.tile[name]}", kernel.tile[name], name == "n")
    code.add(core.ops_of(kernel.body))
    return code.render(schedule.warps, schedule.stages)
