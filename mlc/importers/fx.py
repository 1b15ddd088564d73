"""Imports a functional graph of ATen operators."""

import operator
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import takewhile
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._pytree import tree_leaves
from xdsl.dialects.builtin import (
    FileLineColLoc,
    IntAttr,
    LocationAttr,
    ModuleOp,
    StringAttr,
    UnknownLoc,
)
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from mlc.dialects import collectives, core, graph
from mlc.dialects.builder import Builder, erase
from mlc.dialects.expr import Expr
from mlc.dialects.types import DType, SizeType, TensorType, tensor, type_of
from mlc.errors import UnsupportedError
from mlc.importers.aten import LOWERINGS
from mlc.importers.aten.call import Call, Declined, RuntimeFloat, aten
from mlc.importers.saved import ONLY_SAVED
from mlc.importers.symbols import Symbols
from mlc.importers.torch_hooks import real_tensors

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
        self.module, self.interface, self.strict = module, interface, strict
        self.symbols = symbols
        self.block = Block()
        self.build = Builder(self.block)
        self.weights: list[str | None] = []
        self.constants: list[Tensor] = []
        self.values: dict[fx.Node, Any] = {}
        self.stored: dict[fx.Node, Any] = {}
        """The nodes that are in memory as eager has them."""
        self.assigned: dict[fx.Node, SSAValue] = {}
        self.aliased: set[fx.Node] = set()
        """The nodes that a fallback has returned a view of."""
        self.uploaded: dict[fx.Node, SSAValue] = {}
        self.claims: list[Any] = []
        devices = {t.device for node in module.graph.nodes for t in _tensors(node)}
        others = devices - {torch.device("cpu")}
        if len(others) > 1 or any(device.type != "cuda" for device in others):
            raise UnsupportedError(f"the graph runs on {' and '.join(sorted(map(str, others)))}")
        self.device = others.pop() if others else torch.device("cpu")

    def run(self) -> Imported:
        if self.interface.updates:
            _view_updated_inputs(self.module.graph, self.interface.updates)
        *nodes, output = self.module.graph.nodes
        results = [r for i, r in enumerate(output.args[0]) if i not in self.interface.updates]
        results = [None if r in self.interface.objects else r for r in results]
        bases = {[*_bases(r)][-1] for r in results if isinstance(r, fx.Node)}
        for node in sorted(nodes, key=lambda node: node.op != "placeholder"):
            self.build.location = _location(node.meta.get("stack_trace"))
            try:
                self.values[node] = self.visit(node)
                # Kernels follow the order of the ops, and a late copy would keep its source alive.
                if node in bases and isinstance(self.values[node], SSAValue):
                    self.in_memory(node, at_end=True)
            except UnsupportedError as error:
                where = core.source_line(self.build.location)
                raise UnsupportedError(f"{where}: {error}" if where else str(error)) from None
        for position, target in self.interface.updates.items():
            self.assign(target, output.args[0][position])
        returned = [self.result(r) for r in results if isinstance(r, fx.Node)]
        for target, value in self.assigned.items():
            self.build.add(graph.AssignOp([self.stored[target], value]))
        self.build.add(core.ReturnOp(returned))
        if not self.interface.is_guarded:
            self.check_claims()
        marks = [r.meta.get(ONLY_SAVED) for r in reversed(results) if isinstance(r, fx.Node)]
        function = core.FuncOp(body=self.block, symbol=self.interface.name, weights=self.weights)
        function.saves = len([*takewhile(bool, marks)])
        literals = {i: r for i, r in enumerate(results) if not isinstance(r, fx.Node)}
        module = ModuleOp([*(op.clone() for op in self.symbols.declarations), function])
        return Imported(module, self.device, self.constants, literals)

    def check_claims(self) -> None:
        for claim in dict.fromkeys([*self.claims, *self.symbols.guards()]):
            if (holds := self.symbols.condition(claim)) is not None:
                args = [holds, f"the program was traced for {self.symbols.describe(claim)}"]
                check = core.ExternOp(
                    operator="aten._assert_scalar.default", args=args, vendor=True
                )
                self.at_start().add(check)

    def at_start(self) -> Builder:
        return Builder(self.block.first_op or self.block)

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
            if source in self.stored:
                self.stored[node] = self.stored[source][position]
            return self.values[source][position]  # pyright: ignore[reportArgumentType]
        if node.target is aten._local_scalar_dense.default and not isinstance(
            example, torch.SymFloat
        ):
            raise UnsupportedError("an integer or a boolean depends on the data")
        if isinstance(example, torch.SymInt | int) and not isinstance(example, bool):
            return self.symbols.size(example)
        if isinstance(example, torch.SymFloat):
            return self.runtime_float(node)
        if node.target is aten._assert_scalar.default:
            claims = (source.meta.get("val") for source in node.all_input_nodes)
            self.claims += [claim.node.expr for claim in claims if isinstance(claim, torch.SymBool)]
        if isinstance(example, torch.SymBool | bool) or _is_shape_check(node):
            return example  # Guards, claims and the signature enforce what these assert.
        if node.target is aten.copy_.default:
            return self.assign(*node.args[:2])
        if node.target is aten.lift_fresh_copy.default and (number := self.literal_number(node)):
            return number
        if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
            raise UnsupportedError(f"{node.target} is not a functional operator")
        tensors = _tensors(node)
        types = [self.symbols.type(t) for t in tensors]
        if node.target.namespace == collectives.NAMESPACE:
            return _shaped_like(example, self.collective(node, types))
        try:
            is_here = all(t.device == self.device for t in tensors) or _is_scalar_arithmetic(node)
            if node.target not in LOWERINGS or not is_here:
                raise Declined
            values = self.lower(node, types)
        except Declined:
            values = self.extern(node, types, str(node.target) in _VENDOR_OPERATORS)
            self.stored[node] = _shaped_like(example, values)
            self.aliased.update(_bases(node))
        return _shaped_like(example, values)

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
        argument.name_hint = "_".join(words) or None
        self.weights.append(weight)
        self.stored[node] = argument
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
            return RuntimeFloat(self.build.cast(self.on_device(node.all_input_nodes[0]), DType.f64))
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
        args, kwargs = _bind(node, *fx.map_arg((node.args, node.kwargs), self.on_device))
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

    def on_device(self, node: fx.Node) -> Any:
        if not self.is_on_host(node) or node not in self.stored:  # The latter is computed here.
            return self.values[node]
        if node not in self.uploaded:
            self.uploaded[node] = self.upload(self.stored[node])
        return self.uploaded[node]

    def is_on_host(self, node: fx.Node) -> bool:
        example = node.meta.get("val")
        return isinstance(example, Tensor) and example.device != self.device

    def upload(self, value: SSAValue) -> SSAValue:
        kind = type_of(value)
        # An argument goes up first, so that the transfer does not split a run of launches.
        build = self.at_start() if value.owner is self.block else self.build

        def call(name: str, operands: list[SSAValue], *args: Any, **kwargs: Any) -> SSAValue:
            args = (*({"operand": number} for number in range(len(operands))), *args)
            op = core.ExternOp(
                operands, kind, operator=name, args=args, kwargs=kwargs or None, vendor=True
            )
            return build.add(op).result

        here = {"device": None}
        if kind.shape:
            return call("aten._to_copy.default", [value], device=here)
        # A copy would wait for the GPU, whereas a fill passes the number to a kernel.
        dtype = {"torch": kind.dtype.torch_name}
        empty = call("aten.empty.memory_format", [], [], dtype=dtype, device=here)
        return call("aten.fill.Tensor", [empty, value])

    def collective(self, node: fx.Node, types: list[TensorType]) -> list[SSAValue]:
        """Waits at once, wherever the graph does. `overlap-collectives` moves the two apart."""
        name, sources = str(node.target), node.all_input_nodes
        if any(map(self.is_on_host, sources)):
            raise UnsupportedError(f"{name} exchanges CPU tensors in a graph for the GPU")
        if name == collectives.WAIT:
            if (base := [*_bases(sources[0])][-1]) in self.stored:  # Others may have started one.
                build = self.at_start() if base.op == "placeholder" else self.build
                build.add(collectives.wait_for(self.stored[base]))
            return [self.values[sources[0]]]
        if name not in collectives.STARTS:
            raise UnsupportedError(f"{name} is not a collective that mlc knows")
        # Results are dense whatever tracing says, and a copy to other strides would not wait.
        started = self.extern(node, [tensor(t.dtype, t.shape) for t in types], True, self.dense)
        return [self.build.add(collectives.wait_for(x, x.op.operands)).result for x in started]

    def dense(self, node: fx.Node) -> SSAValue:
        kind = self.symbols.type(node.meta["val"])
        is_dense = kind == tensor(kind.dtype, kind.shape)
        return self.in_memory(node) if is_dense else self.build.materialize(self.values[node])

    def extern(
        self,
        node: fx.Node,
        types: list[TensorType],
        is_chosen: bool = False,
        place: Callable[[fx.Node], SSAValue] | None = None,
    ) -> list[Any]:
        if self.strict and not is_chosen:
            raise UnsupportedError(f"{node.target} would fall back to PyTorch, and strict is set")
        if any(not isinstance(x, Tensor | None) for x in _leaves(node.meta.get("val"))):
            raise UnsupportedError(f"{node.target} returns a Python value")
        operands: list[SSAValue] = []

        def literal(value: Any) -> Any:
            if isinstance(value, fx.Node) and _tensors(value):
                operands.append((place or self.in_memory)(value))
                return {"operand": len(operands) - 1}
            match value := self.values[value] if isinstance(value, fx.Node) else value:
                case list() | tuple():
                    return [literal(item) for item in value]
                case torch.dtype() | torch.layout() | torch.memory_format():
                    return {"torch": str(value).removeprefix("torch.")}
                case torch.device():
                    return {"device": None if value.type == self.device.type else str(value)}
                case None | int() | float() | str() | Expr():
                    return value
            raise UnsupportedError(f"{node.target} takes a {type(value).__name__}")

        args, kwargs = literal(node.args), {key: literal(v) for key, v in node.kwargs.items()}
        op = core.ExternOp(
            operands,
            types,
            operator=str(node.target),
            args=args,
            kwargs=kwargs or None,
            vendor=is_chosen,
        )
        return list(self.build.add(op).results)

    def assign(self, target: Any, source: Any) -> SSAValue:
        if target.op != "placeholder" or target.meta["val"].device != self.device:
            raise UnsupportedError("the graph writes in place to something that is not an input")
        kind = self.stored[target].type
        call = self.call(target, [kind])
        value = call.expand(call.cast(self.on_device(source), kind.dtype), kind.shape)
        if target in self.aliased:  # Later passes cannot see that the value may read the target.
            value = self.build.materialize(value)
        self.assigned[target] = self.values[target] = value
        return value

    def result(self, node: fx.Node) -> SSAValue:
        value = self.values[node]
        if isinstance(value, int | Expr) and not isinstance(value, bool):
            return self.build.add(core.SizeOp((), SizeType(value))).result
        if not isinstance(value, SSAValue):
            raise UnsupportedError("the graph returns a Python float or boolean")
        return self.in_memory(node, at_end=True)

    def in_memory(self, node: fx.Node, at_end: bool = False) -> SSAValue:
        """The node as a tensor with eager's strides, sharing memory with what it is a view of."""
        base = next(base for base in _bases(node) if base in self.stored or not _viewed(base))
        if base in self.assigned and not at_end:
            return self.build.materialize(self.values[node])
        base_example, example = base.meta.get("val"), node.meta.get("val")
        if base not in self.stored and self.is_on_host(base):
            self.uploaded[base] = self.values[base]
            (self.stored[base],) = self.extern(base, [self.symbols.type(base.meta["val"])], True)
        elif base not in self.stored:
            strides = self.symbols.type(base.meta["val"]).strides
            self.stored[base] = self.build.materialize(self.values[base], strides)
        if base is node:
            return self.stored[base]
        assert isinstance(example, Tensor) and isinstance(base_example, Tensor)
        start, base_start = (self.symbols.size(t.storage_offset()) for t in (example, base_example))
        alias = core.StridedOp(
            [self.stored[base]], self.symbols.type(example), offset=start - base_start
        )
        return self.build.add(alias).result


