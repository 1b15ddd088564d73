"""Drives PyTorch's partitioner, with the choice of what to save taken out of its hands."""

from collections.abc import Callable
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, fx
from torch._functorch import config
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import CheckpointPolicy

from mlc.dialects.collectives import STARTS
from mlc.importers.nodes import aten, is_tagged_random, named_arguments, tensors_of
from mlc.torch_internals import storages


class Joint(NamedTuple):
    """A graph that computes both results and gradients."""

    graph: fx.Graph
    forward: set[fx.Node]
    """What the results need."""
    backward: set[fx.Node]
    """The gradients, and all that depends on the results' gradients."""
    checkpointed: set[fx.Node]
    """What the user has asked to have computed again."""
    kept: set[fx.Node]
    """What must not run twice."""
    written: set[fx.Node]
    """The inputs that hold other values once the forward graph has run."""
    exposed: set[fx.Node]
    """The results, and the inputs other than weights. The caller may overwrite them."""


Choice = Callable[[Joint], list[fx.Node]]


def bytes_of(node: fx.Node) -> int:
    """At the example's sizes."""
    from torch._functorch.partitioners import _size_of

    if "mlc_bytes" not in node.meta:
        node.meta["mlc_bytes"] = 0 if node.meta.get("val") is None else _size_of(node)
    return node.meta["mlc_bytes"]


def partition(
    choose: Choice, module: fx.GraphModule, inputs: Any, **options: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """PyTorch's partition into a forward and a backward graph, saving what `choose` says."""
    from torch._functorch import partitioners

    stock = partitioners.choose_saved_values_set
    reorder = partitioners.reordering_to_mimic_autograd_engine
    outputs = tree_leaves(module.graph.output_node().meta.get("desc"))
    updated = {output.mutated_input for output in outputs if hasattr(output, "mutated_input")}
    for node in module.graph.nodes:
        # PyTorch would replay these inside higher-order ops, which mlc cannot compile.
        if is_tagged_random(node):
            node.meta["mlc_repeats"] = partitioners.must_recompute(node) and not _draws(node)
            node.meta["recompute"] = CheckpointPolicy.MUST_SAVE

    def chosen(graph: fx.Graph, info: Any, memory_budget: float = 1) -> list[fx.Node]:
        objects = handed_on(graph).keys()
        if memory_budget != 1 or not all(map(_is_ordinary, set(graph.nodes) - objects)):
            return stock(graph, info, memory_budget)
        again = {
            n for n in graph.nodes if partitioners.must_recompute(n) or n.meta.get("mlc_repeats")
        }
        kept = {n for n in graph.nodes if n.meta.get("recompute") is CheckpointPolicy.MUST_SAVE}
        backward = set(info.required_bw_nodes)
        results = tree_leaves(graph.output_node().args)[: options["num_fwd_outputs"]]
        exposed = {*info.inputs, *(x for x in results if isinstance(x, fx.Node))}
        joint = Joint(
            graph,
            forward=set(info.required_fw_nodes),
            backward=backward - objects,
            checkpointed=again,
            kept=kept - again,
            written=written(graph),
            exposed=exposed - set(info.static_lifetime_input_nodes),
        )
        return choose(joint) + [node for node in objects if node in backward]

    def written(graph: fx.Graph) -> set[fx.Node]:
        """By the graph itself, or by AOTAutograd afterwards."""
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        inputs = graph.find_nodes(op="placeholder")
        later = {x for x in inputs if x.meta.get("desc") in updated}
        return later | {copy.args[0] for copy in copies}

    def reordered(backward: fx.GraphModule) -> fx.GraphModule:
        """An ordinary module would compile its Python again after each change to its graph."""
        return _LazyGraphModule.from_graphmodule(reorder(backward))

    if config.cse:
        _merge_repeats(module.graph)
    hooks = {"choose_saved_values_set": chosen, "reordering_to_mimic_autograd_engine": reordered}
    with patch.multiple(partitioners, **hooks), config.patch(cse=False):
        return partitioners.min_cut_rematerialization_partition(module, inputs, **options)


def _merge_repeats(graph: fx.Graph) -> None:
    """PyTorch's own pass for this first imports most of Inductor, which takes half a second."""
    # Equal results are still separate tensors.
    returned = storages(x for node in graph.output_node().all_input_nodes for x in tensors_of(node))
    seen: dict[object, fx.Node] = {}
    for node in [node for node in graph.nodes if node.op == "call_function"]:
        is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
        if is_higher_order or node.is_impure(impure_random=False):
            seen.clear()
        elif not (_is_unique(node) or returned & storages(tensors_of(node))):
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def _is_unique(node: fx.Node) -> bool:
    is_fresh = node.target is aten.empty.memory_format or node.meta.get("unbacked_bindings")
    return bool(is_fresh) or _draws(node) or str(node.target) in STARTS


def _draws(node: fx.Node) -> bool:
    """Attention is tagged as random even without dropout."""
    return is_tagged_random(node) and named_arguments(node).get("dropout_p") != 0


def handed_on(graph: fx.Graph) -> dict[fx.Node, int]:
    """The inputs that are objects, such as a DTensor's mesh, and that no operator takes."""
    inputs = enumerate(graph.find_nodes(op="placeholder"))
    unused = ((node, n) for n, node in inputs if all(user.op == "output" for user in node.users))
    return {node: position for node, position in unused if not _is_ordinary(node)}


def _is_ordinary(node: fx.Node) -> bool:
    values = tree_leaves(node.meta.get("val"))
    kinds = Tensor | torch.SymInt | torch.SymFloat | torch.SymBool | int | float | None
    is_higher_order = isinstance(node.target, torch._ops.HigherOrderOperator)
    return not is_higher_order and all(isinstance(value, kinds) for value in values)
