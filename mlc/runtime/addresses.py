"""Where a call's tensors lie: which have moved since the last call, and which overlap."""

import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import compress, count
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from mlc.runtime.tensors import has_memory, span

_FEW_MOVED = 64
"""More than these are quicker to check all at once, with NumPy."""


def moved(before: Sequence[int], now: Sequence[int]) -> Iterator[int]:
    """The positions at which the addresses differ."""
    return compress(count(), map(operator.ne, before, now))


def placements(arguments: Sequence[Any]) -> list[object]:
    """For each tensor: which storage it lies in, where, and in what it is a view of."""
    storages: dict[int, int] = {}

    def placement(tensor: Tensor) -> object:
        storage, base = tensor.untyped_storage(), tensor if tensor._base is None else tensor._base
        number = storages.setdefault(storage.data_ptr(), len(storages))
        layouts = [(t.shape, t.stride(), t.storage_offset()) for t in (tensor, base)]
        return number, storage.nbytes(), layouts

    return [placement(x) for x in arguments if has_memory(x)]


class _Apart(NamedTuple):
    """A call in which no written tensor overlapped another."""

    addresses: list[int]
    bounds: list[int]
    """The written tensors' starts and ends, in order."""


class Overlaps:
    """Finds the arguments whose memory reaches into that of a written one.

    The strides of the arguments must follow from their sizes, and those from the key of a call.
    """

    def __init__(self, examples: Sequence[Any], written: Sequence[int]) -> None:
        self._is_tensor = [*map(has_memory, examples)]
        self._positions = [*compress(count(), self._is_tensor)]
        self._written = set(np.flatnonzero(np.isin(self._positions, written)).tolist())
        self._last: tuple[object, list[int], _Apart | None] = (None, [], None)
        """A key, and the tensors' lengths in bytes for it. One value, as threads share it."""

    def find(self, arguments: Sequence[Any], key: Sequence[Any]) -> list[tuple[int, int, int]]:
        """Each such pair's positions, the written one first, and the bytes between their starts."""
        addresses = [*map(Tensor.data_ptr, compress(arguments, self._is_tensor))]
        last_key, lengths, apart = self._last
        if key != last_key:
            tensors = compress(arguments, self._is_tensor)
            lengths = [span(t.shape, t.stride()) * t.itemsize for t in tensors]
        elif apart and self._stay_apart(apart, addresses, lengths):
            return []
        found = [
            (self._positions[a], self._positions[b], addresses[b] - addresses[a])
            for a, b in self._pairs(addresses, lengths)
            if a != b and lengths[a] and lengths[b]
        ]
        bounds = [x for n in self._written for x in (addresses[n], addresses[n] + lengths[n])]
        self._last = key, lengths, None if found else _Apart(addresses, sorted(bounds))
        return found

    def _stay_apart(self, apart: _Apart, addresses: list[int], lengths: list[int]) -> bool:
        """A decoding loop moves a few inputs at each step, and the GPU waits for this answer."""
        if addresses == apart.addresses:
            return True
        suspects = [*moved(apart.addresses, addresses)]
        if len(suspects) > _FEW_MOVED or not self._written.isdisjoint(suspects):
            return False
        for number in suspects:
            passed = bisect_right(apart.bounds, addresses[number])
            is_inside = passed % 2 == 1
            if is_inside or bisect_left(apart.bounds, addresses[number] + lengths[number]) > passed:
                return False
        return True

    def _pairs(self, addresses: list[int], lengths: list[int]) -> list[tuple[int, int]]:
        starts = np.array(addresses, np.int64)
        ends, order = starts + lengths, np.argsort(starts)
        # An optimizer writes hundreds of tensors, so pairs are only compared if any two meet.
        if not (np.maximum.accumulate(ends[order])[:-1] > starts[order][1:]).any():
            return []
        written = sorted(self._written)
        meets = (starts[written, None] < ends) & (starts < ends[written, None])
        return [(written[row], column) for row, column in zip(*np.nonzero(meets))]
