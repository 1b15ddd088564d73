"""Step one of fusion: which values are computed once, and in what layout.

Such a value is a *node*. Every other value is computed again, inline, by each node that needs it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder, replace, users
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.op import Op
from mlc.dialects.scalar import FUNCTIONS
from mlc.dialects.types import TensorType, type_of
from mlc.plugins import CostModel
from mlc.transforms import layouts
from mlc.transforms.fusion import matrices
from mlc.transforms.fusion.costs import stored_values
from mlc.transforms.fusion.overwriting import in_place_scatters
from mlc.transforms.fusion.places import Place, Places
from mlc.transforms.rewriting import looked_up, operands_at, through_views

_SLOW = 20
"""In instructions."""


class Read(NamedTuple):
    """A node's use of a value in memory. Without an index, no register can stand in for it."""

    value: SSAValue
    at: Index | None


@dataclass(eq=False)
class Node:
    op: Op
    number: int
    domain: Shape
    """What it runs over: a reduction's operand, a scatter's values, or else its result."""
    reads: list[Read] = field(default_factory=list)
    after: list[Node] = field(default_factory=list)
    """The nodes that read what it overwrites."""
    layout: tuple[int, ...] = ()
    """The dimensions of the domain as memory has them, from the slowest to the fastest."""
    index: Index = ()
    """The element of the domain that position `p` of its kernel computes."""

    def index_of(self, result: SSAValue) -> Index:
        return indexing.broadcast(self.index, type_of(result).shape)


