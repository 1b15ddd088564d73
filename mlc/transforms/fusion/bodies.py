"""Step three of fusion: a group as a `fused.kernel`."""

import math
from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from mlc.dialects import core, expr, fused, graph, indexing
from mlc.dialects.builder import SharingBuilder, erase, users
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, Index, Shape
from mlc.dialects.kernel import domain_of, index_names
from mlc.dialects.literals import freeze
from mlc.dialects.op import Op
from mlc.dialects.types import DType, tensor, type_of
from mlc.transforms.fusion.groups import Group
from mlc.transforms.fusion.nodes import Node, Nodes
from mlc.transforms.rewriting import looked_up, operands_at, through_views

Guards = tuple[Bound, ...]


class KernelBuilder:
    """Builds the kernel, and says which values its buffers stand for."""

    def __init__(self, group: Group, nodes: Nodes, needed: set[SSAValue]) -> None:
        self.nodes = nodes
        self.block = Block()
        self.reduction = fused.RunReduceOp if group.anchors else fused.ReduceOp
        self.inputs: dict[SSAValue, SSAValue] = {}
        self.updated: list[tuple[SSAValue, SSAValue | None]] = []
        """Each buffer that is written in place, and the value that it then holds."""
        self.outputs: list[list[SSAValue]] = []
        """For each new buffer, the values that lie in it."""
        self._stores: dict[tuple[SSAValue, Size, Size], list[SSAValue]] = {}

        extents = group.extents
        self.point = tuple(map(expr.index, index_names(len(extents)), extents))
        position = {"p": indexing.flatten(self.point, extents)}
        scope = _Scope(self, self.block)
        if group.anchors:
            self._add_anchors(group.anchors, scope)
        for node in _in_order(group.members):
            node.index = tuple(expr.substitute(i, position) for i in node.index)
            scope.build.location = node.op.location
            if isinstance(node.op, graph.ScatterOp | graph.AssignOp):
                self._update(node, scope)
                continue
            if node not in group.anchors:
                scope.members[node.op.result] = scope.compute(node.op, node.index, ())
            for result in node.op.results:
                if result in needed:
                    self._store(result, node.index_of(result), scope)
        for op in reversed(list(self.block.ops)):
            if isinstance(op, core.ConstantOp) and op.result.first_use is None:
                erase(op)
        self.kernel = fused.KernelOp(
            body=self.block, symbol="", inputs=len(self.inputs), domain=domain_of(*extents)
        )
        self.kernel.location = (group.anchors or group.members)[0].op.location

    def input(self, root: SSAValue) -> SSAValue:
        if root not in self.inputs:
            self.inputs[root] = self._buffer(root, len(self.inputs), "in")
        return self.inputs[root]

    def _buffer(self, root: SSAValue, position: int, name: str) -> SSAValue:
        buffer = self.nodes.places.buffer_type(root)
        argument = self.block.insert_arg(tensor(buffer.dtype, (buffer.span,)), position)
        argument.name_hint = name
        return argument

    def _store(self, result: SSAValue, index: Index, scope: "_Scope") -> None:
        value, address = scope.members[result], self.nodes.places[result].address(index)
        key = (value, address, self.nodes.places.buffer_type(result).span)
        if any(isinstance(op, graph.ScatterOp) and op.source is result for op in users(result)):
            key = (result, *key[1:])  # It is about to be overwritten, so it shares with nothing.
        # Values share a buffer if they would fill it alike, but each new tensor has its own.
        twins = self._stores.get(key)
        is_new = self.nodes.is_new_tensor
        if twins is not None and not (is_new(result) and is_new(twins[0])):
            twins.insert(0 if is_new(result) else len(twins), result)
            return
        self.outputs.append([result])
        self._stores.setdefault(key, self.outputs[-1])
        buffer = self._buffer(result, len(self.block.args), "out")
        scope.build.add(fused.StoreOp([buffer, value], address=[address]))

    def _update(self, node: Node, scope: "_Scope") -> None:
        op, target = node.op, node.op.operands[0]
        value, *lookups = (scope.value(x, i, ()) for x, i, _ in operands_at(op, node.index))
        index, checks, combine = node.index, (), None
        if isinstance(op, graph.ScatterOp):
            (index, checks), combine = looked_up(op, node.index), op.combine
        buffer = self._buffer(target, len(self.inputs) + len(self.updated), "out")
        self.updated.append((target, op.result if op.results else None))
        address = self.nodes.places[target].address(index)
        store = fused.StoreOp([buffer, value, *lookups], address=[address], checks=checks)
        store.combine = combine
        scope.build.add(store)

    def _window(self, value: SSAValue, scope: "_Scope") -> SSAValue:
        place = self.nodes.places.of_operand(value)
        shape = type_of(value).shape
        # The stride of a dimension of size 1 means nothing, so it must not tell kernels apart.
        strides = tuple(0 if n == 1 and s != 1 else s for n, s in zip(shape, place.strides))
        window = tensor(type_of(value).dtype, shape, strides)
        return scope.add(core.StridedOp([self.input(place.root)], window, offset=place.start))

    def _add_anchors(self, anchors: list[Node], scope: "_Scope") -> None:
        first = anchors[0].op
        scope.build.location = first.location
        results = [result for node in anchors for result in node.op.results]
        accumulators = [tensor(DType.f32)] * len(results)
        if isinstance(first, graph.KeyLoop):
            windows = [self._window(x, scope) for x in first.operands[: first.matrices]]
            kind = fused.ChainOp if isinstance(first, graph.Chain) else fused.AttentionOp
            op = kind(windows, accumulators, self._region(first), **first.literals)
        else:
            operands = [first.operands[0], *(node.op.operands[1] for node in anchors)]
            windows = [self._window(x, scope) for x in operands]
            op = fused.MatmulOp(windows, accumulators, **first.literals)
        for result, found in zip(results, scope.build.add(op).results):
            scope.members[result] = scope.build.cast(found, type_of(result).dtype)

    def _region(self, loop: graph.KeyLoop) -> Block:
        block = Block(arg_types=[tensor(DType.f32)] * loop.scores)
        scope = _Scope(self, block)
        scope.build.location = loop.location
        point = (*self.point[:-1], expr.index("k", loop.keys))
        extras = [scope.value(*x) for x in operands_at(loop, point)]
        values: dict[SSAValue, SSAValue] = dict(zip(loop.body.args, [*block.args, *extras]))
        for op in loop.body.ops:
            block.add_op(op.clone(values))
        return block


