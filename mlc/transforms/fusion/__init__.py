"""From the graph level to the fused level."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc import plugins
from mlc.dialects import core, fused, graph, kernel, scalar
from mlc.dialects.builder import Builder, erase
from mlc.dialects.levels import level_of
from mlc.dialects.op import Op
from mlc.dialects.types import SizeType, tensor, type_of
from mlc.errors import InvalidIRError
from mlc.transforms.fusion.bodies import KernelBuilder
from mlc.transforms.fusion.groups import Group, group_nodes
from mlc.transforms.fusion.nodes import Nodes
from mlc.transforms.rewriting import clean_up


class Decision(NamedTuple):
    """How a call or an extern came about."""

    op: Op
    body: Op
    """The kernel with this call's own source lines, before equal ones were merged, or `op`."""
    refusals: dict[Op, str]
    """For each earlier call or extern that it depends on, why the two are not one."""


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Gathers the graph's ops into kernels. Kernels that come out equal are defined once."""

    name = "fuse"
    cost_model: str = "default"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        self.decide(op)

    def decide(self, op: ModuleOp) -> list[Decision]:
        """Applies the pass, and says what it did."""
        if level_of(op) != "graph":
            return []
        plugged = set(plugins.dialects)
        for inner in op.walk():
            if isinstance(inner, graph.ConvolutionOp):
                raise InvalidIRError("graph.convolution has no kernel; run legalize before fuse")
            if plugged and inner.dialect_name() in plugged:
                raise InvalidIRError(f"{inner.name} has no kernel; lower it before fuse")
        clean_up(op)
        definitions: dict[Hashable, fused.KernelOp] = {}
        model = plugins.cost_models[self.cost_model](core.Sizes(op))
        fusers = (_FunctionFuser(op, f, definitions, model) for f in core.functions(op))
        return [decision for fuser in fusers for decision in fuser.run()]


class _FunctionFuser:
    def __init__(
        self,
        module: ModuleOp,
        function: core.FuncOp,
        definitions: dict[Hashable, fused.KernelOp],
        model: plugins.CostModel,
    ) -> None:
        self.module, self.function, self.definitions = module, function, definitions
        self.nodes = Nodes(function, model)
        self.build = Builder(function.body)
        self.buffers: dict[SSAValue, SSAValue] = {arg: arg for arg in function.body.args}

    def run(self) -> list[Decision]:
        old_ops, returned = list(self.function.body.ops), self.function.returned
        groups = group_nodes(self.nodes)
        needed = {read.value for g in groups for links in g.inputs.values() for _, read in links}
        needed |= {self.nodes.places[x].root for x in returned.operands if x in self.nodes.places}
        made: dict[Group, Decision] = {}
        for group in groups:
            first = group.members[0].op
            self.build.location = first.location
            if isinstance(first, core.ExternOp):
                operands = list(map(self.tensor, first.operands))
                call = self.build.add(core.ExternOp(operands, first.result_types, **first.literals))
                self.buffers.update(zip(first.results, call.results))
                body = call
            else:
                call, body = self.call(group, needed)
            made[group] = Decision(call, body, {made[g].op: x for g, x in group.refusals.items()})
        self.build.location = returned.location
        # Autograd would take two views of one gradient for two tensors, and accumulate into both.
        tensors = {value: self.tensor(value) for value in dict.fromkeys(returned.operands)}
        self.build.add(core.ReturnOp([tensors[value] for value in returned.operands]))
        for op in reversed(old_ops):
            erase(op)
        return list(made.values())

    def tensor(self, value: SSAValue) -> SSAValue:
        """The value with its own shape, for an extern or the caller."""
        if isinstance(value.type, SizeType):
            return self.build.add(core.SizeOp((), value.type)).result
        place = self.nodes.places.of_operand(value)
        buffer = self.buffers[place.root]
        wanted = tensor(type_of(value).dtype, type_of(value).shape, place.strides)
        if buffer.type == wanted and place.start == 0 and place.root is value:
            return buffer
        return self.build.add(core.StridedOp([buffer], wanted, offset=place.start)).result

    def call(self, group: Group, needed: set[SSAValue]) -> tuple[Op, Op]:
        built = KernelBuilder(group, self.nodes, needed)
        key = _structure(built.kernel)
        if key not in self.definitions:
            built.kernel.symbol = f"{_describe(built.kernel)}_{len(self.definitions)}"
            self.module.body.block.insert_op_before(built.kernel, self.function)
            self.definitions[key] = built.kernel
        operands = [self.buffers[root] for root in built.inputs]
        targets = [self.buffers[target] for target, _ in built.updated]
        types = [target.type for target in targets]
        types += [self.nodes.places.buffer_type(values[0]) for values in built.outputs]
        callee = self.definitions[key].symbol
        call = self.build.add(fused.CallOp(operands + targets, types, callee=callee))
        for (_, value), result in zip(built.updated, call.results):
            if value is not None:
                self.buffers[value] = result
        for values, result in zip(built.outputs, call.results[len(targets) :]):
            self.buffers.update(dict.fromkeys(values, result))
        return call, built.kernel


def _structure(definition: fused.KernelOp) -> Hashable:
    numbers: dict[SSAValue, int] = {}
    parts: list[Hashable] = []
    for op in definition.walk():
        assert isinstance(op, Op)
        defined = [*op.results, *(arg for region in op.regions for arg in region.block.args)]
        operands = tuple(numbers[operand] for operand in op.operands)
        parts.append((op.name, operands, op.literals_text, tuple(v.type for v in defined)))
        numbers.update((value, len(numbers)) for value in defined)
    return tuple(parts)


def _describe(definition: fused.KernelOp) -> str:
    """A name that says what the kernel does, for profiles and for readers."""
    words: list[str] = []
    for op in definition.body.ops:
        match op:
            case kernel.Matmul() | graph.KeyLoop():
                words.append(op.name.removeprefix("fused."))
            case fused.ReduceOp() | fused.RunReduceOp():
                words.append(op.kind)
            case fused.ScanOp():
                words.append(f"cum{op.kind}")
            case core.MapOp() if op.function not in ("cast", "where"):
                words.append(op.function)
            case kernel.Access() if op.checks:
                words.append("gather" if op.results else "scatter")
    words = list(dict.fromkeys(words))
    telling = [w for w in words if w not in scalar.FUNCTIONS or scalar.FUNCTIONS[w].cost > 1]
    return "_".join((telling + [w for w in words if w not in telling])[:3]) or "copy"
