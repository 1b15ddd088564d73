"""Prints the graph level as upstream MLIR's linalg on tensors, for IREE and other compilers."""

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue

from mlc.dialects import core, expr, functions, graph, indexing, scalar
from mlc.dialects.builder import Builder
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, Index, Shape
from mlc.dialects.levels import level_of
from mlc.dialects.literals import format_literal
from mlc.dialects.op import Op
from mlc.dialects.signature import size_sources
from mlc.dialects.types import DType, SizeType, TensorType, tensor, type_of
from mlc.dialects.upstream.scalars import FUNCTIONS
from mlc.errors import OptionError, UnsupportedError
from mlc.transforms.legalize import spelled_out_attention
from mlc.transforms.rewriting import rewrite
from mlc.transforms.simplify import simplified

_FORMULAS: dict[str, Callable[..., SSAValue]] = {
    "sigmoid": lambda f, x: f("div", 1, f("add", 1, f("exp", f("neg", x)))),
    "gelu": lambda f, x: f("mul", f("mul", x, 0.5), f("add", 1, f("erf", f("mul", x, 0.5**0.5)))),
    "remainder": lambda f, a, b: f("sub", a, f("mul", f("floor_divide", a, b), b)),
    "flushed_exp2": lambda f, x: f("exp2", x),
    "bitwise_not": lambda f, x: f("bitwise_xor", x, -1, dtype=type_of(x).dtype),
}
"""The scalar functions that upstream lacks, in terms of others."""
_LOGICAL = {"add": "bitwise_or", "maximum": "bitwise_or", "minimum": "bitwise_and"}
_NAMES = {DType.u8: "i8", DType.f8: "f8E4M3FN"}
_Read = tuple[SSAValue, Index]


def to_linalg(module: ModuleOp) -> str:
    """The entry function. Weights stay arguments, and keep their names as `mlc.weight`."""
    if (level := level_of(module)) != "graph" or functions.init_function(module):
        raise OptionError(
            f"linalg needs the graph level, without @init, and not this {level} level"
        )
    rewrite(module := module.clone(), _plainer)
    return _Writer().function(functions.entry_function(module))


