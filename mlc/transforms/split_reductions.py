"""Spreads a reduction or a scan with few, long rows over the whole GPU."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, graph, indexing, scalar
from mlc.dialects.builder import Builder, replace, users
from mlc.dialects.core import constant_of
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, Index
from mlc.dialects.op import Op
from mlc.dialects.types import type_of
from mlc.transforms.layouts import likely_steps
from mlc.transforms.rewriting import map_operands, rewrite

_BLOCKS_PER_MULTIPROCESSOR = 4
_FEWEST_PIECES = 4
_ELEMENTS_PER_BLOCK = 8192
_COLUMNS_PER_BLOCK = 64
_MOST_HELD = 16384
"""More elements than this do not stay in a block's registers between two reductions."""
_HELD_PIECE = 4096


@dataclass(frozen=True)
class SplitReductions(ModulePass):
    """Reduces pieces of each row in one kernel, and the pieces' results in a second.

    The pieces of a softmax, a variance or an argmax hold both of its reductions, so memory is read
    once. A scan is cut likewise.
    """

    name = "split-reductions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        wanted_blocks = _BLOCKS_PER_MULTIPROCESSOR * core.config_of(op).multiprocessors
        for rule in (_split_pair, _split, _split_scan):
            rewrite(op, partial(rule, core.Sizes(op), wanted_blocks))


