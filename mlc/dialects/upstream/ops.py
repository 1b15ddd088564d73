"""A function for each upstream op. It takes the op and its operands, and gives its results."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from xdsl.dialects import builtin
from xdsl.ir import Block, Operation, SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, tensor, type_of
from mlc.dialects.upstream import scalars, structured
from mlc.dialects.upstream.scalars import Unsupported
from mlc.dialects.upstream.sizes import (
    declared_shape,
    dtype_of,
    mixed_sizes,
    position_of,
    shape_of,
    size_of,
)
from mlc.dialects.upstream.structured import Nest, Term, integers, setting

if TYPE_CHECKING:
    from mlc.dialects.upstream.reading import Reader

Rule = Callable[..., Any]

_RULES: dict[str, Rule] = {}
_NESTS = ["generic", "reduce", "map", "elementwise"]
_NESTS += [*structured.COPIES, *structured.PRODUCTS, *structured.ELEMENTWISE]


def rule_for(name: str) -> Rule | None:
    dialect, _, short = name.partition(".")
    if dialect == "linalg" and structured.WINDOWED.fullmatch(short):
        return _nest
    return _RULES.get(name)


def _reads(*names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(names, rule))
        return rule

    return register


@_reads("func.call")
def _call(reader: Reader, op: Any, *args: SSAValue) -> list[SSAValue]:
    callee = reader.functions[op.callee.string_value()]
    if callee in reader.calls or callee.is_declaration:
        raise Unsupported("a call of a recursive or an external function")
    reader.calls.append(callee)
    results = reader.run(callee.body.block, args)
    reader.calls.pop()
    return results


@_reads("cf.assert")
def _assert(reader: Reader, op: Any, _: SSAValue) -> list[SSAValue]:
    """Front ends assert that indices are in range and sizes agree, which mlc checks anyway."""
    return []


@_reads(*scalars.FUNCTIONS, *scalars.COMPOSITES)
def _scalar(reader: Reader, op: Operation, *args: SSAValue) -> SSAValue:
    is_index = isinstance(op.operands[-1].type, builtin.IndexType)
    return reader.build.scalar(op.name, list(args), dtype_of(op.results[0].type), is_index)


@_reads("arith.cmpi", "arith.cmpf")
def _compare(reader: Reader, op: Any, a: SSAValue, b: SSAValue) -> SSAValue:
    predicate = scalars.PREDICATES[op.name][int(setting(op, "predicate").value.data)]
    is_float = type_of(a).dtype.is_float
    compare = reader.build.compare_floats if is_float else reader.build.compare_integers
    return compare(predicate, a, b)


@_reads("arith.constant")
def _constant(reader: Reader, op: Any) -> SSAValue:
    dtype, shape = dtype_of(op.result.type), tuple(declared_shape(op.result.type))
    if isinstance(op.value, builtin.DenseResourceAttr):
        if (name := op.value.resource_handle.data) not in reader.parser.resources:
            raise Unsupported(f"the resource {name}, whose data is not in the file")
        data = bytes.fromhex(reader.parser.resources[name])
    elif isinstance(op.value, builtin.DenseIntOrFPElementsAttr):
        data = op.value.data.data
        if data == data[: dtype.size] * (len(data) // dtype.size):
            return reader.build.constant(next(op.value.iter_values(), 0), dtype, shape)  # pyright: ignore
    else:
        return reader.build.constant(op.value.value.data, dtype)
    if len(data) != expr.product(shape) * dtype.size:
        raise ValueError(f"{len(data)} bytes do not fill {op.result.type}")
    return reader.stored(data, tensor(dtype, shape))


@_reads("affine.apply")
def _apply(reader: Reader, op: Any, *args: SSAValue) -> SSAValue:
    index = structured.affine(op.map.data, [size_of(x) for x in args])
    return reader.build.index(index[0], reader.domain)


@_reads("tensor.empty")
def _empty(reader: Reader, op: Any, *sizes: SSAValue) -> SSAValue:
    kind = op.results[0].type
    return reader.build.constant(0, dtype_of(kind), mixed_sizes(declared_shape(kind), sizes))


@_reads("tensor.splat")
def _splat(reader: Reader, op: Any, x: SSAValue, *sizes: SSAValue) -> SSAValue:
    return reader.build.expand(x, mixed_sizes(declared_shape(op.result.type), sizes))


@_reads("tensor.from_elements")
def _from_elements(reader: Reader, op: Any, *elements: SSAValue) -> SSAValue:
    row = _joined(reader, [reader.build.expand(x, (1,)) for x in elements], 0)
    return reader.build.reshape(row, tuple(declared_shape(op.result.type)))


@_reads("tensor.dim")
def _dim(reader: Reader, op: Any, x: SSAValue, dim: SSAValue) -> SSAValue:
    return reader.build.index(shape_of(x)[size_of(dim)])


@_reads("tensor.cast")
def _cast(reader: Reader, op: Any, x: SSAValue) -> SSAValue:
    return x


@_reads("tensor.collapse_shape")
def _collapse_shape(reader: Reader, op: Any, x: SSAValue) -> SSAValue:
    groups = map(integers, op.reassociation)
    return _reshaped(reader, x, tuple(expr.product(shape_of(x)[dim] for dim in g) for g in groups))


@_reads("tensor.expand_shape")
def _expand_shape(reader: Reader, op: Any, x: SSAValue, *sizes: SSAValue) -> SSAValue:
    return _reshaped(reader, x, mixed_sizes(integers(op.static_output_shape), sizes))


def _reshaped(reader: Reader, x: SSAValue, shape: Shape) -> SSAValue:
    excess = expr.product(shape) - type_of(x).numel
    # A size that was divided is trusted to have left no remainder.
    if expr.evaluate(excess, dict.fromkeys(expr.symbols(excess), math.factorial(64))):
        reader.equate(expr.product(shape), type_of(x).numel)
    return reader.build.reshape(x, shape)


@_reads("tensor.extract_slice")
def _extract_slice(reader: Reader, op: Any, x: SSAValue, *_: SSAValue) -> SSAValue:
    index, shape = _sliced(reader, op)
    kept, wanted = list(shape), declared_shape(op.result.type)
    for dim in range(len(shape)):  # The result may leave out dimensions of size 1.
        while len(kept) > len(wanted) and kept[dim] == 1 and wanted[dim : dim + 1] != (1,):
            del kept[dim]
    return _reshaped(reader, reader.build.view(x, index, shape), tuple(kept))


@_reads("tensor.insert_slice")
def _insert_slice(reader: Reader, op: Any, x: SSAValue, into: SSAValue, *_: SSAValue) -> SSAValue:
    index, shape = _sliced(reader, op)
    scatter = graph.ScatterOp([into, _reshaped(reader, x, shape)], into.type, index=index)
    return reader.build.add(scatter).result


def _sliced(reader: Reader, op: Any) -> tuple[indexing.Index, Shape]:
    def given(part: str) -> Shape:
        dynamic = [reader.values[x] for x in getattr(op, part)]
        return mixed_sizes(integers(setting(op, f"static_{part}")), dynamic)

    offsets, sizes, strides = given("offsets"), given("sizes"), given("strides")
    steps = zip(offsets, strides, indexing.identity(sizes), strict=True)
    return tuple(start + step * i for start, step, i in steps), sizes


@_reads("tensor.pad")
def _pad(reader: Reader, op: Any, x: SSAValue, *sizes: SSAValue) -> SSAValue:
    low = mixed_sizes(integers(op.static_low), sizes)
    high = mixed_sizes(integers(op.static_high), sizes[len(op.low) :])
    shape = tuple(map(sum, zip(low, shape_of(x), high, strict=True)))
    (fill,) = reader.run(op.region.block, [None] * len(shape))
    if fill is None or (number := core.constant_of(fill)) is None:
        raise Unsupported("padding that is not a constant")
    index = tuple(i - start for i, start in zip(indexing.identity(shape), low))
    return reader.build.pad(x, index, shape, number)


@_reads("tensor.concat")
def _concat(reader: Reader, op: Any, *parts: SSAValue) -> SSAValue:
    return _joined(reader, parts, op.dim.value.data)


def _joined(reader: Reader, parts: Sequence[SSAValue], dim: int) -> SSAValue:
    for number, sizes in enumerate(zip(*map(shape_of, parts), strict=True)):
        if number != dim:
            for size in sizes:
                reader.equate(sizes[0], size)
    return reader.build.concat(parts, dim)


@_reads("tensor.extract")
def _extract(reader: Reader, op: Any, x: SSAValue, *positions: SSAValue) -> SSAValue:
    shape = indexing.broadcast_shapes(map(shape_of, positions)) or ()
    index, lookups = list[Size](), list[SSAValue]()
    for position, size in zip(positions, shape_of(x), strict=True):
        if (known := position_of(position, size, reader.domain)) is None:
            known = expr.symbol(f"i{len(lookups)}")
            lookups.append(position)
        index.append(known)
    kind = graph.GatherOp if lookups else graph.ViewOp
    result = tensor(type_of(x).dtype, shape)
    return reader.build.add(kind([x, *lookups], result, index=index)).result


@_reads("linalg.index")
def _index(reader: Reader, op: Any) -> SSAValue:
    loop = op.dim.value.data
    shape = tuple(size if n == loop else 1 for n, size in enumerate(reader.domain))
    return reader.build.index(indexing.identity(shape)[loop], shape)


@_reads("linalg.softmax")
def _softmax(reader: Reader, op: Any, x: SSAValue, _: SSAValue) -> SSAValue:
    return structured.softmax(reader.build, x, setting(op, "dimension").value.data)


@_reads("tm_tensor.attention")
def _attention(reader: Reader, op: Any, q: Any, k: Any, v: Any, *rest: SSAValue) -> SSAValue:
    """torch-mlir's form of `scaled_dot_product_attention`, which `raise-attention` rebuilds."""
    build, dtype, width = reader.build, type_of(q).dtype, shape_of(q)[-1]
    masks = rest[:-1]  # The last is the output.
    for a, b in (*zip(shape_of(q)[:-2], shape_of(k)), *zip(shape_of(k)[:-1], shape_of(v))):
        reader.equate(a, b)
    scores = build.matmul(q, build.transpose(k), dtype.widened)
    scores = build.map("mul", scores, float(width) ** -0.5)  # pyright: ignore
    for mask in masks:
        if type_of(mask).dtype is DType.i1:
            scores = build.map("where", mask, scores, -math.inf)
        else:
            scores = build.map("add", scores, mask)
    weights = structured.softmax(build, scores, len(shape_of(q)) - 1)
    return build.matmul(build.cast(weights, dtype), v, dtype)


