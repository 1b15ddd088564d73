"""How tracing rewrites the operators that have no lowering in terms of those that have one."""

import math
from collections.abc import Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import (
    _core_aten_decompositions_post_autograd,
    decomposition_table,
    get_decompositions,
)
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

from mlc.errors import UnsupportedError
from mlc.importers import random, resampling
from mlc.importers.optimizers import optimizer_decompositions

_aten: Any = torch.ops.aten
_MEAN, _MAX = 1, 2

# With `_log_softmax` in pieces, backward can keep its operand and a number for each row.
_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional addmv as_strided_copy
    batch_norm_backward cauchy dist elu exponential geometric grid_sampler_2d log_normal narrow_copy
    native_group_norm permute_copy rrelu_with_noise_backward tril_indices triu_indices
    unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d _upsample_nearest_exact3d
    upsample_trilinear3d view_copy
"""


def _unfold_backward(*args: Any) -> Any:
    """Tracing also uses this to write through an `unfold` view, and then zeroes what it misses."""
    if torch._C._current_graph_task_id() == -1:
        raise UnsupportedError("it writes through an unfold view")
    return decomposition_table[_aten.unfold_backward.default](*args)


def _pair_distances(x: Tensor, order: float = 2) -> Tensor:
    first, second = torch.triu_indices(len(x), len(x), 1, device=x.device)
    return torch.linalg.vector_norm(x[first] - x[second], order, -1)


def _repeat_counts(counts: Tensor, *, output_size: int | None = None) -> Any:
    if output_size is None:
        return NotImplemented
    positions = torch.arange(output_size, device=counts.device)
    return torch.searchsorted(counts.cumsum(0), positions, right=True).to(counts.dtype)


def _weight_norm_backward(
    grad: Tensor, direction: Tensor, gain: Tensor, norm: Tensor, dim: int
) -> tuple[Tensor, Tensor]:
    others = [other for other in range(grad.dim()) if other != dim]
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    along = wide * direction / norm
    along = along.sum(others, keepdim=True) if others else along
    across = (wide - direction * (along / norm)) * gain / norm
    return across.to(direction.dtype), along.to(gain.dtype)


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
    rows = _aten.embedding(table, ids).to(torch.promote_types(table.dtype, torch.float32))
    rows = rows if scales is None else rows * scales[:, None]
    zeros, at = rows.new_zeros(offsets.numel(), rows.size(1)), bags[:, None].expand_as(rows)
    if mode == _MAX:
        best = zeros.scatter_reduce(
            0, at, rows.where(counts, -math.inf), "amax", include_self=False
        )
        wins = positions[:, None].where(counts & (rows == best.index_select(0, bags)), ids.numel())
        first = torch.full_like(zeros, ids.numel(), dtype=torch.int64)
        chosen = F.pad(ids, (0, 1))[first.scatter_reduce(0, at, wins, "amin")]
        pooled = best.where(sizes > 0, 0)
    else:
        pooled, chosen = zeros.index_add(0, bags, rows.where(counts, 0)), sizes[:, 0]
        pooled = pooled / sizes.clamp(min=1) if mode == _MEAN else pooled
    results = zip((pooled, bags, sizes[:, 0], chosen), examples)
    return tuple(x[: example.size(0)].to(example.dtype) for x, example in results)


def _embedding_bag_backward(grad: Tensor, ids: Tensor, offsets: Tensor, *args: Any) -> Any:
    _, _, chosen, rows, by_frequency, mode, sparse, scales, *given = args
    padding = given[0] if given else -1
    if sparse or by_frequency:
        return NotImplemented
    bags, sizes = _bags(offsets, (ids != padding)[:, None])
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    if mode == _MAX:
        terms = wide.where(sizes[: grad.size(0)] > 0, 0)
        zeros = wide.new_zeros(rows, grad.size(1))
        return zeros.scatter_add(0, chosen.long().clamp(min=0), terms).to(grad.dtype)
    terms = F.pad(wide, (0, 0, 0, offsets.numel() - grad.size(0)))
    terms = (terms / sizes if mode == _MEAN else terms).index_select(0, bags)
    terms = terms if scales is None else terms * scales[:, None]
    return _aten.embedding_dense_backward(terms, ids, rows, padding, False).to(grad.dtype)


def decompositions(lowered: Iterable[Any], base: Any = None) -> Any:
    """PyTorch's decompositions, less those of the operators that mlc lowers itself."""
    # Listing the composite operators too is slow, and tracing takes them apart by itself.
    table = _core_aten_decompositions_post_autograd() if base is None else base
    table[_aten.native_channel_shuffle.default] = _aten.native_channel_shuffle.default.decompose
    table.update(get_decompositions([getattr(_aten, name) for name in _BEYOND_CORE.split()]))
    table.update(random.DECOMPOSITIONS | resampling.DECOMPOSITIONS)
    table[_aten._pdist_forward.default] = _pair_distances
    table[_aten._embedding_bag_backward.default] = _embedding_bag_backward
    table[_aten.repeat_interleave.Tensor] = _repeat_counts
    table[_aten._weight_norm_interface_backward.default] = _weight_norm_backward
    for operator in (_aten._embedding_bag.default, _aten._embedding_bag_forward_only.default):
        table[operator] = partial(_embedding_bag, operator=operator)
    table.update(optimizer_decompositions())
    table[_aten.unfold_backward.default] = _unfold_backward
    # Decomposing this forward while its backward stays whole gives wrong gradients.
    for operator in (*lowered, _aten._scaled_dot_product_flash_attention_for_cpu.default):
        if operator in table:
            table.pop(operator)
    return table
