"""Step one of fusion: which values are computed once, and in what layout.

Such a value is a *node*. Every other value is computed again, inline, by each node that needs it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import permutations
from typing import NamedTuple

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder, replace, users
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.op import Op
from mlc.dialects.scalar import FUNCTIONS
from mlc.dialects.types import DType, TensorType, tensor, type_of
from mlc.plugins import CostModel
from mlc.transforms import layouts
from mlc.transforms.fusion.costs import stored_values
from mlc.transforms.fusion.overwriting import in_place_scatters
from mlc.transforms.rewriting import looked_up, operands_at, through_views

_LINE_BYTES = 128
_SLOW = 20
"""In instructions."""
_MOST_PERMUTED = 5


class Place(NamedTuple):
    """Where a value lies: in the memory of `root`."""

    root: SSAValue
    strides: Shape
    start: Size = 0

    def address(self, index: Index) -> Size:
        return self.start + indexing.offset(index, self.strides)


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
        self.places: dict[SSAValue, Place] = {}
        self._copies: dict[tuple[SSAValue, Shape], SSAValue] = {}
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

    def buffer_type(self, root: SSAValue) -> TensorType:
        return tensor(type_of(root).dtype, type_of(root).shape, self.places[root].strides)

    def is_new_tensor(self, value: SSAValue) -> bool:
        """Whether the value needs memory of its own, as an operand's copy does not."""
        if not isinstance(op := value.owner, graph.MaterializeOp):
            return False
        return self._copies.get((op.operands[0], op.type.strides)) is not value

    def window(self, value: SSAValue) -> Place | None:
        """A view of something in memory, as a place of its own, if strides can express it."""
        source, index = through_views(value)
        place = self.places.get(source)
        strided = place and indexing.as_strides(place.address(index), type_of(value).shape)
        return Place(place.root, *strided) if place and strided else None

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

    def _copy(self, before: Op, value: SSAValue, strides: Shape, shared: bool = False) -> SSAValue:
        if shared and (value, strides) in self._copies:
            return self._copies[value, strides]
        copy = Builder(before).materialize(value, strides)
        assert isinstance(copy.owner, Op)
        self._add(copy.owner)
        if shared:
            self._copies[value, strides] = copy
        return copy

    def _add(self, op: Op) -> None:
        reads: list[Read] = []
        domain = op.type.shape if op.results else ()
        if isinstance(op, core.ExternOp | graph.MatmulOp | graph.KeyLoop):
            reads = [Read(self._operand_window(op, i).root, None) for i in _window_operands(op)]
        elif isinstance(op, graph.ScatterOp | graph.AssignOp):
            domain = type_of(op.operands[1]).shape
            if isinstance(op, graph.ScatterOp):
                self._free_destination(op)
            reads = [Read(op.operands[0], None)]
        elif isinstance(op, graph.RowOp):
            domain = type_of(op.operands[0]).shape
        if isinstance(op, graph.KeyLoop):
            reads += [Read(read.value, None) for read in self._reads(op, op.score_shape)]
        elif not isinstance(op, core.ExternOp | graph.MatmulOp):
            reads += self._reads(op, domain)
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
            else:
                strides = _strides(result, node.layout if isinstance(op, graph.ScanOp) else order)
            self.places[result] = Place(result, strides)

    def _is_needless(self, copy: graph.MaterializeOp) -> bool:
        """Whether a scatter has already made the new tensor."""
        value = first = copy.operands[0]
        while isinstance(first.owner, graph.ScatterOp):
            first = first.owner.source
        is_new = first is not value and isinstance(first.owner, Op) and value.has_one_use()
        return is_new and value.type == copy.type == self.buffer_type(value)

    def _free_destination(self, op: graph.ScatterOp) -> None:
        """Leaves the scatter with a destination that it may overwrite, and does not read."""
        if op not in self._in_place:
            op.operands[0] = self._copy(op, op.source, indexing.dense_strides(op.type.shape))
            return
        self._assignments.pop(op.source, None)
        if any(read.value is op.source for read in self._reads(op, type_of(op.operands[1]).shape)):
            for number, operand in list(enumerate(op.operands))[1:]:
                strides = indexing.dense_strides(type_of(operand).shape)
                op.operands[number] = self._copy(op, operand, strides)

    def _add_assignments(self) -> None:
        """They come last, and one that depends on an assigned argument goes through a copy."""
        for op in self._assignments.values():
            target = type_of(op.operands[0])
            roots = {self.places[read.value].root for read in self._reads(op, target.shape)}
            if not roots.isdisjoint(self._assignments):
                op.operands[1] = self._copy(
                    op, op.operands[1], indexing.dense_strides(target.shape)
                )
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
        varying = [dim for dim in dims if domain[dim] != 1]
        for steps in (layouts.steps(address, len(whole), self.sizes) for address in addresses):
            if all(steps[dim] for dim in varying):
                return tuple(sorted(dims, key=lambda d: -steps[d] if d in varying else -(2**62)))
        return tuple(dims)

    def _operand_window(self, op: Op, number: int) -> Place:
        """Copies an operand that strides, or the tensor cores' loads, cannot reach."""
        value = op.operands[number]
        shape, dtype = type_of(value).shape, type_of(value).dtype
        place = self.places.get(value) or self.window(value)
        if isinstance(op, core.ExternOp):
            strides = indexing.dense_strides(shape)
            is_fit = place is not None
        else:
            unit = 16 // dtype.size
            is_image = isinstance(op, graph.MatmulOp) and op.patches and number == 0
            may_turn = isinstance(op, graph.MatmulOp) and not is_image
            by_columns = may_turn and self._runs_down(value)
            if dtype is DType.f8:  # The tensor cores cannot transpose these.
                by_columns = number == 1
            outer, inner = (-1, -2) if by_columns else (-2, -1)
            is_fit = place is not None and _suits_tma(place, shape, outer, inner, unit)
            if place is not None and is_image:  # Windows cannot slide over a broadcast.
                is_fit = is_fit and all(
                    step != 0 or n == 1 for n, step in zip(shape, place.strides)
                )
            if place is not None and may_turn and self._needs_whole_lines(op, number, inner):
                unit = _LINE_BYTES // dtype.size
                is_fit = is_fit and place.strides[outer] % unit == 0
            padded = list(shape)
            padded[inner] = expr.round_up(shape[inner], unit)
            order = (*range(len(shape) - 2), len(shape) + outer, len(shape) + inner)
            strides = indexing.dense_strides(tuple(padded), order)
        if not is_fit:
            op.operands[number] = self._copy(op, value, strides, shared=True)
            place = self.places[op.operands[number]]
        assert place is not None
        return place

    def _runs_down(self, matrix: SSAValue) -> bool:
        """Whether neighbours in memory are neighbours in a column, and not in a row."""
        source, index = through_views(matrix)
        address = self.places[source].address(index)
        *_, down, across = layouts.steps(address, len(type_of(matrix).shape), self.sizes)
        return down == 1 != across

    def _needs_whole_lines(self, op: Op, number: int, inner: int) -> bool:
        """Whether it pays to start each row on a cache line. Rows that straddle two load slowly."""
        value, hint = op.operands[number], self.sizes.hint
        uses = hint(op.type.shape[-1 - number])
        is_computed = isinstance(through_views(value)[0].owner, core.MapOp)
        return hint(type_of(value).shape[inner]) >= 512 and uses >= (512 if is_computed else 8192)


