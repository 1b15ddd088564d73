"""Prints the host level as a Python module that launches the kernels."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mlc.dialects import core, expr, functions, host
from mlc.dialects.builder import users
from mlc.dialects.expr import Expr, Size
from mlc.dialects.kernel import kernels_of
from mlc.dialects.op import Op
from mlc.dialects.signature import size_sources
from mlc.dialects.types import SizeType, TensorType, tensor, type_of
from mlc.errors import InvalidIRError
from mlc.targets import KernelSource
from mlc.targets.templates import render
from mlc.targets.tensor_maps import TensorMap

FILE_NAME = "main.py"


def python_size(value: Size) -> str:
    def spell(kind: str, a: Size, b: Size) -> str:
        if kind == "max":
            return f"max({python_size(a)}, {python_size(b)})"
        operator = "//" if kind == "floordiv" else "%"
        return f"{expr.render_operand(a, spell)} {operator} {expr.render_operand(b, spell)}"

    return expr.render(value, spell)


def print_host(
    module: ModuleOp,
    sources: Mapping[str, KernelSource],
    wide: Mapping[str, KernelSource],
    limits: Sequence[tuple[Size, int]],
) -> str:
    """The `wide` kernels replace their namesakes where a size in `limits` exceeds its limit."""
    plans: list[dict[str, Any]] = []
    printed = [
        _HostPrinter(module, function, sources, plans).printed()
        for function in functions.runnable_functions(module)
    ]
    return render(
        "mlc.targets",
        "main.py.j2",
        target=repr(core.config_of(module).target),
        files=[repr(source.file_name) for source in sources.values()],
        wide=[(repr(name), repr(source.file_name)) for name, source in wide.items()],
        limits=[(python_size(size), limit) for size, limit in limits],
        symbols=", ".join(sorted(core.Sizes(module).symbols)),
        plans=plans,
        functions=printed,
    )


def _tuple(items: Iterable[str]) -> str:
    parts = list(items)
    return f"({', '.join(parts)}{',' if len(parts) == 1 else ''})"


def _sizes(sizes: Iterable[Size]) -> str:
    return _tuple(map(python_size, sizes))


def _layout(kind: TensorType) -> str:
    return f"{_sizes(kind.shape)}, {_sizes(kind.strides)}, {_dtype(kind)}"


def _dtype(kind: TensorType) -> str:
    return f"torch.{kind.dtype.torch_name}"


def _extra(extra: TensorMap | Size, buffers: Sequence[str]) -> str:
    if not isinstance(extra, TensorMap):
        return python_size(extra)
    fields = [buffers[extra.buffer], python_size(extra.offset)]
    fields += map(_sizes, (extra.shape, extra.strides, extra.box))
    if extra.corners:
        fields.append(str(extra.corners))
    return f"TensorMap({', '.join(fields)})"


def _example(argument: SSAValue, sizes: core.Sizes) -> str:
    if isinstance(argument.type, SizeType):
        return str(sizes.hint(argument.type.data))
    kind = type_of(argument)
    shape, strides = (_sizes(map(sizes.hint, part)) for part in (kind.shape, kind.strides))
    return f"({shape}, {strides}, {_dtype(kind)})"


class _HostPrinter:
    def __init__(
        self,
        module: ModuleOp,
        function: core.FuncOp,
        sources: Mapping[str, KernelSource],
        plans: list[dict[str, Any]],
    ) -> None:
        self.function, self.sources, self.plans = function, sources, plans
        self.sizes = core.Sizes(module)
        self.is_boxed = function.symbol == functions.BACKWARD
        self.kernels = kernels_of(module)
        self.kernel_sizes = {name: k.size_symbols() for name, k in self.kernels.items()}
        self.size_sources = size_sources(self.function)
        self.symbols = sorted(self.sizes.symbols)
        self.inner = _inner_parts(function)
        self.shared = _shared_with_the_caller(function)
        self.names: dict[SSAValue, str] = {a: f"arg{a.index}" for a in self.function.body.args}

    def printed(self) -> dict[str, Any]:
        arguments = functions.own_arguments(self.function)
        return {
            "name": self.function.symbol,
            "is_init": self.function.symbol == functions.INIT,
            "is_boxed": self.is_boxed,
            "arguments": [
                (self.names[argument], argument.type, weight and repr(weight))
                for argument, weight in zip(arguments, self.function.weights)
            ],
            "body": self.body(),
            "examples": [_example(argument, self.sizes) for argument in arguments],
        }

    def body(self) -> list[str]:
        lines: list[str] = []
        if (positions := functions.init_operands(self.function)) is not None:
            folded = self.function.body.args[len(functions.own_arguments(self.function)) :]
            weights = ", ".join(["device", *(f"arg{position}" for position in positions)])
            lines.append(f"[{', '.join(self.names[x] for x in folded)}] = init({weights})")
        for symbol, number, part, dim, formula in self.size_sources:
            given = f"arg{number}" + ("" if part == "value" else f".{part}({dim})")
            lines.append(f"{symbol} = {python_size(formula).replace('given', given)}")
        if self.is_boxed:
            lines += self.restriding()
        ops = list(core.ops_of(self.function.body))
        for number, result in enumerate(result for op in ops for result in op.results):
            self.names[result] = f"t{number}"
        last_use = {self.holder(operand): op for op in ops for operand in op.operands}
        if any(isinstance(op, host.AllocOp) for op in ops):
            lines.append("empty = allocator(device)")
        for run in functions.runs_of(self.function):
            lines += [
                self.statement(op)
                for op in sorted(run, key=self.allocated_bytes, reverse=True)
                if not isinstance(op, host.LaunchOp | host.TemporaryOp | host.KeepOp)
                and self.inner.keys().isdisjoint(op.results)
            ]
            if launches := [op for op in run if isinstance(op, host.LaunchOp)]:
                lines.append(self.plan(launches))
            lines += self.releases(run, last_use)
        return [*lines, f"return {_tuple(self.names[x] for x in ops[-1].operands)}"]

    def restriding(self) -> list[str]:
        """A hook on saved tensors, such as `save_on_cpu`, may hand them back in another layout."""
        dense, lines = list[str](), list[str]()
        for argument in self.function.body.args:
            name, kind = self.names[argument], argument.type
            if isinstance(kind, TensorType) and kind == tensor(kind.dtype, kind.shape):
                dense.append(name)
            elif isinstance(kind, TensorType):
                lines.append(f"{name} = with_strides({name}, {_sizes(kind.strides)})")
        return [f"{_tuple(dense)} = contiguous{_tuple(dense)}"] * bool(dense) + lines

    def allocated_bytes(self, op: Op) -> int:
        """The largest go first, before smaller ones are cut from the free blocks that suit them."""
        return self.sizes.hint(host.arena_bytes(op.type)) if isinstance(op, host.AllocOp) else 0

    def holder(self, value: SSAValue) -> SSAValue:
        """The tensor through which the host program reaches a value's memory."""
        return self.inner[value][0] if value in self.inner else value

    def releases(self, run: Sequence[Op], last_use: Mapping[SSAValue, Op]) -> list[str]:
        done = {x: None for op in run for x in map(self.holder, op.operands) if last_use[x] is op}
        owned = [x for x in done if self.is_boxed or isinstance(x.owner, Op)]
        names = [self.names[x] for x in owned if not _is_temporary(x)]
        return [f"del {', '.join(names)}"] if names else []

    def statement(self, op: Op) -> str:
        results = ", ".join(self.names[result] for result in op.results)
        if any(map(_is_temporary, op.operands)):
            raise InvalidIRError(f"{op.name} cannot use a host.temporary; only a launch can")
        match op:
            case host.ReuseOp():
                old = self.names[op.operands[0]]
                return f"{old} = alias({old}); {results} = reuse({old}, {_layout(op.type)})"
            case host.AllocOp():
                return f"{results} = empty({_layout(op.type)})"
            case core.SizeOp() if isinstance(op.result.type, SizeType):
                return f"{results} = {python_size(op.result.type.data)}"
            case core.StridedOp():
                layout = f"{_sizes(op.type.shape)}, {_sizes(op.type.strides)}"
                source = self.names[op.operands[0]]
                function = "view" if _base(op.result) in self.shared else "part"
                return f"{results} = {function}({source}, {layout}, {python_size(op.offset)})"
            case core.ExternOp():
                keywords = (f"{k}={self.literal(v, op)}" for k, v in (op.kwargs or {}).items())
                arguments = ", ".join([*(self.literal(arg, op) for arg in op.args), *keywords])
                call = f"operator({op.operator!r})({arguments})"
                layouts = ", ".join(f"({_layout(type_of(result))})" for result in op.results)
                return f"[{results}] = laid_out({call}, [{layouts}])"
        raise InvalidIRError(f"{op.name} does not belong to the host level")

    def literal(self, value: object, op: core.ExternOp) -> str:
        match value:
            case {"operand": int(number)}:
                return self.names[op.operands[number]]
            case {"torch": name}:
                return f"torch.{name}"
            case {"device": name}:
                return "device" if name is None else repr(name)
            case tuple():
                return f"[{', '.join(self.literal(item, op) for item in value)}]"
            case Expr():
                return python_size(value)
            case float() if not math.isfinite(value):
                return f"float('{value}')"
        return repr(value)

    def plan(self, launches: list[host.LaunchOp]) -> str:
        """Records a function that describes the launches, and gives the line that runs them."""
        buffers = list(dict.fromkeys(x for op in launches for x in op.operands))
        passed = [x for x in dict.fromkeys(map(self.holder, buffers)) if not _is_temporary(x)]
        placed = [x for x in buffers if x in self.inner or _is_temporary(x)]
        self.plans.append(
            {
                "parameters": ", ".join([*self.symbols, *(self.names[x] for x in passed)]),
                "places": [(self.names[x], self.place(x)) for x in placed],
                "launches": list(map(self.launch, launches)),
            }
        )
        tensors = _tuple(self.names[x] for x in passed)
        used = {source.symbol for source in self.size_sources}
        used.update(name for op in launches for name in self.kernel_sizes[op.callee])
        # Some of the module's sizes may belong to another function.
        sizes = _tuple(s if s in used else str(self.sizes.hints[s]) for s in self.symbols)
        return f"run{len(self.plans) - 1}(device, {sizes}, {tensors})"

    def place(self, value: SSAValue) -> str:
        kind = type_of(value)
        if isinstance(op := value.owner, host.TemporaryOp):
            return f"Temporary({python_size(op.offset)}, {python_size(kind.span)}, {_dtype(kind)})"
        holder, offset = self.inner[value]
        return f"{self.names[holder]}.part({python_size(offset)}, {python_size(kind.span)})"

    def launch(self, op: host.LaunchOp) -> str:
        buffers = [self.names[x] for x in op.operands]
        inputs = self.kernels[op.callee].inputs
        parts = [buffers[:inputs], buffers[inputs:]]
        if extras := self.sources[op.callee].extras(op, self.kernel_sizes[op.callee]):
            parts.append([_extra(extra, buffers) for extra in extras])
        lists = ", ".join(f"[{', '.join(part)}]" for part in parts)
        return f"{op.callee!r}, {python_size(op.blocks)}, {lists}"


