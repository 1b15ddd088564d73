"""Turns an upstream function into `@main`, op by op."""

import math
import operator
import re
import struct
from bisect import bisect_right
from collections.abc import Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from xdsl.dialects import builtin, func
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mlc.dialects import core, expr, functions, graph, indexing
from mlc.dialects.builder import Builder, erase
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, TensorType, tensor, type_of
from mlc.dialects.upstream import scalars, structured
from mlc.dialects.upstream.scalars import Folder, Unsupported
from mlc.dialects.upstream.structured import Nest, Term, integers, setting
from mlc.dialects.upstream.syntax import UpstreamParser
from mlc.dialects.verifier import verify
from mlc.errors import InvalidIRError, MlcError, UnsupportedError

HINT = 128
"""The size that schedules are chosen for where a type has a `?`."""
_DTYPES = {dtype.name: dtype for dtype in DType} | {"index": DType.i64, "f8E4M3FN": DType.f8}
_ARITHMETIC = {name: getattr(operator, name) for name in ("add", "sub", "mul")}
_ARITHMETIC |= {"floor_divide": operator.floordiv, "fmod": lambda a, b: a - a // b * b}
_FRAMES = "builtin.module func.func func.return linalg.yield tensor.yield"
_NESTS = ("generic", "reduce", "map", "elementwise", *structured.COPIES, *structured.PRODUCTS)


def read_upstream(text: str, name: str) -> builtin.ModuleOp:
    parser = UpstreamParser(text, name, lambda op: op in _FRAMES.split() or bool(_method(op)))
    source, equal = parser.parse_module(), dict[str, Size]()
    while True:
        try:
            module = _Reader(parser, source, equal).module()
        except _Equal as found:
            equal = {k: expr.substitute(v, found.sizes) for k, v in equal.items()} | found.sizes
        else:
            verify(module, _place)
            return module


def _place(op: Operation) -> str | None:
    if isinstance(where := op.location, builtin.FileLineColLoc):
        return f"{core.source_line(where)}:{where.column.data}"


class _Equal(Exception):
    """A `?` has turned out to follow from other sizes, so reading starts again."""

    def __init__(self, name: str, size: Size) -> None:
        self.sizes = {name: size}


def _method(name: str) -> Any:
    dialect, _, short = name.partition(".")
    is_nest = short in (*_NESTS, *structured.ELEMENTWISE) or structured.WINDOWED.fullmatch(short)
    if dialect == "linalg" and is_nest:
        return _Reader.nest
    if name in scalars.FUNCTIONS or name in scalars.COMPOSITES:
        return _Reader.scalar
    return short and getattr(_Reader, f"{dialect}_{short}", None)


def _dtype(kind: Attribute) -> DType:
    name = str(kind.element_type if isinstance(kind, builtin.TensorType) else kind)
    if name not in _DTYPES:
        raise Unsupported(f"the type {kind}")
    return _DTYPES[name]


def _declared(kind: Attribute) -> Sequence[int]:
    """The shape, which is negative where it is `?`."""
    return kind.get_shape() if isinstance(kind, builtin.TensorType) else ()


def _size(value: SSAValue) -> Any:
    """An integer as an expression of the arguments' sizes, and of the loops around it."""
    op = value.owner if type_of(value).dtype in (DType.i32, DType.i64) else None
    match op:
        case core.ConstantOp() | core.IndexOp():
            return op.value
        case core.MapOp(function="cast"):
            return _size(op.operands[0])
        case core.MapOp() if op.function in _ARITHMETIC:
            a, b = map(_size, op.operands)
            if op.function != "fmod" or expr.non_negative(a):
                return _ARITHMETIC[op.function](a, b)
    raise Unsupported("a size that depends on more than the arguments' sizes")


def _position(value: SSAValue, size: Size, domain: Shape) -> Size | None:
    """An index as an expression, if it is sure to be below `size`."""
    with suppress(Unsupported):
        # torch-mlir broadcasts with `0 if size == 1 else i`, which is `i` if that is in range.
        if isinstance(choice := value.owner, core.MapOp) and choice.function == "where":
            test = choice.operands[0].owner
            is_equality = isinstance(test, core.MapOp) and test.function == "eq"
            if is_equality and [*map(_size, (*test.operands, choice.operands[1]))] == [size, 1, 0]:  # pyright: ignore
                value = choice.operands[2]
        known = indexing.at(_size(value), indexing.identity(domain))
        return known if expr.within(known, size) else None


def _mixed(static: Sequence[int], dynamic: Sequence[SSAValue]) -> Shape:
    """The sizes, with the next of `dynamic` wherever one is marked as such."""
    rest = map(_size, dynamic)
    return tuple(next(rest) if n == builtin.DYNAMIC_INDEX else n for n in static)


class _Reader:
    """A method named after an op takes it and its operands, and gives its results."""

    def __init__(self, parser: UpstreamParser, source: Operation, equal: dict[str, Size]) -> None:
        self.parser, self.equal = parser, equal
        self.lines = [0, *(end.end() for end in re.finditer("\n", parser.lexer.input.content))]
        self.functions = {f.sym_name.data: f for f in source.walk() if isinstance(f, func.FuncOp)}
        self.main, self.init = Block(), Block()
        self.build = Folder(self.main)
        self.values: dict[SSAValue, SSAValue] = {}
        self.folded: list[SSAValue] = []
        self.domain: Shape = ()
        self.calls: list[Operation] = []

    def module(self) -> builtin.ModuleOp:
        public = [f for f in self.functions.values() if "private" not in str(f.sym_visibility)]
        entry = self.functions.get("main") or (public[0] if len(public) == 1 else None)
        if entry is None:
            raise InvalidIRError(f"{self.parser.lexer.input.name}: needs a @main, or one function")
        (main,) = self.placed(entry, self.function)
        names = sorted(
            {name for arg in self.main.args for n in _shape(arg) for name in expr.symbols(n)}
        )
        ops: list[Operation] = [core.SymbolOp(symbol=name, hint=HINT) for name in names]
        if self.folded:
            self.init.add_op(core.ReturnOp(self.folded))
            ops.append(core.FuncOp(body=self.init, symbol=functions.INIT, weights=()))
        return builtin.ModuleOp([*ops, main])

    def function(self, op: Any) -> list[core.FuncOp]:
        names = (f"s{number}" for number in count())
        for number, argument in enumerate(op.body.block.args):
            sizes = (n if n >= 0 else expr.symbol(next(names)) for n in _declared(argument.type))
            kind = tensor(
                _dtype(argument.type), (*(expr.substitute(n, self.equal) for n in sizes),)
            )
            self.main.insert_arg(kind, number).name_hint = argument.name_hint
        marks = [x.data.get("mlc.weight") for x in op.arg_attrs or ()]
        marks = marks or [None] * len(self.main.args)
        results = self.run(op.body.block, self.main.args)
        self.build.add(core.ReturnOp([self.build.materialize(x) for x in results]))
        for inner in reversed(list(self.main.ops)):
            if inner.results and inner.results[0].first_use is None:
                erase(inner)
        weights = [None if mark is None else mark.data for mark in marks]
        weights += map(functions.folded_name, range(len(self.folded)))
        return [core.FuncOp(body=self.main, symbol=functions.MAIN, weights=weights)]

    def placed(self, op: Operation, work: Any) -> Any:
        """Gives the op's place to what `work` builds, and to its failures."""
        start, name = self.parser.spans[op].start, self.parser.lexer.input.name
        line = bisect_right(self.lines, start)
        column, outer = start - self.lines[line - 1] + 1, self.build.location
        place = (builtin.StringAttr(name), builtin.IntAttr(line), builtin.IntAttr(column))
        self.build.location = builtin.FileLineColLoc(*place)
        where = f"{name}:{line}:{column}: {op.name}"
        try:
            return work(op)
        except (MlcError, _Equal):
            raise
        except Unsupported as error:
            raise UnsupportedError(f"{where}: mlc does not support {error}") from None
        except Exception as error:  # Upstream's verifiers have not seen this text.
            raise InvalidIRError(f"{where}: this op is malformed ({error!r})") from None
        finally:
            self.build.location = outer

    def run(self, block: Block, args: Sequence[SSAValue | None]) -> list[Any]:
        """What the block yields. Whatever depends on an argument that is `None` is, too."""
        self.values.update(zip(block.args, args, strict=True))  # pyright: ignore
        *ops, last = block.ops
        for op in ops:
            self.placed(op, self.step)
        if not last.name.endswith(("yield", "return")):
            raise ValueError("a region must end by yielding or returning")
        return [self.values[x] for x in last.operands]

    def step(self, op: Operation) -> None:
        operands: list[Any] = [self.values[x] for x in op.operands]
        found: Any = (
            [None] * len(op.results) if None in operands else _method(op.name)(self, op, *operands)
        )
        for old, new in zip(op.results, found if isinstance(found, list) else [found], strict=True):
            self.values[old] = new
            if new is not None and type_of(new).dtype is not _dtype(old.type):
                raise ValueError(f"it gives {type_of(new).dtype.name}, not {old.type}")
            if new is not None and isinstance(old.type, builtin.TensorType):
                for size, wanted in zip(_shape(new), _declared(old.type), strict=True):
                    self.equate(size, size if wanted < 0 else wanted)

    def equate(self, a: Size, b: Size) -> None:
        if a == b:
            return
        for name in sorted(expr.symbols(a - b), reverse=True):
            for rest in (expr.symbol(name) - (a - b), expr.symbol(name) + (a - b)):
                if name not in expr.symbols(rest) and expr.non_negative(rest):
                    raise _Equal(name, rest)
        if isinstance(a - b, int):
            raise ValueError(f"the sizes {a} and {b} differ")
        raise Unsupported(f"sizes that may differ: {a} and {b}")

    def func_call(self, op: Any, *args: SSAValue) -> list[SSAValue]:
        callee = self.functions[op.callee.string_value()]
        if callee in self.calls or callee.is_declaration:
            raise Unsupported("a call of a recursive or an external function")
        self.calls.append(callee)
        results = self.run(callee.body.block, args)
        self.calls.pop()
        return results

    def cf_assert(self, op: Any, _: SSAValue) -> list[SSAValue]:
        """Front ends assert that indices are in range and sizes agree, which mlc checks anyway."""
        return []

    def scalar(self, op: Operation, *args: SSAValue) -> SSAValue:
        is_index = isinstance(op.operands[-1].type, builtin.IndexType)
        return self.build.scalar(op.name, list(args), _dtype(op.results[0].type), is_index)

    def arith_cmpi(self, op: Any, a: SSAValue, b: SSAValue) -> SSAValue:
        predicate = scalars.PREDICATES[op.name][int(setting(op, "predicate").value.data)]
        is_float = type_of(a).dtype.is_float
        compare = self.build.compare_floats if is_float else self.build.compare_integers
        return compare(predicate, a, b)

    arith_cmpf = arith_cmpi

    def arith_constant(self, op: Any) -> SSAValue:
        dtype, shape = _dtype(op.result.type), tuple(_declared(op.result.type))
        if isinstance(op.value, builtin.DenseResourceAttr):
            if (name := op.value.resource_handle.data) not in self.parser.resources:
                raise Unsupported(f"the resource {name}, whose data is not in the file")
            data = bytes.fromhex(self.parser.resources[name])
        elif isinstance(op.value, builtin.DenseIntOrFPElementsAttr):
            data = op.value.data.data
            if data == data[: dtype.size] * (len(data) // dtype.size):
                return self.build.constant(next(op.value.iter_values(), 0), dtype, shape)  # pyright: ignore
        else:
            return self.build.constant(op.value.value.data, dtype)
        if len(data) != expr.product(shape) * dtype.size:
            raise ValueError(f"{len(data)} bytes do not fill {op.result.type}")
        return self.stored(data, tensor(dtype, shape))

    def stored(self, data: bytes, kind: TensorType) -> SSAValue:
        """`@init` makes the tensor once, from its bytes as 32-bit words."""
        build, words = Builder(self.init), tensor(DType.i32, (-(-len(data) // 4),))
        numbers = struct.unpack(f"<{words.numel}i", data + bytes(-len(data) % 4))
        raw = build.vendor("aten._list_to_tensor.default", [words], numbers)
        raw = build.vendor("aten._to_copy.default", [words], *raw, device={"device": None})
        flat = tensor(kind.dtype, (4 * words.numel // kind.dtype.size,))
        cast = build.vendor("aten.view.dtype", [flat], *raw, {"torch": kind.dtype.torch_name})
        self.folded.append(build.add(core.StridedOp(cast, kind)).result)
        return self.main.insert_arg(kind, len(self.main.args))

    def affine_apply(self, op: Any, *args: SSAValue) -> SSAValue:
        return self.build.index(structured.affine(op.map.data, [*map(_size, args)])[0], self.domain)

    def tensor_empty(self, op: Any, *sizes: SSAValue) -> SSAValue:
        kind = op.results[0].type
        return self.build.constant(0, _dtype(kind), _mixed(_declared(kind), sizes))

    def tensor_splat(self, op: Any, x: SSAValue, *sizes: SSAValue) -> SSAValue:
        return self.build.expand(x, _mixed(_declared(op.result.type), sizes))

    def tensor_from_elements(self, op: Any, *elements: SSAValue) -> SSAValue:
        row = self.concat([self.build.expand(x, (1,)) for x in elements], 0)
        return self.build.reshape(row, tuple(_declared(op.result.type)))

    def tensor_dim(self, op: Any, x: SSAValue, dim: SSAValue) -> SSAValue:
        return self.build.index(_shape(x)[_size(dim)])

    def tensor_cast(self, op: Any, x: SSAValue) -> SSAValue:
        return x

    def tensor_collapse_shape(self, op: Any, x: SSAValue) -> SSAValue:
        groups = map(integers, op.reassociation)
        return self.reshape(x, tuple(expr.product(_shape(x)[dim] for dim in g) for g in groups))

    def tensor_expand_shape(self, op: Any, x: SSAValue, *sizes: SSAValue) -> SSAValue:
        return self.reshape(x, _mixed(integers(op.static_output_shape), sizes))

    def reshape(self, x: SSAValue, shape: Shape) -> SSAValue:
        excess = expr.product(shape) - type_of(x).numel
        # A size that was divided is trusted to have left no remainder.
        if expr.evaluate(excess, dict.fromkeys(expr.symbols(excess), math.factorial(64))):
            self.equate(expr.product(shape), type_of(x).numel)
        return self.build.reshape(x, shape)

    def slice(self, op: Any) -> tuple[indexing.Index, Shape]:
        offsets, sizes, strides = (
            _mixed(
                integers(setting(op, f"static_{part}")),
                [*map(self.values.__getitem__, getattr(op, part))],
            )
            for part in ("offsets", "sizes", "strides")
        )
        steps = zip(offsets, strides, indexing.identity(sizes), strict=True)
        return tuple(start + step * i for start, step, i in steps), sizes

    def tensor_extract_slice(self, op: Any, x: SSAValue, *_: SSAValue) -> SSAValue:
        index, shape = self.slice(op)
        kept, wanted = list(shape), _declared(op.result.type)
        for dim in range(len(shape)):  # The result may leave out dimensions of size 1.
            while len(kept) > len(wanted) and kept[dim] == 1 and wanted[dim : dim + 1] != (1,):
                del kept[dim]
        return self.reshape(self.build.view(x, index, shape), tuple(kept))

    def tensor_insert_slice(self, op: Any, x: SSAValue, into: SSAValue, *_: SSAValue) -> SSAValue:
        index, shape = self.slice(op)
        scatter = graph.ScatterOp([into, self.reshape(x, shape)], into.type, index=index)
        return self.build.add(scatter).result

    def tensor_pad(self, op: Any, x: SSAValue, *sizes: SSAValue) -> SSAValue:
        low = _mixed(integers(op.static_low), sizes)
        high = _mixed(integers(op.static_high), sizes[len(op.low) :])
        shape = tuple(map(sum, zip(low, _shape(x), high, strict=True)))
        (fill,) = self.run(op.region.block, [None] * len(shape))
        if fill is None or (number := core.constant_of(fill)) is None:
            raise Unsupported("padding that is not a constant")
        index = tuple(i - start for i, start in zip(indexing.identity(shape), low))
        return self.build.pad(x, index, shape, number)

    def tensor_concat(self, op: Any, *parts: SSAValue) -> SSAValue:
        return self.concat(parts, op.dim.value.data)

    def concat(self, parts: Sequence[SSAValue], dim: int) -> SSAValue:
        shape: list[Size] = []
        for number, sizes in enumerate(zip(*map(_shape, parts), strict=True)):
            for size in sizes if number != dim else ():
                self.equate(sizes[0], size)
            shape.append(sum(sizes) if number == dim else sizes[0])
        kind = tensor(type_of(parts[0]).dtype, tuple(shape))
        return self.build.add(graph.ConcatOp(parts, kind, dim=dim)).result

    def tensor_extract(self, op: Any, x: SSAValue, *positions: SSAValue) -> SSAValue:
        shape = indexing.broadcast_shapes(map(_shape, positions)) or ()
        index, lookups = list[Size](), list[SSAValue]()
        for position, size in zip(positions, _shape(x), strict=True):
            if (known := _position(position, size, self.domain)) is None:
                known = expr.symbol(f"i{len(lookups)}")
                lookups.append(position)
            index.append(known)
        kind = graph.GatherOp if lookups else graph.ViewOp
        return self.build.add(
            kind([x, *lookups], tensor(type_of(x).dtype, shape), index=index)
        ).result

    def linalg_index(self, op: Any) -> SSAValue:
        loop = op.dim.value.data
        shape = tuple(size if n == loop else 1 for n, size in enumerate(self.domain))
        return self.build.index(indexing.identity(shape)[loop], shape)

    def linalg_softmax(self, op: Any, x: SSAValue, _: SSAValue) -> SSAValue:
        return structured.softmax(self.build, x, setting(op, "dimension").value.data)

    def tm_tensor_attention(self, op: Any, q: Any, k: Any, v: Any, *rest: SSAValue) -> SSAValue:
        """torch-mlir's form of `scaled_dot_product_attention`, which `raise-attention` rebuilds."""
        build, (*masks, _), dtype, width = self.build, rest, type_of(q).dtype, _shape(q)[-1]
        for a, b in (*zip(_shape(q)[:-2], _shape(k)), *zip(_shape(k)[:-1], _shape(v))):
            self.equate(a, b)
        scores = build.matmul(q, build.transpose(k), dtype.widened)
        scores = build.map("mul", scores, float(width) ** -0.5)  # pyright: ignore
        for mask in masks:
            if type_of(mask).dtype is DType.i1:
                scores = build.map("where", mask, scores, -math.inf)
            else:
                scores = build.map("add", scores, mask)
        weights = structured.softmax(build, scores, len(_shape(q)) - 1)
        return build.matmul(build.cast(weights, dtype), v, dtype)

    def nest(self, op: Operation, *operands: SSAValue) -> list[SSAValue | None]:
        if not op.results or self.domain:
            raise Unsupported("linalg on buffers, or inside other linalg")
        nest = Nest(self.build, op, list(operands), self.equate)
        first = len(operands) - len(op.results)
        if op.regions:
            self.domain = nest.domain
            terms = self.body(op.regions[0].block, nest, first)
            self.domain = ()
        else:
            terms = [structured.named_body(self.build, op, nest.args)]
        # torch-mlir computes where each maximum lies, whether or not that is wanted.
        used = [result.first_use is not None for result in op.results]
        return [nest.result(first + n, term) if used[n] else None for n, term in enumerate(terms)]

    def body(self, block: Block, nest: Nest, first: int) -> list[Term]:
        """In a reduction, an output's argument is the running total, which has no value here."""
        outputs = list(enumerate(nest.accesses))[first:]
        totals = [n for n, access in outputs if len(access.loops) < len(nest.domain)]
        args = [None if n in totals else arg for n, arg in enumerate(nest.args)]
        terms = list(map(Term, self.run(block, args[: len(block.args)])))
        assert block.last_op is not None
        for number in totals:
            total, op = block.args[number], block.last_op.operands[number - first].owner
            others = [x for x in op.operands if x is not total] if isinstance(op, Operation) else []
            if isinstance(op, Operation) and total in op.operands and len(others) == 1:
                terms[number - first] = Term(self.values[others[0]], op.name)
        return terms


def _shape(value: SSAValue) -> Shape:
    return type_of(value).shape
