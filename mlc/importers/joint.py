"""Imports an exported model as `@forward` and `@backward`: see `mlc.dialects.functions`."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, fx

from mlc.dialects import core
from mlc.dialects.builder import Builder
from mlc.dialects.functions import BACKWARD, FORWARD, NO_GRADIENT, entry_function, saved_name
from mlc.importers.decompositions import decompositions
from mlc.importers.fx import Imported, Interface, import_graph
from mlc.importers.partition import partition
from mlc.importers.symbols import Symbols
from mlc.importers.torch_hooks.aot import trace_joint


def import_joint(
    module: fx.GraphModule, interface: Interface, strict: bool
) -> tuple[Imported, Mapping[str, Tensor]]:
    """`module` is not yet decomposed. Also gives the tensors that tracing made constants of."""
    count = _return_new_tensors(module)
    forward, backward, differentiable = trace_joint(module, decompositions(), partition)
    inputs = [node.name for node in forward.graph.find_nodes(op="placeholder")]
    weights = {inputs[position]: name for position, name in interface.weights.items()}
    output: Any = forward.graph.output_node()
    results = list(output.args[0][:count])
    saved = [node for node in output.args[0][count:] if node.name not in weights]
    output.args = ((*results, *saved),)
    computed = [position for position, x in enumerate(results) if isinstance(x, fx.Node)]
    names = weights | {node.name: saved_name(len(computed) + n) for n, node in enumerate(saved)}
    taken = backward.graph.find_nodes(op="placeholder")
    held = {position: names[x.name] for position, x in enumerate(taken) if x.name in names}

    symbols = Symbols(interface.ranges)
    first = import_graph(forward, replace(interface, name=FORWARD), strict, symbols)
    second = import_graph(backward, Interface(held, name=BACKWARD), strict, symbols)
    forward_function, backward_function = (
        entry_function(first.module),
        entry_function(second.module),
    )
    without_gradient = [
        place
        for place, position in enumerate(computed, len(held))
        if position not in differentiable
    ]
    _take_no_gradient(backward_function, without_gradient)
    _give_no_gradient(backward_function, second.literal_results, len(first.constants))
    forward_function.detach()
    second.module.body.block.insert_op_before(forward_function, backward_function)
    constants = {
        node.name: constant
        for graph, part in ((forward.graph, first), (backward.graph, second))
        for node, constant in zip(graph.find_nodes(op="get_attr"), part.constants)
    }
    return replace(first, module=second.module), constants


def _take_no_gradient(function: core.FuncOp, places: Iterable[int]) -> None:
    """Adds arguments that hold the places of the gradients that some results do not have."""
    for place in places:
        function.body.insert_arg(NO_GRADIENT, place)
        function.weights = (*function.weights[:place], None, *function.weights[place:])


def _give_no_gradient(function: core.FuncOp, places: Iterable[int], constants: int) -> None:
    """Adds such results: at `places`, and at the end for each of the forward's `constants`."""
    returned = function.returned
    gradients = list(returned.operands)
    nothing = Builder(returned).add(core.SizeOp((), NO_GRADIENT)).result
    for place in places:
        gradients.insert(place, nothing)
    returned.set_operands(gradients + [nothing] * constants)


def _return_new_tensors(module: fx.GraphModule) -> int:
    """A result that is a view would have its gradient taken through what it is a view of."""
    output: Any = module.graph.output_node()

    def copied(node: fx.Node) -> fx.Node:
        is_tensor = isinstance(node.meta.get("val"), Tensor)
        return module.graph.call_function(torch.clone, (node,)) if is_tensor else node

    with module.graph.inserting_before(output):
        output.args = fx.map_arg(output.args, copied)
    module.recompile()
    return len(output.args[0])
