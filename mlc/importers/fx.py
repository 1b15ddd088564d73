"""Imports a functional graph of ATen operators."""

import operator
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
from torch import Tensor, fx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from mlc.dialects import collectives, core, graph
from mlc.dialects.builder import Builder, erase
from mlc.dialects.expr import Expr
from mlc.dialects.types import DType, SizeType, TensorType
from mlc.errors import UnsupportedError
from mlc.importers import aliases
from mlc.importers.aten import LOWERINGS
from mlc.importers.aten.call import Call, Declined, RuntimeFloat
from mlc.importers.memory import Memory
from mlc.importers.nodes import (
    aten,
    bases,
    last_base,
    location_of,
    named_arguments,
    split_arguments,
    tensors_of,
)
from mlc.importers.saved import BLOCK_COPY, ONLY_SAVED
from mlc.importers.symbols import Symbols
from mlc.importers.torch_hooks.dynamo import real_tensors

_FLOAT_OPERATORS = {"truediv": "div", "sym_sqrt": "sqrt", "sym_float": "cast"} | {
    name: name for name in ("add", "sub", "mul", "neg", "pow")
}
_VENDOR_OPERATORS = {"aten._grouped_mm.default", "_dtensor.shard_dim_alltoall.default"}
"""A vendor library's kernel is the way to run these, and not a fallback."""


@dataclass
class Imported:
    module: ModuleOp
    """Its function takes the graph's inputs, then `constants`."""
    device: torch.device
    constants: list[Tensor]
    literal_results: dict[int, Any]
    """The graph's results that are `None` or plain numbers, which `@main` leaves out."""


@dataclass
class Interface:
    """What the graph itself does not say."""

    weights: Mapping[int, str] = field(default_factory=dict)
    """The names of the inputs that are weights, by position."""
    updates: Mapping[int, fx.Node] = field(default_factory=dict)
    """The results that are the new value of an input, by position."""
    ranges: Mapping[Any, Any] = field(default_factory=dict)
    is_guarded: bool = True
    """Whether the caller checks what tracing has assumed of the sizes."""
    name: str = "main"
    objects: Collection[fx.Node] = ()
    """Inputs that the graph only hands on. They come in as the size 0, and go out as `None`."""


def import_graph(
    module: fx.GraphModule, interface: Interface, strict: bool, symbols: Symbols | None = None
) -> Imported:
    """Raises `UnsupportedError` for a graph that mlc's types cannot describe."""
    return _Importer(module, interface, strict, symbols or Symbols(interface.ranges)).run()


def with_literals(results: Sequence[Any], literals: Mapping[int, Any]) -> list[Any]:
    """The graph's results, from those of `@main`."""
    merged = list(results)
    for position, value in literals.items():
        merged.insert(position, value)
    return merged


