"""How tracing rewrites the operators that have no lowering in terms of those that have one."""

from collections.abc import Iterable
from typing import Any

import torch
from torch._decomp import core_aten_decompositions, decomposition_table, get_decompositions

from mlc.errors import UnsupportedError

_aten: Any = torch.ops.aten


def _unfold_backward(*args: Any) -> Any:
    """Tracing also uses this to write through an `unfold` view, and then zeroes what it misses."""
    if torch._C._current_graph_task_id() == -1:
        raise UnsupportedError("it writes through an unfold view")
    return decomposition_table[_aten.unfold_backward.default](*args)


def decompositions(lowered: Iterable[Any], base: Any = None) -> Any:
    """PyTorch's decompositions, less those of the operators that mlc lowers itself."""
    table = dict(core_aten_decompositions()) if base is None else base
    extra = (
        "native_group_norm _batch_norm_no_update _native_batch_norm_legit elu"
        " _native_batch_norm_legit_functional _adaptive_avg_pool2d"
    )
    table.update(get_decompositions([getattr(_aten, name) for name in extra.split()]))
    table[_aten.unfold_backward.default] = _unfold_backward
    # Decomposing this forward while its backward stays whole gives wrong gradients.
    for operator in (*lowered, _aten._scaled_dot_product_flash_attention_for_cpu.default):
        if operator in table:
            table.pop(operator)
    return table
