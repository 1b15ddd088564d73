"""Spreads an attention with few queries, as in decoding, over the whole GPU."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import expr, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.op import Op
from mlc.dialects.types import tensor, type_of
from mlc.targets import target_of
from mlc.transforms.rewriting import attention_like, rewrite

_TILE_ROWS = 64
_KEYS_PER_STEP = 128
_FEWEST_STEPS_SAVED = 2
"""Joining the pieces takes about as long."""


@dataclass(frozen=True)
class SplitKeys(ModulePass):
    """Makes rows of the heads that share their keys, and a batch of pieces of the keys.

    A second kernel joins the pieces, each weighed by its share of the softmax.
    """

    name = "split-keys"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)
        hint, wanted_blocks = target.sizes.hint, target.config.multiprocessors

        def split(op: Op, build: Builder) -> SSAValue | None:
            if not isinstance(op, graph.AttentionOp) or not target.has_kernel(op):
                return None
            if len(op.results) > 1 or op.causal or op.skips:
                return None
            *batch, heads, queries, _ = op.type.shape
            shared = type_of(op.operands[1]).shape[-3]
            rows = heads // shared * queries
            if not isinstance(rows, int) or rows > _TILE_ROWS:
                return None
            if heads != shared:
                # Several queries may then need a copy, which takes as long as a few steps.
                pays = queries == 1 or hint(op.keys) > _FEWEST_STEPS_SAVED * _KEYS_PER_STEP
                return _heads_as_rows(op, (*batch, shared, rows), build) if pays else None
            if not isinstance(op.keys, int) or sum(size != 1 for size in batch) > 1:
                return None
            steps, tiles = math.ceil(op.keys / _KEYS_PER_STEP), hint(expr.product([*batch, heads]))
            pieces = max(wanted_blocks // max(tiles, 1), 1)
            each = math.ceil(steps / pieces)
            is_worth_it = steps - each > _FEWEST_STEPS_SAVED
            return _in_pieces(op, each * _KEYS_PER_STEP, build) if is_worth_it else None

        rewrite(op, split)


def _heads_as_rows(op: graph.AttentionOp, rows: indexing.Shape, build: Builder) -> SSAValue:
    q, k, v = op.operands[:3]
    wide = (q, *(build.expand(extra, op.score_shape) for extra in op.extras))
    q, *extras = (build.reshape(x, (*rows, type_of(x).shape[-1])) for x in wide)
    result = tensor(op.type.dtype, (*rows, op.type.shape[-1]))
    attention = attention_like(op, [q, k, v, *extras], [result], build)
    return build.reshape(attention.result, op.type.shape)


def _in_pieces(op: graph.AttentionOp, length: int, build: Builder) -> SSAValue:
    whole, rest = op.keys // length, op.keys % length
    parts = [_pieces(op, 0, whole, length, build)]
    if rest:
        parts.append(_pieces(op, whole * length, 1, rest, build))
    means, shifts, totals = (build.concat(x, 0) for x in zip(*parts)) if rest else parts[0]
    is_masked = build.map("eq", totals, 0)
    top = build.reduce("max", build.map("where", is_masked, -math.inf, shifts), [0])
    weights = build.map("mul", totals, build.map("exp", build.map("sub", shifts, top)))
    weights = build.map("where", is_masked, 0, weights)
    total = build.reduce("sum", weights, [0])
    if op.zero_masked_rows:
        total = build.map("where", build.map("eq", total, 0), 1, total)
    summed = build.reduce("sum", build.map("mul", weights, means), [0])
    return build.reshape(build.map("div", summed, total, dtype=op.type.dtype), op.type.shape)


def _pieces(
    op: graph.AttentionOp, start: expr.Size, count: expr.Size, length: expr.Size, build: Builder
) -> list[SSAValue]:
    """The result and both statistics, for each of `count` pieces of the keys from `start` on."""

    def cut(value: SSAValue, dim: int) -> SSAValue:
        shape = [count, *type_of(value).shape]
        shape[dim] = length
        piece, *index = indexing.identity(tuple(shape))
        index[dim] += start + piece * length
        return build.view(value, tuple(index), tuple(shape))

    q, k, v = op.operands[:3]
    operands = [build.expand(q, (count, *type_of(q).shape)), cut(k, -2), cut(v, -2)]
    operands += [cut(build.expand(extra, op.score_shape), -1) for extra in op.extras]
    means = tensor(op.type.dtype.widened, (count, *op.type.shape))
    statistic = tensor(means.dtype, (*means.shape[:-1], 1))
    pieces = attention_like(
        op, operands, [means, statistic, statistic], build, zero_masked_rows=True
    )
    return [build.expand(result, means.shape) for result in pieces.results]
