"""Prints the host level as the tables that an exported model's C++ runtime reads."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mlc.dialects import core, functions, host, indexing
from mlc.dialects.expr import Expr, Size
from mlc.dialects.kernel import Kernel, kernels_of
from mlc.dialects.signature import size_sources
from mlc.dialects.types import DType, type_of
from mlc.errors import InvalidIRError
from mlc.targets import KernelSource
from mlc.targets import cpp_spelling as cpp
from mlc.targets.loops import rolled
from mlc.targets.templates import render
from mlc.targets.tensor_maps import TensorMap, promoted_bytes

_SPACES = {"IN": "input", "OUT": "output", "WEIGHT": "weight", "FOLDED": "folded"}
_NUMBER_IN_NAME = r"(?:\b|(?<=_)|(?<=put))(0|[1-9][0-9]{0,8})\b"
"""As in `layers.3.bias`, `layer_3` and `input3`."""


class Tensor(NamedTuple):
    name: str
    value: SSAValue
    is_written: bool


class Compiled(NamedTuple):
    """What the toolchain says of a kernel."""

    source: KernelSource
    shape: Sequence[int]
    """The threads, the bytes of shared memory, and the blocks of a cluster."""
    starts_early: bool = False
    adapt: Callable[[list[Any]], list[Any]] = list


def interface(module: ModuleOp) -> dict[str, list[Tensor]]:
    main = core.main_function(module)
    written = functions.written_in_place(main)
    arguments = list(zip(functions.own_arguments(main), main.weights))
    inputs = enumerate(x for x, weight in arguments if weight is None)
    return {
        "inputs": [Tensor(x.name_hint or f"input{n}", x, x in written) for n, x in inputs],
        "outputs": [Tensor(f"output{n}", x, True) for n, x in enumerate(main.returned.operands)],
        "constants": [Tensor(w, x, x in written) for x, w in arguments if w is not None],
    }


def print_host(
    module: ModuleOp, compiled: Mapping[str, Compiled], arenas: Mapping[str, int]
) -> str:
    """Every `host.alloc` must be a result, and every extern a check of the sizes."""
    main, init = core.main_function(module), functions.init_function(module)
    tensors, sizes = interface(module), core.Sizes(module)
    places = _Places(main, init, tensors)
    table = [
        f"p.tensors[{space}].push_back({_tensor(x)});"
        for space, listed in places.tensors.items()
        for x in listed
    ]
    table += _launches(module, compiled, places)
    body = []
    for count, statements in rolled(table):
        if count == 1:
            body += cpp.wrapped(statements, 1)
        else:
            body += [f"  for (Size i = 0; i < {count}; ++i) {{", *cpp.wrapped(statements, 2), "  }"]
    return render(
        "mlc.targets",
        "model.cpp.j2",
        symbols=list(sizes.symbols.values()),
        checks=cpp.wrapped(_size_checks(main, tensors["inputs"], sizes), 1),
        arch=core.config_of(module).arch,
        arenas=arenas,
        body=body,
    )


class _Places:
    """Spells each buffer as a space of the runtime, a number in that, and an offset."""

    def __init__(
        self, main: core.FuncOp, init: core.FuncOp | None, tensors: Mapping[str, list[Tensor]]
    ) -> None:
        self.same: dict[SSAValue, SSAValue] = {}
        """What the arguments of `@init`, and those that `@main` takes from it, stand for."""
        results = init.returned.operands if init else ()
        if init and (positions := functions.init_operands(main)) is not None:
            self.same.update(zip(init.body.args, (main.body.args[p] for p in positions)))
            self.same.update(zip(main.body.args[len(functions.own_arguments(main)) :], results))
        buffers = dict.fromkeys(core.memory_of(x)[0] for x in results)
        folded = [Tensor("", x, False) for x in buffers if isinstance(x.owner, host.AllocOp)]
        self.tensors = dict(zip(_SPACES, (*tensors.values(), folded)))
        self.numbers = {
            core.memory_of(x.value)[0]: (space, number)
            for space, listed in self.tensors.items()
            for number, x in enumerate(listed)
        }

    def of(self, value: SSAValue, start: Size = 0) -> str:
        buffer, offset = core.memory_of(value)
        offset = start + offset
        if buffer in self.same:
            return self.of(self.same[buffer], offset)
        if isinstance(buffer.owner, host.TemporaryOp):
            return f"at({cpp.size(buffer.owner.offset + offset)})"
        space, number = self.numbers[buffer]
        arguments = [number] if offset == 0 else [number, offset]
        return f"{_SPACES[space]}({cpp.listed(arguments)})"


def _launches(module: ModuleOp, compiled: Mapping[str, Compiled], places: _Places) -> list[str]:
    """Each kernel as it is first launched, and then each launch with the numbers that differ."""
    kernels, sizes = kernels_of(module), core.Sizes(module)
    kernel_sizes = {name: kernel.size_symbols() for name, kernel in kernels.items()}
    first: dict[str, tuple[Size, list[Any]]] = {}
    definitions, lines = [], []
    for function in functions.runnable_functions(module):
        for op in function.body.ops:
            if not isinstance(op, host.LaunchOp) or op.blocks == 0:
                continue
            facts = compiled[op.callee]
            extras = facts.source.extras(op, kernel_sizes[op.callee])
            extras = facts.adapt([*op.operands, *extras])[len(op.operands) :]
            if op.callee not in first:
                first[op.callee] = op.blocks, extras
                definitions.append(_kernel(kernels[op.callee], facts, op.blocks, extras, sizes))
            blocks, usual = first[op.callee]
            if blocks != op.blocks:
                raise InvalidIRError(f"the launches of @{op.callee} differ in their blocks")
            changes = (f".with({n}, {cpp.size(x)})" for n, x in enumerate(extras) if x != usual[n])
            buffers = ", ".join(map(places.of, op.operands))
            lines.append(f"{function.symbol}({op.callee}_{''.join(changes)}, {buffers});")
    return definitions + lines


def _size_checks(main: core.FuncOp, inputs: Sequence[Tensor], sizes: core.Sizes) -> list[str]:
    numbers = {x.value: number for number, x in enumerate(inputs)}
    unknown, lines = dict(sizes.hints), []
    for symbol, argument, _, dim, formula in size_sources(main):
        number, declared = numbers[main.body.args[argument]], sizes.symbols[symbol]
        value = cpp.size(formula).replace("given", f"inputs[{number}].shape[{dim}]")
        why = cpp.string(f"dimension {dim} of '{inputs[number].name}' makes {symbol} ")
        low, high = declared.lowest, declared.highest
        lines += [
            f"Size {symbol} = {value};",
            f"require({low} <= {symbol} && {symbol} <= {high}, {why}, {symbol}, "
            f'", not {low} to {high}");',
        ]
        del unknown[symbol]
    lines += [f"Size {symbol} = {hint};" for symbol, hint in unknown.items()]
    return lines + [
        f"require({cpp.size(op.args[0])}, {cpp.string(op.args[1])});"
        for op in main.body.ops
        if isinstance(op, core.ExternOp)
    ]


def _tensor(tensor: Tensor) -> str:
    """The strides and the flag at the end are left out where their defaults will do."""
    kind = type_of(tensor.value)
    dtype = "MLC_BOOL" if kind.dtype is DType.i1 else f"MLC_{kind.dtype.name.upper()}"
    fields: list[object] = [_name(tensor.name), dtype, kind.shape]
    dims = zip(kind.shape, kind.strides, indexing.dense_strides(kind.shape))
    is_dense = all(size == 1 or stride == dense for size, stride, dense in dims)
    if tensor.is_written:
        fields += [() if is_dense else kind.strides, "true"]
    elif not is_dense:
        fields.append(kind.strides)
    return cpp.braced(fields)


def _name(name: str) -> str:
    """A layer's number is an argument, so that a loop can count it."""
    parts = re.split(_NUMBER_IN_NAME, name)  # Text and numbers alternate.
    if len(parts) == 1:
        return cpp.string(name)
    arguments = (part if n % 2 else cpp.string(part) for n, part in enumerate(parts) if part)
    return f"text({cpp.listed(arguments)})"


