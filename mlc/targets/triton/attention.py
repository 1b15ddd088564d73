"""Flash attention."""

from mlc.dialects import kernel
from mlc.dialects.types import DType, type_of
from mlc.targets import KernelSource
from mlc.targets.problem import Problem
from mlc.targets.triton import spelling
from mlc.targets.triton.key_loop import KeyLoopCode, padded_width
from mlc.targets.triton.schedule import TritonSchedule
from mlc.targets.triton.tile_code import TileCode


def schedules(problem: Problem) -> list[TritonSchedule]:
    attention = kernel.main_loop(problem.kernel, kernel.Attention)
    width = max(padded_width(x) for x in attention.operands)
    # A shape is a tile's rows, its keys, and the warps.
    if type_of(attention.operands[0]).dtype is DType.f32:
        # The pieces of fp32 take many registers, so wide heads meet few keys at a time.
        keys, stages = 64 if width <= 64 else 32, 2
        shapes = [(64, keys, 4), (128, keys, 8), (64, keys // 2, 4), (128, keys // 2, 8)]
    elif width <= 128:
        shapes, stages = [(64, 64, 4), (128, 64, 8), (128, 64, 4), (128, 128, 8)], 3
    else:
        shapes, stages = [(64, 64, 4)], 2
    if problem.batches * (problem.rows // 128) >= 2 * problem.multiprocessors:
        shapes[:2] = reversed(shapes[:2])  # Tall tiles still fill the GPU.
    columns = padded_width(attention.operands[2])
    return [TritonSchedule({"m": m, "n": columns, "k": k}, warps, stages) for m, k, warps in shapes]


def emit(code: TileCode) -> KernelSource:
    schedule = TritonSchedule.of(code.kernel)
    attention = kernel.main_loop(code.kernel, kernel.Attention)
    loop = KeyLoopCode(code, attention.operands[2:])
    code.lines.append(f'top = tl.full([{loop.rows}, 1], float("-inf"), tl.float32)')
    code.lines.append(f"total = {spelling.zeros(loop.rows, 1)}")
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