def _strides(value: SSAValue, order: tuple[int, ...]) -> Shape:
    """A matrix takes the padded rows of a copy of it, so that one store serves both."""
    dense = indexing.dense_strides(type_of(value).shape, _order_for_matmuls(value, order))
    copies = (op.type.strides for op in users(value) if isinstance(op, graph.MaterializeOp))
    return next((x for x in copies if x[1:] == dense[1:] == (1,)), dense)


def _order_for_matmuls(value: SSAValue, order: tuple[int, ...]) -> tuple[int, ...]:
    """`order`, or another with the same fastest dimension if that spares a matmul a copy."""
    views = [op for op in users(value) if isinstance(op, graph.ViewOp)]
    operands = [v for v in views if any(isinstance(op, graph.MatmulOp) for op in users(v.result))]
    if not operands or len(order) > _MOST_PERMUTED:
        return order

    def copies(order: tuple[int, ...]) -> int:
        strides = indexing.dense_strides(type_of(value).shape, order)
        addresses = (indexing.offset(through_views(view.result)[1], strides) for view in operands)
        return sum(
            indexing.as_strides(a, v.type.shape) is None for a, v in zip(addresses, operands)
        )

    others = ((*outer, order[-1]) for outer in permutations(order[:-1]))
    return min(others, key=copies) if copies(order) else order


def _is_bias(op: Op) -> bool:
    """An attention reads such a map along its rows, whatever it was computed from."""
    values = [op.result] if isinstance(op, core.MapOp) else []
    values += [user.result for x in values for user in users(x) if isinstance(user, graph.ViewOp)]
    return any(isinstance(u, graph.Attention) and x in u.extras for x in values for u in users(x))


def _window_operands(op: Op) -> range:
    return range(op.matrices if isinstance(op, graph.KeyLoop) else len(op.operands))


def _typical_element(op: graph.GatherOp, index: Index) -> Index:
    """What the gather would read if each of its lookups counted up."""
    counts = (indexing.flatten(at, type_of(x).shape) for x, at, _ in operands_at(op, index))
    lookups = {f"i{number}": count for number, count in enumerate(counts)}
    return tuple(expr.substitute(i, lookups) for i in looked_up(op, index)[0])


def _suits_tma(place: Place, shape: Shape, outer: int, inner: int, unit: int) -> bool:
    """Rows must be contiguous, and start at multiples of 16 bytes."""
    strides = [stride for size, stride in zip(shape, place.strides) if size != 1]
    others = [place.start, *(stride for stride in strides if stride != 1)]
    return (
        place.strides[inner] == 1
        and strides.count(1) <= 1
        and (place.strides[outer] != 0 or shape[outer] == 1)
        and all(value % unit == 0 for value in others)
    )
