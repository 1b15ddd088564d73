"""Rules for maps and reductions: casts, constants, and work that is repeated."""

import math
import operator

from xdsl.ir import SSAValue

from mlc.dialects import core, graph, indexing, scalar
from mlc.dialects.builder import Builder
from mlc.dialects.core import constant_of
from mlc.dialects.types import DType, tensor, type_of
from mlc.transforms.rewriting import without_repeats
from mlc.transforms.simplify import positions


def fold_map(op: core.MapOp, build: Builder) -> SSAValue | None:
    for fold in (
        _cast,
        _skip_widening,
        positions.fold_truncation,
        positions.fold_arithmetic,
        _identities,
        _reciprocal,
        _narrow,
    ):
        if (value := fold(op, build)) is not None:
            return value
    return None


def fold_reduction(op: graph.RowOp, build: Builder) -> SSAValue | None:
    source, dtype = _widened_from(op.operands[0]), op.type.dtype
    if type_of(source).numel == 0:
        return build.constant(scalar.reduction_identity(op.kind, dtype), dtype, op.type.shape)
    if all(type_of(source).shape[dim] == 1 for dim in op.dims):
        return build.cast(source, dtype)
    if source is not op.operands[0] and type_of(source).dtype.widened is dtype.widened:
        return build.like(op, [source], op.type)
    return None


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
    product = build.map("mul", dividend, build.map("div", 1, divisor), dtype=DType.f16)
    return build.expand(product, op.type.shape)


def _narrow(op: core.MapOp, build: Builder) -> SSAValue | None:
    """Computes a value once, and not again along dimensions where nothing varies."""
    operands = [without_repeats(operand, build) for operand in op.operands]
    shape = indexing.broadcast_shapes(type_of(operand).shape for operand in operands)
    assert shape is not None
    if shape == op.type.shape and operands == list(op.operands):
        return None
    return build.expand(build.like(op, operands, tensor(op.type.dtype, shape)), op.type.shape)
