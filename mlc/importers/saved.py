"""The tensors that only a backward graph sees, whose place and layout are mlc's to choose."""

import math
from typing import Any

from torch import Tensor, fx

from mlc.importers.nodes import aten

ONLY_SAVED = "mlc_only_saved"
"""In a node's `meta`: the forward graph returns it for the backward graph alone."""
BLOCK_COPY = "mlc_block_copy"
"""In a node's `meta`: it fills a block or reads one, and must reach `plan-memory` as an extern."""

_LINE_BYTES = 128
_FEWEST_PADDED_COLUMNS = 1024


def mark_saved(forward: fx.GraphModule, backward: fx.GraphModule, visible: int) -> None:
    """The first `visible` results of `forward` are the model's own."""
    results: Any = forward.graph.output_node().args[0]
    seen = set(results[:visible])
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    for node in results[visible:]:
        node.meta[ONLY_SAVED] = node not in seen
        if node not in seen and _has_ragged_rows(node) and not is_viewed_by_a_result(node):
            _pad_rows(node, taken[node.name])


def _has_ragged_rows(node: fx.Node) -> bool:
    """As logits have: no row but the first can be stored or loaded in whole vectors."""
    if node.target not in (aten.mm.default, aten.addmm.default):
        return False
    example: Tensor = node.meta["val"]
    columns = example.size(1)
    is_long = isinstance(columns, int) and columns >= _FEWEST_PADDED_COLUMNS
    return is_long and columns * example.itemsize % 16 != 0


def is_viewed_by_a_result(node: fx.Node) -> bool:
    views = (user for user in node.users if getattr(user.target, "is_view", False))
    return any(any(u.op == "output" for u in x.users) or is_viewed_by_a_result(x) for x in views)


def _pad_rows(made: fx.Node, taken: fx.Node) -> None:
    """Other users get a dense copy, which is only written if a fallback needs it."""
    dense: Tensor = made.meta["val"]
    unit = _LINE_BYTES // dense.itemsize
    padded = dense.new_empty_strided(dense.shape, (math.ceil(dense.size(1) / unit) * unit, 1))
    for node in (made, taken):
        graph = node.graph
        place = graph.find_nodes(op="placeholder")[-1] if node is taken else node
        with graph.inserting_after(place):
            copy = graph.call_function(aten.clone.default, (node,))
        node.replace_all_uses_with(copy, lambda x, copy=copy: x is not copy and x.op != "output")
        copy.meta.update(node.meta)
        node.meta["val"] = padded
        graph.owning_module.recompile()  # pyright: ignore[reportOptionalMemberAccess]
