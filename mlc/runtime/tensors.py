"""Small operations on strided tensors."""

from collections.abc import Sequence
from operator import attrgetter
from typing import TypeGuard

import torch
from torch import Tensor

_dispatcher = attrgetter("__torch_dispatch__")


def span(shape: Sequence[int], strides: Sequence[int]) -> int:
    return 0 if 0 in shape else 1 + sum((size - 1) * stride for size, stride in zip(shape, strides))


def flat(tensor: Tensor) -> Tensor:
    """All the memory from the tensor's first element to its last."""
    return tensor.detach().as_strided((span(tensor.shape, tensor.stride()),), (1,))


def has_strides(tensor: Tensor, strides: Sequence[int]) -> bool:
    """Whether the strides agree wherever they matter."""
    pairs = zip(tensor.shape, strides, tensor.stride())
    return tensor.numel() == 0 or all(size == 1 or a == b for size, a, b in pairs)


def has_memory(x: object) -> TypeGuard[Tensor]:
    """Whether it is a dense tensor, and not a subclass that stands for others, as DTensor does."""
    if not isinstance(x, Tensor) or _dispatcher(type(x)) is not _dispatcher(Tensor):
        return False
    return x.layout == torch.strided and not x.is_nested


def is_lazy(tensor: Tensor) -> bool:
    """Whether its memory lacks its values: they are still to be negated, or are implied zeros."""
    return tensor.is_neg() or tensor._is_zerotensor()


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


def resolved(tensor: Tensor) -> Tensor:
    return restrided(tensor, tensor.stride()) if is_lazy(tensor) else tensor


def random_tensor(
    shape: Sequence[int],
    strides: Sequence[int],
    dtype: torch.dtype,
    generator: torch.Generator,
    device: torch.device,
) -> Tensor:
    """Normal values, or zeros and ones for a type that may be an index or a mask."""
    count = (span(shape, strides),)
    if dtype.is_floating_point:
        values = torch.randn(count, generator=generator)
    else:
        values = torch.randint(2, count, generator=generator)
    return values.to(device, dtype).as_strided(shape, strides)
