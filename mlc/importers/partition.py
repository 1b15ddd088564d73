"""Chooses which values a forward graph saves, and which its backward graph computes again.

The choice is a minimum cut. Every cost is in bytes of memory traffic, as fusion will arrange it.
"""

import operator
from typing import Any

import torch
from torch import fx

from mlc.importers.aten import LOWERINGS
from mlc.importers.attention import ATTENTION, BACKWARD, FORWARD
from mlc.importers.linear import LINEAR
from mlc.importers.masks import drop_constant_masks
from mlc.importers.nodes import aten, has_tag, is_tagged_random, is_view, readers
from mlc.importers.random import RANDOM
from mlc.importers.saved import mark_saved
from mlc.importers.torch_hooks import partitioner
from mlc.importers.torch_hooks.partitioner import Joint, bytes_of

_KEPT = 2.25
"""What it costs to keep a byte until backward. Repeating a pass over an activation costs less, and
repeating the cast of an fp32 weight costs more."""
_LAUNCH = 100_000
"""Little, because a kernel that only needs saved tensors runs beside the one before it."""
_LAST_RESORT = 1000
"""A factor for what must not be saved if there is any other way."""

_PRODUCTS = {aten.mm, aten.bmm, aten.addmm, aten.baddbmm}
_ANCHORS = {*_PRODUCTS, aten.convolution, aten.convolution_backward}
_ANCHORS |= {whole.overloadpacket for whole in (ATTENTION, FORWARD, BACKWARD, LINEAR)}
_CHEAP = {aten._to_copy, aten.clone, aten.cat, aten.constant_pad_nd, aten.flip}
_CHEAP.add(RANDOM.overloadpacket)


def partition(module: fx.GraphModule, inputs: Any, **options: Any) -> Any:
    """The forward and the backward graph of a joint graph."""
    drop_constant_masks(module)
    forward, backward = partitioner.partition(saved_values, module, inputs, **options)
    mark_saved(forward, backward, options["num_fwd_outputs"])
    return forward, backward


def saved_values(joint: Joint) -> list[fx.Node]:
    """Each node is two vertices. A cut before `made` repeats it, and one after `made` saves it."""
    import networkx  # It is slow to import, and only training needs it.

    network: Any = networkx.DiGraph()
    network.add_nodes_from(["forward", "backward"])

    def add_edge(start: object, end: object, cost: float | None = None) -> None:
        """An edge without a cost cannot be cut."""
        network.add_edge(start, end, **({} if cost is None else {"capacity": int(cost)}))

    costs = _Costs(joint)
    wanted = [node for node in costs.early if costs.is_wanted(node)]
    for node in wanted:
        add_edge((node, "known"), "backward")
    pending, seen = list(wanted), set(wanted)
    while pending:
        node = pending.pop()
        made, known, again = (node, "made"), (node, "known"), costs.to_repeat(node)
        add_edge("forward", made, again)
        add_edge(made, known, costs.to_save(node))
        for source in node.all_input_nodes if again is not None else ():
            add_edge((source, "known"), made)
            if source not in seen:
                seen.add(source)
                pending.append(source)
    _, (before, _) = networkx.minimum_cut(network, "forward", "backward")
    return [n for n in costs.early if (n, "made") in before and (n, "known") not in before]


