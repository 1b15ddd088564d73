"""Spreads a reduction with few, long rows over the whole GPU."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, graph, indexing, scalar
from mlc.dialects.builder import Builder
from mlc.dialects.op import Op
from mlc.dialects.types import type_of
from mlc.transforms.lookups import scatter_in_order
from mlc.transforms.rewriting import map_operands, rewrite

_ELEMENTS_PER_BLOCK = 8192
_COLUMNS_PER_BLOCK = 64
_LONGEST_SOFTMAX = 16384
"""A longer row does not stay in registers between its maximum and its sum."""
_SOFTMAX_PIECE = 4096


@dataclass(frozen=True)
class SplitReductions(ModulePass):
    """Reduces pieces of each row in one kernel, and the pieces' results in a second.

    A scatter spreads its sums by itself, in any order, unless the module is `deterministic`.
    """

    name = "split-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        config = core.config_of(op)
        sizes, wanted_blocks = core.Sizes(op), 4 * config.multiprocessors

        def split(op: Op, build: Builder) -> SSAValue | None:
            if isinstance(op, graph.ScatterOp) and config.deterministic:
                return scatter_in_order(op, build)
            if not isinstance(op, graph.ReduceOp):
                return None
            source = type_of(op.operands[0])
            if (row := _softmax_row(op)) and sizes.hint(source.shape[-1]) > _LONGEST_SOFTMAX:
                return _softmax_in_pieces(op, *row, build)
            inner = expr.product(source.shape[max(op.dims, default=0) + 1 :])
            # Where the kept dimensions are innermost, a block takes several rows to coalesce.
            together = min(sizes.hint(inner), _COLUMNS_PER_BLOCK)
            blocks = max(sizes.hint(op.type.numel) // max(together, 1), 1)
            each = sizes.hint(source.numel) // blocks
            pieces = min(wanted_blocks // blocks, each // _ELEMENTS_PER_BLOCK)
            return _in_pieces(op, pieces, build) if pieces >= 4 else None

        rewrite(op, split)


def _in_pieces(op: graph.ReduceOp, pieces: int, build: Builder) -> SSAValue:
    source = op.operands[0]
    shape = type_of(source).shape
    kept = [dim for dim in range(len(shape)) if dim not in op.dims]
    rows = tuple(shape[dim] for dim in kept)
    length = expr.product(shape[dim] for dim in op.dims)
    flat = build.reshape(build.permute(source, [*kept, *op.dims]), (*rows, length))
    piece = expr.round_up(expr.ceil_div(length, pieces), 64)
    pieced = (expr.ceil_div(length, piece) if isinstance(piece, int) else pieces, *rows, piece)
    number, *row, position = indexing.identity(pieced)
    identity = scalar.reduction_identity(op.kind, type_of(source).dtype)
    padded = build.pad(flat, (*row, number * piece + position), pieced, identity)
    partial = build.reduce(op.kind, padded, [len(pieced) - 1])
    return build.reshape(build.reduce(op.kind, partial, [0], op.type.dtype), op.type.shape)


def _softmax_row(op: graph.ReduceOp) -> tuple[SSAValue, graph.ReduceOp] | None:
    """`x` and its maximum, if the op is `sum(exp(x - max(x)))` along rows."""
    if (op.kind, op.dims) != ("sum", (len(op.type.shape) - 1,)):
        return None
    if not (powers := map_operands(op.operands[0], "exp")) or type_of(powers[0]).dtype.is_narrow:
        return None
    match map_operands(powers[0], "sub"):
        case [x, SSAValue(owner=graph.ReduceOp(kind="max", dims=op.dims) as top)]:
            return (x, top) if top.operands[0] is x else None
    return None


def _softmax_in_pieces(
    op: graph.ReduceOp, x: SSAValue, top: graph.ReduceOp, build: Builder
) -> SSAValue:
    """Each piece takes its powers about its own maximum, so the rows are read only once."""
    *rows, length = type_of(x).shape
    pieced, early = (*rows, expr.ceil_div(length, _SOFTMAX_PIECE), _SOFTMAX_PIECE), Builder(top)
    *row, piece, position = indexing.identity(pieced)
    pieces = early.pad(x, (*row, piece * _SOFTMAX_PIECE + position), pieced, -math.inf)
    tops = early.reduce("max", pieces, [len(rows) + 1])
    shifts = early.map("where", early.map("eq", tops, -math.inf), 0, tops)
    sums = early.reduce("sum", early.map("exp", early.map("sub", pieces, shifts)), [len(rows) + 1])
    top.operands[0] = tops = early.reshape(tops, pieced[:-1])
    factors = build.map("exp", build.map("sub", tops, top.result))
    terms = build.map("mul", build.reshape(sums, pieced[:-1]), factors)
    return build.reduce("sum", terms, op.dims, op.type.dtype)
