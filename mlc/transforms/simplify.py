"""Folds that never change a value, apart from divisions that give halves and scattered sums."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, graph, indexing, scalar
from mlc.dialects.builder import Builder, users
from mlc.dialects.core import constant_of
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Index, identity
from mlc.dialects.op import Op
from mlc.dialects.types import DType, TensorType, tensor, type_of
from mlc.transforms.lookups import gather_early, scatter_directly, scatter_late
from mlc.transforms.rewriting import attention_like, rewrite, through_views

_ON_INDICES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": expr.maximum,
    # `a` appears once, so the limits of a clamped position are exact.
    "minimum": lambda a, b: b - expr.maximum(b - a, 0),
}


@dataclass(frozen=True)
class Simplify(ModulePass):
    """Composes views, folds casts and index arithmetic, and removes repeated and unused ops."""

    name = "simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, simplified)


def simplified(op: Op, build: Builder) -> SSAValue | list[SSAValue] | None:
    if isinstance(op, graph.MaterializeOp):
        return _already_new(op)
    if isinstance(op, core.ConstantOp | core.StridedOp | core.ExternOp):
        return None
    if not op.name.startswith(("mlc.", "graph.")) or not op.results:
        return None
    if isinstance(op.result.type, TensorType) and op.type.numel == 0:
        return _zeros(op, build)
    match op:
        case graph.ViewOp():
            return _view(op, build) or scatter_directly(op, build) or _slice_early(op, build)
        case graph.ScatterOp():
            return op.source if type_of(op.operands[1]).numel == 0 else scatter_directly(op, build)
        case graph.PadOp() if 0 in type_of(op.source).shape:
            return build.constant(op.fill, op.type.dtype, op.type.shape)
        case graph.PadOp():
            return _as_view(op, build)
        case graph.GatherOp():
            return _as_view(op, build) or gather_early(op, build)
        case core.MapOp():
            folds = (_cast, _skip_widening, _truncated, _indices, _identities, _reciprocal, _narrow)
            for fold in folds:
                if (value := fold(op, build)) is not None:
                    return value
            return scatter_late(op, build)
        case graph.RowOp():
            return _reduce(op, build)
        case graph.MatmulOp() | graph.KeyLoop() if 0 in type_of(op.operands[1]).shape[-2:-1]:
            return _zeros(op, build)
        case graph.AttentionOp():
            return _share_heads(op, build)
    return None


def _share_heads(op: graph.AttentionOp, build: Builder) -> list[SSAValue] | None:
    """Keys and values that repeat each head, as `repeat_kv` makes them, need no copy."""
    q, k, v, *extras = op.operands
    heads = type_of(k).shape[-3]
    if not isinstance(heads, int):
        return None

    def is_repeated(x: SSAValue, group: int) -> bool:
        *batch, head, row, column = identity(type_of(x).shape)
        return through_views(x) == through_views(x, (*batch, head // group * group, row, column))

    def once(x: SSAValue, group: int) -> SSAValue:
        *outer, _, keys, width = type_of(x).shape
        *batch, head, row, column = identity(shape := (*outer, heads // group, keys, width))
        return build.view(x, (*batch, head * group, row, column), shape)

    for group in range(heads, 1, -1):
        if heads % group == 0 and is_repeated(k, group) and is_repeated(v, group):
            operands = [q, once(k, group), once(v, group), *extras]
            return list(attention_like(op, operands, op.result_types, build).results)
    return None


def _zeros(op: Op, build: Builder) -> list[SSAValue]:
    return [build.constant(0, kind.dtype, kind.shape) for kind in map(type_of, op.results)]


def _already_new(op: graph.MaterializeOp) -> SSAValue | None:
    """A vendor's result needs no copy, unless something else may hand out its memory."""
    source = op.operands[0]
    if not isinstance(source.owner, core.ExternOp) or not source.owner.vendor:
        return None
    exposing = (core.ReturnOp, core.StridedOp, core.ExternOp)
    is_shared = any(isinstance(user, exposing) for user in users(source))
    return None if is_shared or source.type != op.type else source


