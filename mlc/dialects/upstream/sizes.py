"""Upstream's types and integer values, as element types and expressions."""

import operator
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from xdsl.dialects import builtin
from xdsl.ir import Attribute, SSAValue

from mlc.dialects import core, expr, indexing
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, type_of
from mlc.dialects.upstream.scalars import Unsupported

_DTYPES = {dtype.name: dtype for dtype in DType} | {"index": DType.i64, "f8E4M3FN": DType.f8}
_ARITHMETIC = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "floor_divide": operator.floordiv,
    "fmod": lambda a, b: a - a // b * b,
}


def dtype_of(kind: Attribute) -> DType:
    name = str(kind.element_type if isinstance(kind, builtin.TensorType) else kind)
    if name not in _DTYPES:
        raise Unsupported(f"the type {kind}")
    return _DTYPES[name]


def declared_shape(kind: Attribute) -> Sequence[int]:
    """The shape, which is negative where it is `?`."""
    return kind.get_shape() if isinstance(kind, builtin.TensorType) else ()


def shape_of(value: SSAValue) -> Shape:
    return type_of(value).shape


def size_of(value: SSAValue) -> Any:
    """An integer as an expression of the arguments' sizes, and of the loops around it."""
    op = value.owner if type_of(value).dtype in (DType.i32, DType.i64) else None
    match op:
        case core.ConstantOp() | core.IndexOp():
            return op.value
        case core.MapOp(function="cast"):
            return size_of(op.operands[0])
        case core.MapOp() if op.function in _ARITHMETIC:
            a, b = map(size_of, op.operands)
            if op.function != "fmod" or expr.non_negative(a):
                return _ARITHMETIC[op.function](a, b)
    raise Unsupported("a size that depends on more than the arguments' sizes")


def mixed_sizes(static: Sequence[int], dynamic: Sequence[SSAValue]) -> Shape:
    """The sizes, with the next of `dynamic` wherever one is marked as such."""
    rest = map(size_of, dynamic)
    return tuple(next(rest) if n == builtin.DYNAMIC_INDEX else n for n in static)


def position_of(value: SSAValue, size: Size, domain: Shape) -> Size | None:
    """An index as an expression, if it is sure to be below `size`."""
    with suppress(Unsupported):
        known = indexing.at(size_of(_without_broadcast(value, size)), indexing.identity(domain))
        return known if expr.within(known, size) else None


def _without_broadcast(value: SSAValue, size: Size) -> SSAValue:
    """torch-mlir broadcasts with `0 if size == 1 else i`, which is `i` if that is in range."""
    if isinstance(choice := value.owner, core.MapOp) and choice.function == "where":
        condition, first, second = choice.operands
        if isinstance(test := condition.owner, core.MapOp) and test.function == "eq":
            compared = [size_of(x) for x in test.operands]
            if compared == [size, 1] and size_of(first) == 0:
                return second
    return value
