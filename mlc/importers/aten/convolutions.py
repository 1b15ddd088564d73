"""Convolutions, transposed ones, and the gradients of both."""

import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from mlc.dialects import expr, graph
from mlc.dialects.indexing import Bound, Shape, dense_strides, flatten, identity
from mlc.dialects.types import TensorType, tensor, type_of
from mlc.importers.aten.call import Call, Declined, aten, lowers, per_dimension, shape_of


class Steps(NamedTuple):
    stride: list[int]
    padding: list[int]
    dilation: list[int]
    groups: int


def _steps(x: SSAValue, weight: SSAValue, lists: Sequence[list[Any]], groups: Any) -> Steps:
    stride, padding, dilation = (per_dimension(values, len(shape_of(x)) - 2) for values in lists)
    is_static = all(isinstance(n, int) for n in (*stride, *padding, *dilation, groups))
    dtype = type_of(x).dtype
    if not (is_static and dtype.is_float and dtype is type_of(weight).dtype):
        raise Declined
    return Steps(stride, padding, dilation, groups)


def _plain(call: Call, x: SSAValue, weight: SSAValue, steps: Steps, shape: Shape) -> SSAValue:
    result = tensor(type_of(x).dtype, shape)
    if 0 in shape_of(weight):
        return call.expand(call.operand(0, result.dtype), shape)
    return call.add(graph.ConvolutionOp([x, weight], result, **steps._asdict())).result