def _kernel(
    kernel: Kernel, facts: Compiled, blocks: Size, extras: list[Any], sizes: core.Sizes
) -> str:
    buffers = list(map(_bytes, kernel.body.args))
    inputs, outputs = buffers[: kernel.inputs], buffers[kernel.inputs :]
    fields = [kernel.symbol, *facts.shape, str(facts.starts_early).lower(), blocks, inputs, outputs]
    return f"KERNEL({cpp.listed([*fields, [_extra(x, kernel, sizes) for x in extras]])});"


def _extra(extra: TensorMap | Size, kernel: Kernel, sizes: core.Sizes) -> str:
    if not isinstance(extra, TensorMap):
        return cpp.size(extra) if isinstance(extra, Expr) else f"Size({extra})"
    unit = type_of(kernel.body.args[extra.buffer]).dtype.size
    pitches = [unit * stride for stride in extra.strides[1:]]
    line = promoted_bytes(sizes.hint(unit * extra.shape[0]), sizes.hint(pitches[0]))
    fields = [extra.buffer, unit * extra.offset, unit, line, extra.shape, pitches, extra.box]
    if extra.corners:
        lower, upper, steps = extra.corners
        fields += [(*lower, *upper), (1, *steps, 1)]
    return f"Map{cpp.braced(fields)}"


def _bytes(buffer: SSAValue) -> Size:
    return type_of(buffer).span * type_of(buffer).dtype.size
