"""Replaces attention masks that depend on no input, and that a flag can express.

Models often build a causal mask from `arange`. With the flag, kernels skip the hidden keys.
"""

from functools import cache
from typing import Any

import torch
from torch import Tensor, fx

from mlc.importers.attention import ATTENTION, BACKWARD, FORWARD
from mlc.importers.nodes import named_arguments, split_arguments
from mlc.importers.torch_hooks.dynamo import real_tensors

_MOST_ELEMENTS = 1 << 27


def drop_constant_masks(module: fx.GraphModule) -> None:
    graph = module.graph
    calls = [node for node in graph.nodes if node.target in (ATTENTION, FORWARD, BACKWARD)]
    if not any(_mask_of(call) for call in calls):
        return
    constants: dict[fx.Node, None] = {}
    for node in graph.nodes:
        if _is_plain(node) and constants.keys() >= {*node.all_input_nodes}:
            constants[node] = None

    @cache
    def value_of(node: fx.Node) -> Any:
        args, kwargs = fx.map_arg((node.args, node.kwargs), value_of)
        return node.target(*args, **kwargs)  # pyright: ignore[reportCallIssue]

    for call in calls:
        if (mask := _mask_of(call)) is None or mask not in constants:
            continue
        with real_tensors():
            seen = value_of(mask)
            is_whole = bool(seen.all())
            is_causal = not is_whole and _is_causal(seen, call)
        if is_whole or is_causal:
            named = named_arguments(call)
            named.update(attn_mask=None, is_causal=is_causal or named["is_causal"])
            call.args, call.kwargs = split_arguments(call, named)
    for node in reversed(constants):
        if not node.users:
            graph.erase_node(node)
    module.recompile()


def _mask_of(call: fx.Node) -> fx.Node | None:
    mask = named_arguments(call)["attn_mask"]
    return mask if isinstance(mask, fx.Node) and mask.meta["val"].dtype is torch.bool else None


def _is_plain(node: fx.Node) -> bool:
    """Whether the node is a small tensor that its arguments determine."""
    example = node.meta.get("val")
    if not isinstance(node.target, torch._ops.OpOverload) or not isinstance(example, Tensor):
        return False
    is_pure = node.target.namespace in ("aten", "prims") and not node.is_impure()
    is_defined = "empty" not in node.target.name()
    count = example.numel()
    return is_pure and is_defined and isinstance(count, int) and count <= _MOST_ELEMENTS


def _is_causal(mask: Tensor, call: fx.Node) -> bool:
    named = named_arguments(call)
    lengths = [named[name].meta["val"].size(-2) for name in ("query", "key")]
    is_full = all(isinstance(n, int) for n in lengths) and list(mask.shape[-2:]) == lengths
    return is_full and torch.equal(mask, torch.ones_like(mask).tril())
