"""How tracing rewrites the operators that have no lowering in terms of those that have one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions

from mlc.errors import UnsupportedError
from mlc.importers import random

_aten: Any = torch.ops.aten

# With `_log_softmax` in pieces, backward can keep its operand and a number for each row.
_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax
    _native_batch_norm_legit _native_batch_norm_legit_functional addmv as_strided_copy
    batch_norm_backward cauchy dist elu exponential geometric grid_sampler_2d log_normal narrow_copy
    native_group_norm permute_copy rrelu_with_noise_backward tril_indices triu_indices
    unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_trilinear3d view_copy
"""


def _unfold_backward(*args: Any) -> Any:
    """Tracing also uses this to write through an `unfold` view, and then zeroes what it misses."""
    if torch._C._current_graph_task_id() == -1:
        raise UnsupportedError("it writes through an unfold view")
    return decomposition_table[_aten.unfold_backward.default](*args)


def decompositions(lowered: Iterable[Any], base: Any = None) -> Any:
    """PyTorch's decompositions, less those of the operators that mlc lowers itself."""
    table = dict(core_aten_decompositions()) if base is None else base
    table.update(get_decompositions([getattr(_aten, name) for name in _BEYOND_CORE.split()]))
    table.update(random.DECOMPOSITIONS)
    table[_aten.unfold_backward.default] = _unfold_backward
    # Decomposing this forward while its backward stays whole gives wrong gradients.
    for operator in (*lowered, _aten._scaled_dot_product_flash_attention_for_cpu.default):
        if operator in table:
            table.pop(operator)
    return table