class _Importer:
    def __init__(
        self, module: fx.GraphModule, interface: Interface, strict: bool, symbols: Symbols
    ) -> None:
        self.module, self.interface, self.symbols = module, interface, symbols
        self.device = _device_of(module.graph)
        self.block = Block()
        self.build = Builder(self.block)
        self.weights: list[str | None] = []
        self.constants: list[Tensor] = []
        self.values: dict[fx.Node, Any] = {}
        self.claims: list[Any] = []
        """What the graph asserts of its sizes."""
        self.memory = Memory(self.block, self.build, self.values, symbols, self.device, strict)

    def run(self) -> Imported:
        updates = self.interface.updates
        if updates:
            aliases.view_updated_inputs(self.module.graph, updates)
        aliases.merge_replayed_reshapes(self.module.graph)
        *nodes, output = self.module.graph.nodes
        results = [x for position, x in enumerate(output.args[0]) if position not in updates]
        results = [None if x in self.interface.objects else x for x in results]
        computed = [x for x in results if isinstance(x, fx.Node)]
        literals = {position: x for position, x in enumerate(results) if not isinstance(x, fx.Node)}

        joined = [part for x in computed if BLOCK_COPY in x.meta for part in x.all_input_nodes]
        self.visit_all(nodes, returned_bases=set(map(last_base, computed + joined)))
        for position, target in updates.items():
            self.assign(target, output.args[0][position])
        returned = [self.result(node) for node in computed]
        for target, value in self.memory.assigned.items():
            self.build.add(graph.AssignOp([self.memory.stored[target], value]))
        self.build.add(core.ReturnOp(returned))
        if not self.interface.is_guarded:
            self.check_claims()

        function = core.FuncOp(body=self.block, symbol=self.interface.name, weights=self.weights)
        function.saves = len(list(takewhile(lambda x: x.meta.get(ONLY_SAVED), reversed(computed))))
        module = ModuleOp([*(op.clone() for op in self.symbols.declarations), function])
        return Imported(module, self.device, self.constants, literals)

    def visit_all(self, nodes: list[fx.Node], returned_bases: set[fx.Node]) -> None:
        for node in sorted(nodes, key=lambda node: node.op != "placeholder"):
            self.build.location = location_of(node)
            try:
                self.values[node] = self.visit(node)
                # Kernels follow the order of the ops, and a late copy would keep its source alive.
                if node in returned_bases and isinstance(self.values[node], SSAValue):
                    self.memory.in_memory(node, at_end=True)
            except UnsupportedError as error:
                where = core.source_line(self.build.location)
                raise UnsupportedError(f"{where}: {error}" if where else str(error)) from None

    def check_claims(self) -> None:
        for claim in dict.fromkeys([*self.claims, *self.symbols.guards()]):
            if (holds := self.symbols.condition(claim)) is not None:
                message = f"the program was traced for {self.symbols.describe(claim)}"
                self.memory.at_start().vendor(aten._assert_scalar.default, [], holds, message)

    def visit(self, node: fx.Node) -> Any:
        example = 0 if node in self.interface.objects else node.meta.get("val")
        if node.op == "placeholder":
            return self.argument(node, example, self.interface.weights.get(len(self.weights)))
        if node.op == "get_attr":
            constant = operator.attrgetter(str(node.target))(self.module)
            if not isinstance(constant, Tensor):
                raise UnsupportedError("the graph has control flow or another higher-order op")
            self.constants.append(constant)
            return self.argument(node, constant, node.name)
        if node.target is operator.getitem:
            source, position = node.args
            if source in self.memory.stored:
                self.memory.stored[node] = self.memory.stored[source][position]
            return self.values[source][position]  # pyright: ignore[reportArgumentType]
        if isinstance(example, torch.SymFloat):
            return self.runtime_float(node)
        if node.target is aten._local_scalar_dense.default:
            raise UnsupportedError("an integer or a boolean depends on the data")
        if isinstance(example, torch.SymInt | int) and not isinstance(example, bool):
            return self.symbols.size(example)
        if node.target is aten._assert_scalar.default:
            claims = (source.meta.get("val") for source in node.all_input_nodes)
            self.claims += [claim.node.expr for claim in claims if isinstance(claim, torch.SymBool)]
        if isinstance(example, torch.SymBool | bool) or _is_shape_check(node):
            return example  # Guards, claims and the signature enforce what these assert.
        if node.target is aten.copy_.default:
            return self.assign(*node.args[:2])
        if node.target is aten.lift_fresh_copy.default and (number := self.literal_number(node)):
            return number
        return self.tensor_operator(node)

    def tensor_operator(self, node: fx.Node) -> Any:
        """Lowers it, or else leaves it to PyTorch."""
        if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
            raise UnsupportedError(f"{node.target} is not a functional operator")
        tensors = tensors_of(node)
        types = [self.symbols.type(t) for t in tensors]
        if node.target.namespace == collectives.NAMESPACE:
            return _nested_as(node, self.memory.collective(node, types))
        is_here = all(t.device == self.device for t in tensors) or _is_scalar_arithmetic(node)
        is_chosen = BLOCK_COPY in node.meta or str(node.target) in _VENDOR_OPERATORS
        if is_here and node.target in LOWERINGS and not is_chosen:
            with suppress(Declined):
                return _nested_as(node, self.lower(node, types))
        values = self.memory.extern(node, types, vendor=is_chosen)
        self.memory.stored[node] = _nested_as(node, values)
        self.memory.aliased.update(bases(node))
        return self.memory.stored[node]

    def argument(self, node: fx.Node, example: object, weight: str | None) -> Any:
        if isinstance(example, Tensor):
            kind, value = self.symbols.type(example), None
        elif isinstance(example, torch.SymInt | int):
            value = self.symbols.size(example)
            kind = SizeType(value)
        else:
            raise UnsupportedError(f"an input is a {type(example).__name__}")
        argument = self.block.insert_arg(kind, len(self.weights))
        words = re.findall("[A-Za-z0-9]+", node.name.lstrip("_0123456789"))
        argument.name_hint = argument.extract_valid_name_hint("_".join(words))
        self.weights.append(weight)
        self.memory.stored[node] = argument
        return argument if value is None else value

    def literal_number(self, node: Any) -> SSAValue | None:
        """What `torch.tensor(2.0)` gives. As an argument, it would be uploaded at every call."""
        if node.args[0].op != "get_attr" or node.meta["val"].dim():
            return None
        with real_tensors():
            number = operator.attrgetter(node.args[0].target)(self.module).item()
        return self.build.constant(number, self.symbols.type(node.meta["val"]).dtype)

    def runtime_float(self, node: fx.Node) -> RuntimeFloat:
        if node.target is aten._local_scalar_dense.default:
            scalar = self.memory.on_device(node.all_input_nodes[0])
            return RuntimeFloat(self.build.cast(scalar, DType.f64))
        function = _FLOAT_OPERATORS.get(getattr(node.target, "__name__", "").lstrip("_"))
        if function is None:
            raise UnsupportedError(f"a Python float comes from {node.target}")
        call = self.call(node, [])
        arguments: Any = fx.map_arg(node.args, self.values.get)
        operands = [call.operand(x, DType.f64) for x in arguments]
        return RuntimeFloat(call.map(function, *operands))

    def call(self, node: fx.Node, types: list[TensorType]) -> Call:
        call = Call(self.block, node, types, self.symbols.hints)
        call.location = self.build.location
        return call

    def lower(self, node: fx.Node, types: list[TensorType]) -> list[SSAValue]:
        call = self.call(node, types)
        named: Any = fx.map_arg(named_arguments(node), self.memory.on_device)
        args, kwargs = split_arguments(node, named)
        last = self.block.last_op
        try:
            found = LOWERINGS[node.target](call, *args, **kwargs)
            pairs = zip(found if isinstance(found, list) else [found], types)
            values = [call.expand(call.cast(v, t.dtype), t.shape) for v, t in pairs]
            # An op may need a relation between sizes that is guarded, but that mlc cannot prove.
            for op in self.ops_after(last) if self.symbols.hints else ():
                op.verify_()
        except (Declined, VerifyException):
            for op in self.ops_after(last):
                erase(op)
            raise Declined from None
        return values

    def ops_after(self, last: Operation | None) -> list[Operation]:
        """The latest first."""
        return list(takewhile(lambda op: op is not last, reversed(self.block.ops)))

    def assign(self, target: Any, source: Any) -> SSAValue:
        if target.op != "placeholder" or target.meta["val"].device != self.device:
            raise UnsupportedError("the graph writes in place to something that is not an input")
        kind = self.memory.stored[target].type
        call = self.call(target, [kind])
        value = call.expand(call.cast(self.memory.on_device(source), kind.dtype), kind.shape)
        # Later passes cannot see that the value may read the target.
        if target in self.memory.aliased:
            value = self.build.materialize(value)
        self.memory.assigned[target] = self.values[target] = value
        return value

    def result(self, node: fx.Node) -> SSAValue:
        value = self.values[node]
        if isinstance(value, int | Expr) and not isinstance(value, bool):
            return self.build.add(core.SizeOp((), SizeType(value))).result
        if not isinstance(value, SSAValue):
            raise UnsupportedError("the graph returns a Python float or boolean")
        return self.memory.in_memory(node, at_end=True)