def _in_order(members: list[Node]) -> list[Node]:
    """A member that is only stored follows the last one that it needs, to free its registers."""
    numbers: dict[SSAValue, int] = {
        result: node.number for node in members for result in node.op.results
    }
    read = {read.value for node in members for read in node.reads}

    def place(node: Node) -> tuple[int, int]:
        needs = [numbers[read.value] for read in node.reads if read.value in numbers]
        is_last = needs and read.isdisjoint(node.op.results)
        return max(needs) if is_last else node.number, node.number

    return sorted(members, key=place)


class _Scope:
    """Computes elements of graph values in one block, each only once."""

    def __init__(self, kernel: KernelBuilder, block: Block) -> None:
        self.kernel = kernel
        self.build = SharingBuilder(block)
        self.members: dict[SSAValue, SSAValue] = {}
        self._values: dict[tuple[SSAValue, Index, Guards], SSAValue] = {}

    def add(self, op: Op) -> SSAValue:
        return self.build.add_once(op).result

    def value(self, value: SSAValue, index: Index, guards: Guards) -> SSAValue:
        if value in self.members:
            return self.members[value]  # Grouping has made sure that this is the right element.
        if value in self.kernel.nodes.places:
            return self._load(value, index, guards)
        if (value, index, guards) not in self._values:
            assert isinstance(value.owner, Op)
            self._values[value, index, guards] = self.compute(value.owner, index, guards)
        return self._values[value, index, guards]

    def compute(self, op: Op, index: Index, guards: Guards) -> SSAValue:
        reads = operands_at(op, index)
        operands = [self.value(x, i, guards + own) for x, i, own in reads]
        element = tensor(op.type.dtype)
        outer_location, self.build.location = self.build.location, op.location
        match op:
            case graph.ViewOp() | graph.MaterializeOp():
                result = operands[0]
            case graph.PadOp():
                fill = self.add(core.ConstantOp((), element, value=op.fill))
                ((_, _, bounds),) = reads
                result = self._select(bounds, operands[0], fill)
            case graph.ConcatOp():
                result = operands.pop()
                for part, (_, _, bounds) in reversed(list(zip(operands, reads))):
                    result = self._select(bounds, part, result)
            case graph.GatherOp():
                inner, checks = looked_up(op, index)
                result = self._load(*through_views(op.source, inner), guards, operands, checks)
            case graph.ReduceOp():
                result = self.add(self.kernel.reduction(operands, element, kind=op.kind))
            case graph.ScanOp():
                result = self.add(fused.ScanOp(operands, element, kind=op.kind))
            case core.IndexOp():
                result = self.add(core.IndexOp((), element, value=indexing.at(op.value, index)))
            case core.WithinOp():
                bounds = [Bound(indexing.at(value, index), extent) for value, extent in op.bounds]
                result = self.add(core.WithinOp((), element, bounds=indexing.unproved(bounds)))
            case _:
                result = self.add(type(op)(operands, element, **op.literals))
        self.build.location = outer_location
        return result

    def _select(self, bounds: Guards, inside: SSAValue, outside: SSAValue) -> SSAValue:
        load, fill = inside.owner, core.constant_of(outside)
        is_zero = fill == 0 and math.copysign(1, fill) > 0
        guards = load.guards if isinstance(load, fused.LoadOp) and is_zero else ()
        if set(freeze(bounds)) <= set(guards):
            return inside  # A load already gives 0 where its guards fail.
        condition = self.add(core.WithinOp((), tensor(DType.i1), bounds=bounds))
        return self.add(core.MapOp([condition, inside, outside], inside.type, function="where"))

    def _load(
        self,
        value: SSAValue,
        index: Index,
        guards: Guards,
        lookups: Sequence[SSAValue] = (),
        checks: Shape = (),
    ) -> SSAValue:
        place = self.kernel.nodes.places[value]
        load = fused.LoadOp(
            [self.kernel.input(place.root), *lookups],
            tensor(type_of(value).dtype),
            address=[place.address(index)],
            guards=guards,
            checks=checks,
        )
        return self.add(load)
