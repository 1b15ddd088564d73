"""Operators that write, or add, into part of a tensor."""

from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from xdsl.ir import BlockArgument, SSAValue

from mlc.dialects import expr, graph, scalar
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, Index, Shape, flatten, identity
from mlc.dialects.types import DType, tensor, type_of
from mlc.importers.aten.call import (
    Call,
    Declined,
    Number,
    Operand,
    aten,
    lowers,
    overloads,
    replaced,
    shape_of,
    wrap_dim,
    wrap_position,
)
from mlc.importers.aten.lookups import FIRST, advanced_index, from_start, gather_op, laid_along
from mlc.importers.aten.scans import running
from mlc.importers.aten.sorting import from_ordinals, ordinals
from mlc.importers.aten.views import diagonal_index, folded_back, slice_start, strided_index

_KINDS = {"add": "sum", "multiply": "prod", "amax": "max", "amin": "min"}
_FEW_ROWS = 8
"""Atomic sums into so few rows would wait for one another."""
_TERMS_PER_COPY, _FEWEST_COPIES = 32, 8
"""So would many terms for each row. They go to several copies of the table, which are added up."""


def scattered(
    call: Call,
    x: SSAValue,
    index: Index,
    values: SSAValue,
    lookups: Sequence[SSAValue] = (),
    combine: str | None = None,
) -> SSAValue:
    """`x`, with `values` written at `index` or combined with what is there. Sums are unrounded."""
    dtype, shape = type_of(x).dtype, shape_of(x)
    if not shape and lookups:
        written = scattered(call, call.reshape(x, (1,)), (FIRST,), values, lookups, combine)
        return call.reshape(written, ())
    if combine in ("max", "min"):
        x, values = (ordinals(call, v, 1 if combine == "max" else -1) for v in (x, values))
    wide = type_of(x).dtype
    if combine and wide.size < 4:
        wide = DType.f32 if wide.is_float else DType.i32
    lookups = [call.fitted(call.cast(i, DType.i64), shape_of(values)) for i in lookups]
    operands = [call.cast(x, wide), call.cast(values, wide), *lookups]
    op = graph.ScatterOp(operands, tensor(wide, shape), index=index, combine=combine)
    result = call.add(op).result
    return from_ordinals(call, result, dtype) if combine in ("max", "min") else result


def _reduced(
    call: Call, x: SSAValue, dim: int, at: SSAValue, values: SSAValue, name: str | None, own: bool
) -> SSAValue:
    """A scatter along `dim`. Without `own`, the elements that it reaches start afresh."""
    index = replaced(identity(shape_of(values)), wrap_dim(dim, x), FIRST)
    kind = _KINDS.get(name or "", name)

    def filled(value: float, dtype: DType, x: SSAValue, combine: str | None = None) -> SSAValue:
        every = call.constant(value, dtype, shape_of(values))
        return scattered(call, x, index, every, [at], combine)

    if kind == "prod":  # The GPU has no atomic product.
        operands = (x, dim, call.expand(call.cast(at, DType.i64), shape_of(values)), values, kind)
        return call.vendor(aten.scatter_reduce.two, call.types, *operands, include_self=own)[0]
    combine = "sum" if kind == "mean" else kind
    if combine and not own:
        x = filled(scalar.reduction_identity(combine, call.dtype), call.dtype, x)
    result = scattered(call, x, index, values, [at], combine)
    if kind != "mean":
        return result
    counts = filled(1, DType.i32, call.constant(own, DType.i32, call.shape), "sum")
    counts = call.cast(call.map("maximum", counts, 1), type_of(result).dtype)
    return call.map("div" if call.dtype.is_float else "floor_divide", result, counts)


@lowers(*overloads("scatter", "src value reduce value_reduce"), aten.scatter_reduce.two)
def scatter(
    call: Call,
    x: SSAValue,
    dim: int,
    positions: SSAValue,
    source: Operand,
    reduce: str | None = None,
    include_self: bool = True,
) -> SSAValue:
    shape, values = shape_of(positions), call.operand(source, call.dtype)
    if 0 in shape:
        return x
    if (len(shape) or 1) != (len(call.shape) or 1):
        raise Declined
    rank = len(shape_of(values))
    values = call.view(values, (*identity(shape), 0)[:rank], shape)
    return _reduced(call, x, dim, positions, values, reduce, include_self)


lowers(aten.scatter_add.default)(partial(scatter, reduce="sum"))


