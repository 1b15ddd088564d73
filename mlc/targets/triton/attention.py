"""Flash attention."""

import math

from mlc.dialects import core, fused, kernel
from mlc.dialects.types import DType, type_of
from mlc.targets import KernelSource
from mlc.targets.triton.key_loop import KeyLoopCode, padded_width
from mlc.targets.triton.schedule import TritonSchedule
from mlc.targets.triton.tile_code import TileCode


def schedules(
    definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int
) -> list[TritonSchedule]:
    attention = kernel.main_loop(definition, kernel.Attention)
    *batch, queries, _ = map(sizes.hint, definition.extents.values())
    width = max(padded_width(x) for x in attention.operands)
    is_large = math.prod(batch) * (queries // 128) >= 2 * multiprocessors
    if type_of(attention.operands[0]).dtype is DType.f32:
        # The pieces of fp32 take many registers, so wide heads meet few keys at a time.
        keys = 64 if width <= 64 else 32
        shapes, stages = [(128, keys, 8), (64, keys // 2, 4), (128, keys // 2, 8)], 2
        shapes.insert(is_large, (64, keys, 4))
    elif width <= 128:
        shapes, stages = [(128, 64, 8), (128, 64, 4), (128, 128, 8)], 3
        shapes.insert(is_large, (64, 64, 4))
    else:
        shapes, stages = [(64, 64, 4)], 2
    columns = padded_width(attention.operands[2])
    return [TritonSchedule({"m": m, "n": columns, "k": k}, warps, stages) for m, k, warps in shapes]


def emit(code: TileCode) -> KernelSource:
    schedule = TritonSchedule.of(code.kernel)
    attention = kernel.main_loop(code.kernel, kernel.Attention)
    loop = KeyLoopCode(code, attention.operands[2:])
    code.lines.append(f'top = tl.full([{loop.rows}, 1], float("-inf"), tl.float32)')
    code.lines.append(f"total = tl.zeros([{loop.rows}, 1], tl.float32)")
    with loop.walk("lower" if attention.causal else None, attention.scale) as (scores, *factors):
        code.lines += [
            f"""scores = {loop.hidden(scores, 'float("-inf")')}.to(tl.float32)""",
            "weights, shrink, top, total = prelude.softmax_step(scores, top, total)",
        ]
        loop.add_weighted(0, " * ".join(["weights", *factors]), " * shrink")
    statistics = ('tl.where(top == float("-inf"), 0.0, top)', "total")
    for result, value in zip(attention.results[1:], statistics):
        code.define(result, value)
    inverse = "tl.where(total == 0, 0.0, 1 / total)" if attention.zero_masked_rows else "1 / total"
    code.lines.append(f"inverse = {inverse}")
    loop.finish(" * inverse")
    return code.render(schedule.warps, schedule.stages)
