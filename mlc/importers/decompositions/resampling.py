"""Antialiased resizing and its gradient, for which PyTorch has no decompositions."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._prims_common import suggest_memory_format

from mlc.importers.nodes import aten
from mlc.importers.stand_ins import widened


def _taps(like: Tensor, reach: int, size: int, count: int, step: float) -> tuple[Tensor, Tensor]:
    """For each of `count` results, the positions that it reads, and their weights."""
    width = max(step, 1)
    centres = (torch.arange(count, dtype=like.dtype, device=like.device)[:, None] + 0.5) * step
    first = (centres - reach * width + 0.5).long().clamp(min=0)
    at = first + torch.arange(2 * math.ceil(reach * width) + 1, device=like.device)
    gap = ((at - centres + 0.5) / width).abs()
    if reach == 1:
        weights = 1 - gap
    else:  # Keys's cubic, with a = -1/2.
        near, far = (1.5 * gap - 2.5) * gap * gap + 1, ((2.5 - 0.5 * gap) * gap - 4) * gap + 2
        weights = near.where(gap < 1, far)
    weights = weights.where((gap < reach) & (at < size), 0)
    return at.clamp(max=size - 1), weights / weights.sum(1, keepdim=True)


def _weighted(x: Tensor, weights: Tensor) -> Tensor:
    """A tap outside the window must not bring in a NaN or an infinity."""
    return (x * weights).where(weights != 0, 0)


def _resized(
    reach: int,
    x: Tensor,
    result: Sequence[int],
    source: Sequence[int] | None,
    aligned: bool,
    row_factor: float | None = None,
    column_factor: float | None = None,
) -> Any:
    """With the shape of a `source`, `x` is a gradient, and goes the other way."""
    sizes = (source or x.shape)[2:]
    if not x.is_floating_point() or any(isinstance(n, torch.SymInt) for n in (*sizes, *result)):
        return NotImplemented
    y = widened(x)
    for size, count, factor in reversed(list(zip(sizes, result, (row_factor, column_factor)))):
        if aligned:
            step = (size - 1) / (count - 1) if count > 1 else 0.0
        else:
            step = 1 / (factor or count / size)
        if size == count and step != 1:
            return NotImplemented  # Eager's devices and directions disagree on this.
        at, weights = _taps(y, reach, size, count, step)
        if source is None:
            y = _weighted(y[..., at], weights).sum(-1)
        else:
            terms = _weighted(y[..., None], weights).flatten(-2)
            y = y.new_zeros(*y.shape[:-1], size).index_add(-1, at.flatten(), terms)
        y = y.transpose(-1, -2)
    return y.to(x.dtype).contiguous(memory_format=suggest_memory_format(x))


def _forward(reach: int, x: Tensor, result: Sequence[int], *args: Any) -> Any:
    return _resized(reach, x, result, None, *args)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._upsample_bilinear2d_aa.default: partial(_forward, 1),
    aten._upsample_bicubic2d_aa.default: partial(_forward, 2),
    aten._upsample_bilinear2d_aa_backward.default: partial(_resized, 1),
    aten._upsample_bicubic2d_aa_backward.default: partial(_resized, 2),
}