def _inner_parts(function: core.FuncOp) -> dict[SSAValue, tuple[SSAValue, Size]]:
    """The views that only launches use, which need no tensor: each one's buffer and byte offset."""
    parts: dict[SSAValue, tuple[SSAValue, Size]] = {}
    for op in reversed(function.body.ops):
        if isinstance(op, core.StridedOp):
            buffer, offset = core.memory_of(op.result)
            room = (type_of(buffer).span - op.type.span) * op.type.dtype.size
            is_inside = expr.non_negative(offset) and expr.non_negative(room - offset)
            others = (x for x in users(op.result) if not isinstance(x, host.LaunchOp))
            is_inner = all(not parts.keys().isdisjoint(x.results) for x in others)
            if is_inner and is_inside and offset % 16 == 0 and not _is_temporary(buffer):
                parts[op.result] = buffer, offset
    return parts


def _shared_with_the_caller(function: core.FuncOp) -> set[SSAValue]:
    """The buffers whose parts autograd must know as views, to notice a write through another.

    Any other result is no view, or else it could not be written in place once gradients are on.
    """
    bases = [_base(result) for result in function.returned.operands]
    counts = Counter(bases)
    return {*function.body.args, *(x for x in bases[: -function.saves or None] if counts[x] > 1)}


def _base(value: SSAValue) -> SSAValue:
    match value.owner:
        case core.StridedOp() | core.ExternOp(operator="aten.view.dtype") as op:
            return _base(op.operands[0])
    return value


def _is_temporary(value: SSAValue) -> bool:
    return isinstance(value.owner, host.TemporaryOp)