def _view(op: graph.ViewOp, build: Builder) -> SSAValue | None:
    shape = op.type.shape
    source, index = through_views(op.result)
    match producer := source.owner:
        case core.ConstantOp():
            return build.constant(producer.value, op.type.dtype, shape)
        case core.IndexOp():
            return build.index(indexing.at(producer.value, index), shape)
    is_identity = shape == type_of(source).shape and index == identity(shape)
    return build.view(source, index, shape) if is_identity or source is not op.source else None


def _slice_early(op: graph.ViewOp, build: Builder) -> SSAValue | None:
    """Reduces only the rows that are used, so that their users can join the kernel."""
    shape, producer = op.type.shape, op.source.owner
    unused = type_of(op.source).numel - op.type.numel
    if not (unused != 0 and expr.non_negative(unused) and _is_own_reduction(op.source)):
        return None
    index = indexing.compose(op.index, identity(shape))
    if isinstance(producer, core.MapOp):
        operands = [
            build.view(x, indexing.broadcast(index, type_of(x).shape), shape)
            for x in producer.operands
        ]
        return build.like(producer, operands, op.type)
    assert isinstance(producer, graph.ReduceOp)
    (terms,), dims = producer.operands, producer.dims
    whole = (*shape, *(type_of(terms).shape[dim] for dim in dims))
    columns = dict(zip(dims, identity(whole)[len(shape) :]))
    terms = build.view(terms, tuple(columns.get(dim, i) for dim, i in enumerate(index)), whole)
    totals = build.reduce(producer.kind, terms, range(len(shape), len(whole)), op.type.dtype)
    return build.reshape(totals, shape)


def _is_own_reduction(value: SSAValue, depth: int = 4) -> bool:
    """Whether it is a reduction, or a few maps and views of one, that nothing else uses."""
    op = value.owner
    if not (depth and value.has_one_use()):
        return False
    if isinstance(op, core.MapOp | graph.ViewOp):
        whole = (x for x in op.operands if type_of(x).numel == op.type.numel)
        return any(_is_own_reduction(x, depth - 1) for x in whole)
    return isinstance(op, graph.ReduceOp)


def _as_view(op: graph.IndexedOp, build: Builder) -> SSAValue | None:
    """A pad or a gather whose index is known to stay inside the source."""
    whole = identity(op.type.shape)
    lookups = [_as_index(lookup, whole) for lookup in op.operands[1:]]
    known = {f"i{number}": value for number, value in enumerate(lookups) if value is not None}
    index = tuple(expr.substitute(i, known) for i in indexing.compose(op.index, whole))
    if len(known) == len(lookups) and all(map(expr.within, index, type_of(op.source).shape)):
        return build.view(op.source, index, op.type.shape)
    return None


def _as_index(value: SSAValue, index: Index) -> Size | None:
    """An i64 operand as an expression of the position in the result."""
    producer = value.owner
    if isinstance(producer, core.IndexOp):
        return indexing.at(producer.value, indexing.broadcast(index, producer.type.shape))
    is_integer = isinstance(producer, core.ConstantOp) and producer.type.dtype is DType.i64
    # Large constants stay out, so that index arithmetic cannot overflow.
    return int(producer.exact) if is_integer and abs(producer.exact) < 2**31 else None  # pyright: ignore


def _widened_from(value: SSAValue) -> SSAValue:
    """The narrower float that `value` holds exactly, or else `value`."""
    cast = value.owner
    if isinstance(cast, core.MapOp) and cast.function == "cast" and cast.type.dtype.is_float:
        source = type_of(cast.operands[0])
        is_exact = source.dtype.is_float and source.dtype.size < cast.type.dtype.size
        if is_exact and source.shape == cast.type.shape:
            return cast.operands[0]
    return value