def _viewed(node: fx.Node) -> Any:
    """The node whose memory this one shares, if any."""
    source: Any = node.args[0] if node.target is operator.getitem else node
    is_view = getattr(source.target, "is_view", False) or source.target is aten.copy_.default
    return source.args[0] if is_view else None


def _bases(node: Any) -> Iterator[fx.Node]:
    """The node, what it is a view of, and so on."""
    while node is not None:
        yield node
        node = _viewed(node)


def _view_updated_inputs(graph: fx.Graph, updates: Mapping[int, fx.Node]) -> None:
    """A result that is a view of an input's new value becomes that view of the input."""
    output: Any = graph.output_node()
    inputs = {output.args[0][position]: target for position, target in updates.items()}

    def moved(node: Any) -> fx.Node:
        if node in inputs:
            return inputs[node]
        view = graph.call_function(node.target, (moved(node.args[0]), *node.args[1:]), node.kwargs)
        args, kwargs = fx.map_arg((view.args, view.kwargs), lambda source: source.meta["val"])
        view.meta = node.meta | {"val": node.target(*args, **kwargs)}
        return view

    with graph.inserting_before(output):
        results = [
            moved(x)
            if i not in updates and isinstance(x, fx.Node) and inputs.keys() & _bases(x)
            else x
            for i, x in enumerate(output.args[0])
        ]
    output.args = (tuple(results),)


