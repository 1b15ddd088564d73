"""Operators that make a tensor from numbers, or copy one."""

from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects import indexing
from mlc.dialects.expr import Expr
from mlc.dialects.types import DType
from mlc.importers.aten.call import Call, Number, aten, lowers, overloads, prims


@lowers(aten.full.default, aten.full_like.default, aten.fill.Scalar, aten.fill.Tensor)
def full(call: Call, _: object, value: Number, **options: Any) -> SSAValue:
    return call.operand(value, call.dtype)


@lowers(aten.scalar_tensor.default)
def scalar_tensor(call: Call, value: Number, **options: Any) -> SSAValue:
    return call.operand(value, call.dtype)


@lowers(aten.ones.default, aten.ones_like.default, aten.new_ones.default)
def ones(call: Call, *args: Any, **options: Any) -> SSAValue:
    return call.constant(1, call.dtype)


@lowers(aten.zeros.default, aten.zeros_like.default, aten.new_zeros.default)
@lowers(aten.empty.memory_format, aten.empty_like.default, aten.new_empty.default)
@lowers(aten.empty_strided.default, aten.new_empty_strided.default, aten.empty_permuted.default)
@lowers(aten._efficientzerotensor.default)
def zeros(call: Call, *args: Any, **options: Any) -> SSAValue:
    return call.constant(0, call.dtype)


@lowers(*overloads("arange", "default start start_step"))
def arange(call: Call, *limits: Number, **options: Any) -> SSAValue:
    start = limits[0] if len(limits) > 1 else 0
    step = limits[2] if len(limits) > 2 else 1
    (position,) = indexing.identity(call.shape)
    if isinstance(start, int | Expr) and isinstance(step, int | Expr):
        return call.index(start + step * position, call.shape)
    start, step, count = (
        call.operand(value, DType.f64) for value in (start, step, call.index(position, call.shape))
    )
    return call.map("add", start, call.map("mul", step, count))


@lowers(aten.clone.default, aten._to_copy.default, aten.lift_fresh_copy.default)
@lowers(aten.alias.default, aten.detach.default, aten.lift_fresh.default)
@lowers(prims.convert_element_type.default)
def same_values(call: Call, x: SSAValue, *args: Any, **options: Any) -> SSAValue:
    return x


@lowers(aten.copy.default)
def copy(call: Call, _: SSAValue, source: SSAValue, non_blocking: bool) -> SSAValue:
    return source
