"""Lets autograd notice a write to a forward graph's result that shares memory with another tensor.

A result that is a view cannot be written in place, so AOTAutograd hides that it is one. That also
gives it a count of writes of its own. Detaching it hides the view, and keeps the count shared.
"""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx
from torch._guards import TracingContext

from mlc.importers.nodes import aten


def take_over() -> list[int]:
    """The positions of the results that AOTAutograd would have hidden, and now leaves to us."""
    metadata: Any = TracingContext.get().fw_metadata
    metadata.num_unsafe_view_outputs = 0
    first = len(metadata.tokens) + metadata.num_mutated_inp_runtime_indices
    return [first + index for index in metadata.unsafe_view_out_indices]


def detaching(function: Callable[..., Any], positions: list[int]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Sequence[Any]:
        results = list(function(*arguments))
        for position in positions:
            results[position] = results[position].detach()
        return results

    return run if positions else function


def count_writes_to_reshapes(module: fx.GraphModule) -> None:
    """For a graph that PyTorch runs. mlc's own `_unsafe_view` shares no memory."""
    for node in module.graph.find_nodes(op="call_function", target=aten._unsafe_view.default):
        with module.graph.inserting_before(node):
            view = module.graph.call_function(aten.view.default, node.args)
            detached = module.graph.call_function(aten.detach.default, (view,))
        view.meta, detached.meta = dict(node.meta), dict(node.meta)
        node.replace_all_uses_with(detached)
        module.graph.erase_node(node)
    module.recompile()
