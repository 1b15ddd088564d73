"""Operators whose indices are data."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects import expr, graph, indexing
from mlc.dialects.indexing import Index, Shape, identity
from mlc.dialects.types import DType, tensor, type_of
from mlc.importers.aten.call import Call, Declined, aten, lowers, replaced, shape_of, wrap_dim

FIRST = expr.symbol("i0")


def gather_op(call: Call, x: SSAValue, index: Index, lookups: Sequence[SSAValue]) -> SSAValue:
    if not shape_of(x):
        raise Declined
    operands = [x, *(call.fitted(call.cast(i, DType.i64), call.shape) for i in lookups)]
    return call.add(graph.GatherOp(operands, tensor(call.dtype, call.shape), index=index)).result


@lowers(aten.embedding.default)
def embedding(call: Call, table: SSAValue, ids: SSAValue, *options: Any) -> SSAValue:
    rows = call.reshape(ids, (*shape_of(ids), 1))
    return gather_op(call, table, (FIRST, identity(call.shape)[-1]), [rows])


@lowers(aten.gather.default)
def gather(call: Call, x: SSAValue, dim: int, positions: SSAValue, sparse_grad: bool) -> SSAValue:
    if len(call.shape) != len(shape_of(x)):
        raise Declined
    return gather_op(call, x, replaced(identity(call.shape), wrap_dim(dim, x), FIRST), [positions])


@lowers(aten.index_select.default)
def index_select(call: Call, x: SSAValue, dim: int, positions: SSAValue) -> SSAValue:
    dim = wrap_dim(dim, x)
    along = call.reshape(positions, (type_of(positions).numel, *[1] * len(call.shape[dim + 1 :])))
    return gather_op(call, x, replaced(identity(call.shape), dim, FIRST), [along])


def advanced_index(
    call: Call, x: SSAValue, indices: Sequence[SSAValue | None]
) -> tuple[Shape, Index, list[SSAValue]]:
    """The shape of `x[indices]`, its index map, and its index operands, by NumPy's rules."""
    given = {dim: value for dim, value in enumerate(call.aligned(indices)) if value is not None}
    if any(type_of(value).dtype.size == 1 for value in given.values()):
        raise Declined  # A mask.
    common = indexing.broadcast_shapes(map(shape_of, given.values()))
    assert common is not None
    kept = [size for dim, size in enumerate(shape_of(x)) if dim not in given]
    start = min(given) if max(given) - min(given) < len(given) else 0
    shape = (*kept[:start], *common, *kept[start:])
    whole = identity(shape)
    free = iter(whole[:start] + whole[start + len(common) :])
    names = {dim: expr.symbol(f"i{number}") for number, dim in enumerate(given)}
    index = tuple(names.get(dim) or next(free) for dim in range(len(shape_of(x))))
    lookups = []
    for dim, value in given.items():
        i = call.reshape(call.cast(value, DType.i64), shape_of(value) + (1,) * len(kept[start:]))
        from_end = call.map("add", i, call.operand(shape_of(x)[dim], DType.i64))
        lookups.append(call.map("where", call.map("lt", i, 0), from_end, i))
    return shape, index, lookups


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call, x: SSAValue, indices: Sequence[SSAValue | None]) -> SSAValue:
    return gather_op(call, x, *advanced_index(call, x, indices)[1:])


@lowers(aten.index_put.default)
def index_put(
    call: Call, x: SSAValue, indices: Sequence[SSAValue | None], values: SSAValue, accumulate: bool
) -> SSAValue:
    shape, index, lookups = advanced_index(call, x, indices)
    if accumulate or len(shape_of(values)) > len(shape):
        raise Declined
    operands = [x, call.expand(call.cast(values, call.dtype), shape), *lookups]
    return call.add(graph.ScatterOp(operands, tensor(call.dtype, call.shape), index=index)).result