def _device_of(graph: fx.Graph) -> torch.device:
    """The one GPU that the graph uses, or else the CPU."""
    devices = {t.device for node in graph.nodes for t in tensors_of(node)}
    others = devices - {torch.device("cpu")}
    if len(others) > 1 or any(device.type != "cuda" for device in others):
        raise UnsupportedError(f"the graph runs on {' and '.join(sorted(map(str, others)))}")
    return others.pop() if others else torch.device("cpu")


def _is_scalar_arithmetic(node: fx.Node) -> bool:
    """Eager computes on the CPU's 0-d tensors there, but a kernel can do it in passing."""
    tensors = [t for part in (node, *node.all_input_nodes) for t in tensors_of(part)]
    is_single = isinstance(node.meta.get("val"), Tensor)
    return is_single and all(t.dim() == 0 and t.device.type == "cpu" for t in tensors)


def _is_shape_check(node: fx.Node) -> bool:
    names = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")
    return str(node.target).removeprefix("aten.").startswith(names)


def _nested_as(node: fx.Node, values: list[SSAValue]) -> Any:
    """The values in the places of the node's results: alone, or in a tuple that may hold `None`."""
    remaining = iter(values)
    example: Any = node.meta.get("val")
    return fx.node.map_aggregate(example, lambda x: None if x is None else next(remaining))  # pyright: ignore
