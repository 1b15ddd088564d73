"""Rewrites convolutions as matmuls and reductions on channels-last data."""

from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.expr import Size
from mlc.dialects.op import Op
from mlc.dialects.patches import Patches
from mlc.dialects.types import DType, tensor, type_of
from mlc.targets import SECONDS_PER_VENDOR_CALL, Target, target_of
from mlc.transforms.fusion.costs import SECONDS_PER_LAUNCH
from mlc.transforms.layouts import likely_steps
from mlc.transforms.rewriting import rewrite, through_views

_FEWEST_CHANNELS = 24
"""The main loop takes 64 channels of a tap at a time. With fewer than this, most would be zeros."""
_MOST_DEPTHWISE_TAPS = 128
_BYTES_PER_SECOND = 2.5e12
_TERMS_PER_SECOND = 3e12
"""Of a reduction that loads both factors of each term one by one."""
_SECTOR_BYTES = 32

Lowering = Callable[[SSAValue, SSAValue, Patches, Builder, core.Sizes], SSAValue]
"""Takes an image `[N, H, W, C]` and filters `[O, R, S, C]`, and gives each pixel's outputs."""


@dataclass(frozen=True)
class LowerConvolutions(ModulePass):
    """Makes a depthwise convolution a reduction, and any other a matmul, if need be batched.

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
            # A convolution along one dimension has an image of one row.
            settings = (tuple(window), (1, *op.stride), (0, *op.padding), (1, *op.dilation))
            patches = Patches._make(setting[-2:] for setting in settings)
            if (lowering := _choose(op, image, patches, target)) is None:
                return None
            if _needs_filter_copy(weight, patches, lowering):
                weight = build.materialize(weight)
            batch, _, *spatial = op.type.shape
            result = lowering(image, weight, patches, build, target.sizes)
            result = build.reshape(result, (batch, *spatial, outputs))
            return build.permute(result, [0, len(spatial) + 1, *range(1, len(spatial) + 1)])

        rewrite(op, lowered)


def _choose(
    op: graph.ConvolutionOp, image: SSAValue, patches: Patches, target: Target
) -> Lowering | None:
    outputs, channels = type_of(op.operands[1]).shape[:2]
    assert isinstance(channels, int)
    if op.groups > 1 and channels == 1 and patches.taps <= _MOST_DEPTHWISE_TAPS:
        return _as_reduction
    if not target.has_kernel(op):
        return None
    if op.groups > 1:
        return _choose_for_groups(op, patches, target.sizes)
    if patches.rows(type_of(image).shape) == 1 or outputs == 1 or _is_pointwise(patches):
        return _as_matrix
    if channels < _FEWEST_CHANNELS:
        return _as_strips if _overlaps(patches) else _as_matrix
    return _as_patches if _fits_copy_engine(patches) else _as_matrix


def _choose_for_groups(
    op: graph.ConvolutionOp, patches: Patches, sizes: core.Sizes
) -> Lowering | None:
    """The faster way to run a grouped convolution, or None if the vendor's should beat both."""
    image, weight = map(type_of, op.operands)
    size, outputs = op.type.dtype.size, sizes.hint(op.type.numel)
    pixels = sizes.hint(expr.product((op.type.shape[0], *op.type.shape[2:])))
    columns = max(sizes.hint(op.type.shape[1]) // op.groups, 1)
    # The time of one pass over the image, over the result, and over the copy of the windows.
    read, write = (n * size / _BYTES_PER_SECOND for n in (sizes.hint(image.numel), outputs))
    taps = patches.filter[0] * patches.stride[1] if _overlaps(patches) else patches.taps
    copy = pixels * taps * sizes.hint(image.shape[1]) * size / _BYTES_PER_SECOND
    copying = 0 if _is_pointwise(patches) else 2 * copy + SECONDS_PER_LAUNCH
    terms = outputs * patches.taps * sizes.hint(weight.shape[1])
    # A group with few outputs fills only a part of each sector that it writes.
    waste = max(_SECTOR_BYTES / (columns * size), 1)
    seconds: dict[Lowering | None, float] = {
        _as_reduction: read + write + terms / _TERMS_PER_SECOND,
        _as_batch: read + copying + waste * write,
        # At half the rate of a copy, and with one more pass for the epilogue.
        None: SECONDS_PER_VENDOR_CALL + 2 * (read + write) + 2 * write,
    }
    return min(seconds, key=seconds.__getitem__)


def _needs_filter_copy(weight: SSAValue, patches: Patches, lowering: Lowering) -> bool:
    """Whether a matmul is better off with a copy of the filters that has the channels innermost."""
    if lowering is _as_reduction or patches.taps == 1 or _has_contiguous_rows(weight):
        return False
    if type_of(weight).dtype is DType.f32:  # Its main loop has narrow tiles only for such filters.
        return True
    # The copy that this matmul needs in any case then reads and writes each filter in one piece.
    return lowering is _as_patches and type_of(weight).shape[3] % 8 == 0


def _has_contiguous_rows(value: SSAValue) -> bool:
    source, index = through_views(value)
    address = indexing.offset(index, type_of(source).strides)
    strided = indexing.as_strides(address, type_of(value).shape)
    return strided is not None and strided[0][-1] == 1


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


def _as_reduction(
    image: SSAValue, weight: SSAValue, patches: Patches, build: Builder, sizes: core.Sizes
) -> SSAValue:
    windows = _windows(image, patches, build)
    *outer, all_channels = type_of(windows).shape
    outputs, *_, channels = type_of(weight).shape
    shape = (*outer, channels, outputs)
    *pixel, r, s, c, output = indexing.identity(shape)
    group = output // (outputs // (all_channels // channels))
    values = build.view(windows, (*pixel, r, s, group * channels + c), shape)
    by_tap = build.permute(weight, [1, 2, 3, 0])
    if likely_steps(image, sizes)[2] != 1:
        # Neighbouring threads have neighbouring channels, so their weights must be neighbours too.
        by_tap = build.materialize(by_tap)
    terms = build.map("mul", values, build.view(by_tap, (r, s, c, output), shape))
    return build.reduce("sum", terms, [3, 4, 5], type_of(image).dtype)


def _as_batch(
    image: SSAValue, weight: SSAValue, patches: Patches, build: Builder, sizes: core.Sizes
) -> SSAValue:
    """A matmul for each group. Joining groups by zero weights would spread infinities."""
    source, dtype = type_of(image).shape, type_of(image).dtype
    outputs, *_, channels = type_of(weight).shape
    groups, (batch, down, across) = source[3] // channels, patches.pixels(source)
    apart = build.permute(build.reshape(image, (*source[:3], groups, channels)), [3, 0, 1, 2, 4])
    images = build.reshape(apart, (groups * batch, *source[1:3], channels))
    if _overlaps(patches):
        # Strips have gaps between them, so only one of these two can be the matmul's rows.
        left, right = _strips(images, weight, patches, build)
        right = build.materialize(right)  # Before it is broadcast.
        depth, rows = type_of(right).shape[1], (batch * down, across)
    else:
        left, right = _windows(images, patches, build), weight
        depth, rows = patches.taps * channels, (1, batch * down * across)
    order = [0, 1, 2, 3] if sizes.hint(rows[1]) >= sizes.hint(rows[0]) else [0, 2, 1, 3]
    left = build.permute(build.reshape(left, (groups, *rows, depth)), order)
    right = build.transpose(build.reshape(right, (groups, 1, outputs // groups, depth)))
    right = build.expand(right, (*type_of(left).shape[:2], depth, outputs // groups))
    return build.permute(build.matmul(left, right, dtype), [*order[1:3], 0, 3])


def _as_patches(
    image: SSAValue, weight: SSAValue, patches: Patches, build: Builder, sizes: core.Sizes
) -> SSAValue:
    """The main loop reads the windows from the image itself."""
    outputs, _, _, channels = type_of(weight).shape
    taps = build.permute(build.reshape(weight, (outputs, patches.taps, channels)), [1, 2, 0])
    return _patch_matmul(image, taps, patches, build)


def _as_strips(
    image: SSAValue, weight: SSAValue, patches: Patches, build: Builder, sizes: core.Sizes
) -> SSAValue:
    left, filters = _strips(image, weight, patches, build)
    right = build.transpose(build.reshape(filters, (1, *type_of(filters).shape)))
    return _patch_matmul(left, right, Patches((1, 1), (1, 1), (0, 0), (1, 1)), build)


def _as_matrix(
    image: SSAValue, weight: SSAValue, patches: Patches, build: Builder, sizes: core.Sizes
) -> SSAValue:
    """Unless the windows are a plain view, fusion writes them out as a matrix."""
    source, (outputs, *_, channels) = type_of(image), type_of(weight).shape
    depth = patches.taps * channels
    left = build.reshape(_windows(image, patches, build), (patches.rows(source.shape), depth))
    right = build.transpose(build.reshape(weight, (outputs, depth)))
    return build.matmul(left, right, source.dtype)


def _patch_matmul(image: SSAValue, taps: SSAValue, patches: Patches, build: Builder) -> SSAValue:
    source = type_of(image)
    result = tensor(source.dtype, (patches.rows(source.shape), type_of(taps).shape[2]))
    return build.add(graph.MatmulOp([image, taps], result, patches=patches._asdict())).result


def _strips(
    image: SSAValue, weight: SSAValue, patches: Patches, build: Builder
) -> tuple[SSAValue, SSAValue]:
    """The windows `[N, P, Q, K]` and the filters `[O, K]`, from a copy of the image in strips.

    There the filter's rows have become channels, so a window is contiguous and overlaps the next.
    """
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
    return left, build.reshape(_widened(filters, pixel, build), (outputs, windows[3]))


def _widened(value: SSAValue, size: Size, build: Builder) -> SSAValue:
    """With zeros at the end of its last dimension."""
    shape = (*type_of(value).shape[:-1], size)
    return build.pad(value, indexing.identity(shape), shape, 0)


def _is_pointwise(patches: Patches) -> bool:
    return (patches.filter, patches.stride, patches.padding) == ((1, 1), (1, 1), (0, 0))


def _overlaps(patches: Patches) -> bool:
    return patches.stride[1] < patches.filter[1] and patches.dilation[1] == 1


def _fits_copy_engine(patches: Patches) -> bool:
    farthest = max(*patches.padding, patches.reach(0), patches.reach(1))
    return max(patches.stride) <= 8 and farthest < 128
