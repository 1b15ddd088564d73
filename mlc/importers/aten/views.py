"""Operators that only move elements: each becomes an index map."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import product
from typing import Any

from torch.fx.experimental.symbolic_shapes import statically_known_true
from xdsl.ir import SSAValue

from mlc.dialects import expr, graph, indexing
from mlc.dialects.expr import Expr, Size
from mlc.dialects.indexing import Index, Shape, identity
from mlc.dialects.types import tensor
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

_OPEN = (None, 2**63 - 1)
"""How PyTorch writes the end of `x[start:]`."""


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


def slice_start(size: Size, length: Size, start: Size | None, end: Size | None, step: Size) -> Size:
    """Needs no upper limit, because a slice that starts past the end is empty."""
    if isinstance(start, Expr) and not expr.non_negative(start) and end in _OPEN and step == 1:
        return size - length  # For `x[-n:]`, this spares every index the test of whether n is 0.
    return expr.maximum(wrap_position(start or 0, size), 0)


@lowers(aten.slice.Tensor)
def slice_(
    call: Call, x: SSAValue, dim: int, start: Size | None, end: Size | None, step: Size
) -> SSAValue:
    dim, index = wrap_dim(dim, x), identity(call.shape)
    first = slice_start(shape_of(x)[dim], call.shape[dim], start, end, step)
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


@lowers(aten.roll.default)
def roll(call: Call, x: SSAValue, shifts: list[Size], dims: list[int]) -> SSAValue:
    if not dims:
        x, dims = call.reshape(x, (expr.product(call.shape),)), [0]
    shape = shape_of(x)
    index = list(identity(shape))
    for shift, dim in zip(shifts, dims) if shape else ():
        size = shape[dim] or 1
        index[dim] = (index[dim] + -shift % size) % size
    return call.reshape(call.view(x, tuple(index), shape), call.shape)


def diagonal_index(x: SSAValue, shape: Shape, offset: Size, *dims: int) -> Index:
    *outer, along = identity(shape)
    starts = (expr.maximum(-offset, 0), expr.maximum(offset, 0))
    crossed = {wrap_dim(dim, x): along + start for dim, start in zip(dims, starts)}
    return tuple(crossed[d] if d in crossed else outer.pop(0) for d in range(len(shape_of(x))))


@lowers(aten.diagonal.default)
def diagonal(call: Call, x: SSAValue, *args: Any) -> SSAValue:
    return call.view(x, diagonal_index(x, call.shape, *args), call.shape)


@lowers(aten.unfold.default)
def unfold(call: Call, x: SSAValue, dim: int, _: Size, step: Size) -> SSAValue:
    dim, (*outer, inner) = wrap_dim(dim, x), identity(call.shape)
    index = tuple(i * step + inner if d == dim else i for d, i in enumerate(outer))
    return call.view(x, index, call.shape)


def triangle(sign: int, call: Call, x: SSAValue, offset: Size) -> SSAValue:
    row, column = identity(call.shape[-2:])
    margin = call.index(sign * (column - row - offset), call.shape[-2:])
    return call.where(call.map("ge", margin, 0), x, 0)


lowers(aten.triu.default)(partial(triangle, 1))
lowers(aten.tril.default)(partial(triangle, -1))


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
    return call.pad(x, unpadded(call.shape, amounts), call.shape, value)


def unpadded(shape: Shape, amounts: list[Size]) -> Index:
    before = [*[0] * len(shape), *reversed(amounts[::2])][-len(shape) :]
    return tuple(i - amount for i, amount in zip(identity(shape), before))


def folded_back(mode: str, padded: Shape, shape: Shape, amounts: list[Size]) -> Index:
    """The element that each position of a padding by `reflection` or `replication` repeats."""

    def fold(i: Size) -> Size:
        return expr.maximum(i, -i if mode == "reflection" else 0)

    pairs = zip(unpadded(padded, amounts), shape)
    return tuple(size - 1 - fold(size - 1 - fold(i)) for i, size in pairs)


def repeating_pad(mode: str, call: Call, x: SSAValue, amounts: list[Size]) -> SSAValue:
    return call.view(x, folded_back(mode, call.shape, shape_of(x), amounts), call.shape)


for _mode, _rank in product(("reflection", "replication"), (1, 2, 3)):
    lowers(*overloads(f"{_mode}_pad{_rank}d", "default"))(partial(repeating_pad, _mode))


def strided_index(call: Call, x: SSAValue, window: Shape, strides: list[Size], start: Any) -> Index:
    """Covers windows that stay inside a dense tensor. Others need the real memory."""
    example = call.node.args[0].meta["val"]  # pyright: ignore
    shape, given = shape_of(x), example.stride()
    if start is not None and not isinstance(example.storage_offset(), int):
        raise Declined
    hints = [step if isinstance(step, int) else step.node.hint for step in given]
    order = tuple(sorted(range(len(shape)), key=lambda dim: -hints[dim]))
    dense = (math.prod(example.size(d) for d in order[place + 1 :]) for place in range(len(order)))
    position = indexing.offset(identity(window), tuple(strides))
    position += 0 if start is None else start - example.storage_offset()
    is_dense = all(
        shape[d] == 1 or statically_known_true(given[d] == n) for d, n in zip(order, dense)
    )
    if not is_dense or not expr.within(position, expr.product(shape)):
        raise Declined
    return indexing.unflatten(position, shape, order)


@lowers(aten.as_strided.default)
def as_strided(call: Call, x: SSAValue, _: object, strides: list[Size], start: Any) -> SSAValue:
    return call.view(x, strided_index(call, x, call.shape, strides, start), call.shape)
