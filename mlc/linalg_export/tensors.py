"""Writes a function, with a `linalg.generic` or an op of the tensor dialect for each of its ops."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from mlc.dialects import core, expr, graph, indexing, scalar
from mlc.dialects.indexing import Bound, Index, Shape
from mlc.dialects.literals import format_literal
from mlc.dialects.op import Op
from mlc.dialects.signature import size_sources
from mlc.dialects.types import SizeType, TensorType, tensor, type_of
from mlc.errors import UnsupportedError
from mlc.linalg_export.scalars import ScalarWriter, element_type

_Read = tuple[SSAValue, Index]


class FunctionWriter(ScalarWriter):
    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[SSAValue, str] = {}

    def function(self, function: core.FuncOp) -> str:
        self.tensors = {x: f"%arg{x.index}" for x in function.body.args}
        marks = (f" {{mlc.weight = {format_literal(x)}}}" if x else "" for x in function.weights)
        arguments = [self.typed(x) + mark for x, mark in zip(function.body.args, marks)]
        for symbol, number, part, dim, formula in size_sources(function):
            given, kind = f"%arg{number}", _type(function.body.arg_types[number])
            if part == "size":
                given = self.let(f"tensor.dim {given}, {self.index(dim)} : {kind}")
            self.indices["given"] = given
            if part != "stride" and self.knows(formula):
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

    def typed(self, *values: SSAValue) -> str:
        """`%a, %b : A, B`."""
        names = ", ".join(self.tensors[x] for x in values)
        return f"{names} : {', '.join(_type(x.type) for x in values)}" if values else ""

    def write(self, op: Op) -> str:
        match op:
            case graph.MaterializeOp():
                return self.tensors[op.operands[0]]
            case core.SizeOp() if isinstance(op.result.type, SizeType):
                return self.index(op.result.type.data)
            case core.ExternOp(operator="aten._assert_scalar.default", args=(claim, message)):
                if self.knows(claim):  # One about strides is dropped with them.
                    holds = self.let(f"arith.cmpi ne, {self.index(claim)}, {self.index(0)} : index")
                    self.lines.append(f"  cf.assert {holds}, {format_literal(message)}")
                return ""
            case core.ConstantOp():
                return self.filled(op.type, op.exact)
            case core.IndexOp():
                return self.each(op, [], lambda: self.position(op))
            case core.WithinOp():
                return self.each(op, [], lambda: self.holds(op.bounds))
            case core.MapOp():
                return self.each(op, op.operands, lambda *args: self.map(op, args))
            case graph.ViewOp() if _is_static_reshape(op):
                return self.reshape(op)
            case graph.ViewOp():
                return self.generic(op.type, op.type.shape, [(op.source, op.index)], lambda x, _: x)
            case graph.GatherOp():
                return self.each(op, op.operands[1:], lambda *lookups: self.gather(op, lookups))
            case graph.PadOp():
                return self.each(op, [], lambda: self.pad(op))
            case graph.ConcatOp():
                names, _, types = self.typed(*op.operands).partition(" : ")
                signature = f"({types}) -> {_type(op.type)}"
                return self.let(f"tensor.concat dim({op.dim}) {names} : {signature}")
            case graph.ReduceOp():
                domain = type_of(op.operands[0]).shape
                return self.fold(op, op.kind, domain, [_loops(len(domain))], op.dims)
            case graph.ScanOp():
                return self.scan(op)
            case graph.MatmulOp(patches=None):
                return self.matmul(op)
            case graph.ConvolutionOp():
                return self.convolution(op)
        raise UnsupportedError(op.operator if isinstance(op, core.ExternOp) else op.name)

    def position(self, op: core.IndexOp) -> str:
        return self.let(f"arith.index_cast {self.index(op.value)} : index to i64")

    def gather(self, op: graph.GatherOp, lookups: Sequence[str]) -> str:
        for number, lookup in enumerate(lookups):
            self.indices[f"i{number}"] = self.let(f"arith.index_cast {lookup} : i64 to index")
        return self.extract(op.source, map(self.index, op.index))

    def pad(self, op: graph.PadOp) -> str:
        inside, dtype = self.holds([*map(Bound, op.index, type_of(op.source).shape)]), op.type.dtype
        safe = [
            self.let(f"arith.select {inside}, {self.index(i)}, {self.index(0)} : index")
            for i in op.index
        ]
        choices = f"{self.extract(op.source, safe)}, {self.constant(op.fill, dtype)}"
        return self.let(f"arith.select {inside}, {choices} : {element_type(dtype)}")

    def extract(self, source: SSAValue, positions: Iterable[str]) -> str:
        element = f"{self.tensors[source]}[{', '.join(positions)}]"
        return self.let(f"tensor.extract {element} : {_type(source.type)}")

    def reshape(self, op: graph.ViewOp) -> str:
        """Through one dimension, which MLIR's canonicalizer then skips."""
        source, shape = type_of(op.source), list(op.type.shape)
        name, flat = self.tensors[op.source], _type(tensor(source.dtype, (source.numel,)))
        if len(source.shape) > 1:
            dims = list(range(len(source.shape)))
            name = self.let(f"tensor.collapse_shape {name} [{dims}] : {_type(source)} into {flat}")
        if len(shape) > 1:
            dims, types = list(range(len(shape))), f"{flat} into {_type(op.type)}"
            name = self.let(f"tensor.expand_shape {name} [{dims}] output_shape {shape} : {types}")
        return name

    def scan(self, op: graph.ScanOp) -> str:
        """Linalg has no scan, so each element reduces its own terms."""
        (dim,), shape = op.dims, op.type.shape
        *index, term = _loops(len(shape) + 1)
        counts = [Bound(index[dim] - term, shape[dim])]
        index[dim] = term
        return self.fold(op, op.kind, (*shape, shape[dim]), [tuple(index)], [len(shape)], counts)

    def matmul(self, op: graph.MatmulOp) -> str:
        domain = (*op.type.shape, type_of(op.operands[0]).shape[-1])
        *batch, m, n, k = _loops(len(domain))
        return self.fold(op, "sum", domain, [(*batch, m, k), (*batch, k, n)], [len(domain) - 1])

    def convolution(self, op: graph.ConvolutionOp) -> str:
        outputs, channels, *window = type_of(op.operands[1]).shape
        rank, domain = len(op.type.shape), (*op.type.shape, channels, *window)
        loops = _loops(len(domain))
        (image, output, *pixels), (channel, *taps) = loops[:rank], loops[rank:]
        first = 0 if op.groups == 1 else output // (outputs // op.groups) * channels
        spatial = (p * s + t * d for p, s, t, d in zip(pixels, op.stride, taps, op.dilation))
        indices = [(image, first + channel, *spatial), (output, channel, *taps)]
        return self.fold(op, "sum", domain, indices, range(rank, len(domain)))

    def empty(self, kind: TensorType) -> str:
        sizes = ", ".join(self.index(n) for n in kind.shape if not isinstance(n, int))
        return self.let(f"tensor.empty({sizes}) : {_type(kind)}")

    def filled(self, kind: TensorType, value: float) -> str:
        ins = f"ins({self.constant(value, kind.dtype)} : {element_type(kind.dtype)})"
        outs = f"outs({self.empty(kind)} : {_type(kind)})"
        return self.let(f"linalg.fill {ins} {outs} -> {_type(kind)}")

    def each(self, op: Op, operands: Sequence[SSAValue], body: Callable[..., str]) -> str:
        """The op's result, for which `body` takes an element of each of these operands."""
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
                term = self.let(f"arith.select {choices} : {element_type(wide)}")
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
        ins = [read for read in reads if _is_affine(*read, domain, bool(reduced))]
        settings = _settings(len(domain), [index for _, index in ins], len(kind.shape), reduced)
        operands = f"ins({self.typed(*(x for x, _ in ins))}) " if ins else ""
        operands += f"outs({start or self.empty(kind)} : {_type(kind)})"
        name = self.let(f"linalg.generic {settings} {operands} {{")
        element = element_type(kind.dtype)
        arguments = [f"%in{n}: {element_type(type_of(x).dtype)}" for n, (x, _) in enumerate(ins)]
        self.lines.append(f"  ^bb0({', '.join([*arguments, f'%out: {element}'])}):")

        def read(value: SSAValue, index: Index) -> str:
            if (value, index) in ins:
                return f"%in{ins.index((value, index))}"
            return self.extract(value, map(self.index, index))

        self.indent = "    "
        result = body(*(read(value, index) for value, index in reads), "%out")
        self.indent = "  "
        self.lines += [f"    linalg.yield {result} : {element}", f"  }} -> {_type(kind)}"]
        return name


