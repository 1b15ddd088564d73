"""Sorting and searching. The order is stable, and NaN is above everything."""

from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, identity
from mlc.dialects.types import DType, tensor, type_of
from mlc.importers.aten.call import (
    Call,
    Declined,
    Operand,
    aten,
    lowers,
    replaced,
    shape_of,
    wrap_dim,
)
from mlc.importers.aten.lookups import taken
from mlc.importers.aten.pointwise import common_type
from mlc.importers.aten.reductions import extreme, position_type

_SHORT_ROW = 128
_FREE_COMPARISONS = 1 << 24
"""Rows are sorted by comparing all pairs if they are short, or if there are few pairs in all."""


def ordinals(call: Call, x: SSAValue, nan: int = 1) -> SSAValue:
    """Integers in the order of `x`. NaN is above all numbers, or below with `nan` = -1."""
    dtype = type_of(x).dtype
    if not dtype.is_float:
        return x
    bits = call.map("bitcast", x, dtype=DType.i64 if dtype is DType.f64 else DType.i32)
    top = type_of(bits).dtype.extremes[1]
    size = call.map("bitwise_and", bits, top)
    signed = call.where(call.map("lt", bits, 0), call.map("neg", size), size)
    return call.where(call.map("eq", x, x), signed, nan * top)


def from_ordinals(call: Call, keys: SSAValue, dtype: DType) -> SSAValue:
    if not dtype.is_float:
        return keys
    size = call.map("bitcast", call.map("abs", keys), dtype=dtype.widened)
    return call.where(call.map("lt", keys, 0), call.map("neg", size), size)


def _by_counting(call: Call, keys: SSAValue, dim: int, wanted: Size, descending: bool) -> SSAValue:
    """An element's place is the number of those that go before it."""
    size = shape_of(keys)[dim]
    pairs = replaced(shape_of(keys), dim, size, size)
    whole = identity(pairs)
    own, other = (call.view(keys, replaced(whole, hidden), pairs) for hidden in (dim + 1, dim))
    tests = ("ge", "gt") if descending else ("le", "lt")
    is_earlier = call.within([Bound(whole[dim] - whole[dim + 1] - 1, size)], pairs)
    goes_before = call.where(is_earlier, *(call.map(test, other, own) for test in tests))
    places = call.reduce("sum", call.cast(goes_before, DType.i32), [dim + 1])

    pairs = replaced(shape_of(keys), dim, wanted, size)
    place, position = (call.cast(call.positions(pairs, d), DType.i32) for d in (dim, dim + 1))
    places = call.reshape(places, replaced(shape_of(keys), dim, 1, size))
    found = call.reduce("max", call.where(call.map("eq", places, place), position, 0), [dim + 1])
    return call.reshape(found, replaced(shape_of(keys), dim, wanted))


def _first(call: Call, x: SSAValue, dim: int, wanted: Size, descending: bool) -> list[SSAValue]:
    """The first `wanted` elements in order, and their positions."""
    shape, dim = shape_of(x), wrap_dim(dim, x)
    if not shape or 0 in shape:
        return [x if not shape else call.constant(0, call.dtype), call.constant(0, DType.i64)]
    size, keys = shape[dim], ordinals(call, x)
    if wanted == 1:
        positions = call.cast(call.positions(shape, dim), position_type(size))
        _, positions = extreme(call, "max" if descending else "min", keys, [dim], positions)
    elif isinstance(size, int) and (
        size <= _SHORT_ROW or call.hint(type_of(x).numel) * size <= _FREE_COMPARISONS
    ):
        positions = _by_counting(call, keys, dim, wanted, descending)
    else:
        types = [tensor(dtype, replaced(shape, dim, wanted)) for dtype in (call.dtype, DType.i64)]
        if wanted != size:
            return call.vendor(aten.topk.default, types, x, wanted, dim, descending)
        return call.vendor(aten.sort.stable, types, x, stable=True, dim=dim, descending=descending)
    return [taken(call, x, dim, positions), positions]


@lowers(aten.sort.default, aten.sort.stable)
def sort(call: Call, x: SSAValue, dim: int, descending: bool, **_: Any) -> list[SSAValue]:
    return _first(call, x, dim, (call.shape or (1,))[dim], descending)


@lowers(aten.topk.default)
def top(call: Call, x: SSAValue, k: Size, dim: int, largest: bool, _: bool) -> list[SSAValue]:
    return _first(call, x, dim, k, largest)


@lowers(aten.kthvalue.default)
def kth_value(call: Call, x: SSAValue, k: Size, dim: int, _: bool) -> list[SSAValue]:
    found = _first(call, x, dim, k, descending=False)
    if shape_of(x):
        dim = wrap_dim(dim, x)
        shape, lowest = (replaced(shape_of(x), dim, count) for count in (1, k))
        index = replaced(identity(shape), dim, k - 1)
        found = [call.view(call.expand(value, lowest), index, shape) for value in found]
    return [call.reshape(value, call.shape) for value in found]


@lowers(aten.median.dim)
def median(call: Call, x: SSAValue, dim: int, keepdim: bool) -> list[SSAValue]:
    """The lower of the two in the middle, or the first NaN."""
    if not shape_of(x):
        return [x, call.constant(0, DType.i64)]
    middle = kth_value(call, x, (shape_of(x)[dim] + 1) // 2, dim, keepdim)
    highest = [call.reshape(value, call.shape) for value in _first(call, x, dim, 1, True)]
    is_number = call.map("eq", highest[0], highest[0])
    return [
        call.where(is_number, a, call.cast(b, type_of(a).dtype)) for a, b in zip(middle, highest)
    ]


@lowers(aten.median.default)
def median_of_all(call: Call, x: SSAValue) -> SSAValue:
    if type_of(x).numel == 0:
        raise Declined
    return median(call, call.reshape(x, (type_of(x).numel,)), 0, False)[0]


@lowers(aten.searchsorted.Tensor, aten.searchsorted.Scalar)
def search(call: Call, table: SSAValue, x: Operand, right: bool, **options: Any) -> SSAValue:
    """A binary search, with a step for each bit of the result."""
    shape, size, dtype = call.shape or (1,), shape_of(table)[-1], common_type(call)
    if not isinstance(size, int):
        raise Declined
    x = call.expand(call.operand(x, dtype), shape)
    table = call.expand(table, (*shape[:-1], size))
    count = call.constant(0, DType.i64, shape)
    for bit in reversed(range(size.bit_length())):
        more = call.map("minimum", call.map("add", count, 1 << bit), size)
        last = call.map("sub", more, 1)
        if sorter := options.get("sorter"):
            last = taken(call, call.expand(sorter, shape_of(table)), len(shape) - 1, last)
        entry = call.cast(taken(call, table, len(shape) - 1, last), dtype)
        is_past = call.map("gt" if right or options.get("side") == "right" else "ge", entry, x)
        count = call.where(is_past, count, more)
    return call.reshape(count, call.shape)


@lowers(aten.bucketize.Tensor, aten.bucketize.Scalar)
def bucketize(call: Call, x: Operand, boundaries: SSAValue, **options: Any) -> SSAValue:
    return search(call, boundaries, x, **options)