@lowers(aten.index_copy.default, aten.index_reduce.default)
def index_reduce(
    call: Call,
    x: SSAValue,
    dim: int,
    positions: SSAValue,
    source: SSAValue,
    reduce: str | None = None,
    include_self: bool = True,
) -> SSAValue:
    shape = replaced(call.shape, wrap_dim(dim, x), type_of(positions).numel)
    along = laid_along(call, positions, shape, wrap_dim(dim, x))
    return _reduced(call, x, dim, along, call.expand(source, shape), reduce, include_self)


@lowers(aten.index_add.default)
def index_add(
    call: Call, x: SSAValue, dim: int, positions: SSAValue, source: SSAValue, alpha: Operand
) -> SSAValue:
    terms = source if alpha == 1 else call.map("mul", source, call.promoted(alpha))
    return index_reduce(call, x, dim, positions, terms, "sum")


@lowers(aten.index_fill.int_Scalar, aten.index_fill.int_Tensor)
def index_fill(call: Call, x: SSAValue, dim: int, positions: SSAValue, value: Operand) -> SSAValue:
    positions = from_start(call, positions, (call.shape or (1,))[dim])
    return index_reduce(call, x, dim, positions, call.operand(value, call.dtype))


@lowers(aten.index_put.default, aten._unsafe_index_put.default)
def index_put(
    call: Call, x: SSAValue, indices: Sequence[SSAValue | None], values: SSAValue, accumulate: bool
) -> SSAValue:
    values, (*skipped, last) = call.cast(values, call.dtype), indices
    if last and type_of(last).dtype is DType.i1 and not any(skipped):
        rest = call.shape[len(skipped) + len(shape_of(last)) :]
        if any(size != 1 for size in shape_of(values)[: -len(rest) or None]):
            raise Declined  # Each chosen position may have a value of its own.
        values = call.reshape(values, shape_of(values)[-len(rest) :] if rest else ())
        mask = call.reshape(last, (*shape_of(last), *[1] * len(rest)))
        return call.map("where", mask, call.map("add", x, values) if accumulate else values, x)
    shape, index, lookups = advanced_index(call, x, indices)
    while len(shape_of(values)) > len(shape):
        values = call.reshape(values, shape_of(values)[1:])
    values = call.expand(values, shape)
    return scattered(call, x, index, values, lookups, "sum" if accumulate else None)


@lowers(aten.put.default)
def put(call: Call, x: SSAValue, positions: SSAValue, source: SSAValue, adds: bool) -> SSAValue:
    flat, values = call.reshape(x, (type_of(x).numel,)), call.reshape(source, shape_of(positions))
    lookups = [from_start(call, positions, type_of(x).numel)]
    result = scattered(call, flat, (FIRST,), values, lookups, "sum" if adds else None)
    return call.reshape(result, call.shape)


def _numbered(call: Call, mask: SSAValue, shape: Shape) -> SSAValue:
    """Each chosen element's position among the chosen ones. Others have an earlier one's, or 0."""
    flat = call.reshape(call.expand(mask, shape), (expr.product(shape),))
    counts = call.reshape(running("sum", call, call.cast(flat, DType.i64), 0), shape)
    return call.map("maximum", call.map("sub", counts, 1), 0)


@lowers(aten.masked_scatter.default)
def masked_scatter(call: Call, x: SSAValue, mask: SSAValue, source: SSAValue) -> SSAValue:
    if type_of(source).numel == 0:
        raise Declined
    positions = _numbered(call, mask, call.shape)
    values = gather_op(call, call.reshape(source, (type_of(source).numel,)), (FIRST,), [positions])
    return call.where(mask, values, x)


@lowers(aten.masked_scatter_backward.default)
def masked_scatter_backward(call: Call, grad: SSAValue, mask: SSAValue, _: object) -> SSAValue:
    count = call.types[0].numel
    positions = call.where(mask, _numbered(call, mask, shape_of(grad)), call.index(count))
    zeros = call.constant(0, call.dtype, (count + 1,))  # The last one takes all that is not chosen.
    packed = scattered(call, zeros, (FIRST,), grad, [positions])
    return call.view(packed, (flatten(identity(call.shape), call.shape),), call.shape)


@lowers(aten.histc.default)
def histogram(call: Call, x: SSAValue, bins: int, low: Number, high: Number) -> SSAValue:
    if not (isinstance(low, int | float) and isinstance(high, int | float) and low < high):
        raise Declined
    x = call.cast(x, call.dtype.widened if call.dtype.is_float else DType.f64)
    counts = call.map("bitwise_and", call.map("ge", x, low), call.map("le", x, high))
    place = call.map("div", call.map("mul", call.map("sub", x, low), bins), high - low)
    place = call.where(counts, call.map("minimum", place, bins - 1), 0)
    zeros = call.constant(0, DType.i64, call.shape)
    return scattered(call, zeros, (FIRST,), counts, [place], "sum")


