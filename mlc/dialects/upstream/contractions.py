"""Finds the matmul or the convolution in a sum of products, whatever the order of its loops."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from mlc.dialects import expr, graph, indexing
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.literals import symbols_in
from mlc.dialects.patches import window_count
from mlc.dialects.types import DType, tensor, type_of
from mlc.dialects.upstream.scalars import Folder


class Access(NamedTuple):
    """An operand, and its element at the point `d0, d1, ...` of the loops."""

    value: SSAValue
    at: Index

    @property
    def loops(self) -> set[int]:
        return {int(name[1:]) for name in symbols_in(self.at)}

    def over(self, build: Folder, domain: Shape, groups: Sequence[Sequence[int]]) -> SSAValue:
        """The operand with a dimension for each group of loops."""
        order = [loop for group in groups for loop in group]
        shape = tuple(domain[loop] for loop in order)
        point = dict(zip(order, indexing.identity(shape)))
        index = indexing.compose(self.at, tuple(point.get(n, 0) for n in range(len(domain))))
        merged = tuple(expr.product(domain[loop] for loop in group) for group in groups)
        return build.reshape(build.view(self.value, index, shape), merged)


def contraction(
    build: Folder, a: Access, b: Access, domain: Shape, reduced: set[int], dtype: DType
) -> SSAValue | None:
    """The sum of `a*b` over the `reduced` loops, which keep size 1. `None` if it is no product."""
    if not (dtype.is_float and reduced <= a.loops & b.loops):
        return None
    if any(len(expr.symbols(position)) > 1 for position in b.at):
        a, b = b, a
    batch = sorted((a.loops & b.loops) - reduced)
    rows, columns = sorted(a.loops - b.loops), sorted(b.loops - a.loops)
    windows = [dim for dim, position in enumerate(a.at) if len(expr.symbols(position)) > 1]
    own = type_of(a.value).dtype
    if windows or own is not type_of(b.value).dtype or dtype is not own.widened:
        a, b = (Access(build.cast(x.value, dtype), x.at) for x in (a, b))
    if windows:
        found = _convolution(build, a, b, domain, windows, (batch, rows, columns, sorted(reduced)))
    else:
        outer, inner = [[loop] for loop in batch], sorted(reduced)
        left = a.over(build, domain, [*outer, rows, inner])
        product = build.matmul(left, b.over(build, domain, [*outer, inner, columns]), dtype)
        found = product, batch + rows + columns
    if found is None:
        return None
    product, order = found
    shape = tuple(size if loop in order else 1 for loop, size in enumerate(domain))
    product = build.reshape(product, tuple(domain[loop] for loop in order))
    return build.view(product, tuple(indexing.identity(shape)[loop] for loop in order), shape)


def _convolution(
    build: Folder,
    a: Access,
    b: Access,
    domain: Shape,
    windows: list[int],
    roles: Sequence[list[int]],
) -> tuple[SSAValue, list[int]] | None:
    """The result and its order of loops. The `windows` have `stride*pixel + dilation*tap`."""
    groups, rows, columns, reduced = roles
    steps: list[tuple[int, int, int, int]] = []
    for dim in windows:
        strides, start = indexing.as_strides(a.at[dim], domain) or ((), 1)
        match sorted((n in reduced, n, step) for n, step in enumerate(strides) if step != 0):
            case [(False, pixel, int(stride)), (True, tap, int(dilation))] if start == 0:
                steps.append((pixel, tap, stride, dilation))
            case _:
                return None
    pixels, taps, strides, dilations = map(list, zip(*steps))
    others = Access(a.value, tuple(i for dim, i in enumerate(a.at) if dim not in windows)).loops
    fixed = [domain[loop] for loop in groups]
    is_plain = len({*pixels, *taps} - others) == 2 * len(windows) and set(pixels) <= set(rows)
    if not is_plain or len(windows) > 3 or any(map(expr.symbols, fixed)):
        return None
    images, channels = sorted({*rows} - {*pixels}), sorted({*reduced} - {*taps})
    source, padding = _unpadded(a.value, windows)
    # The pixels' loops stand in for the image's own dimensions.
    whole, at = list(domain), list(a.at)
    for dim, pixel in zip(windows, pixels):
        whole[pixel], at[dim] = type_of(source).shape[dim], expr.symbol(f"d{pixel}")
    spatial = [[pixel] for pixel in pixels]
    image = Access(source, (*at,)).over(build, (*whole,), [images, groups + channels, *spatial])
    weight = b.over(build, domain, [groups + columns, channels, *([tap] for tap in taps)])
    sizes, window = [whole[pixel] for pixel in pixels], [domain[tap] for tap in taps]
    counts = map(window_count, sizes, window, strides, padding, dilations)
    leading = (type_of(image).shape[0], type_of(weight).shape[0])
    result = tensor(type_of(image).dtype, (*leading, *counts))
    settings = dict(stride=strides, padding=padding, dilation=dilations, groups=expr.product(fixed))
    product = build.add(graph.ConvolutionOp([image, weight], result, **settings)).result  # pyright: ignore
    wanted = (*leading, *(domain[pixel] for pixel in pixels))
    cropped = build.view(product, indexing.identity(wanted), wanted)
    return cropped, images + groups + columns + pixels


def _unpadded(image: SSAValue, windows: list[int]) -> tuple[SSAValue, list[int]]:
    """The image without the zeros that a convolution can add itself, and how many there are."""
    pad = image.owner
    if isinstance(pad, graph.PadOp) and pad.fill == 0:
        lows = [expr.plain(i) - at for i, at in zip(indexing.identity(pad.type.shape), pad.index)]
        sizes = zip(lows, type_of(pad.source).shape, pad.type.shape)
        is_even = all(isinstance(n, int) and n >= 0 and x + 2 * n == y for n, x, y in sizes)
        if is_even and all(dim in windows or low == 0 for dim, low in enumerate(lows)):
            return pad.source, [lows[dim] for dim in windows]  # pyright: ignore
    return image, [0] * len(windows)
