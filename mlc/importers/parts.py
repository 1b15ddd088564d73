"""Cuts a graph that mlc cannot describe as a whole into the parts that it can."""

import operator
from collections.abc import Callable, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx

from mlc.errors import UnsupportedError
from mlc.importers.nodes import examples_of
from mlc.importers.symbols import Symbols

PartCompiler = Callable[[fx.GraphModule, list[fx.Node]], Callable[..., Sequence[Any]]]
"""Takes a part, and the nodes that its inputs stand for. May raise `UnsupportedError`."""


def compile_parts(module: fx.GraphModule, compiler: PartCompiler) -> fx.GraphModule | None:
    """The graph with a call in place of each part, or `None` if no part is worth compiling."""
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()
    sizes = [n for n in module.graph.find_nodes(op="placeholder") if _is_size(n)]
    has_parts = False
    for is_describable, group in groupby(list(module.graph.nodes), _is_describable):
        nodes = dict.fromkeys(group)
        if is_describable and any(map(_computes, nodes)):
            sources = (x for node in nodes for x in node.all_input_nodes if x not in nodes)
            inputs = list(dict.fromkeys([*sizes, *sources]))
            results = [node for node in nodes if any(user not in nodes for user in node.users)]
            try:
                function = compiler(_extracted(inputs, list(nodes), results), inputs)
            except UnsupportedError:
                pass
            else:
                call = graph.call_function(function, tuple(values[x] for x in inputs))
                for number, node in enumerate(results):
                    values[node] = graph.call_function(operator.getitem, (call, number))
                has_parts = True
                continue
        for node in nodes:
            values[node] = graph.node_copy(node, values.__getitem__)
    return fx.GraphModule(module, graph) if has_parts else None


def operators_of(module: fx.GraphModule) -> list[str]:
    """Those that PyTorch still runs."""
    targets = (node.target for node in module.graph.nodes)
    return list(dict.fromkeys(str(t) for t in targets if isinstance(t, torch._ops.OperatorBase)))


def _extracted(
    inputs: list[fx.Node], nodes: list[fx.Node], results: list[fx.Node]
) -> fx.GraphModule:
    graph, values = fx.Graph(), dict[fx.Node, fx.Node]()
    for node in inputs:
        values[node] = graph.placeholder(node.name)
        values[node].meta = node.meta
    for node in nodes:
        values[node] = graph.node_copy(node, values.__getitem__)
    graph.output(tuple(values[node] for node in results))
    return fx.GraphModule({}, graph)


def _is_size(node: fx.Node) -> bool:
    return isinstance(node.meta.get("val"), torch.SymInt) and _has_types(node)


def _computes(node: fx.Node) -> bool:
    return not _is_size(node) and not getattr(node.target, "is_view", True)


def _is_describable(node: Any) -> bool:
    """Writes stay with PyTorch, because a part cannot know which of its inputs share memory."""
    if node.op != "call_function":
        return False
    if node.target is operator.getitem:
        return _is_describable(node.args[0])
    is_operator = isinstance(node.target, torch._ops.OpOverload)
    is_pure = not node.target._schema.is_mutable if is_operator else _is_size(node)
    return is_pure and all(map(_has_types, (node, *node.all_input_nodes)))


def _has_types(node: fx.Node) -> bool:
    values = [value for value in examples_of(node) if value is not None]
    symbols = Symbols({})
    try:
        for value in values:
            if isinstance(value, Tensor):
                symbols.type(value)
            elif isinstance(value, torch.SymInt):
                symbols.size(value)
            else:
                return False
    except UnsupportedError:
        return False
    return bool(values)
