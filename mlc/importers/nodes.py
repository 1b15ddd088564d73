"""Questions about the nodes of an ATen graph."""

import operator
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves
from xdsl.dialects.builtin import FileLineColLoc, IntAttr, LocationAttr, StringAttr, UnknownLoc

aten: Any = torch.ops.aten


def examples_of(node: fx.Node) -> list[Any]:
    """What tracing has found for each of the node's results."""
    example = node.meta.get("val")
    return [example] if isinstance(example, Tensor) else tree_leaves(example)


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [example for example in examples_of(node) if isinstance(example, Tensor)]


def has_tag(node: fx.Node, tag: torch.Tag) -> bool:
    return tag in getattr(node.target, "tags", ())


def is_tagged_random(node: fx.Node) -> bool:
    return has_tag(node, torch.Tag.nondeterministic_seeded)


def named_arguments(node: Any) -> dict[str, Any]:
    """All of an operator's arguments in the order of its schema, with the defaults filled in."""
    parameters = node.target._schema.arguments
    given = dict(zip((parameter.name for parameter in parameters), node.args)) | node.kwargs
    return {p.name: given.get(p.name, p.default_value) for p in parameters}


def split_arguments(node: Any, named: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Makes an argument a keyword only if the node's schema says that it must be."""
    parameters = node.target._schema.arguments
    positional = tuple(named[p.name] for p in parameters if not p.kwarg_only)
    return positional, {p.name: named[p.name] for p in parameters if p.kwarg_only}


def producer(node: Any) -> Any:
    """The call that gives the node's value, perhaps as one of several."""
    return node.args[0] if node.target is operator.getitem else node


def is_view(node: fx.Node) -> bool:
    target = producer(node).target
    return getattr(target, "is_view", False) or target is aten._unsafe_view.default


def readers(node: fx.Node) -> Iterator[fx.Node]:
    """What uses the node's elements, directly or through views."""
    for user in node.users:
        if is_view(user):
            yield from readers(user)
        elif not isinstance(user.meta.get("val"), torch.SymInt):
            yield user


def viewed(node: fx.Node) -> Any:
    """The node whose memory this one shares, if any."""
    source = producer(node)
    shares = getattr(source.target, "is_view", False) or source.target is aten.copy_.default
    return source.args[0] if shares else None


def bases(node: Any) -> Iterator[fx.Node]:
    """The node, what it is a view of, and so on."""
    while node is not None:
        yield node
        node = viewed(node)


def last_base(node: fx.Node) -> fx.Node:
    """The node that owns this one's memory."""
    return list(bases(node))[-1]


def location_of(node: fx.Node) -> LocationAttr:
    """The innermost line of the node's trace that is the user's own."""
    return _location(node.meta.get("stack_trace"))


@lru_cache(maxsize=4096)
def _location(stack_trace: str | None) -> LocationAttr:
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace or "")
    library = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")
    frames = [frame for frame in frames if not frame[0].startswith(library)] or frames
    if not frames:
        return UnknownLoc()
    return FileLineColLoc(StringAttr(frames[-1][0]), IntAttr(int(frames[-1][1])), IntAttr(0))
