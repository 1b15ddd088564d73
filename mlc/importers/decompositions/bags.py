"""`embedding_bag` and its gradient, as gathers and scatters."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from mlc.importers.nodes import aten
from mlc.importers.stand_ins import widened

_MEAN, _MAX = 1, 2


def _bags(offsets: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The bag of each id, and how many ids count in each bag."""
    positions = torch.arange(counts.size(0), device=counts.device)
    bags = torch.searchsorted(offsets.long(), positions, right=True) - 1
    return bags, bags.new_zeros(offsets.numel(), 1).index_add(0, bags, counts.long())


def _embedding_bag(
    table: Tensor,
    ids: Tensor,
    offsets: Tensor,
    by_frequency: bool = False,
    mode: int = 0,
    sparse: bool = False,
    scales: Tensor | None = None,
    has_last_offset: bool = False,
    padding: int = -1,
    *,
    operator: Any,
) -> tuple[Tensor, ...]:
    """The bags, and for backward each id's bag, each bag's size, and the ids of the maxima."""
    arguments = (by_frequency, mode, sparse, scales, has_last_offset, padding)
    with disable_proxy_modes_tracing():  # Which of the results are empty depends on the device.
        examples = operator(table, ids, offsets, *arguments)
    positions, counts = torch.arange(ids.numel(), device=ids.device), (ids != padding)[:, None]
    bags, sizes = _bags(offsets, counts)
    rows = widened(aten.embedding(table, ids))
    rows = rows if scales is None else rows * scales[:, None]
    zeros, at = rows.new_zeros(offsets.numel(), rows.size(1)), bags[:, None].expand_as(rows)
    if mode == _MAX:
        counted = rows.where(counts, -math.inf)
        best = zeros.scatter_reduce(0, at, counted, "amax", include_self=False)
        wins = positions[:, None].where(counts & (rows == best.index_select(0, bags)), ids.numel())
        first = torch.full_like(zeros, ids.numel(), dtype=torch.int64)
        chosen = F.pad(ids, (0, 1))[first.scatter_reduce(0, at, wins, "amin")]
        pooled = best.where(sizes > 0, 0)
    else:
        pooled, chosen = zeros.index_add(0, bags, rows.where(counts, 0)), sizes[:, 0]
        pooled = pooled / sizes.clamp(min=1) if mode == _MEAN else pooled
    results = zip((pooled, bags, sizes[:, 0], chosen), examples)
    return tuple(x[: example.size(0)].to(example.dtype) for x, example in results)


def _embedding_bag_backward(
    grad: Tensor,
    ids: Tensor,
    offsets: Tensor,
    _saved_bags: Tensor,
    _saved_sizes: Tensor,
    chosen: Tensor,
    rows: int,
    by_frequency: bool,
    mode: int,
    sparse: bool,
    scales: Tensor | None,
    padding: int = -1,
) -> Any:
    if sparse or by_frequency:
        return NotImplemented
    bags, sizes = _bags(offsets, (ids != padding)[:, None])
    wide = widened(grad)
    if mode == _MAX:
        terms = wide.where(sizes[: grad.size(0)] > 0, 0)
        zeros = wide.new_zeros(rows, grad.size(1))
        return zeros.scatter_add(0, chosen.long().clamp(min=0), terms).to(grad.dtype)
    terms = F.pad(wide, (0, 0, 0, offsets.numel() - grad.size(0)))
    terms = (terms / sizes if mode == _MEAN else terms).index_select(0, bags)
    terms = terms if scales is None else terms * scales[:, None]
    return aten.embedding_dense_backward(terms, ids, rows, padding, False).to(grad.dtype)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    operator: partial(_embedding_bag, operator=operator)
    for operator in (aten._embedding_bag.default, aten._embedding_bag_forward_only.default)
}
DECOMPOSITIONS[aten._embedding_bag_backward.default] = _embedding_bag_backward
