"""Rules that turn arithmetic on positions, as masks and resizing have it, into expressions."""

import math
import operator
from collections.abc import Callable

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.core import constant_of
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Index, identity
from mlc.dialects.types import DType, type_of
from mlc.transforms.rewriting import through_views

_ON_INDICES: dict[str, Callable[..., Size]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "maximum": expr.maximum,
    # `a` appears once, so the limits of a clamped position are exact.
    "minimum": lambda a, b: b - expr.maximum(b - a, 0),
}


def fold_arithmetic(op: core.MapOp, build: Builder) -> SSAValue | None:
    """A function of two positions is a position, and a comparison of them may be known."""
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


def fold_truncation(op: core.MapOp, build: Builder) -> SSAValue | None:
    """Positions that are worked out in floats without rounding, as in resizing by a power of 2."""
    if op.function != "cast" or op.type.dtype is not DType.i64:
        return None
    match _as_fraction(op.operands[0], identity(op.type.shape)):
        case (numerator, denominator) if expr.non_negative(numerator):
            return build.index(numerator // denominator, op.type.shape)
    return None


def as_view(op: graph.IndexedOp, build: Builder) -> SSAValue | None:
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
    constant = constant_of(value) if type_of(value).dtype is DType.i64 else None
    # Large constants stay out, so that index arithmetic cannot overflow.
    return int(constant) if constant is not None and abs(constant) < 2**31 else None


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