@_reads(*(f"linalg.{name}" for name in _NESTS))
def _nest(reader: Reader, op: Operation, *operands: SSAValue) -> list[SSAValue | None]:
    if not op.results or reader.domain:
        raise Unsupported("linalg on buffers, or inside other linalg")
    nest = Nest(reader.build, op, list(operands), reader.equate)
    first = len(operands) - len(op.results)
    if op.regions:
        reader.domain = nest.domain
        terms = _terms(reader, op.regions[0].block, nest, first)
        reader.domain = ()
    else:
        terms = [structured.named_body(reader.build, op, nest.args)]
    # torch-mlir computes where each maximum lies, whether or not that is wanted.
    used = [result.first_use is not None for result in op.results]
    return [nest.result(first + n, term) if used[n] else None for n, term in enumerate(terms)]


def _terms(reader: Reader, block: Block, nest: Nest, first: int) -> list[Term]:
    """In a reduction, an output's argument is the running total, which has no value here."""
    outputs = list(enumerate(nest.accesses))[first:]
    totals = [n for n, access in outputs if len(access.loops) < len(nest.domain)]
    args = [None if n in totals else arg for n, arg in enumerate(nest.args)]
    terms = list(map(Term, reader.run(block, args[: len(block.args)])))
    assert block.last_op is not None
    for number in totals:
        total, op = block.args[number], block.last_op.operands[number - first].owner
        others = [x for x in op.operands if x is not total] if isinstance(op, Operation) else []
        if isinstance(op, Operation) and total in op.operands and len(others) == 1:
            terms[number - first] = Term(reader.values[others[0]], op.name)
    return terms
