"""How tracing rewrites the operators that have no lowering in terms of those that have one."""

from typing import Any

import torch
from torch import Tensor
from torch._decomp import (
    _core_aten_decompositions_post_autograd,
    decomposition_table,
    get_decompositions,
)

from mlc.errors import UnsupportedError
from mlc.importers import random
from mlc.importers.aten import LOWERINGS
from mlc.importers.decompositions import bags, optimizers, resampling
from mlc.importers.nodes import aten
from mlc.importers.stand_ins import widened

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
    return decomposition_table[aten.unfold_backward.default](*args)


def _log_softmax(x: Tensor, dim: int, widens: bool) -> Tensor:
    """Eager accepts integers if there are none, and PyTorch's decomposition does not."""
    if not x.is_floating_point() and x.numel() == 0:
        return x.new_empty(x.shape)
    return decomposition_table[aten._log_softmax.default](x, dim, widens)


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
    wide = widened(grad)
    along = wide * direction / norm
    along = along.sum(others, keepdim=True) if others else along
    across = (wide - direction * (along / norm)) * gain / norm
    return across.to(direction.dtype), along.to(gain.dtype)


_OWN = {
    aten._log_softmax.default: _log_softmax,
    aten._pdist_forward.default: _pair_distances,
    aten._weight_norm_interface_backward.default: _weight_norm_backward,
    aten.native_channel_shuffle.default: aten.native_channel_shuffle.default.decompose,
    aten.repeat_interleave.Tensor: _repeat_counts,
    aten.unfold_backward.default: _unfold_backward,
    **bags.DECOMPOSITIONS,
    **random.DECOMPOSITIONS,
    **resampling.DECOMPOSITIONS,
}


def decompositions(base: Any = None) -> Any:
    """PyTorch's decompositions and mlc's own, less those of the operators that mlc lowers."""
    # Listing the composite operators too is slow, and tracing takes them apart by itself.
    table = _core_aten_decompositions_post_autograd() if base is None else base
    table.update(get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()]))
    table.update(_OWN | optimizers.optimizer_decompositions())
    # Decomposing this forward while its backward stays whole gives wrong gradients.
    for operator in (*LOWERINGS, aten._scaled_dot_product_flash_attention_for_cpu.default):
        if operator in table:
            table.pop(operator)
    return table
