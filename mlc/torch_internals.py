"""Questions that PyTorch has no public call for, and that both importers and the runtime ask."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.autograd import forward_ad


def is_transformed() -> bool:
    """Whether `torch.func` or forward derivatives are at work."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_graph_retained() -> bool:
    """Whether the backward pass that is running may be run again."""
    return torch._C._autograd._get_current_graph_task_keep_graph()  # pyright: ignore


def storages(values: Iterable[object]) -> set[int]:
    """Identifies the memory of those that are dense tensors. It works for fake ones too."""
    dense = (x for x in values if isinstance(x, Tensor) and x.layout == torch.strided)
    return {x.untyped_storage()._cdata for x in dense}
