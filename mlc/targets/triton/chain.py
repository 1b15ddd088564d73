"""Kernels of two chained matmuls."""

from mlc.dialects import core, fused, kernel
from mlc.targets import KernelSource
from mlc.targets.triton.key_loop import KeyLoopCode, padded_width
from mlc.targets.triton.schedule import TritonSchedule
from mlc.targets.triton.tile_code import TileCode


def schedules(
    definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int
) -> list[TritonSchedule]:
    chain = kernel.main_loop(definition, kernel.Chain)
    columns, widest = padded_width(chain.operands[0]), max(map(padded_width, chain.operands))
    shapes = [(64, 32, 4)]
    if widest <= 128:
        shapes += [(128, 32, 8), (128, 64, 8)]
        shapes.insert(columns * len(chain.results) > 128, (64, 64, 4))
    stages = 3 if widest <= 128 else 2
    return [TritonSchedule({"m": m, "n": columns, "k": k}, warps, stages) for m, k, warps in shapes]


def emit(code: TileCode) -> KernelSource:
    schedule, chain = TritonSchedule.of(code.kernel), kernel.main_loop(code.kernel, kernel.Chain)
    loop = KeyLoopCode(code, chain.operands[1::2][: len(chain.results)])
    with loop.walk(chain.triangle) as weights:
        for result, value in enumerate(weights):
            loop.add_weighted(result, loop.hidden(value, "0.0"))
    loop.finish()
    return code.render(schedule.warps, schedule.stages)