def _transposed(call: Call, x: SSAValue, weight: SSAValue, steps: Steps, shape: Shape) -> SSAValue:
    """A convolution of stride 1 that has a channel for each phase of the result's stride.

    Unlike one over an input that is spread out with zeros, it wastes next to no products.
    """
    channels, outputs, *window = shape_of(weight)
    if any(map(expr.symbols, window)):
        raise Declined
    rank, groups, stride = len(window), steps.groups, tuple(steps.stride)
    # Where the stride is 1 the convolution dilates. Elsewhere, the filter gets the zeros.
    dilation = [d if s == 1 else 1 for s, d in zip(stride, steps.dilation)]
    gaps = [d // kept for d, kept in zip(steps.dilation, dilation)]
    taps = [((k - 1) * gap + s) // s for k, gap, s in zip(window, gaps, stride)]
    reach = [(count - 1) * d for count, d in zip(taps, dilation)]

    split = (groups, *stride, outputs, channels // groups, *taps)
    group, *phases, output, channel = identity(split)[:-rank]
    tap = identity(split)[-rank:]
    places = [r + s * (n - 1 - t) for r, s, n, t in zip(phases, stride, taps, tap)]
    index = (
        group * (channels // groups) + channel,
        output,
        *(i // g for i, g in zip(places, gaps)),
    )
    is_tap = call.within([Bound(i % gap, 1) for i, gap in zip(places, gaps)], split)
    filters = call.where(is_tap, call.pad(weight, index, split, 0), 0)
    width = expr.product(split[: rank + 2])
    filters = call.reshape(filters, (width, *split[rank + 2 :]))

    padding: list[Any] = []
    for size, wanted, s, p, r in zip(shape_of(x)[2:], shape[2:], stride, steps.padding, reach):
        beyond = (wanted - 1 + p) // s - (size - 1)
        beyond = beyond if isinstance(beyond, int) else r + 1
        padding.append(expr.maximum(expr.maximum(r - p // s, beyond), 0))
    sizes = (size + 2 * p - r for size, p, r in zip(shape_of(x)[2:], padding, reach))
    inner = Steps([1] * rank, padding, dilation, groups)
    phased = _plain(call, x, filters, inner, (shape_of(x)[0], width, *sizes))

    batch, output, *position = identity(shape)
    places = [i + p for i, p in zip(position, steps.padding)]
    phases = (i % s for i, s in zip(places, stride))
    channel = flatten((output // outputs, *phases, output % outputs), split[: rank + 2])
    pixel = (i // s + p - r for i, s, p, r in zip(places, stride, padding, reach))
    return call.view(phased, (batch, channel, *pixel), shape)


@lowers(aten.convolution.default)
def convolution(
    call: Call, x: SSAValue, weight: SSAValue, bias: SSAValue | None, *args: Any
) -> SSAValue:
    stride, padding, dilation, is_transposed, _, groups = args
    steps = _steps(x, weight, (stride, padding, dilation), groups)
    result = (_transposed if is_transposed else _plain)(call, x, weight, steps, call.shape)
    if bias is None:
        return result
    return call.map("add", result, call.reshape(bias, (call.shape[1], *[1] * len(call.shape[2:]))))


def _filter_gradient(
    call: Call, grad: SSAValue, image: SSAValue, steps: Steps, result: TensorType
) -> SSAValue:
    """The product of the gradient with the image's windows."""
    (outputs, channels, *window), (batch, _, *pixels) = result.shape, shape_of(grad)
    rank, groups, depth = len(window), steps.groups, batch * expr.product(pixels)
    shape = (groups, batch, *pixels, channels, *window)
    group, sample, *pixel, channel = identity(shape)[:-rank]
    along = zip(pixel, identity(shape)[-rank:], steps.stride, steps.padding, steps.dilation)
    places = (i * s + tap * d - p for i, tap, s, p, d in along)
    windows = call.pad(image, (sample, group * channels + channel, *places), shape, 0)
    by_channel = call.permute(grad, [1, 0, *range(2, rank + 2)])
    if outputs == groups and channels == 1 and call.hint(depth - batch * expr.product(window)) >= 0:
        # Sample by sample, so that neighbouring taps can share the loads of whole rows.
        factors = call.reshape(by_channel, (*shape[: rank + 3], *[1] * rank))
        sums = call.reduce("sum", call.map("mul", windows, factors), range(2, rank + 2))
        return call.reshape(call.reduce("sum", sums, [1], result.dtype), result.shape)
    right = call.reshape(windows, (groups, depth, channels * expr.product(window)))
    left = call.reshape(by_channel, (groups, outputs // groups, depth))
    return call.reshape(call.matmul(left, right, result.dtype), result.shape)


@lowers(aten.convolution_backward.default)
def convolution_backward(
    call: Call, grad: SSAValue, x: SSAValue, weight: SSAValue, bias_shape: Any, *args: Any
) -> list[SSAValue]:
    *settings, (_, wants_weight, _) = args
    stride, padding, dilation, is_transposed, output_padding, groups = settings
    steps = _steps(x, weight, (stride, padding, dilation), groups)
    shape, rank = shape_of(weight), len(steps.stride)
    if is_transposed:  # An output padding of a stride or more gives windows past the input's end.
        extras = (n // s for n, s in zip(per_dimension(output_padding, rank), steps.stride))
        reached = tuple(map(operator.add, shape_of(x), (0, 0, *extras)))
        whole = _plain(call, grad, weight, steps, reached)
        for_x = call.view(whole, identity(shape_of(x)), shape_of(x))
    else:
        for_x = _transposed(call, grad, weight, steps, shape_of(x))
    order = (0, *range(2, rank + 2), 1) if rank > 1 else None
    result = tensor(type_of(weight).dtype, shape, dense_strides(shape, order))
    overlaps = not all(expr.non_negative(s - k) for s, k in zip(steps.stride, shape[2:]))
    # Windows that overlap would be written out many times over, unless a reduction reads them.
    if wants_weight and overlaps and shape[0] != steps.groups:
        operands = (grad, x, weight, None, *settings, [False, True, False])
        (for_weight,) = call.vendor(aten.convolution_backward.default, [result], *operands)
    elif is_transposed:
        for_weight = _filter_gradient(call, x, grad, steps, result)
    else:
        for_weight = _filter_gradient(call, grad, x, steps, result)
    if shape_of(grad)[1] == 0:  # As it is without input channels, whatever the size of the bias.
        return call.present(for_x, for_weight, call.operand(0, result.dtype))
    for_bias = call.reduce("sum", grad, [0, *range(2, rank + 2)])
    return call.present(for_x, for_weight, call.reshape(for_bias, shape_of(grad)[1:2]))
