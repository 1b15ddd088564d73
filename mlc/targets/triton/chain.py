"""Kernels of two chained matmuls."""

from mlc.dialects import kernel
from mlc.targets import KernelSource
from mlc.targets.problem import Problem
from mlc.targets.triton.key_loop import KeyLoopCode, padded_width
from mlc.targets.triton.schedule import TritonSchedule
from mlc.targets.triton.tile_code import TileCode


def schedules(problem: Problem) -> list[TritonSchedule]:
    chain = kernel.main_loop(problem.kernel, kernel.Chain)
    columns, widest = padded_width(chain.operands[0]), max(map(padded_width, chain.operands))
    # A shape is a tile's rows, its keys, and the warps.
    if widest > 128:
        shapes, stages = [(64, 32, 4)], 2
    else:
        shapes, stages = [(64, 64, 4), (64, 32, 4), (128, 32, 8), (128, 64, 8)], 3
    if columns * len(chain.results) > 128:
        shapes[:2] = reversed(shapes[:2])  # The sums leave registers for few keys.
    return [TritonSchedule({"m": m, "n": columns, "k": k}, warps, stages) for m, k, warps in shapes]


def emit(code: TileCode) -> KernelSource:
    schedule, chain = TritonSchedule.of(code.kernel), kernel.main_loop(code.kernel, kernel.Chain)
    loop = KeyLoopCode(code, chain.operands[1::2][: len(chain.results)])
    with loop.walk(chain.triangle) as weights:
        for result, value in enumerate(weights):
            loop.add_weighted(result, loop.hidden(value, "0.0"))
    loop.finish()
    return code.render(schedule.warps, schedule.stages)