def _cast(op: core.MapOp, build: Builder) -> SSAValue | None:
    if op.function != "cast":
        return None
    source, dtype = _widened_from(op.operands[0]), op.type.dtype
    constant = constant_of(source)
    if constant is not None and (dtype.is_float or math.isfinite(constant)):
        return build.constant(constant, dtype, op.type.shape)
    if source is not op.operands[0] or type_of(source).dtype is dtype:
        return build.expand(build.cast(source, dtype), op.type.shape)
    # An op that computes in fp32 can do the rounding itself.
    producer = source.owner
    if not (dtype.is_half and type_of(source) == tensor(DType.f32, op.type.shape)):
        return None
    match producer:
        case core.MapOp() if producer.function != "cast" and producer.compute_type is DType.f32:
            rounds = True
        case graph.RowOp() | graph.MatmulOp():
            rounds = type_of(producer.operands[0]).dtype is dtype
        case _:
            return None
    if rounds and source.has_one_use():
        return build.like(producer, producer.operands, op.type)
    return None


def _skip_widening(op: core.MapOp, build: Builder) -> SSAValue | None:
    operands = [_widened_from(operand) for operand in op.operands]
    if op.function == "cast" or operands == list(op.operands):
        return None
    dtypes = [type_of(operand).dtype for operand in operands]
    if scalar.compute_type(op.function, dtypes, op.type.dtype) is not op.compute_type:
        return None
    return build.like(op, operands, op.type)


