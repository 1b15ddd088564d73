"""Running totals, as reductions: within short pieces of a row, and then over the pieces."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from mlc.dialects import expr, scalar
from mlc.dialects.indexing import Bound, identity
from mlc.dialects.types import type_of
from mlc.importers.aten.call import Call, aten, lowers, replaced, shape_of, wrap_dim
from mlc.importers.aten.reductions import position_type

_PIECE = 16
"""This many terms for each element take about as long as its load and its store."""
_COLUMN_PIECE = 4
_FREE_TERMS = 1 << 23
"""This many in all take less time than another launch."""
_UNKNOWN_LENGTH = 4096


class _Monoid(NamedTuple):
    neutral: float
    total: Callable[[SSAValue, list[int]], SSAValue]
    combine: Callable[[SSAValue, SSAValue], SSAValue]


def _directly(call: Call, x: SSAValue, dim: int, monoid: _Monoid) -> SSAValue:
    size = shape_of(x)[dim]
    shape = replaced(shape_of(x), dim, size, size)
    whole = identity(shape)
    terms = call.view(x, replaced(whole, dim), shape)
    is_earlier = call.within([Bound(whole[dim] - whole[dim + 1], size)], shape)
    totals = monoid.total(call.where(is_earlier, terms, monoid.neutral), [dim + 1])
    return call.reshape(totals, shape_of(x))


def _scanned(call: Call, x: SSAValue, dim: int, monoid: _Monoid, length: int) -> SSAValue:
    """Any size gives the right result. The work is linear up to about `length`."""
    shape = shape_of(x)
    rows = call.hint(expr.product(replaced(shape, dim)))
    # Down a column, different blocks take the elements of a piece, and each loads all its terms.
    piece = _PIECE if call.hint(expr.product(shape[dim + 1 :])) < 256 else _COLUMN_PIECE
    if length <= 2 * piece or rows * length**2 <= _FREE_TERMS:
        return _directly(call, x, dim, monoid)
    pieced = replaced(shape, dim, expr.ceil_div(shape[dim], piece), piece)
    whole = identity(pieced)
    index = (*whole[:dim], whole[dim] * piece + whole[dim + 1], *whole[dim + 2 :])
    pieces = call.pad(x, index, pieced, monoid.neutral)
    totals = _scanned(call, monoid.total(pieces, [dim + 1]), dim, monoid, -(-length // piece))
    previous = (*whole[:dim], whole[dim] - 1, 0, *whole[dim + 2 :])
    before = call.pad(totals, previous, pieced, monoid.neutral)
    result = monoid.combine(before, _directly(call, pieces, dim + 1, monoid))
    whole = identity(shape)
    return call.view(result, replaced(whole, dim, whole[dim] // piece, whole[dim] % piece), shape)


def _scan(call: Call, x: SSAValue, dim: int, monoid: _Monoid) -> SSAValue:
    if not shape_of(x):
        return x
    size = shape_of(x)[dim]
    length = size if isinstance(size, int) else max(call.hint(size), _UNKNOWN_LENGTH)
    return _scanned(call, x, wrap_dim(dim, x), monoid, length)


def running(kind: str, call: Call, x: SSAValue, dim: int) -> SSAValue:
    return call.scan(kind, x, wrap_dim(dim, x)) if shape_of(x) else x


def cumulative(kind: str, call: Call, x: SSAValue, dim: int, dtype: Any) -> SSAValue:
    return running(kind, call, call.cast(x, call.dtype), dim)


def cumulative_extreme(kind: str, call: Call, x: SSAValue, dim: int) -> list[SSAValue]:
    """The position is that of the last tie, or of the last NaN."""
    best, shape = running(kind, call, x, dim), call.shape or (1,)
    is_best = call.map("bitwise_or", call.map("eq", x, best), call.map("ne", x, x))
    positions = call.cast(call.positions(shape, wrap_dim(dim, x)), position_type(shape[dim]))
    last = running("max", call, call.where(is_best, positions, 0), dim)
    return [best, call.reshape(last, call.shape)]


lowers(aten.cumsum.default)(partial(cumulative, "sum"))
lowers(aten.cumprod.default)(partial(cumulative, "prod"))
lowers(aten.cummax.default)(partial(cumulative_extreme, "max"))
lowers(aten.cummin.default)(partial(cumulative_extreme, "min"))


@lowers(aten.logcumsumexp.default)
def logcumsumexp(call: Call, x: SSAValue, dim: int) -> SSAValue:
    def finite(top: SSAValue) -> SSAValue:
        return call.where(call.map("lt", call.map("abs", top), math.inf), top, 0)

    def power(x: SSAValue, shift: SSAValue) -> SSAValue:
        return call.map("exp", call.map("sub", x, shift))

    def total(terms: SSAValue, dims: list[int]) -> SSAValue:
        shift = finite(call.reduce("max", terms, dims))
        return call.map(
            "add", call.map("log", call.reduce("sum", power(terms, shift), dims)), shift
        )

    def combine(a: SSAValue, b: SSAValue) -> SSAValue:
        top = call.map("maximum", a, b)
        return call.map(
            "add", top, call.map("log1p", power(call.map("minimum", a, b), finite(top)))
        )

    return _scan(call, x, dim, _Monoid(-math.inf, total, combine))
