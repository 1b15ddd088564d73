"""Operators that only move elements: each becomes an index map."""

from collections.abc import Sequence
from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, identity
from mlc.dialects.types import DType, tensor
from mlc.importers.aten.call import (
    Call,
    Declined,
    Number,
    aten,
    lowers,
    overloads,
    replaced,
    shape_of,
    wrap_dim,
    wrap_position,
)


@lowers(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default)
@lowers(*overloads("squeeze", "default dim dims"))
def reshape(call: Call, x: SSAValue, *args: Any) -> SSAValue:
    return call.reshape(x, call.shape)


@lowers(aten.expand.default)
def expand(call: Call, x: SSAValue, *args: Any, implicit: bool) -> SSAValue:
    return x


@lowers(aten.permute.default)
def permute(call: Call, x: SSAValue, dims: list[int]) -> SSAValue:
    return call.permute(x, [wrap_dim(dim, x) for dim in dims])


@lowers(aten.transpose.int, aten.t.default)
def transpose(call: Call, x: SSAValue, first: int = 0, second: int = -1) -> SSAValue:
    swaps = {wrap_dim(first, x): wrap_dim(second, x), wrap_dim(second, x): wrap_dim(first, x)}
    return call.permute(x, [swaps.get(dim, dim) for dim in range(len(call.shape))])


def slice_start(start: Size | None, size: Size) -> Size:
    """Needs no upper limit, because a slice that starts past the end is empty."""
    return expr.maximum(wrap_position(start or 0, size), 0)


@lowers(aten.slice.Tensor)
def slice_(call: Call, x: SSAValue, dim: int, start: Size | None, _: Size, step: Size) -> SSAValue:
    dim, index = wrap_dim(dim, x), identity(call.shape)
    first = slice_start(start, shape_of(x)[dim])
    return call.view(x, replaced(index, dim, first + step * index[dim]), call.shape)


@lowers(aten.select.int)
def select(call: Call, x: SSAValue, dim: int, position: Size) -> SSAValue:
    dim, index = wrap_dim(dim, x), identity(call.shape)
    position = wrap_position(position, shape_of(x)[dim])
    return call.view(x, (*index[:dim], position, *index[dim:]), call.shape)


@lowers(aten.unbind.int)
def unbind(call: Call, x: SSAValue, dim: int) -> list[SSAValue]:
    return [select(call, x, dim, position) for position in range(len(call.types))]


@lowers(aten.split.Tensor, aten.split_with_sizes.default)
def split(call: Call, x: SSAValue, _: object, dim: int) -> list[SSAValue]:
    dim, start, parts = wrap_dim(dim, x), 0, []
    for part in call.types:
        index = identity(part.shape)
        parts.append(call.view(x, replaced(index, dim, index[dim] + start), part.shape))
        start += part.shape[dim]
    return parts


@lowers(aten.flip.default)
def flip(call: Call, x: SSAValue, dims: list[int]) -> SSAValue:
    flipped = {wrap_dim(dim, x) for dim in dims}
    pairs = enumerate(zip(identity(call.shape), call.shape))
    index = tuple(size - 1 - i if dim in flipped else i for dim, (i, size) in pairs)
    return call.view(x, index, call.shape)


@lowers(aten.repeat.default)
def repeat(call: Call, x: SSAValue, _: object) -> SSAValue:
    index = indexing.broadcast(identity(call.shape), shape_of(x))
    return call.view(x, tuple(i % (size or 1) for i, size in zip(index, shape_of(x))), call.shape)


@lowers(aten.cat.default)
def cat(call: Call, tensors: Sequence[SSAValue], dim: int) -> SSAValue:
    parts = [call.cast(x, call.dtype) for x in tensors if 0 not in shape_of(x)]
    if len(parts) < 2:
        return parts[0] if parts else call.constant(0, call.dtype)
    dim %= len(call.shape)
    parts = [call.expand(x, replaced(call.shape, dim, shape_of(x)[dim])) for x in parts]
    shape = replaced(call.shape, dim, sum(shape_of(x)[dim] for x in parts))
    return call.add(graph.ConcatOp(parts, tensor(call.dtype, shape), dim=dim)).result


@lowers(aten.constant_pad_nd.default)
def constant_pad(call: Call, x: SSAValue, amounts: list[Size], value: Number) -> SSAValue:
    if not isinstance(value, int | float):
        raise Declined
    before = [*[0] * len(call.shape), *reversed(amounts[::2])][-len(call.shape) :]
    index = tuple(i - amount for i, amount in zip(identity(call.shape), before))
    return call.pad(x, index, call.shape, value)


@lowers(aten.slice_scatter.default)
def slice_scatter(
    call: Call, x: SSAValue, part: SSAValue, dim: int, start: Size | None, _: Size, step: Size
) -> SSAValue:
    dim, index = wrap_dim(dim, x), identity(call.shape)
    along = index[dim] - slice_start(start, call.shape[dim])
    bounds = [Bound(along, shape_of(part)[dim] * step), Bound(along % step, 1)]
    inside = call.add(core.WithinOp((), tensor(DType.i1, call.shape), bounds=bounds)).result
    spread = call.pad(
        call.cast(part, call.dtype), replaced(index, dim, along // step), call.shape, 0
    )
    return call.map("where", inside, spread, x, dtype=call.dtype)


@lowers(aten.select_scatter.default)
def select_scatter(call: Call, x: SSAValue, part: SSAValue, dim: int, position: Size) -> SSAValue:
    row = call.reshape(part, replaced(call.shape, wrap_dim(dim, x), 1))
    return slice_scatter(call, x, row, dim, position, position + 1, 1)


@lowers(aten.as_strided.default)
def as_strided(call: Call, x: SSAValue, _: object, strides: list[Size], start: Any) -> SSAValue:
    """Covers windows that stay inside a dense tensor. Others need the real memory."""
    example = call.node.args[0].meta["val"]  # pyright: ignore
    shape, given = shape_of(x), example.stride()
    if not all(isinstance(n, int) for n in (*shape, *given, example.storage_offset())):
        raise Declined
    order = tuple(sorted(range(len(shape)), key=lambda dim: -given[dim]))
    dense = indexing.dense_strides(shape, order)
    position = indexing.offset(identity(call.shape), tuple(strides))
    position += 0 if start is None else start - example.storage_offset()
    has_gaps = any(size != 1 and a != b for size, a, b in zip(shape, given, dense))
    if has_gaps or not expr.within(position, expr.product(shape)):
        raise Declined
    return call.view(x, indexing.unflatten(position, shape, order), call.shape)
