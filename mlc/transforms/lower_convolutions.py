"""Rewrites convolutions as matmuls and reductions on channels-last data."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import expr, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.expr import Size
from mlc.dialects.op import Op
from mlc.dialects.patches import Patches
from mlc.dialects.types import tensor, type_of
from mlc.targets import target_of
from mlc.transforms.rewriting import rewrite

_FEWEST_CHANNELS = 24
"""The main loop takes 64 channels of a tap at a time. With fewer than this, most would be zeros."""
_MOST_DEPTHWISE_TAPS = 128


@dataclass(frozen=True)
class LowerConvolutions(ModulePass):
    """Makes a depthwise convolution a reduction, and a dense one a matmul.

    The matmul wants its channels innermost, and fusion then has each producer write them so.
    Convolutions that fit neither form are left for `legalize`.
    """

    name = "lower-convolutions"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)

        def lowered(op: Op, build: Builder) -> SSAValue | None:
            if not isinstance(op, graph.ConvolutionOp) or len(op.stride) > 2:
                return None
            image, weight = (_channels_last(x, build) for x in op.operands)
            outputs, *window, channels = type_of(weight).shape
            if not all(isinstance(size, int) and size > 0 for size in (*window, channels)):
                return None
            steps = ((1, *op.stride), (0, *op.padding), (1, *op.dilation))
            patches = Patches(*(pair[-2:] for pair in (tuple(window), *steps)))  # pyright: ignore
            if op.groups > 1 and channels == 1 and patches.taps <= _MOST_DEPTHWISE_TAPS:
                result = _depthwise(image, weight, patches, build)
            elif target.has_kernel(op):
                result = _dense(image, weight, patches, build)
            else:
                return None
            batch, _, *spatial = op.type.shape
            result = build.reshape(result, (batch, *spatial, outputs))
            return build.permute(result, [0, len(spatial) + 1, *range(1, len(spatial) + 1)])

        rewrite(op, lowered)


def _channels_last(value: SSAValue, build: Builder) -> SSAValue:
    """With two spatial dimensions, the first of size 1 if there is only one."""
    first, channels, *spatial = type_of(value).shape
    planar = build.reshape(value, (first, channels, *(1, *spatial)[-2:]))
    return build.permute(planar, [0, 2, 3, 1])


def _windows(image: SSAValue, patches: Patches, build: Builder) -> SSAValue:
    """`[N, P, Q, R, S, C]`: what each tap of each position of the filter reads."""
    source = type_of(image).shape
    shape = (*patches.pixels(source), *patches.filter, source[3])
    n, p, q, r, s, c = indexing.identity(shape)
    return build.pad(image, (n, patches.source(0, p, r), patches.source(1, q, s), c), shape, 0)


def _depthwise(image: SSAValue, weight: SSAValue, patches: Patches, build: Builder) -> SSAValue:
    windows = _windows(image, patches, build)
    *outer, channels = type_of(windows).shape
    shape = (*outer, type_of(weight).shape[0])
    *_, r, s, output = index = indexing.identity(shape)
    values = build.view(windows, (*index[:-1], output // (shape[-1] // channels)), shape)
    terms = build.map("mul", values, build.view(weight, (output, r, s, 0), shape))
    return build.reduce("sum", terms, [3, 4], type_of(image).dtype)


def _dense(image: SSAValue, weight: SSAValue, patches: Patches, build: Builder) -> SSAValue:
    source, dtype = type_of(image).shape, type_of(image).dtype
    outputs, channels, rows = (
        type_of(weight).shape[0],
        type_of(weight).shape[3],
        patches.rows(source),
    )
    assert isinstance(channels, int)
    overlaps = patches.stride[1] < patches.filter[1] and patches.dilation[1] == 1
    if channels < _FEWEST_CHANNELS and overlaps and rows != 1 and outputs != 1:
        return _by_strips(image, weight, patches, build)
    is_pointwise = (patches.filter, patches.stride, patches.padding) == ((1, 1), (1, 1), (0, 0))
    if (
        is_pointwise
        or channels < _FEWEST_CHANNELS
        or rows == 1
        or outputs == 1
        or not _fits_copy_engine(patches)
    ):
        # Unless this is a plain view, fusion writes the windows out as a matrix.
        depth = patches.taps * channels
        left = build.reshape(_windows(image, patches, build), (rows, depth))
        return build.matmul(left, build.transpose(build.reshape(weight, (outputs, depth))), dtype)
    taps = build.permute(build.reshape(weight, (outputs, patches.taps, channels)), [1, 2, 0])
    product = graph.MatmulOp(
        [image, taps], tensor(dtype, (rows, outputs)), patches=patches._asdict()
    )
    return build.add(product).result


def _by_strips(image: SSAValue, weight: SSAValue, patches: Patches, build: Builder) -> SSAValue:
    """For few channels: the filter's rows become channels, and a window is then contiguous."""
    source, dtype = type_of(image).shape, type_of(image).dtype
    (height, width), (batch, down, across) = patches.filter, patches.pixels(source)
    tall = height * source[3]
    pixel = expr.round_up(tall, 16 // dtype.size)

    strips = (batch, down, (across - 1) * patches.stride[1] + width, tall)
    n, p, w, c = indexing.identity(strips)
    index = (n, patches.source(0, p, c // source[3]), w - patches.padding[1], c % source[3])
    packed = build.materialize(_widened(build.pad(image, index, strips, 0), pixel, build))
    windows = (batch, down, across, width * pixel)
    n, p, q, k = indexing.identity(windows)
    left = build.view(packed, (n, p, q * patches.stride[1] + k // pixel, k % pixel), windows)

    outputs = type_of(weight).shape[0]
    filters = build.reshape(build.permute(weight, [0, 2, 1, 3]), (outputs, width, tall))
    right = build.transpose(
        build.reshape(_widened(filters, pixel, build), (1, outputs, windows[3]))
    )
    single = Patches((1, 1), (1, 1), (0, 0), (1, 1))._asdict()
    product = graph.MatmulOp(
        [left, right], tensor(dtype, (patches.rows(source), outputs)), patches=single
    )
    return build.add(product).result


def _widened(value: SSAValue, size: Size, build: Builder) -> SSAValue:
    """With zeros at the end of its last dimension."""
    shape = (*type_of(value).shape[:-1], size)
    return build.pad(value, indexing.identity(shape), shape, 0)


def _fits_copy_engine(patches: Patches) -> bool:
    return (
        max(patches.stride) <= 8 and max(*patches.padding, patches.reach(0), patches.reach(1)) < 128
    )
