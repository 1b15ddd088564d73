"""Pooling in any number of dimensions. A gradient gathers from the windows, so needs no atomics."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects import expr, indexing
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, Index, Shape, identity
from mlc.dialects.types import type_of
from mlc.importers.aten.call import Call, aten, lowers, per_dimension, shape_of
from mlc.importers.aten.pointwise import divide
from mlc.importers.aten.reductions import extreme, position_type


@dataclass(frozen=True)
class Sliding:
    """Windows of one length, along a dimension of `size`."""

    size: Size
    taps: Size
    stride: Size
    padding: Size
    dilation: Size = 1
    counts_padding: bool = True

    def start(self, window: Size) -> Size:
        return window * self.stride - self.padding

    def length(self, window: Size) -> Size:
        return self.taps

    def counted(self, window: Size) -> Size:
        """What an average divides by."""
        margin, start = self.padding * self.counts_padding, self.start(window)
        return expr.minimum(start + self.taps, self.size + margin) - expr.maximum(start, -margin)

    @property
    def overlap(self) -> Size:
        """How many windows can reach over one position."""
        return expr.ceil_div((self.taps - 1) * self.dilation + 1, self.stride)

    def last_window(self, position: Size) -> Size:
        return (position + self.padding) // self.stride


@dataclass(frozen=True)
class Adaptive:
    """`count` windows that cover a dimension of `size`."""

    size: Size
    count: Size
    dilation = 1

    @property
    def taps(self) -> Size:
        return expr.ceil_div(self.size, self.count) + (self.size % self.count != 0)

    def start(self, window: Size) -> Size:
        return window * self.size // self.count

    def length(self, window: Size) -> Size:
        return expr.ceil_div((window + 1) * self.size, self.count) - self.start(window)

    counted = length

    @property
    def overlap(self) -> Size:
        return 1 if self.size % self.count == 0 else expr.ceil_div(self.count, self.size) + 1

    def last_window(self, position: Size) -> Size:
        return ((position + 1) * self.count - 1) // self.size


Axes = Sequence[Sliding | Adaptive]


def _sliding(rank: int, x: SSAValue, window: list[Size], *steps: Any, **options: bool) -> Axes:
    lists = (per_dimension(values or window, rank) for values in (window, *steps))
    return [Sliding(*values, **options) for values in zip(shape_of(x)[-rank:], *lists)]


def _adaptive(rank: int, x: SSAValue, pooled: Shape) -> Axes:
    return [Adaptive(n, count or 1) for n, count in zip(shape_of(x)[-rank:], pooled[-rank:])]


def _inner(value: SSAValue, axes: Axes) -> list[int]:
    rank = len(shape_of(value))
    return list(range(rank - len(axes), rank))


def _limited(call: Call, x: SSAValue, taps: Index, lengths: Shape, fill: float) -> SSAValue:
    """Leaves out the taps that lie past the end of their window."""
    for tap, length in zip(taps, lengths):
        if not expr.non_negative(margin := length - 1 - tap):
            x = call.where(call.map("ge", call.index(margin, shape_of(x)), 0), x, fill)
    return x


def _windows(call: Call, x: SSAValue, axes: Axes, fill: float) -> tuple[SSAValue, Index]:
    """The result's dimensions followed by those of a window, and where in `x` each element is."""
    shape, rank = (*call.shape, *(axis.taps for axis in axes)), len(axes)
    whole = identity(shape)
    windows, taps = whole[-2 * rank : -rank], whole[-rank:]
    places = tuple(a.start(w) + tap * a.dilation for a, w, tap in zip(axes, windows, taps))
    values = call.pad(x, (*whole[: -2 * rank], *places), shape, fill)
    lengths = tuple(axis.length(window) for axis, window in zip(axes, windows))
    return _limited(call, values, taps, lengths, fill), places


def _maximum(call: Call, x: SSAValue, axes: Axes) -> list[SSAValue]:
    values, places = _windows(call, x, axes, call.dtype.extremes[0])
    shape, sizes = shape_of(values), tuple(axis.size for axis in axes)
    dtype = position_type(expr.product(sizes))
    positions = call.cast(call.index(indexing.flatten(places, sizes), shape), dtype)
    if call.dtype.is_float:  # Eager takes the last of several NaN.
        is_number = call.map("eq", values, values)
        positions = call.where(is_number, positions, call.map("neg", positions))
    inside = call.within(list(map(Bound, places, sizes)), shape)
    positions = call.where(inside, positions, dtype.extremes[1])
    best, position = extreme(call, "max", values, _inner(values, axes), positions)
    return [call.reshape(value, call.shape) for value in (best, call.map("abs", position))]