@lowers(aten.embedding_dense_backward.default)
def embedding_backward(
    call: Call, grad: SSAValue, ids: SSAValue, rows: Size, padding: Size, by_frequency: bool
) -> SSAValue:
    count, width = type_of(ids).numel, call.shape[1]
    grad, ids = call.reshape(grad, (count, width)), call.reshape(ids, (count, 1))

    def totals(terms: SSAValue) -> SSAValue:
        shape = (rows, shape_of(terms)[1])
        if isinstance(rows, int) and rows <= _FEW_ROWS:
            is_own = call.map("eq", call.cast(ids, DType.i64), call.positions((rows, 1, 1), 0))
            return call.reshape(call.reduce("sum", call.where(is_own, terms, 0), [1]), shape)
        (term, column), dtype = identity(shape_of(terms)), type_of(terms).dtype
        copies = call.hint(count) // max(call.hint(rows), 1) // _TERMS_PER_COPY
        if copies < _FEWEST_COPIES:
            zeros = call.constant(0, dtype, shape)
            return scattered(call, zeros, (FIRST, column), terms, [ids], "sum")
        zeros = call.constant(0, dtype, (copies, *shape))
        sums = scattered(call, zeros, (term % copies, FIRST, column), terms, [ids], "sum")
        return call.reshape(call.reduce("sum", sums, [0]), shape)

    if padding != -1:
        grad = call.where(call.map("ne", ids, call.operand(padding, type_of(ids).dtype)), grad, 0)
    if not by_frequency:
        return totals(grad)
    counts = call.map("maximum", totals(call.constant(1, DType.i32, (count, 1))), 1)
    return call.map("div", totals(grad), call.cast(counts, call.dtype.widened))


def _is_argument(x: SSAValue) -> bool:
    """Whether `x` is part of an argument, or what a few writes have made of one."""
    while isinstance(x.owner, graph.ViewOp | graph.ScatterOp):
        x = x.owner.source
    return isinstance(x, BlockArgument)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    call: Call, x: SSAValue, part: SSAValue, dim: int, start: Size | None, end: Any, step: Size
) -> SSAValue:
    dim = wrap_dim(dim, x)
    first = slice_start(call.shape[dim], shape_of(part)[dim], start, end, step)
    return _spliced(call, x, part, dim, first, step)


def _spliced(
    call: Call, x: SSAValue, part: SSAValue, dim: int, first: Size, step: Size
) -> SSAValue:
    size = shape_of(part)[dim]
    part = call.expand(call.cast(part, call.dtype), replaced(call.shape, dim, size))
    if size == call.shape[dim]:
        return part
    if _is_argument(x):  # A scatter can update it in place. Elsewhere, a choice fuses better.
        index = identity(shape_of(part))
        return scattered(call, x, replaced(index, dim, first + step * index[dim]), part)
    index = identity(call.shape)
    along = index[dim] - first
    inside = call.within([Bound(along, size * step), Bound(along % step, 1)], call.shape)
    return call.where(inside, call.pad(part, replaced(index, dim, along // step), call.shape, 0), x)


@lowers(aten.select_scatter.default)
def select_scatter(call: Call, x: SSAValue, part: SSAValue, dim: int, position: Size) -> SSAValue:
    row = call.reshape(part, replaced(call.shape, wrap_dim(dim, x), 1))
    return _spliced(call, x, row, wrap_dim(dim, x), wrap_position(position, call.shape[dim]), 1)


@lowers(aten.diagonal_scatter.default)
def diagonal_scatter(call: Call, x: SSAValue, part: SSAValue, *args: Any) -> SSAValue:
    return scattered(call, x, diagonal_index(x, shape_of(part), *args), part)


@lowers(aten.as_strided_scatter.default)
def as_strided_scatter(call: Call, x: SSAValue, part: SSAValue, _: object, *args: Any) -> SSAValue:
    return scattered(call, x, strided_index(call, x, shape_of(part), *args), part)


def pad_backward(mode: str, call: Call, grad: SSAValue, _: object, amounts: list[Size]) -> SSAValue:
    index = folded_back(mode, shape_of(grad), call.shape, amounts)
    return scattered(call, call.constant(0, call.dtype, call.shape), index, grad, combine="sum")


for _mode, _rank in product(("reflection", "replication"), (1, 2, 3)):
    lowers(*overloads(f"{_mode}_pad{_rank}d_backward", "default"))(partial(pad_backward, _mode))