def _plainer(op: Op, build: Builder) -> SSAValue | list[SSAValue] | None:
    """Leaves only ops that are one nest of loops."""
    match op:
        case graph.AttentionOp():
            return spelled_out_attention(op, build)
        case core.MapOp() if op.function in _FORMULAS:
            value = _FORMULAS[op.function](build.map, *op.operands)
            return build.expand(build.cast(value, op.type.dtype), op.type.shape)
        case graph.ConvolutionOp() if any(op.padding):
            margins = (0, 0, *op.padding)
            shape = tuple(n + 2 * p for n, p in zip(type_of(op.operands[0]).shape, margins))
            index = tuple(i - p for i, p in zip(indexing.identity(shape), margins))
            operands = [build.pad(op.operands[0], index, shape, 0), op.operands[1]]
            settings: Any = op.literals | {"padding": [0] * len(op.padding)}
            return build.add(graph.ConvolutionOp(operands, op.type, **settings)).result
        case core.StridedOp() if (kind := type_of(op.operands[0])).numel == kind.span:
            address = op.offset + indexing.offset(indexing.identity(op.type.shape), op.type.strides)
            index = tuple(address // step % size for step, size in zip(kind.strides, kind.shape))
            return build.view(op.operands[0], index, op.type.shape)
    return simplified(op, build)


def _element(dtype: DType) -> str:
    return _NAMES.get(dtype, dtype.name)


def _type(kind: Any) -> str:
    if isinstance(kind, SizeType):
        return "index"
    sizes = "".join(f"{size if isinstance(size, int) else '?'}x" for size in kind.shape)
    return f"tensor<{sizes}{_element(kind.dtype)}>"


def _sign(dtype: DType) -> str:
    return "f" if dtype.is_float else "ui" if dtype in (DType.i1, DType.u8) else "si"


def _loops(count: int) -> Index:
    return tuple(map(expr.symbol, indexing.dim_names(count)))


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.indent = "  "
        self.tensors: dict[SSAValue, str] = {}
        self.indices: dict[str, str] = {}
        """The values of the names in expressions."""

    def let(self, text: str) -> str:
        self.lines.append(f"{self.indent}%{len(self.lines)} = {text}")
        return f"%{len(self.lines) - 1}"

    def typed(self, *values: SSAValue) -> str:
        names, types = (", ".join(self.tensors[x] for x in values), (_type(x.type) for x in values))
        return f"{names} : {', '.join(types)}" if values else ""

    def function(self, function: core.FuncOp) -> str:
        self.tensors = {x: f"%arg{x.index}" for x in function.body.args}
        marks = (f" {{mlc.weight = {format_literal(x)}}}" if x else "" for x in function.weights)
        arguments = [self.typed(x) + mark for x, mark in zip(function.body.args, marks)]
        for symbol, number, part, dim, formula in size_sources(function):
            given, kind = f"%arg{number}", _type(function.body.arg_types[number])
            if part == "size":
                given = self.let(f"tensor.dim {given}, {self.index(dim)} : {kind}")
            if part != "stride":
                self.indices["given"] = given
                self.indices[symbol] = self.index(formula)
        for op in list(core.ops_of(function.body))[:-1]:
            try:
                self.tensors.update(dict.fromkeys(op.results, self.write(op)))
            except UnsupportedError as error:
                where, cause = core.source_line(op.location), f"{error} has no form in linalg"
                raise UnsupportedError(f"{where}: {cause}" if where else cause) from None
        results = function.returned.operands
        types = ", ".join(_type(x.type) for x in results)
        head = f"func.func @main({', '.join(arguments)}) -> ({types})"
        return "\n".join([f"{head} {{", *self.lines, f"  return {self.typed(*results)}", "}\n"])

    def write(self, op: Op) -> str:
        match op:
            case graph.MaterializeOp():
                return self.tensors[op.operands[0]]
            case core.SizeOp() if isinstance(op.result.type, SizeType):
                return self.index(op.result.type.data)
            case core.ExternOp(operator="aten._assert_scalar.default", args=(claim, message)):
                holds = self.let(f"arith.cmpi ne, {self.index(claim)}, {self.index(0)} : index")
                self.lines.append(f"  cf.assert {holds}, {format_literal(message)}")
                return holds
            case core.ConstantOp():
                return self.filled(op.type, op.exact)
            case core.IndexOp():
                return self.each(
                    op,
                    [],
                    lambda: self.let(f"arith.index_cast {self.index(op.value)} : index to i64"),
                )
            case core.WithinOp():
                return self.each(op, [], lambda: self.holds(op.bounds))
            case core.MapOp():
                return self.each(op, op.operands, lambda *args: self.map(op, args))
            case graph.ViewOp():
                return self.reshaped(op) or self.generic(
                    op.type, op.type.shape, [(op.source, op.index)], lambda x, _: x
                )
            case graph.GatherOp():
                return self.each(op, op.operands[1:], lambda *lookups: self.gather(op, lookups))
            case graph.PadOp():
                return self.each(op, [], lambda: self.pad(op))
            case graph.ConcatOp():
                names, _, types = self.typed(*op.operands).partition(" : ")
                return self.let(
                    f"tensor.concat dim({op.dim}) {names} : ({types}) -> {_type(op.type)}"
                )
            case graph.ReduceOp():
                domain = type_of(op.operands[0]).shape
                return self.fold(op, op.kind, domain, [_loops(len(domain))], op.dims)
            case graph.ScanOp():  # Linalg has no scan, so each element reduces its own terms.
                (dim,), shape = op.dims, op.type.shape
                *index, term = _loops(len(shape) + 1)
                counts = [Bound(index[dim] - term, shape[dim])]
                index[dim] = term
                return self.fold(
                    op, op.kind, (*shape, shape[dim]), [tuple(index)], [len(shape)], counts
                )
            case graph.MatmulOp(patches=None):
                domain = (*op.type.shape, type_of(op.operands[0]).shape[-1])
                *batch, m, n, k = _loops(len(domain))
                return self.fold(
                    op, "sum", domain, [(*batch, m, k), (*batch, k, n)], [len(domain) - 1]
                )
            case graph.ConvolutionOp():
                rank, (outputs, *window) = len(op.type.shape), type_of(op.operands[1]).shape
                domain = (*op.type.shape, *window)
                (n, f, *pixels), (c, *taps) = _loops(rank), _loops(len(domain))[rank:]
                first = 0 if op.groups == 1 else f // (outputs // op.groups) * window[0]
                spatial = (
                    p * s + t * d for p, s, t, d in zip(pixels, op.stride, taps, op.dilation)
                )
                indices = [(n, first + c, *spatial), (f, c, *taps)]
                return self.fold(op, "sum", domain, indices, range(rank, len(domain)))
        raise UnsupportedError(op.operator if isinstance(op, core.ExternOp) else op.name)

    def reshaped(self, op: graph.ViewOp) -> str | None:
        """Through one dimension, which MLIR's canonicalizer then skips."""
        source, shape = type_of(op.source), op.type.shape
        index = indexing.compose(op.index, indexing.identity(shape))
        is_static = (
            isinstance(source.numel, int) and source.numel == op.type.numel and source.numel > 1
        )
        if not is_static or index != indexing.reshape(source.shape, shape):
            return None
        name, flat = self.tensors[op.source], f"tensor<{source.numel}x{_element(source.dtype)}>"
        if (rank := len(source.shape)) > 1:
            name = self.let(
                f"tensor.collapse_shape {name} [{[*range(rank)]}] : {_type(source)} into {flat}"
            )
        expansion = f"{name} [{[*range(len(shape))]}] output_shape {[*shape]} : {flat}"
        return (
            self.let(f"tensor.expand_shape {expansion} into {_type(op.type)}")
            if shape[1:]
            else name
        )

    def empty(self, kind: TensorType) -> str:
        sizes = ", ".join(self.index(n) for n in kind.shape if not isinstance(n, int))
        return self.let(f"tensor.empty({sizes}) : {_type(kind)}")

    def filled(self, kind: TensorType, value: float) -> str:
        given = f"ins({self.constant(value, kind.dtype)} : {_element(kind.dtype)})"
        return self.let(
            f"linalg.fill {given} outs({self.empty(kind)} : {_type(kind)}) -> {_type(kind)}"
        )

    def each(self, op: Op, operands: Sequence[SSAValue], body: Callable[..., str]) -> str:
        loops = _loops(len(op.type.shape))
        reads = [(x, indexing.broadcast(loops, type_of(x).shape)) for x in operands]
        return self.generic(op.type, op.type.shape, reads, lambda *args: body(*args[:-1]))

    def fold(
        self,
        op: Op,
        kind: str,
        domain: Shape,
        indices: list[Index],
        reduced: Sequence[int],
        bounds: Sequence[Bound] = (),
    ) -> str:
        """Reduces the product of the operands where the bounds hold, in fp32 or wider."""
        wide, dtype = op.type.dtype.widened, op.type.dtype
        neutral = scalar.reduction_identity(kind, wide)

        def body(*args: str) -> str:
            terms = [self.cast(x, type_of(y).dtype, wide) for x, y in zip(args, op.operands)]
            term = self.apply("mul", terms, wide) if terms[1:] else terms[0]
            if bounds:
                choices = f"{self.holds(bounds)}, {term}, {self.constant(neutral, wide)}"
                term = self.let(f"arith.select {choices} : {_element(wide)}")
            return self.apply(scalar.REDUCTIONS[kind], [args[-1], term], wide)

        totals, reads = tensor(wide, op.type.shape), list(zip(op.operands, indices))
        start = self.filled(totals, neutral)
        name = self.generic(totals, domain, reads, body, start, reduced)
        if wide is dtype:
            return name
        self.tensors[unrounded := Block(arg_types=[totals]).args[0]] = name
        return self.each(op, [unrounded], lambda x: self.cast(x, wide, dtype))

    def generic(
        self,
        kind: TensorType,
        domain: Shape,
        reads: list[_Read],
        body: Callable[..., str],
        start: str | None = None,
        reduced: Sequence[int] = (),
    ) -> str:
        """`body` takes the elements that are read, and the output's. Only some reads are `ins`."""
        loops = _loops(len(domain))
        extents = dict(zip(loops, domain))

        def is_affine(value: SSAValue, index: Index) -> bool:
            pairs = zip(index, type_of(value).shape)
            is_whole = all(extents.get(i, 1 if i == 0 else None) == size for i, size in pairs)
            return is_whole or bool(reduced and all(indexing.as_strides(i, domain) for i in index))

        def affine(index: Index) -> str:
            return f"affine_map<({', '.join(map(str, loops))}) -> ({', '.join(map(str, index))})>"

        ins = [read for read in reads if is_affine(*read)]
        at = tuple(0 if n in reduced else d for n, d in enumerate(loops[: len(kind.shape)]))
        maps = ", ".join(map(affine, [*(index for _, index in ins), at]))
        kinds = ", ".join(
            '"reduction"' if n in reduced else '"parallel"' for n in range(len(domain))
        )
        operands = f"ins({self.typed(*(x for x, _ in ins))}) " if ins else ""
        operands += f"outs({start or self.empty(kind)} : {_type(kind)})"
        name = self.let(
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} {operands} {{"
        )
        arguments = [f"%in{n}: {_element(type_of(x).dtype)}" for n, (x, _) in enumerate(ins)]
        self.lines.append(f"  ^bb0({', '.join([*arguments, f'%out: {_element(kind.dtype)}'])}):")
        self.indent = "    "
        args = [
            f"%in{ins.index(read)}"
            if read in ins
            else self.extract(read[0], map(self.index, read[1]))
            for read in reads
        ]
        result = body(*args, "%out")
        self.lines += [
            f"    linalg.yield {result} : {_element(kind.dtype)}",
            f"  }} -> {_type(kind)}",
        ]
        self.indent = "  "
        return name

    def extract(self, source: SSAValue, positions: Iterable[str]) -> str:
        element = f"{self.tensors[source]}[{', '.join(positions)}]"
        return self.let(f"tensor.extract {element} : {_type(source.type)}")

    def gather(self, op: graph.GatherOp, lookups: Sequence[str]) -> str:
        for number, lookup in enumerate(lookups):
            self.indices[f"i{number}"] = self.let(f"arith.index_cast {lookup} : i64 to index")
        return self.extract(op.source, map(self.index, op.index))

    def pad(self, op: graph.PadOp) -> str:
        inside, dtype = self.holds([*map(Bound, op.index, type_of(op.source).shape)]), op.type.dtype
        safe = (
            f"arith.select {inside}, {self.index(i)}, {self.index(0)} : index" for i in op.index
        )
        choices = f"{self.extract(op.source, map(self.let, safe))}, {self.constant(op.fill, dtype)}"
        return self.let(f"arith.select {inside}, {choices} : {_element(dtype)}")

    def holds(self, bounds: Sequence[Bound]) -> str:
        result = self.constant(True, DType.i1)
        for value, extent in bounds:
            test = self.let(f"arith.cmpi ult, {self.index(value)}, {self.index(extent)} : index")
            result = self.let(f"arith.andi {result}, {test} : i1")
        return result

    def index(self, value: Size) -> str:
        def combined(name: str, parts: Iterable[str]) -> str:
            return reduce(lambda a, b: self.let(f"arith.{name} {a}, {b} : index"), parts)

        def factor(atom: expr.Atom) -> str:
            if atom.kind == "symbol":
                is_loop = atom.text.startswith("d")
                return (
                    self.let(f"linalg.index {atom.text[1:]} : index")
                    if is_loop
                    else self.indices[atom.text]
                )
            a, b = self.index(atom.left), self.index(atom.right)
            if atom.kind == "mod":
                return combined("subi", [a, combined("muli", [combined("floordivsi", [a, b]), b])])
            return combined("maxsi" if atom.kind == "max" else "floordivsi", [a, b])

        if isinstance(value, int):
            return self.let(f"arith.constant {value} : index")

        def term(atoms: expr.Monomial, coefficient: int) -> list[str]:
            factors = [*map(factor, atoms)]
            return factors if factors and coefficient == 1 else [*factors, self.index(coefficient)]

        return combined("addi", (combined("muli", term(*each)) for each in value.terms))

    def constant(self, value: float, dtype: DType) -> str:
        if not dtype.is_float:
            return self.let(f"arith.constant {int(value)} : {_element(dtype)}")
        if math.isfinite(value):
            return self.let(
                f"arith.constant {format_literal(dtype.convert(value))} : {_element(dtype)}"
            )
        bits = self.let(f"arith.constant 0x{struct.pack('>f', value).hex()} : f32")
        return self.cast(bits, DType.f32, dtype)

    def cast(self, x: str, source: DType, dtype: DType) -> str:
        if _element(source) == _element(dtype):
            return x
        if dtype is DType.i1:
            return self.apply("ne", [x, self.constant(0, source)], source)
        if source.is_float and dtype.is_float and source.size == dtype.size:
            return self.cast(self.cast(x, source, DType.f32), DType.f32, dtype)
        if source.is_float != dtype.is_float:
            name = f"fpto{_sign(dtype)}" if source.is_float else f"{_sign(source)}tofp"
        else:
            name = (
                f"ext{_sign(source)}" if source.size <= dtype.size else f"trunc{_sign(source)[-1]}"
            )
        return self.let(f"arith.{name} {x} : {_element(source)} to {_element(dtype)}")

    def map(self, op: core.MapOp, args: Sequence[str]) -> str:
        dtypes, work = [type_of(x).dtype for x in op.operands], op.compute_type
        if op.function == "cast":
            return self.cast(args[0], dtypes[0], op.type.dtype)
        first = 1 if op.function == "where" else 0  # A condition keeps its type.
        casts = [self.cast(x, own, work) for x, own in zip(args[first:], dtypes[first:])]
        values = [*args[:first], *casts]
        if op.function == "bitcast":
            return self.let(f"arith.bitcast {values[0]} : {work.name} to {op.type.dtype.name}")
        result = self.apply(op.function, values, work)
        is_predicate = scalar.FUNCTIONS[op.function].is_predicate
        return result if is_predicate else self.cast(result, work, op.type.dtype)

    def apply(self, function: str, args: Sequence[str], dtype: DType) -> str:
        sign = _sign(dtype)
        if function == "neg" and not dtype.is_float:
            function, args = "sub", [self.constant(0, dtype), *args]
        function = _LOGICAL.get(function, function) if dtype is DType.i1 else function
        if scalar.FUNCTIONS[function].is_predicate:
            if dtype.is_float:
                order = "u" if function == "ne" else "o"  # Only `ne` holds for a NaN.
            else:
                order = "" if function in ("eq", "ne") else sign[0]
            names = [f"arith.cmp{sign[-1]} {order}{function},"]
        else:
            names = [
                name for name, ours in FUNCTIONS.items() if ours == function and _fits(name, sign)
            ]
        if not names:
            raise UnsupportedError(f"{function} of {dtype.name}")
        return self.let(f"{names[0]} {', '.join(args)} : {_element(dtype)}")


def _fits(name: str, sign: str) -> bool:
    """Whether the upstream op is for floats (`f`), or signed or unsigned integers."""
    if name == "arith.select":
        return True
    if name.endswith(("si", "ui")) and name != "math.absi":
        return name.endswith(sign)
    return name.endswith("i") != (sign == "f") and (name, sign) != ("math.absi", "ui")
