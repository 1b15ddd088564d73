"""Small operations on strided tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

_MOST_REMEMBERED = 8


def _span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def flat(tensor: Tensor) -> Tensor:
    """All the memory from the tensor's first element to its last."""
    return tensor.detach().as_strided((_span(tensor.shape, tensor.stride()),), (1,))


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether the strides agree wherever they matter."""
    pairs = zip(tensor.shape, strides, tensor.stride())
    return tensor.numel() == 0 or all(size == 1 or a == b for size, a, b in pairs)


def loses_elements(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether the strides broadcast along a dimension where the tensor does not."""
    dims = zip(tensor.shape, strides, tensor.stride())
    return any(size > 1 and wanted == 0 and own != 0 for size, wanted, own in dims)


def restrided(tensor: Tensor, strides: Sequence[int]) -> Tensor:
    """A copy with other strides. Along a stride of 0, it keeps the first element."""
    first = tuple(slice(None if stride else 1) for stride in strides)
    copy = tensor.new_empty_strided(tensor.shape, strides)
    copy[first] = tensor[first]
    return copy


def _has_memory(x: Any) -> bool:
    return type(x) in (Tensor, nn.Parameter) and x.layout == torch.strided and not x.is_nested


def placements(arguments: Sequence[Any]) -> list[object]:
    """For each tensor: which storage it lies in, where, and in what it is a view of."""
    storages: dict[int, int] = {}

    def placement(tensor: Tensor) -> object:
        storage, base = tensor.untyped_storage(), tensor if tensor._base is None else tensor._base
        number = storages.setdefault(storage.data_ptr(), len(storages))
        layouts = [(t.shape, t.stride(), t.storage_offset()) for t in (tensor, base)]
        return number, storage.nbytes(), layouts

    return [placement(x) for x in arguments if _has_memory(x)]


class Overlaps:
    """Finds the arguments whose memory reaches into that of a written one.

    The strides of the arguments must follow from their sizes, and those from the key of a call.
    """

    def __init__(self, examples: Sequence[Any], written: Sequence[int]) -> None:
        self._tensors = [position for position, x in enumerate(examples) if _has_memory(x)]
        self._written = np.flatnonzero(np.isin(self._tensors, written))
        self._last: tuple[object, Any, dict[tuple[int, ...], Any]] = (None, None, {})
        """A key, the tensors' lengths for it, and what was found at a few sets of addresses."""

    def find(self, arguments: Sequence[Any], key: Sequence[Any]) -> list[tuple[int, int, int]]:
        """Each such pair's positions, the written one first, and the bytes between their starts."""
        addresses = tuple(map(Tensor.data_ptr, map(arguments.__getitem__, self._tensors)))
        last_key, lengths, known = self._last
        if key != last_key:
            tensors = (arguments[position] for position in self._tensors)
            lengths = np.array([_span(t.shape, t.stride()) * t.itemsize for t in tensors], np.int64)
        elif (found := known.get(addresses)) is not None:
            return found
        starts, written = np.array(addresses, np.int64), self._written
        ends = starts + lengths
        order = np.argsort(starts)
        pairs: Any = ()
        # An optimizer writes hundreds of tensors, so pairs are only compared if any two meet.
        if (np.maximum.accumulate(ends[order])[:-1] > starts[order][1:]).any():
            meets = (starts[written, None] < ends) & (starts < ends[written, None])
            meets[np.arange(len(written)), written] = False
            pairs = zip(*np.nonzero(meets))
        found = [
            (self._tensors[a], self._tensors[b], addresses[b] - addresses[a])
            for a, b in ((written[row], column) for row, column in pairs)
            if lengths[a] and lengths[b]
        ]
        kept = known if key == last_key and len(known) < _MOST_REMEMBERED else {}
        self._last = key, lengths, kept | {addresses: found}
        return found


def random_tensor(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    generator: torch.Generator,
    device: torch.device,
) -> Tensor:
    """Normal values, or zeros and ones for a type that may be an index or a mask."""
    count = (_span(shape, strides),)
    if dtype.is_floating_point:
        values = torch.randn(count, generator=generator)
    else:
        values = torch.randint(2, count, generator=generator)
    return values.to(device, dtype).as_strided(shape, strides)
