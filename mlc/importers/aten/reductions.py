"""Reductions, and the norms and pools that are built from them."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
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


def reduce(kind: str, call: Call, x: SSAValue, dims: Dims = None, *_: Any, **__: Any) -> SSAValue:
    return call.reshape(call.reduce(kind, call.cast(x, call.dtype), dims_of(x, dims)), call.shape)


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


@lowers(aten.linalg_vector_norm.default)
def vector_norm(call: Call, x: SSAValue, order: Number, dims: Dims, *_: Any, **__: Any) -> SSAValue:
    if order not in (1, 2):
        raise Declined
    x = call.cast(x, call.dtype)
    terms = call.map("abs", x) if order == 1 else call.map("mul", x, x)
    total = call.reshape(call.reduce("sum", terms, dims_of(x, dims)), call.shape)
    return total if order == 1 else call.map("sqrt", total)


def softmax(logarithm: bool, call: Call, x: SSAValue, dim: int, half_to_float: bool) -> SSAValue:
    dims = dims_of(x, dim)
    shifted = call.map("sub", x, call.reduce("max", x, dims))
    weights = call.map("exp", shifted)
    total = call.reduce("sum", weights, dims)
    if logarithm:
        return call.map("sub", shifted, call.map("log", total))
    return call.map("div", weights, total)


lowers(aten._softmax.default)(partial(softmax, False))
lowers(aten._log_softmax.default)(partial(softmax, True))


def inverse_deviation(call: Call, variance: SSAValue, eps: Number) -> SSAValue:
    return call.map("rsqrt", call.map("add", variance, call.operand(eps, call.dtype.widened)))


def affine(call: Call, x: SSAValue, weight: SSAValue | None, bias: SSAValue | None) -> SSAValue:
    x = x if weight is None else call.map("mul", x, weight)
    return x if bias is None else call.map("add", x, bias)


@lowers(aten.native_layer_norm.default)
def layer_norm(
    call: Call, x: SSAValue, shape: list[Size], weight: Any, bias: Any, eps: Number
) -> list[SSAValue]:
    mean, centred, variance = moments(call, x, dims_of(x, range(-len(shape), 0)))
    rstd = inverse_deviation(call, variance, eps)
    return [affine(call, call.map("mul", centred, rstd), weight, bias), mean, rstd]


@lowers(aten._fused_rms_norm.default)
def rms_norm(call: Call, x: SSAValue, shape: list[Size], weight: Any, eps: Any) -> list[SSAValue]:
    if eps is None:
        eps = torch.finfo(getattr(torch, call.dtype.widened.torch_name)).eps
    square = average(call, call.map("mul", x, x), dims_of(x, range(-len(shape), 0)))
    rstd = inverse_deviation(call, square, eps)
    return [affine(call, call.map("mul", x, rstd), weight, None), rstd]


@lowers(aten._native_batch_norm_legit_no_training.default)
def batch_norm(call: Call, x: SSAValue, *args: Any) -> list[SSAValue]:
    *statistics, _, eps = args
    channels = (call.shape[1], *[1] * (len(call.shape) - 2))
    weight, bias, mean, variance = (s and call.reshape(s, channels) for s in statistics)
    rstd = inverse_deviation(call, variance, eps)
    y = affine(call, call.map("sub", x, mean), affine(call, rstd, weight, None), bias)
    # The saved statistics are empty on the CPU.
    saved = zip((mean, rstd), call.types[1:])
    return [
        y,
        *(call.reshape(s, t.shape) if t.numel else call.constant(0, t.dtype) for s, t in saved),
    ]


@lowers(aten.max_pool2d_with_indices.default)
def max_pool(call: Call, x: SSAValue, window: list[int], *args: Any) -> list[SSAValue]:
    if any(user.args[1] == 1 and user.users for user in call.node.users):
        raise Declined  # The positions of the maxima are wanted.
    window, stride, padding, dilation = (
        (list(pair or window) * 2)[:2] for pair in (window, *args[:3])
    )
    shape = (*call.shape, *window)
    *outer, row, column, down, across = indexing.identity(shape)
    steps = zip((row, column), (down, across), stride, padding, dilation)
    index = (*outer, *(i * s + w * d - p for i, w, s, p, d in steps))
    windows = call.pad(x, index, shape, call.dtype.extremes[0])
    pooled = call.reduce("max", windows, [len(shape) - 2, len(shape) - 1])
    return [call.reshape(pooled, call.shape), call.constant(0, DType.i64)]
