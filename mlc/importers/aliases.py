"""Edits a functional graph so that its results share memory as they do in eager."""

from collections.abc import Mapping
from typing import Any

from torch import fx

from mlc.importers.nodes import aten, bases, tensors_of, viewed
from mlc.importers.saved import ONLY_SAVED


def view_updated_inputs(graph: fx.Graph, updates: Mapping[int, fx.Node]) -> None:
    """A result that is a view of an input's new value becomes that view of the input."""
    output: Any = graph.output_node()
    inputs = {output.args[0][position]: target for position, target in updates.items()}

    def moved(node: Any) -> fx.Node:
        if node in inputs:
            return inputs[node]
        view = graph.call_function(node.target, (moved(node.args[0]), *node.args[1:]), node.kwargs)
        args, kwargs = fx.map_arg((view.args, view.kwargs), lambda source: source.meta["val"])
        view.meta = node.meta | {"val": node.target(*args, **kwargs)}
        return view

    results = list(output.args[0])
    with graph.inserting_before(output):
        for position, x in enumerate(results):
            if position not in updates and isinstance(x, fx.Node) and inputs.keys() & bases(x):
                results[position] = moved(x)
    output.args = (tuple(results),)


def merge_replayed_reshapes(graph: fx.Graph) -> None:
    """After a write, tracing repeats `_unsafe_view` for each alias, and each would be a tensor."""

    def origin(node: Any) -> object:
        if viewed(node) is None and node.target is not aten._unsafe_view.default:
            return node
        layouts = [(x.shape, x.stride(), x.storage_offset()) for x in tensors_of(node)]
        return node if node.is_impure() else (node.target, origin(node.args[0]), str(layouts))

    firsts: dict[object, fx.Node] = {}
    for node in graph.find_nodes(op="call_function", target=aten._unsafe_view.default):
        first = node if node.meta.get(ONLY_SAVED) else firsts.setdefault(origin(node), node)
        if first is not node:
            node.replace_all_uses_with(first)
            graph.erase_node(node)
