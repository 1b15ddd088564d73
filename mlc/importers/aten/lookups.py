"""Operators whose indices are data."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects import expr, graph, indexing
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Index, Shape, identity
from mlc.dialects.types import DType, tensor, type_of
from mlc.importers.aten.call import Call, Declined, aten, lowers, replaced, shape_of, wrap_dim

FIRST = expr.symbol("i0")


def gather_op(
    call: Call, x: SSAValue, index: Index, lookups: Sequence[SSAValue], shape: Shape | None = None
) -> SSAValue:
    result = tensor(type_of(x).dtype, call.shape if shape is None else shape)
    if not shape_of(x):
        x, index = call.reshape(x, (1,)), (FIRST,)
    operands = [x, *(call.fitted(call.cast(i, DType.i64), result.shape) for i in lookups)]
    return call.add(graph.GatherOp(operands, result, index=index)).result


def taken(call: Call, x: SSAValue, dim: int, positions: SSAValue) -> SSAValue:
    """The elements at `positions` along `dim`."""
    shape = shape_of(positions)
    return gather_op(call, x, replaced(identity(shape), dim, FIRST), [positions], shape)


@lowers(aten.embedding.default)
def embedding(call: Call, table: SSAValue, ids: SSAValue, *options: Any) -> SSAValue:
    rows = call.reshape(ids, (*shape_of(ids), 1))
    return gather_op(call, table, (FIRST, identity(call.shape)[-1]), [rows])


@lowers(aten.gather.default)
def gather(call: Call, x: SSAValue, dim: int, positions: SSAValue, sparse_grad: bool) -> SSAValue:
    if (len(call.shape) or 1) != (len(shape_of(x)) or 1):
        raise Declined
    return gather_op(call, x, replaced(identity(call.shape), wrap_dim(dim, x), FIRST), [positions])


@lowers(aten.index_select.default)
def index_select(call: Call, x: SSAValue, dim: int, positions: SSAValue) -> SSAValue:
    dim = wrap_dim(dim, x)
    along = laid_along(call, positions, call.shape, dim)
    return gather_op(call, x, replaced(identity(call.shape), dim, FIRST), [along])


def laid_along(call: Call, vector: SSAValue, shape: Shape, dim: int) -> SSAValue:
    """`vector`, able to broadcast to `shape`, in which it runs along `dim`."""
    along = (type_of(vector).numel, *[1] * len(shape[dim + 1 :]))
    return call.reshape(vector, along if shape else ())


def from_start(call: Call, positions: SSAValue, size: Size) -> SSAValue:
    """Positions that may count from the end."""
    i = call.cast(positions, DType.i64)
    return call.where(call.map("lt", i, 0), call.map("add", i, call.operand(size, DType.i64)), i)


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
        i = call.reshape(value, shape_of(value) + (1,) * len(kept[start:]))
        lookups.append(from_start(call, i, shape_of(x)[dim]))
    return shape, index, lookups


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor)
def index(call: Call, x: SSAValue, indices: Sequence[SSAValue | None]) -> SSAValue:
    return gather_op(call, x, *advanced_index(call, x, indices)[1:])
