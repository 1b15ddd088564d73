"""Step two of fusion: which nodes share a kernel.

A group runs over the positions `0 <= p < size`, and each member maps `p` to one of its elements.
Two groups can merge when every value that passes between them is read at the very position that
computes it, if need be after renumbering the positions of one.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import product

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.expr import Size
from mlc.dialects.kernel import MOST_BUFFERS, RUN
from mlc.dialects.op import Op
from mlc.dialects.types import DType, type_of
from mlc.transforms.fusion.nodes import Node, Nodes, Read

_MOST_EPILOGUE_BUFFERS = 20
"""An epilogue shares its registers with the accumulators."""
_MOST_MATMULS = 3


@dataclass(eq=False)
class Group:
    members: list[Node]
    position: int
    """Its place in the order of execution."""
    size: Size
    columns: Size | None
    """The length of the rows that it reduces: `p` is `row*columns + column`."""
    anchors: list[Node]
    """Its matmuls, or its loop over keys."""
    is_closed: bool
    buffers: set[SSAValue]
    inputs: dict[Group, list[tuple[Node, Read]]] = field(default_factory=dict)
    users: dict[Group, None] = field(default_factory=dict)
    refusals: dict[Group, str] = field(default_factory=dict)
    """For each of its inputs, in the end, why the two did not merge."""

    @property
    def is_pointwise(self) -> bool:
        return self.columns is None and not self.anchors

    @property
    def extents(self) -> indexing.Shape:
        """Of its kernel's domain."""
        if self.anchors:
            return self.anchors[0].domain
        return (self.size // self.columns, self.columns) if self.columns else (1, self.size)

    def ops(self) -> Iterator[Op]:
        return (member.op for member in self.members)

    def can_reduce(self, other: Group) -> bool:
        """Whether the other group's reductions fit this one's rows, or its matmul's epilogue."""
        if other.anchors or not self.anchors:
            return not other.anchors and self.columns == other.columns
        anchor = self.anchors[0]
        has_runs = isinstance(anchor.op, graph.MatmulOp) and anchor.domain[-1] % RUN == 0
        scans = any(isinstance(op, graph.ScanOp) for op in other.ops())
        return has_runs and other.columns == RUN and not scans


def group_nodes(nodes: Nodes) -> list[Group]:
    """Visits each node once, and merges it with its neighbours, the latest first."""
    return _Grouper(nodes).run()


class _Grouper:
    def __init__(self, nodes: Nodes) -> None:
        self.nodes = nodes
        self.producers: dict[SSAValue, Node] = {}
        self.groups: dict[Node, Group] = {}
        self.siblings: dict[Hashable, Node] = {}

    def run(self) -> list[Group]:
        refusals: list[tuple[Node, Node, str]] = []
        for node in self.nodes.nodes:
            group = self.start_group(node)
            neighbours = sorted(group.inputs, key=lambda other: -other.position)
            for member in [other.members[0] for other in neighbours]:
                pair = sorted((self.groups[member], self.groups[node]), key=lambda g: g.position)
                if reason := self.try_merge(*pair):
                    refusals.append((member, node, reason))
            if isinstance(node.op, graph.MatmulOp):
                self.join_sibling(node, group)
            elif isinstance(node.op, graph.RowOp | core.MapOp | graph.MaterializeOp):
                self.join_readers(node)
        for producer, reader, reason in refusals:
            if self.groups[producer] is not self.groups[reader]:
                self.groups[reader].refusals[self.groups[producer]] = reason
        return sorted(set(self.groups.values()), key=lambda group: group.position)

    def start_group(self, node: Node) -> Group:
        op = node.op
        reduced = op.dims if isinstance(op, graph.RowOp) else None
        group = Group(
            members=[node],
            position=node.number,
            size=expr.product(node.domain),
            columns=None if reduced is None else expr.product(node.domain[d] for d in reduced),
            anchors=[node] if isinstance(op, graph.MatmulOp | graph.KeyLoop) else [],
            is_closed=isinstance(op, core.ExternOp | graph.AssignOp) or "combine" in op.properties,
            buffers={*op.results, *(read.value for read in node.reads)},
        )
        for read in node.reads:
            root = self.nodes.places[read.value].root
            if producer := self.producers.get(root):
                direct = root is read.value and not isinstance(producer.op, graph.ScatterOp)
                link = Read(root, read.at if direct else None)
                group.inputs.setdefault(self.groups[producer], []).append((node, link))
                self.groups[producer].users[group] = None
        for earlier in (self.groups[reader] for reader in node.after):
            group.inputs.setdefault(earlier, []).append((node, Read(op.operands[0], None)))
            earlier.users[group] = None
        self.groups[node] = group
        self.producers.update(dict.fromkeys(op.results, node))
        return group

    def join_sibling(self, node: Node, group: Group) -> None:
        """Matmuls with one left operand, and right operands laid out alike, run side by side."""
        left, right = map(self.nodes.places.of_operand, node.op.operands)
        kind = type_of(node.op.operands[0])
        key = (left, kind, node.domain, right.strides, node.op.literals_text)
        if sibling := self.siblings.get(key):
            first = self.groups[sibling]
            # A tile takes at least 64 columns of such an operand, and fp32 has room for one.
            is_wide = kind.dtype is DType.f32 and right.strides[-1] == 1
            if len(first.anchors) < (1 if is_wide else _MOST_MATMULS) and first not in group.inputs:
                self.merge_if_ordered(first, group)
        self.siblings[key] = node

    def join_readers(self, node: Node) -> None:
        """Nodes that walk through one value in the same order read it once.

        Reductions do so with each other. A map does with one that computes the same slow function,
        as an activation that backward repeats does with its gradient.
        """
        is_reduction = isinstance(node.op, graph.RowOp)
        kinds = [self.groups[node].columns] if is_reduction else self.nodes.slow_values(node)
        for kind, (value, index) in product(kinds, node.reads):
            group = self.groups[node]
            if index is None or type_of(value).numel != group.size:
                continue
            position = indexing.flatten(indexing.compose(index, node.index), type_of(value).shape)
            key = (value, position, kind)
            other = self.groups[self.siblings.get(key, node)]
            first, second = sorted((other, group), key=lambda g: g.position)
            is_open = first.size == second.size and not (first.is_closed or second.is_closed)
            fits = first.can_reduce(second) if is_reduction else second.is_pointwise and is_open
            if first is not second and first not in second.inputs and fits:
                self.merge_if_ordered(first, second)
            self.siblings[key] = node

    def try_merge(self, first: Group, second: Group) -> str | None:
        """Gives the reason if it refuses."""
        if first is second or first not in second.inputs:
            return None
        if first.is_closed or second.is_closed:
            return "A call of PyTorch, an assignment or an atomic scatter runs alone."
        links: list[tuple[Size, Size]] = []
        for reader, (value, index) in second.inputs[first]:
            if index is None and isinstance(reader.op, graph.MatmulOp | graph.KeyLoop):
                return "A matmul or an attention loads its operands from memory."
            if index is None:
                return "The memory is gathered from, padded, joined, restrided or overwritten."
            shape = type_of(value).shape
            written = indexing.flatten(self.producers[value].index_of(value), shape)
            links.append((written, indexing.flatten(indexing.compose(index, reader.index), shape)))
        value = second.inputs[first][0][1].value
        count = type_of(value).numel
        written, read = links[0]
        if not (first.is_pointwise or second.is_pointwise or first.can_reduce(second)):
            return "A kernel has one matmul, one attention, or reductions over rows of one length."
        if first.size == second.size and all(a == b for a, b in links):
            return self.merge_if_ordered(first, second)
        if count == second.size and (unread := indexing.invert(read, "p", count)) is not None:
            unwritten = indexing.invert(written, "p", count) if first.is_pointwise else None
            # A value that only `second` reads is never stored, so its order counts for nothing.
            is_passed_on = len(first.members) == 1 and value.has_one_use()
            if unwritten is not None and (is_passed_on or not second.is_pointwise):
                moved, renumbering = first, _at(unwritten, read)
                aligned = all(_at(a, renumbering) == b for a, b in links)
            elif second.is_pointwise:
                moved, renumbering = second, _at(unread, written)
                aligned = all(a == _at(b, renumbering) for a, b in links)
            else:
                return "The reduction needs the elements in another order than they are computed."
            if aligned:
                return self.merge_if_ordered(first, second, (moved, renumbering))
        renumbering = _to_rows(first, second)
        if renumbering is not None and all(a == _at(b, renumbering) for a, b in links):
            return self.merge_if_ordered(first, second, (second, renumbering))
        return "An element is read at other positions than the one that computes it."

    def merge_if_ordered(
        self, first: Group, second: Group, renumber: tuple[Group, Size] | None = None
    ) -> str | None:
        """Merges `second` into `first`, or gives the reason why not."""
        has_anchor = first.anchors or second.anchors
        limit = _MOST_EPILOGUE_BUFFERS if has_anchor else MOST_BUFFERS
        if len(first.buffers) + len(second.buffers - first.buffers) > limit:
            return f"One kernel would have more than {limit} buffers."
        if not self.nodes.model.merges(first.ops(), second.ops()):
            return f"The cost model {self.nodes.model.name!r} keeps them apart."
        if any(other.position > first.position for other in second.inputs):
            if any(user.position < second.position for user in first.users):
                return "Other kernels have to run between the two."
            first.position = second.position
        if renumber:
            moved, renumbering = renumber
            for member in moved.members:
                member.index = tuple(_at(i, renumbering) for i in member.index)
            first.size = (second if moved is first else first).size
        first.columns = first.columns or second.columns
        first.members += second.members
        first.anchors += second.anchors
        first.buffers |= second.buffers
        self.groups.update(dict.fromkeys(second.members, first))
        first.users.pop(second, None)
        second.inputs.pop(first, None)
        for source, links in second.inputs.items():
            first.inputs.setdefault(source, []).extend(links)
            del source.users[second]
            source.users[first] = None
        for user in second.users:
            user.inputs.setdefault(first, []).extend(user.inputs.pop(second))
            first.users[user] = None
        return None


def _to_rows(first: Group, second: Group) -> Size | None:
    """Renumbers maps over the elements that `first` reduces, as in a softmax over columns."""
    if first.anchors or not second.is_pointwise or first.size != second.size:
        return None
    for reduction, other in product(first.members, second.members):
        is_alike = (reduction.domain, reduction.layout) == (other.domain, other.layout)
        if is_alike and isinstance(reduction.op, graph.RowOp):
            rows, own = (indexing.flatten(node.index, node.domain) for node in (reduction, other))
            inverse = indexing.invert(own, "p", second.size)
            return None if inverse is None else _at(inverse, rows)
    return None


def _at(value: Size, position: Size) -> Size:
    return expr.substitute(value, {"p": position})