class Nodes:
    """The nodes of a function, in order. Adds the copies that operands and updates need."""

    def __init__(self, function: core.FuncOp, model: CostModel) -> None:
        self.model, self.sizes = model, model.sizes
        self.nodes: list[Node] = []
        self.places = Places()
        self._copies: dict[tuple[SSAValue, Shape], SSAValue] = {}
        """Of operands, by their strides. All the ops that need one share it."""
        ops = list(core.ops_of(function.body))
        self._assignments = {op.operands[0]: op for op in ops if isinstance(op, graph.AssignOp)}
        for argument in function.body.args:
            if isinstance(argument.type, TensorType):
                self.places[argument] = Place(argument, argument.type.strides)
        stored = stored_values(ops, model)
        self._in_place = in_place_scatters(ops, stored)
        self._readers: dict[SSAValue, list[Node]] = {}
        for op in ops:
            if isinstance(op, core.StridedOp):
                root, _, start = self.places[self._in_memory(op, 0)]
                self.places[op.result] = Place(root, op.type.strides, start + op.offset)
            elif isinstance(op, core.ReturnOp):
                for number, operand in enumerate(op.operands):
                    if isinstance(operand.type, TensorType):
                        self._in_memory(op, number)
            elif isinstance(op, graph.MaterializeOp) and self._is_needless(op):
                replace(op, op.operands[0])
            elif isinstance(op, core.ExternOp) or (op.results and op.result in stored):
                self._add(op)
        self._add_assignments()

    def is_new_tensor(self, value: SSAValue) -> bool:
        """Whether the value needs memory of its own, as an operand's copy does not."""
        if not isinstance(op := value.owner, graph.MaterializeOp):
            return False
        return self._copies.get((op.operands[0], op.type.strides)) is not value

    def slow_values(self, node: Node) -> list[SSAValue]:
        """The results of slow scalar functions that the node computes on its way."""
        found, pending = dict[SSAValue, None](), list(node.op.operands)
        for value in pending:
            is_new = value not in self.places and value not in found
            if is_new and isinstance(value.owner, core.MapOp | graph.ViewOp):
                found[value] = None
                pending += value.owner.operands
        maps = (x.owner for x in found if isinstance(x.owner, core.MapOp))
        return [op.result for op in maps if FUNCTIONS[op.function].cost >= _SLOW]

    def _in_memory(self, op: Op, number: int) -> SSAValue:
        """Makes an operand something that lies in memory under its own type."""
        value = op.operands[number]
        place = self.places.get(value)
        if place is None or place.strides != type_of(value).strides:
            op.operands[number] = self._copy(op, value, type_of(value).strides)
        return op.operands[number]

    def _copy(self, before: Op, value: SSAValue, strides: Shape | None = None) -> SSAValue:
        copy = Builder(before).materialize(value, strides)
        assert isinstance(copy.owner, Op)
        self._add(copy.owner)
        return copy

    def _add(self, op: Op) -> None:
        domain = _domain_of(op)
        reads = self._prepare_operands(op, domain)
        node = Node(op, len(self.nodes), domain, reads, layout=self._layout(op, domain))
        reduced = op.dims if isinstance(op, graph.RowOp) else ()
        order = tuple(sorted(node.layout, key=lambda dim: dim in reduced))
        node.index = indexing.unflatten(expr.index("p", expr.product(domain)), domain, order)
        self.nodes.append(node)
        if isinstance(op, graph.ScatterOp):
            node.after = self._readers.pop(op.source, [])
        for read in reads:
            self._readers.setdefault(self.places[read.value].root, []).append(node)
        for result in op.results:
            if isinstance(op, graph.MaterializeOp | core.ExternOp):
                strides = type_of(result).strides
            elif isinstance(op, graph.ScatterOp):
                strides = self.places[op.source].strides
            elif isinstance(op, graph.ScanOp):
                strides = matrices.strides_for_result(result, node.layout)
            else:
                strides = matrices.strides_for_result(result, order)
            self.places[result] = Place(result, strides)

    def _prepare_operands(self, op: Op, domain: Shape) -> list[Read]:
        """Adds the copies that the op needs, and gives what it then reads."""

        def windows(count: int) -> list[Read]:
            return [Read(self._operand_window(op, number).root, None) for number in range(count)]

        if isinstance(op, core.ExternOp | graph.MatmulOp):
            return windows(len(op.operands))
        if isinstance(op, graph.KeyLoop):
            reads = windows(op.matrices)
            return reads + [Read(read.value, None) for read in self._reads(op, op.score_shape)]
        if isinstance(op, graph.ScatterOp):
            self._free_destination(op)
        if isinstance(op, graph.ScatterOp | graph.AssignOp):
            return [Read(op.operands[0], None), *self._reads(op, domain)]
        return self._reads(op, domain)

    def _is_needless(self, copy: graph.MaterializeOp) -> bool:
        """Whether a scatter has already made the new tensor."""
        value = first = copy.operands[0]
        while isinstance(first.owner, graph.ScatterOp):
            first = first.owner.source
        is_new = first is not value and isinstance(first.owner, Op) and value.has_one_use()
        return is_new and value.type == copy.type == self.places.buffer_type(value)

    def _free_destination(self, op: graph.ScatterOp) -> None:
        """Leaves the scatter with a destination that it may overwrite, and does not read."""
        if op not in self._in_place:
            op.operands[0] = self._copy(op, op.source)
            return
        self._assignments.pop(op.source, None)
        if any(read.value is op.source for read in self._reads(op, type_of(op.operands[1]).shape)):
            for number, operand in list(enumerate(op.operands))[1:]:
                op.operands[number] = self._copy(op, operand)

    def _add_assignments(self) -> None:
        """They come last, and one that depends on an assigned argument goes through a copy."""
        for op in self._assignments.values():
            target = type_of(op.operands[0])
            roots = {self.places[read.value].root for read in self._reads(op, target.shape)}
            if not roots.isdisjoint(self._assignments):
                op.operands[1] = self._copy(op, op.operands[1])
        for op in self._assignments.values():
            self._add(op)

    def _reads(self, root: Op, domain: Shape) -> list[Read]:
        found = self._elements_read(root, domain)
        return list(dict.fromkeys(Read(x, at if is_plain else None) for x, at, is_plain in found))

    def _elements_read(self, root: Op, domain: Shape) -> Iterator[tuple[SSAValue, Index, bool]]:
        """Each value in memory, where it is read, and whether that is without guard or lookup."""
        seen: set[tuple[SSAValue, Index, bool]] = set()
        pending = [(root, indexing.identity(domain), True)]
        while pending:
            op, index, is_plain = pending.pop()
            if isinstance(op, graph.GatherOp):
                yield *through_views(op.source, _typical_element(op, index)), False
            for value, inner, guards in operands_at(op, index):
                key = (value, inner, is_plain and not guards)
                if value in self.places:
                    yield key
                elif key not in seen and isinstance(value.owner, Op):
                    seen.add(key)
                    pending.append((value.owner, inner, key[2]))

    def _layout(self, op: Op, domain: Shape) -> tuple[int, ...]:
        """Follows the memory order of the result if that is fixed, and else of a whole operand."""
        whole, dims, addresses = indexing.identity(domain), range(len(domain)), []
        if isinstance(op, graph.MaterializeOp | graph.AssignOp):
            addresses = [indexing.offset(whole, type_of((op.results or op.operands)[0]).strides)]
        elif not (isinstance(op, core.ExternOp | graph.MatmulOp | graph.KeyLoop) or _is_bias(op)):
            reads = sorted(self._elements_read(op, domain), key=lambda read: not read[2])
            addresses = [self.places[value].address(index) for value, index, _ in reads]
        single = [dim for dim in dims if domain[dim] == 1]
        varying = [dim for dim in dims if domain[dim] != 1]
        for steps in (layouts.steps(address, len(whole), self.sizes) for address in addresses):
            if all(steps[dim] for dim in varying):
                return (*single, *sorted(varying, key=lambda dim: -steps[dim]))
        return tuple(dims)

    def _operand_window(self, op: Op, number: int) -> Place:
        """Copies an operand that strides, or the tensor cores' loads, cannot reach."""
        value = op.operands[number]
        if isinstance(op, core.ExternOp):
            is_reachable = self.places.window(value) is not None
            strides = None if is_reachable else indexing.dense_strides(type_of(value).shape)
        else:
            strides = matrices.strides_for_copy(op, number, self.places, self.sizes)
        if strides is not None:
            if (value, strides) not in self._copies:
                self._copies[value, strides] = self._copy(op, value, strides)
            op.operands[number] = self._copies[value, strides]
        return self.places.of_operand(op.operands[number])


def _domain_of(op: Op) -> Shape:
    if isinstance(op, graph.ScatterOp | graph.AssignOp):
        return type_of(op.operands[1]).shape
    if isinstance(op, graph.RowOp):
        return type_of(op.operands[0]).shape
    return op.type.shape if op.results else ()


def _is_bias(op: Op) -> bool:
    """An attention reads such a map along its rows, whatever it was computed from."""
    values = [op.result] if isinstance(op, core.MapOp) else []
    values += [user.result for x in values for user in users(x) if isinstance(user, graph.ViewOp)]
    return any(isinstance(u, graph.Attention) and x in u.extras for x in values for u in users(x))


def _typical_element(op: graph.GatherOp, index: Index) -> Index:
    """What the gather would read if each of its lookups counted up."""
    counts = (indexing.flatten(at, type_of(x).shape) for x, at, _ in operands_at(op, index))
    lookups = {f"i{number}": count for number, count in enumerate(counts)}
    return tuple(expr.substitute(i, lookups) for i in looked_up(op, index)[0])
