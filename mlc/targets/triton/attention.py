"""Flash attention. A head is cut into powers of two, so 72 is padded to 80 and not to 128."""

import math

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, fused, indexing, kernel
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.types import DType, type_of
from mlc.errors import InvalidIRError
from mlc.targets import KernelSource
from mlc.targets.analysis import next_power_of_two
from mlc.targets.tensor_maps import window_of
from mlc.targets.triton import spelling
from mlc.targets.triton.schedule import TritonSchedule
from mlc.targets.triton.tile_code import TileCode


def _pieces(window: SSAValue) -> list[tuple[int, int]]:
    """The start and the width of at most two pieces that cover the head."""
    width = type_of(window).shape[-1]
    assert isinstance(width, int)
    whole = max(next_power_of_two(width), 16)
    rest = max(next_power_of_two(width - whole // 2), 16)
    # The products of fp32 have two accumulators, and those of a wide head would not fit at once.
    is_cut = rest < whole // 2 or (type_of(window).dtype is DType.f32 and whole > 64)
    return [(0, whole // 2), (whole // 2, rest)] if is_cut else [(0, whole)]


def schedules(
    definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int
) -> list[TritonSchedule]:
    attention = kernel.main_loop(definition, kernel.Attention)
    *batch, queries, _ = map(sizes.hint, definition.extents.values())
    width = max(sum(_pieces(x)[-1]) for x in attention.operands)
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
    columns = sum(_pieces(attention.operands[2])[-1])
    return [TritonSchedule({"m": m, "n": columns, "k": k}, warps, stages) for m, k, warps in shapes]


def emit(code: TileCode) -> KernelSource:
    definition, schedule = code.kernel, TritonSchedule.of(code.kernel)
    attention = kernel.main_loop(definition, kernel.Attention)
    q, k, v = attention.operands
    rows, step, keys = definition.tile["m"], definition.tile["k"], type_of(k).shape[-2]
    if definition.tile["n"] != sum(_pieces(v)[-1]):
        raise InvalidIRError(f"@{definition.symbol}: tile.n must be {sum(_pieces(v)[-1])}")
    counts = {
        "tile_m" if name == "m" else name: n
        for name, n in definition.tile_counts.items()
        if name != "n"
    }
    code.split("block", counts)
    code.span("m", f"tile_m * {rows}", rows, is_column=False)
    for number, piece in enumerate(_pieces(q)):
        code.lines.append(f"q{number} = {_load(code, q, 'm', rows, piece)}")
    code.lines += [
        f"result{i} = tl.zeros([{rows}, {w}], tl.float32)" for i, (_, w) in enumerate(_pieces(v))
    ]
    code.lines.append(f'top = tl.full([{rows}, 1], float("-inf"), tl.float32)')
    code.lines.append(f"total = tl.zeros([{rows}, 1], tl.float32)")

    dot = "prelude.dot_f32" if type_of(q).dtype is DType.f32 else "tl.dot"
    end = spelling.index(keys)
    end = f"tl.minimum({end}, (tile_m + 1) * {rows})" if attention.causal else end
    with code.block(f"for start in range(0, {end}, {step}):"):
        code.span("key", f"tl.cast(start, {code.index_type})", step, is_column=False)
        code.span("k", f"tl.cast(start, {code.index_type})", step, is_column=True)
        code.lines.append(f"scores = tl.zeros([{rows}, {step}], tl.float32)")
        for number, piece in enumerate(_pieces(k)):
            code.lines.append(
                f"scores = {dot}(q{number}, {_load(code, k, 'key', step, piece)}.T, scores)"
            )
        code.define(attention.body.args[0], f"scores * {attention.scale!r}")
        code.add(list(core.ops_of(attention.body))[:-1])
        code.lines.append(
            f"scores = tl.broadcast_to({code.names[attention.modified_score]}, [{rows}, {step}])"
        )
        visible = ["(k <= m)"] * attention.causal + [f"(k < {spelling.index(keys)})"] * (
            keys % step != 0
        )
        if visible:
            code.lines.append(f'scores = tl.where({" & ".join(visible)}, scores, float("-inf"))')
        code.lines.append(
            "weights, shrink, top, total = prelude.softmax_step(scores.to(tl.float32), top, total)"
        )
        code.lines.append(f"weights = weights.to({spelling.type_name(type_of(v).dtype)})")
        for number, piece in enumerate(_pieces(v)):
            values = _load(code, v, "key", step, piece)
            code.lines.append(f"result{number} = {dot}(weights, {values}, result{number} * shrink)")

    code.lines.append(
        "inverse = "
        + ("tl.where(total == 0, 0.0, 1 / total)" if attention.zero_masked_rows else "1 / total")
    )
    for number, (start, width) in enumerate(_pieces(v)):
        code.span("n", f"tl.cast({start}, {code.index_type})", width, is_column=True)
        code.define(attention.result, f"result{number} * inverse")
        code.add(kernel.epilogue_of(definition))
    return code.render(schedule.warps, schedule.stages)


def _load(code: TileCode, value: SSAValue, row: str, rows: int, piece: tuple[int, int]) -> str:
    """A `[rows, width]` tile of q, k or v."""
    window, (start, width) = window_of(value), piece
    *batch, length, head = window.type.shape
    names = list(code.kernel.extents.items())[:-2]
    position: list[Size] = [
        expr.index(name, n) // (n // own) for (name, n), own in zip(names, batch)
    ]
    corner = window.offset + indexing.offset(
        (*position, expr.symbol(row), start), window.type.strides
    )
    columns = f"tl.arange(0, {width})[None, :]"
    tests = spelling.conditions([Bound(expr.symbol(row), length)] * (length % rows != 0))
    tests += [f"({columns} < {head - start})"] * (not expr.non_negative(head - start - width))
    pointers = f"{code.names[window.operands[0]]} + {spelling.operand(corner)} + {columns}"
    mask = f", mask={' & '.join(tests)}, other=0" if tests else ""
    return f"tl.load(tl.broadcast_to({pointers}, [{rows}, {width}]){mask})"