class _Plan(NamedTuple):
    dims: list[int]
    """Those that the first stage reduces, in the order of memory."""
    together: int
    """How many rows a block takes, so that its loads coalesce."""
    pieces: int

    @property
    def held(self) -> int:
        """The length of a piece that stays in a block's registers."""
        return min(_MOST_HELD // self.together // 64 * 64, _HELD_PIECE)


def _plan(
    op: graph.RowOp, sizes: core.Sizes, wanted_blocks: int, longest: float = math.inf
) -> _Plan | None:
    """Gives none if there are enough rows, unless a block would take more than `longest`."""
    shape = [sizes.hint(size) for size in type_of(op.operands[0]).shape]
    length = math.prod(shape[dim] for dim in op.dims)
    if length * _COLUMNS_PER_BLOCK < _FEWEST_PIECES * _ELEMENTS_PER_BLOCK or 0 in shape:
        return None
    steps = likely_steps(op.operands[0], sizes)
    order = [dim for dim, size in enumerate(type_of(op.operands[0]).shape) if size != 1]
    order.sort(key=lambda dim: -steps[dim])
    dims = [dim for dim in order if dim in op.dims]

    def inside(dim: int) -> int:
        return math.prod(shape[other] for other in order[order.index(dim) + 1 :])

    # A short run, as a group has in a channels-last image, is left to the second stage.
    is_run = len(dims) > 1 and dims[-1] == order[-1] and dims[-2] != order[-2]
    is_run = is_run and shape[dims[-1]] < _COLUMNS_PER_BLOCK <= inside(dims[-2])
    dims = dims[:-1] if is_run else dims
    together, length = min(inside(dims[-1]), _COLUMNS_PER_BLOCK), math.prod(shape[d] for d in dims)
    blocks = max(math.prod(shape) // length // together, 1)
    pieces = min(wanted_blocks // blocks, together * length // _ELEMENTS_PER_BLOCK)
    pays = pieces >= _FEWEST_PIECES or is_run or together * length > longest
    return _Plan(dims, together, max(pieces, 1)) if pays else None


def _split(sizes: core.Sizes, wanted_blocks: int, op: Op, build: Builder) -> SSAValue | None:
    if not isinstance(op, graph.ReduceOp) or not (plan := _plan(op, sizes, wanted_blocks)):
        return None
    x = op.operands[0]
    piece = expr.round_up(expr.ceil_div(_length(x, plan.dims), plan.pieces), 64)
    count = None if isinstance(piece, int) else plan.pieces
    neutral = scalar.reduction_identity(op.kind, type_of(x).dtype)
    pieces = _Pieces(x, plan.dims, piece, count)
    partials = pieces.reduce(op.kind, pieces.cut(x, neutral, build), build)
    return pieces.finish(op, partials, build)


def _split_pair(sizes: core.Sizes, wanted_blocks: int, op: Op, build: Builder) -> SSAValue | None:
    if not isinstance(op, graph.ReduceOp):
        return None
    if (search := _search(op)) and (plan := _plan(search[0], sizes, wanted_blocks, _MOST_HELD)):
        return _search_in_pieces(op, *search, _Pieces(op.operands[0], plan.dims, plan.held), build)
    if op.kind != "sum":
        return None
    if (row := _softmax_row(op)) and sizes.hint(type_of(row[0]).shape[-1]) > _MOST_HELD:
        return _softmax_in_pieces(op, *row, build)
    if (moments := _moments(op)) and (plan := _plan(op, sizes, wanted_blocks)):
        return _variance_in_pieces(op, *moments, _Pieces(moments[0], plan.dims, plan.held), build)
    return None


def _split_scan(sizes: core.Sizes, wanted_blocks: int, op: Op, build: Builder) -> SSAValue | None:
    """Scans each piece by itself, and then adds the total of those before it.

    That doubles the traffic, so it takes fewer rows to make it pay than for a reduction.
    """
    if not isinstance(op, graph.ScanOp) or not (plan := _plan(op, sizes, wanted_blocks // 3)):
        return None
    (x,), (dim,), piece = op.operands, op.dims, plan.held
    shape, whole = op.type.shape, indexing.identity(op.type.shape)
    pieced = (*shape[:dim], expr.ceil_div(shape[dim], piece), piece, *shape[dim + 1 :])
    neutral = scalar.reduction_identity(op.kind, op.type.dtype)

    def at(index: Index, count: int, *new: Size) -> Index:
        """With `new` in place of `count` entries, from the scanned dimension on."""
        return (*index[:dim], *new, *index[dim + count :])

    index = indexing.identity(pieced)
    pieces = build.pad(x, at(index, 2, index[dim] * piece + index[dim + 1]), pieced, neutral)
    own, counts = build.scan(op.kind, pieces, dim + 1), at(shape, 1, pieced[dim])
    index = indexing.identity(counts)
    totals = build.scan(op.kind, build.view(own, at(index, 1, index[dim], piece - 1), counts), dim)
    number, position = whole[dim] // piece, whole[dim] % piece
    before = build.pad(totals, at(whole, 1, number - 1), shape, neutral)
    own = build.view(own, at(whole, 1, number, position), shape)
    return build.map(scalar.REDUCTIONS[op.kind], before, own, dtype=op.type.dtype)


def _length(x: SSAValue, dims: Sequence[int]) -> Size:
    return expr.product(type_of(x).shape[dim] for dim in dims)


class _Pieces:
    """A tensor as `[piece, *rows, position]`. In `rows`, the cut dimensions have size 1."""

    def __init__(self, x: SSAValue, dims: list[int], piece: Size, count: int | None = None) -> None:
        self.dims, self.length, self.piece = dims, _length(x, dims), piece
        rows = (1 if dim in dims else size for dim, size in enumerate(type_of(x).shape))
        self.shape = (count or expr.ceil_div(self.length, piece), *rows, piece)
        self.number, *self.row, position = indexing.identity(self.shape)
        self.position = self.number * piece + position

    def cut(self, x: SSAValue, fill: float, build: Builder) -> SSAValue:
        kept = [dim for dim in range(len(self.row)) if dim not in self.dims]
        moved = build.permute(x, [*kept, *self.dims])
        flat = build.reshape(moved, (*self.shape[1:-1], self.length))
        return build.pad(flat, (*self.row, self.position), self.shape, fill)

    def reduce(self, kind: str, pieces: SSAValue, build: Builder) -> SSAValue:
        return build.reduce(kind, pieces, [len(self.shape) - 1])

    def finish(self, op: graph.ReduceOp, partials: SSAValue, build: Builder) -> SSAValue:
        left = [0, *(dim + 1 for dim in op.dims if dim not in self.dims)]
        return build.reshape(build.reduce(op.kind, partials, left, op.type.dtype), op.type.shape)


def _moments(op: graph.ReduceOp) -> tuple[SSAValue, SSAValue, graph.ReduceOp] | None:
    """`x`, `mean` and an earlier `sum(x)`, if the op is `sum((x - mean)**2)`."""
    factors = map_operands(op.operands[0], "mul")
    if len(set(factors)) != 1 or not (terms := map_operands(factors[0], "sub")):
        return None
    x, mean = terms
    wide, gaps = type_of(x).dtype.widened, type_of(factors[0])
    is_wide = wide.is_float and gaps.dtype is wide and type_of(op.operands[0]).dtype is wide
    if not is_wide or type_of(mean).shape != op.type.shape or type_of(x).shape != gaps.shape:
        return None
    for total in users(x):
        if not isinstance(total, graph.ReduceOp):
            continue
        if total.literals == op.literals and total.is_before_in_block(op):
            return x, mean, total
    return None


def _variance_in_pieces(
    op: graph.ReduceOp,
    x: SSAValue,
    mean: SSAValue,
    total: graph.ReduceOp,
    pieces: _Pieces,
    build: Builder,
) -> SSAValue:
    """A piece takes squares about its own mean `c`, and `x - mean = (x - c) + (c - mean)`."""
    early, wide = Builder(total), type_of(x).dtype.widened
    cut = pieces.cut(x, 0, early)
    sums = pieces.reduce("sum", cut, early)
    filled = expr.minimum(pieces.length - pieces.number * pieces.piece, pieces.piece)
    counts = early.cast(early.index(filled, (pieces.shape[0], *[1] * len(pieces.shape[1:]))), wide)
    centres = early.map("div", sums, counts)
    is_inside = early.within([Bound(pieces.position, pieces.length)], pieces.shape)
    gaps = early.map("where", is_inside, early.map("sub", cut, centres), 0)
    squares = pieces.reduce("sum", early.map("mul", gaps, gaps), early)
    # This would be 0 but for the rounding of `c`, which shows where the mean dwarfs the spread.
    residues = pieces.reduce("sum", gaps, early)
    shifts = build.map("sub", centres, build.reshape(mean, (*op.type.shape, 1)))
    across = build.map("fma", counts, shifts, build.map("mul", residues, 2))
    replace(total, pieces.finish(total, sums, early))
    return pieces.finish(op, build.map("fma", shifts, across, squares), build)


def _search(op: graph.ReduceOp) -> tuple[graph.ReduceOp, SSAValue] | None:
    """The extreme and the positions, if the op takes the first position that holds it or a NaN."""
    match map_operands(op.operands[0], "where") if op.kind == "min" else ():
        case [is_best, positions, none] if constant_of(none) == op.type.dtype.extremes[1]:
            tests = map_operands(is_best, "bitwise_or")
        case _:
            return None
    match [map_operands(test, function) for test, function in zip(tests, ("eq", "ne"))]:
        case [[x, SSAValue(owner=graph.ReduceOp(kind="max" | "min", dims=op.dims) as best)], nan]:
            source, terms = type_of(x), type_of(op.operands[0])
            is_exact = best.type.dtype in (source.dtype, source.dtype.widened)
            if is_exact and {*nan, *best.operands} == {x} and source.shape == terms.shape:
                return best, positions
    return None


def _search_in_pieces(
    op: graph.ReduceOp, best: graph.ReduceOp, positions: SSAValue, pieces: _Pieces, build: Builder
) -> SSAValue:
    """Each piece finds its own extreme and where it is. Then the pieces are searched."""
    x, early, none = best.operands[0], Builder(best), op.type.dtype.extremes[1]

    def candidates(values: SSAValue, extreme: SSAValue, places: SSAValue) -> SSAValue:
        tests = build.map("eq", values, extreme), build.map("ne", values, values)
        return build.map("where", build.map("bitwise_or", *tests), places, none)

    cut = pieces.cut(x, scalar.reduction_identity(best.kind, type_of(x).dtype), early)
    extremes = pieces.reduce(best.kind, cut, early)
    extreme = pieces.finish(best, extremes, early)
    replace(best, extreme)
    places = pieces.cut(build.expand(positions, type_of(x).shape), none, build)
    firsts = pieces.reduce("min", candidates(cut, extremes, places), build)
    extreme = build.reshape(extreme, (*op.type.shape, 1))
    return pieces.finish(op, candidates(extremes, extreme, firsts), build)


def _softmax_row(op: graph.ReduceOp) -> tuple[SSAValue, graph.ReduceOp] | None:
    """`x` and its maximum, if the op is `sum(exp(x - max(x)))` along rows."""
    if not op.is_along_rows:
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
    """Each piece takes its powers about its own maximum."""
    *rows, length = type_of(x).shape
    pieced, early = (*rows, expr.ceil_div(length, _HELD_PIECE), _HELD_PIECE), Builder(top)
    *row, piece, position = indexing.identity(pieced)
    pieces = early.pad(x, (*row, piece * _HELD_PIECE + position), pieced, -math.inf)
    tops = early.reduce("max", pieces, [len(rows) + 1])
    shifts = early.map("where", early.map("eq", tops, -math.inf), 0, tops)
    sums = early.reduce("sum", early.map("exp", early.map("sub", pieces, shifts)), [len(rows) + 1])
    tops = early.reshape(tops, pieced[:-1])
    top.operands[0] = tops
    factors = build.map("exp", build.map("sub", tops, top.result))
    terms = build.map("mul", build.reshape(sums, pieced[:-1]), factors)
    return build.reduce("sum", terms, op.dims, op.type.dtype)