def _truncated(op: core.MapOp, build: Builder) -> SSAValue | None:
    """Positions that are worked out in floats without rounding, as in resizing by a power of 2."""
    if op.function != "cast" or op.type.dtype is not DType.i64:
        return None
    match _as_fraction(op.operands[0], identity(op.type.shape)):
        case (numerator, denominator) if expr.non_negative(numerator):
            return build.index(numerator // denominator, op.type.shape)
    return None


def _as_fraction(value: SSAValue, index: Index, depth: int = 8) -> tuple[Size, int] | None:
    """An fp32 that is exact, as an expression of the position over a power of 2."""
    value, index = through_views(value, indexing.broadcast(index, type_of(value).shape))
    op = value.owner
    if type_of(value).dtype is not DType.f32 or not depth:
        return None
    if (constant := constant_of(value)) is not None:
        return float(constant).as_integer_ratio() if math.isfinite(constant) else None
    if not isinstance(op, core.MapOp):
        return None
    if op.function == "cast":
        top, scale = _as_index(op.operands[0], index), 1
    elif op.function in _ON_INDICES:
        first, second = (_as_fraction(x, index, depth - 1) for x in op.operands)
        if not (first and second):
            return None
        (a, p), (b, q) = first, second
        if op.function == "mul":
            top, scale = a * b, p * q
        else:
            scale = max(p, q)
            top = _ON_INDICES[op.function](a * (scale // p), b * (scale // q))
    else:
        return None
    return (top, scale) if top is not None and _is_below(top, 2**24) and scale < 2**24 else None


def _is_below(value: Size, limit: int) -> bool:
    return all(isinstance(n, int) and abs(n) < limit for n in expr.limits(value))


def _indices(op: core.MapOp, build: Builder) -> SSAValue | None:
    """Arithmetic on positions, as masks and position ids have it."""
    shape = op.type.shape
    values = [_as_index(operand, identity(shape)) for operand in op.operands]
    if len(values) != 2 or values[0] is None or values[1] is None:
        return None
    a, b = values[0], values[1]
    if op.function in _ON_INDICES:
        result = _ON_INDICES[op.function](a, b)
        return build.index(result, shape) if _is_below(result, 2**31) or 0 in (a, b) else None
    margin = {"ge": a - b, "gt": a - b - 1, "le": b - a, "lt": b - a - 1}.get(op.function)
    if margin is not None and (expr.non_negative(margin) or expr.non_negative(-margin - 1)):
        return build.constant(expr.non_negative(margin), DType.i1, shape)
    return None


def _identities(op: core.MapOp, build: Builder) -> SSAValue | None:
    constants = [constant_of(operand) for operand in op.operands]
    is_boolean = op.type.dtype is DType.i1
    match op.function, *constants:
        case ("where", bool(condition), _, _):
            kept = op.operands[1 if condition else 2]
        case ("add" | "sub" | "mul" | "maximum", float(a), float(b)) if math.isfinite(a + b):
            value = max(a, b) if op.function == "maximum" else getattr(operator, op.function)(a, b)
            return build.constant(op.compute_type.convert(value), op.type.dtype, op.type.shape)
        case ("mul" | "div", _, 1):
            kept = op.operands[0]
        case ("bitwise_and", True, _) | ("bitwise_or", False, _) if is_boolean:
            kept = op.operands[1]
        case ("bitwise_and", _, True) | ("bitwise_or", _, False) if is_boolean:
            kept = op.operands[0]
        case ("div", _, float(divisor)) if 1e-30 < abs(divisor) < 1e30 and (
            # The product differs by an fp32 ulp at most, which half precision does not show.
            abs(math.frexp(divisor)[0]) == 0.5 or op.type.dtype.is_half
        ):
            operands = [op.operands[0], build.constant(1 / divisor, op.compute_type)]
            return build.add(core.MapOp(operands, op.type, function="mul")).result
        case _:
            return None
    return build.expand(build.cast(kept, op.type.dtype), op.type.shape)


def _reciprocal(op: core.MapOp, build: Builder) -> SSAValue | None:
    """Divides once for many elements. An f16's reciprocal is never too small or large for fp32."""
    if op.function != "div" or op.type.dtype is not DType.f16:
        return None
    dividend, divisor = op.operands
    if type_of(divisor).dtype is not DType.f16 or type_of(divisor).numel == op.type.numel:
        return None
    return build.expand(
        build.map("mul", dividend, build.map("div", 1, divisor), dtype=DType.f16), op.type.shape
    )


def _narrow(op: core.MapOp, build: Builder) -> SSAValue | None:
    """Computes a value once, and not again along dimensions where nothing varies."""
    operands = [without_repeats(operand, build) for operand in op.operands]
    shape = indexing.broadcast_shapes(type_of(operand).shape for operand in operands)
    assert shape is not None
    if shape == op.type.shape and operands == list(op.operands):
        return None
    return build.expand(build.like(op, operands, tensor(op.type.dtype, shape)), op.type.shape)


def without_repeats(value: SSAValue, build: Builder) -> SSAValue:
    shape = type_of(value).shape
    if not shape:
        return value
    source, index = through_views(value)
    match producer := source.owner:
        case core.ConstantOp():
            return build.constant(producer.value, producer.type.dtype)
        case core.IndexOp():
            used = expr.symbols(indexing.at(producer.value, index))
        case _:
            strides = type_of(source).strides if isinstance(source, BlockArgument) else index
            used = {n for i, stride in zip(index, strides) if stride != 0 for n in expr.symbols(i)}
    names = indexing.dim_names(len(shape))
    narrow = tuple(size if name in used else 1 for name, size in zip(names, shape))
    return build.view(value, identity(narrow), narrow)


def _reduce(op: graph.RowOp, build: Builder) -> SSAValue | None:
    source, dtype = _widened_from(op.operands[0]), op.type.dtype
    if type_of(source).numel == 0:
        return build.constant(scalar.reduction_identity(op.kind, dtype), dtype, op.type.shape)
    if all(type_of(source).shape[dim] == 1 for dim in op.dims):
        return build.cast(source, dtype)
    if source is not op.operands[0] and type_of(source).dtype.widened is dtype.widened:
        return build.like(op, [source], op.type)
    return None
