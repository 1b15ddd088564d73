"""Reductions."""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects import expr, indexing
from mlc.dialects.expr import Size
from mlc.dialects.types import DType, type_of
from mlc.importers.aten.call import (
    Call,
    Declined,
    Number,
    aten,
    lowers,
    overloads,
    shape_of,
    wrap_dim,
)

Dims = Sequence[int] | int | None


def dims_of(x: SSAValue, dims: Dims) -> list[int]:
    """No dimensions stands for all of them."""
    rank = len(shape_of(x))
    chosen = [dims] if isinstance(dims, int) else dims or range(rank)
    return sorted({wrap_dim(dim, x) for dim in chosen}) if rank else []


def count(x: SSAValue, dims: list[int]) -> Size:
    return expr.product(shape_of(x)[dim] for dim in dims)


def average(call: Call, x: SSAValue, dims: list[int], correction: Number = 0) -> SSAValue:
    dtype = type_of(x).dtype.widened
    divisor = call.operand(count(x, dims), dtype)
    if correction != 0:
        divisor = call.map("maximum", call.map("sub", divisor, call.operand(correction, dtype)), 0)
    return call.map("div", call.reduce("sum", x, dims), divisor)


def moments(
    call: Call, x: SSAValue, dims: list[int], correction: Number = 0
) -> tuple[SSAValue, SSAValue, SSAValue]:
    """The mean, `x` less the mean, and the variance. Two passes, so a large mean is harmless."""
    mean = average(call, x, dims)
    centred = call.map("sub", x, mean)
    return mean, centred, average(call, call.map("mul", centred, centred), dims, correction)


def accumulated(kind: str, call: Call, x: SSAValue) -> SSAValue:
    """In the type to combine it in. Factors near 1 round alike, so their errors would add up."""
    x = call.cast(x, call.dtype)
    return call.cast(x, DType.f64) if kind == "prod" and call.dtype is DType.f32 else x


def reduce(kind: str, call: Call, x: SSAValue, dims: Dims = None, *_: Any, **__: Any) -> SSAValue:
    return call.reshape(call.reduce(kind, accumulated(kind, call, x), dims_of(x, dims)), call.shape)


def test(kind: str, call: Call, x: SSAValue, dims: Dims = None, keepdim: bool = False) -> SSAValue:
    chosen = [] if dims == [] else dims_of(x, dims)
    return call.reshape(call.reduce(kind, call.cast(x, DType.i1), chosen), call.shape)


lowers(aten.sum.default, aten.sum.dim_IntList)(partial(reduce, "sum"))
lowers(aten.prod.default, aten.prod.dim_int)(partial(reduce, "prod"))
lowers(aten.amax.default, aten.max.default)(partial(reduce, "max"))
lowers(aten.amin.default, aten.min.default)(partial(reduce, "min"))
lowers(*overloads("any", "default dim dims"))(partial(test, "max"))
lowers(*overloads("all", "default dim dims"))(partial(test, "min"))


@lowers(aten.mean.default, aten.mean.dim)
def mean(call: Call, x: SSAValue, dims: Dims = None, *_: Any, dtype: object) -> SSAValue:
    return call.reshape(average(call, call.cast(x, call.dtype), dims_of(x, dims)), call.shape)


@lowers(aten.var.correction)
def var(call: Call, x: SSAValue, dims: Dims, correction: Number | None, keepdim: bool) -> SSAValue:
    variance = moments(call, x, dims_of(x, dims), 1 if correction is None else correction)[2]
    return call.reshape(variance, call.shape)


@lowers(aten.std.correction)
def std(call: Call, x: SSAValue, dims: Dims, **options: Any) -> SSAValue:
    return call.map("sqrt", var(call, x, dims, **options))


@lowers(aten.var_mean.correction)
def var_mean(call: Call, x: SSAValue, dims: Dims, **options: Any) -> list[SSAValue]:
    return [var(call, x, dims, **options), mean(call, x, dims, dtype=None)]


def norm(call: Call, x: SSAValue, order: Number, dims: list[int]) -> SSAValue:
    if not isinstance(order, int | float):
        raise Declined
    if order == 2:
        return call.map("sqrt", call.reduce("sum", call.map("mul", x, x), dims))
    if order == 0:
        return call.reduce("sum", call.cast(call.map("ne", x, 0), call.dtype), dims)
    sizes = call.map("abs", x)
    if order == 1 or math.isinf(order):
        return call.reduce({1: "sum", math.inf: "max", -math.inf: "min"}[order], sizes, dims)
    return call.map("pow", call.reduce("sum", call.map("pow", sizes, order), dims), 1 / order)


@lowers(aten.linalg_vector_norm.default)
def vector_norm(call: Call, x: SSAValue, order: Number, dims: Dims, *_: Any, **__: Any) -> SSAValue:
    return call.reshape(norm(call, call.cast(x, call.dtype), order, dims_of(x, dims)), call.shape)


@lowers(aten._cdist_forward.default)
def distances(call: Call, a: SSAValue, b: SSAValue, order: Number, mode: object) -> SSAValue:
    a = call.reshape(a, (*shape_of(a)[:-1], 1, shape_of(a)[-1]))
    b = call.reshape(b, (*shape_of(b)[:-2], 1, *shape_of(b)[-2:]))
    gaps = call.map("sub", a, b)
    return call.reshape(norm(call, gaps, order, dims_of(gaps, -1)), call.shape)


def extreme(
    call: Call, kind: str, x: SSAValue, dims: list[int], positions: SSAValue
) -> tuple[SSAValue, SSAValue]:
    """The `max` or the `min`, and the lowest of the positions that hold it. NaN beats all."""
    best = call.reduce(kind, x, dims)
    is_best = call.map("bitwise_or", call.map("eq", x, best), call.map("ne", x, x))
    candidates = call.where(is_best, positions, type_of(positions).dtype.extremes[1])
    return best, call.reduce("min", candidates, dims)


def position_type(count: Size) -> DType:
    return DType.i32 if isinstance(count, int) and count < 2**31 else DType.i64


def with_position(kind: str, call: Call, x: SSAValue, dim: int | None, _: bool) -> list[SSAValue]:
    dims, shape = dims_of(x, dim), shape_of(x)
    reduced = tuple(size if dim in dims else 1 for dim, size in enumerate(shape))
    positions = call.index(indexing.flatten(indexing.identity(reduced), reduced), reduced)
    found = extreme(call, kind, x, dims, call.cast(positions, position_type(count(x, dims))))
    return [call.reshape(value, call.shape) for value in found[-len(call.types) :]]


lowers(aten.max.dim, aten.argmax.default)(partial(with_position, "max"))
lowers(aten.min.dim, aten.argmin.default)(partial(with_position, "min"))