def _is_scalar_arithmetic(node: fx.Node) -> bool:
    """Eager computes on the CPU's 0-d tensors there, but a kernel can do it in passing."""
    tensors = [t for part in (node, *node.all_input_nodes) for t in _tensors(part)]
    is_single = isinstance(node.meta.get("val"), Tensor)
    return is_single and all(t.dim() == 0 and t.device.type == "cpu" for t in tensors)


def _is_shape_check(node: fx.Node) -> bool:
    names = ("_assert_scalar", "_assert_tensor_metadata", "sym_constrain_range")
    return str(node.target).removeprefix("aten.").startswith(names)


def _leaves(example: object) -> list[Any]:
    return [example] if isinstance(example, Tensor) else tree_leaves(example)


def _tensors(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in _leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def _shaped_like(example: object, values: list[SSAValue]) -> Any:
    remaining = iter(values)
    return fx.node.map_aggregate(example, lambda x: None if x is None else next(remaining))  # pyright: ignore


def _bind(node: fx.Node, args: Any, kwargs: Any) -> tuple[list[Any], dict[str, Any]]:
    """Fills in defaults. An argument is a keyword only if the schema says that it must be."""
    positional, keywords = list(args), {}
    for parameter in node.target._schema.arguments[len(args) :]:  # pyright: ignore
        value = kwargs.get(parameter.name, parameter.default_value)
        if parameter.kwarg_only:
            keywords[parameter.name] = value
        else:
            positional.append(value)
    return positional, keywords


@lru_cache(maxsize=4096)
def _location(stack_trace: str | None) -> LocationAttr:
    """The innermost line of the trace that is the user's own."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack_trace or "")
    library = (f"{Path(torch.__file__).parent}/", f"{Path(__file__).parent}/")
    frames = [frame for frame in frames if not frame[0].startswith(library)] or frames
    if not frames:
        return UnknownLoc()
    return FileLineColLoc(StringAttr(frames[-1][0]), IntAttr(int(frames[-1][1])), IntAttr(0))
