"""Softmax and the norms. Their statistics are fp32 or wider."""

from typing import Any

import torch
from xdsl.ir import SSAValue

from mlc.dialects.expr import Size
from mlc.importers.aten.call import Call, Number, aten, lowers, shape_of
from mlc.importers.aten.reductions import average, dims_of, moments


@lowers(aten._softmax.default)
def softmax(call: Call, x: SSAValue, dim: int, half_to_float: bool) -> SSAValue:
    if 0 in call.shape:  # Eager then accepts any dtype.
        return x
    dims = dims_of(x, dim)
    weights = call.map("exp", call.map("sub", x, call.reduce("max", x, dims)))
    return call.map("div", weights, call.reduce("sum", weights, dims))


@lowers(aten._softmax_backward_data.default)
def softmax_backward(call: Call, grad: SSAValue, y: SSAValue, dim: int, _: object) -> SSAValue:
    shared = call.reduce("sum", call.map("mul", grad, y), dims_of(y, dim))
    return call.map("mul", call.map("sub", grad, shared), y)


@lowers(aten._log_softmax_backward_data.default)
def log_softmax_backward(call: Call, grad: SSAValue, y: SSAValue, dim: int, _: object) -> SSAValue:
    total = call.reduce("sum", grad, dims_of(y, dim))
    return call.map("sub", grad, call.map("mul", call.map("exp", y), total))


def inverse_deviation(call: Call, variance: SSAValue, eps: Number) -> SSAValue:
    return call.map("rsqrt", call.map("add", variance, call.operand(eps, call.dtype.widened)))


def affine(call: Call, x: SSAValue, weight: SSAValue | None, bias: SSAValue | None) -> SSAValue:
    x = x if weight is None else call.map("mul", x, weight)
    return x if bias is None else call.map("add", x, bias)


@lowers(aten.native_layer_norm.default)
def layer_norm(
    call: Call, x: SSAValue, shape: list[Size], weight: Any, bias: Any, eps: Number
) -> list[SSAValue]:
    dims = dims_of(x, range(-len(shape), 0))
    mean, centred, variance = moments(call, x, dims)
    if not call.dtype.is_half:  # The sum's rounding would show where the mean dwarfs the spread.
        mean = call.map("add", mean, average(call, centred, dims))
        centred = call.map("sub", x, mean)
    rstd = inverse_deviation(call, variance, eps)
    return [affine(call, call.map("mul", centred, rstd), weight, bias), mean, rstd]


@lowers(aten.native_layer_norm_backward.default)
def layer_norm_backward(
    call: Call, grad: SSAValue, x: SSAValue, shape: list[Size], *args: Any
) -> list[SSAValue]:
    mean, rstd, weight, *_ = args
    outer = len(shape_of(x)) - len(shape)
    rows, dims = list(range(outer)), dims_of(x, range(-len(shape), 0))
    mean, rstd = (call.reshape(s, (*shape_of(x)[:outer], *[1] * len(shape))) for s in (mean, rstd))
    normal = call.map("mul", call.map("sub", x, mean), rstd)
    scaled = affine(call, grad, weight, None)
    along = call.map("mul", normal, average(call, call.map("mul", scaled, normal), dims))
    across = call.map("sub", call.map("sub", scaled, average(call, scaled, dims)), along)
    sums = (call.reduce("sum", terms, rows) for terms in (call.map("mul", grad, normal), grad))
    parameters = (call.reshape(total, shape_of(x)[outer:]) for total in sums)
    return call.present(call.map("mul", across, rstd), *parameters)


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
