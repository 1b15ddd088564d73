"""Gives buffers offsets, so that those that are live together do not overlap."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Operation


class Buffer(NamedTuple):
    op: Operation
    size: int
    life: range


_ORDERS: list[Callable[[Buffer], Any]] = [
    lambda buffer: buffer.life.start,
    lambda buffer: -buffer.size,
    lambda buffer: (-len(buffer.life), -buffer.size),
]
_ROUNDS = 6
_GOOD_ENOUGH = 1 << 20
"""Bytes above the least possible."""


def pack(buffers: Sequence[Buffer]) -> tuple[int, dict[Buffer, int]]:
    """The bytes that all take together, and the offset of each."""
    return min(_packings(buffers), key=lambda packing: packing[0])


def _packings(buffers: Sequence[Buffer]) -> Iterator[tuple[int, dict[Buffer, int]]]:
    """No order suits every model. What lands above the least possible top goes first next time."""
    live = Counter[int]()
    for buffer in buffers:
        live.update(dict.fromkeys(buffer.life, buffer.size))
    least = max(live.values(), default=0)
    for key in _ORDERS:
        order = sorted(buffers, key=key)
        for _ in range(_ROUNDS):
            top, offsets = _packed(order)
            yield top, offsets
            if top <= least + _GOOD_ENOUGH:
                return
            order.sort(key=lambda buffer: offsets[buffer] + buffer.size <= least)


def _packed(buffers: Sequence[Buffer]) -> tuple[int, dict[Buffer, int]]:
    """Each in turn takes the first gap that fits for all of its life."""
    taken: dict[int, list[tuple[int, int]]] = defaultdict(list)
    begun: dict[int, list[tuple[int, int]]] = defaultdict(list)
    top, offsets = 0, {}
    for buffer in buffers:
        offset, later = 0, (extent for moment in buffer.life[1:] for extent in begun[moment])
        for start, end in sorted([*taken[buffer.life.start], *later]):
            if start - offset >= buffer.size:
                break
            offset = max(offset, end)
        extent = (offset, offset + buffer.size)
        begun[buffer.life.start].append(extent)
        for moment in buffer.life:
            taken[moment].append(extent)
        offsets[buffer] = offset
        top = max(top, offset + buffer.size)
    return top, offsets