def _type(kind: Any) -> str:
    if isinstance(kind, SizeType):
        return "index"
    sizes = "".join(f"{size if isinstance(size, int) else '?'}x" for size in kind.shape)
    return f"tensor<{sizes}{element_type(kind.dtype)}>"


def _loops(count: int) -> Index:
    return tuple(map(expr.symbol, indexing.dim_names(count)))


def _is_static_reshape(op: graph.ViewOp) -> bool:
    source, shape = type_of(op.source), op.type.shape
    if not (isinstance(source.numel, int) and 1 < source.numel == op.type.numel):
        return False
    index = indexing.compose(op.index, indexing.identity(shape))
    return index == indexing.reshape(source.shape, shape)


def _is_affine(value: SSAValue, index: Index, domain: Shape, in_reduction: bool) -> bool:
    """Whether an indexing map can stand for the read. Any other takes a `tensor.extract`."""
    extents = {0: 1, **dict(zip(_loops(len(domain)), domain))}
    if all(extents.get(i) == size for i, size in zip(index, type_of(value).shape)):
        return True
    return in_reduction and all(indexing.as_strides(i, domain) for i in index)


def _settings(count: int, reads: list[Index], rank: int, reduced: Sequence[int]) -> str:
    """For a `linalg.generic` with so many loops, whose result has this rank."""
    loops = _loops(count)
    written = tuple(0 if number in reduced else loop for number, loop in enumerate(loops[:rank]))
    maps = ", ".join(
        f"affine_map<({', '.join(map(str, loops))}) -> ({', '.join(map(str, index))})>"
        for index in (*reads, written)
    )
    kinds = ", ".join('"reduction"' if n in reduced else '"parallel"' for n in range(count))
    return f"{{indexing_maps = [{maps}], iterator_types = [{kinds}]}}"