def _divided(call: Call, x: SSAValue, axes: Axes, divisor: Size | None) -> SSAValue:
    pooled = shape_of(x)[-len(axes) :]
    counts = divisor or expr.product(a.counted(w) for a, w in zip(axes, identity(pooled)))
    by = call.cast(call.index(counts, pooled), type_of(x).dtype.widened)
    return call.map("div", x, by) if call.dtype.is_float else divide(call, x, by, "trunc")


def _average(call: Call, x: SSAValue, axes: Axes, divisor: Size | None = None) -> SSAValue:
    values, _ = _windows(call, x, axes, 0)
    total = call.reshape(call.reduce("sum", values, _inner(values, axes)), call.shape)
    return _divided(call, total, axes, divisor)


def _covering(call: Call, pooled: SSAValue, axes: Axes) -> tuple[SSAValue, Index, Index]:
    """For each position of the input, the elements of `pooled` whose windows may hold it."""
    shape, rank = (*call.shape, *(axis.overlap for axis in axes)), len(axes)
    whole = identity(shape)
    places = whole[-2 * rank : -rank]
    windows = tuple(a.last_window(i) - back for a, i, back in zip(axes, places, whole[-rank:]))
    return call.pad(pooled, (*whole[: -2 * rank], *windows), shape, 0), places, windows


def _maximum_backward(call: Call, grad: SSAValue, positions: SSAValue, axes: Axes) -> SSAValue:
    terms, places, _ = _covering(call, grad, axes)
    chosen, _, _ = _covering(call, positions, axes)
    here = call.index(indexing.flatten(places, call.shape[-len(axes) :]), shape_of(terms))
    terms = call.where(call.map("eq", chosen, here), terms, 0)
    return call.reshape(call.reduce("sum", terms, _inner(terms, axes)), call.shape)


def _average_backward(call: Call, grad: SSAValue, axes: Axes, divisor: Size | None) -> SSAValue:
    terms, places, windows = _covering(call, _divided(call, grad, axes, divisor), axes)
    taps = tuple(i - axis.start(window) for axis, i, window in zip(axes, places, windows))
    terms = _limited(call, terms, taps, tuple(a.length(w) for a, w in zip(axes, windows)), 0)
    return call.reshape(call.reduce("sum", terms, _inner(terms, axes)), call.shape)


def max_pool(rank: int, call: Call, x: SSAValue, *args: Any) -> list[SSAValue]:
    *window, _ceil_mode = args
    return _maximum(call, x, _sliding(rank, x, *window))


def max_pool_backward(rank: int, call: Call, grad: SSAValue, x: SSAValue, *args: Any) -> SSAValue:
    *window, _ceil_mode, positions = args
    return _maximum_backward(call, grad, positions, _sliding(rank, x, *window))


def avg_pool(rank: int, call: Call, x: SSAValue, *args: Any) -> SSAValue:
    *window, _ceil_mode, counts_padding, divisor = args
    return _average(call, x, _sliding(rank, x, *window, counts_padding=counts_padding), divisor)


def avg_pool_backward(rank: int, call: Call, grad: SSAValue, x: SSAValue, *args: Any) -> SSAValue:
    *window, _ceil_mode, counts_padding, divisor = args
    axes = _sliding(rank, x, *window, counts_padding=counts_padding)
    return _average_backward(call, grad, axes, divisor)


def adaptive_max_pool(rank: int, call: Call, x: SSAValue, _: object) -> list[SSAValue]:
    return _maximum(call, x, _adaptive(rank, x, call.shape))


def adaptive_max_pool_backward(
    rank: int, call: Call, grad: SSAValue, x: SSAValue, positions: SSAValue
) -> SSAValue:
    return _maximum_backward(call, grad, positions, _adaptive(rank, x, shape_of(grad)))


def adaptive_avg_pool(rank: int, call: Call, x: SSAValue, _: object) -> SSAValue:
    return _average(call, x, _adaptive(rank, x, call.shape))


def adaptive_avg_pool_backward(rank: int, call: Call, grad: SSAValue, x: SSAValue) -> SSAValue:
    return _average_backward(call, grad, _adaptive(rank, x, shape_of(grad)), None)


for _name, _forward, _backward in (
    ("max_pool{}d_with_indices", max_pool, max_pool_backward),
    ("avg_pool{}d", avg_pool, avg_pool_backward),
    ("adaptive_max_pool{}d", adaptive_max_pool, adaptive_max_pool_backward),
    ("_adaptive_avg_pool{}d", adaptive_avg_pool, adaptive_avg_pool_backward),
):
    for _rank in (2, 3):
        lowers(getattr(aten, _name.format(_rank)).default)(partial(_forward, _rank))
        lowers(getattr(aten, f"{_name.format(_rank)}_backward").default)(partial(_backward, _rank))