class _Costs:
    def __init__(self, joint: Joint) -> None:
        self.joint = joint
        self.early: dict[fx.Node, None] = {}
        """The nodes that the forward graph could compute, in order."""
        self.depths: dict[fx.Node, int] = {}
        """How many kernels that cannot fuse with each other come before a node."""
        for node in joint.graph.nodes:
            is_free = node not in joint.backward and (_is_in_passing(node) or _is_number(node))
            if node in joint.forward or (is_free and self.early.keys() >= {*node.all_input_nodes}):
                self.early[node] = None
                before = (self.depths[source] for source in node.all_input_nodes)
                self.depths[node] = max(before, default=0) + _is_barrier(node)
        self.scores = {node for end in self.early for node in _attention_scores(end, joint)}
        exposed = {_base(node) for node in joint.exposed}
        self.unsafe = {node for node in exposed if not self.is_saved_by_eager(node)}
        """What the caller may have overwritten by the time that backward runs."""
        self.reads: dict[fx.Node, int] = {}
        """The size of the largest tensor in memory that a node is computed from."""
        for node in self.early:
            sources = node.all_input_nodes
            self.reads[node] = max(map(self.traffic_from, sources), default=0)

    def traffic_from(self, node: fx.Node) -> int:
        is_inline = is_view(node) or (_is_in_passing(node) and not self.is_stored(node))
        return self.reads[node] if is_inline else bytes_of(node)

    def is_wanted(self, node: fx.Node) -> bool:
        """Whether something that only the backward graph can compute uses the node."""
        late = (user for user in node.users if user not in self.early and user.op != "output")
        return node in self.joint.backward or any(late)

    def is_saved_by_eager(self, node: fx.Node) -> bool:
        users = (user for user in readers(node) if user.op != "output")
        return any(
            user not in self.joint.forward or user in self.joint.checkpointed for user in users
        )

    def is_stored(self, node: fx.Node) -> bool:
        """Whether the forward graph writes the node to memory in any case."""
        users = (user for user in readers(node) if user in self.joint.forward)
        return any(map(_is_barrier, users)) or self.outlasts_a_kernel(node)

    def outlasts_a_kernel(self, node: fx.Node) -> bool:
        """As a residual stream does, so that backward too would have to write it out."""
        users = (u for u in readers(node) if u in self.joint.forward and not _is_barrier(u))
        is_generated = 16 * self.reads[node] < bytes_of(node)
        return not is_generated and any(self.depths[user] > self.depths[node] for user in users)

    def to_save(self, node: fx.Node) -> float | None:
        example = node.meta.get("val")
        if isinstance(example, torch.SymInt):
            return 1
        if not isinstance(example, torch.Tensor):
            return None
        if is_view(node) and node not in self.joint.kept:
            return None
        size = max(bytes_of(node), 1)
        if node in self.joint.written:
            return _LAST_RESORT**2 * (size + 50 * _LAUNCH)
        if node in self.unsafe or node in self.scores or node in self.joint.checkpointed:
            return _LAST_RESORT * (size + 50 * _LAUNCH)
        if node.op == "placeholder":
            return 0
        transfers = 1 if self.is_stored(node) else 2
        return size * (transfers + _KEPT)

    def to_repeat(self, node: fx.Node) -> float | None:
        if node.op == "placeholder" or node in self.joint.kept:
            return None
        if node in self.joint.checkpointed or node in self.scores:
            return 0
        if is_view(node) or _is_number(node) or node.op == "get_attr":
            return 0
        if _is_barrier(node):
            return None
        size, source = bytes_of(node), self.reads[node]
        late = (u for u in readers(node) if u not in self.early or u in self.scores)
        if any(map(_is_barrier, late)) or self.outlasts_a_kernel(node):
            return source + 2 * size + _LAUNCH
        return size / 64 if _is_in_passing(node) else source


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def _base(node: Any) -> fx.Node:
    return _base(node.args[0]) if is_view(node) else node


def _is_number(node: fx.Node) -> bool:
    """Arithmetic on sizes and on Python floats."""
    example = node.meta.get("val")
    is_integer = isinstance(example, torch.SymInt | torch.SymBool)
    from_numbers = not any(
        isinstance(x.meta.get("val"), torch.Tensor) for x in node.all_input_nodes
    )
    return isinstance(example, torch.SymFloat) or (is_integer and from_numbers)


def _is_barrier(node: fx.Node) -> bool:
    """Whether its operands must be in memory: a matmul, a convolution, or a fallback."""
    if node.op != "call_function" or node.target is operator.getitem or is_view(node):
        return False
    return not _is_number(node) and (node.target not in LOWERINGS or _packet(node) in _ANCHORS)


def _is_in_passing(node: fx.Node) -> bool:
    """Whether a kernel that uses the node can compute it at next to no cost."""
    if node.op != "call_function" or _is_barrier(node):
        return node.op == "get_attr"
    is_simple = has_tag(node, torch.Tag.pointwise) or _packet(node) in _CHEAP or is_view(node)
    is_generated = all(isinstance(x.meta.get("val"), torch.SymInt) for x in node.all_input_nodes)
    is_cheap = is_simple or is_generated or node.target is operator.getitem
    return is_cheap and not is_tagged_random(node)


def _attention_scores(softmax: fx.Node, joint: Joint) -> list[fx.Node]:
    """All from one product to the next, if the forward graph can run them as one attention."""
    if _packet(softmax) is not aten._softmax:
        return []
    example = softmax.meta["val"]
    if softmax.args[1] not in (-1, example.dim() - 1):
        return []
    after = [softmax]
    while True:
        users = [user for user in after[-1].users if user in joint.forward]
        users = [user for user in users if not isinstance(user.meta.get("val"), torch.SymInt)]
        if len(users) != 1:
            return []
        if _packet(users[0]) in _PRODUCTS:
            break
        if not is_view(users[0]) and _packet(users[0]) not in (aten._to_copy, aten.clone):
            return []
        after += users

    def count(node: fx.Node) -> int:
        value = node.meta.get("val")
        return bytes_of(node) // value.itemsize if isinstance(value, torch.Tensor) else 0

    paths = [[softmax]]
    seen = {softmax}
    for path in paths:  # The nearest product first.
        for source in path[-1].all_input_nodes:
            if source not in seen and count(source) == count(softmax):
                seen.add(source)
                if _packet(source) in _PRODUCTS:
                    return [*after, *path, source]
                if _is_in_passing(source):
                    paths.append([*path, source])
    return []
