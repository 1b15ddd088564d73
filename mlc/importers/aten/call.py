"""What a lowering works with, and the table that lowerings register in."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

import torch
from torch import fx
from xdsl.ir import Block, SSAValue

from mlc.dialects import expr
from mlc.dialects.builder import Builder
from mlc.dialects.expr import Expr, Size
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, TensorType, type_of

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims
Lowering = TypeVar("Lowering", bound=Callable[..., Any])

LOWERINGS: dict[Any, Callable[..., Any]] = {}
"""Each takes a `Call`, then the operator's arguments with their defaults filled in.

It returns a value for each result, which the importer broadcasts and rounds to eager's type.
"""


class Declined(Exception):
    """Raised by a lowering for arguments that it does not cover. PyTorch then runs the call."""


@dataclass(frozen=True)
class RuntimeFloat:
    """A Python float that is computed from sizes, held as an f64."""

    value: SSAValue


Number: TypeAlias = float | Expr | RuntimeFloat
Operand: TypeAlias = SSAValue | Number


class Call(Builder):
    """A builder that knows the call being lowered and the types that eager gives its results."""

    def __init__(self, block: Block, node: fx.Node, types: list[TensorType]) -> None:
        super().__init__(block)
        self.node = node
        self.types = types

    @property
    def dtype(self) -> DType:
        return self.types[0].dtype

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    def operand(self, value: Operand, dtype: DType) -> SSAValue:
        """A tensor or a number, as a value of `dtype`."""
        match value:
            case SSAValue():
                return self.cast(value, dtype)
            case RuntimeFloat():
                return self.cast(value.value, dtype)
            case Expr():
                return self.cast(self.index(value), dtype)
            case int() | float():
                return self.constant(value, dtype)
        raise Declined

    def promoted(self, value: Operand) -> SSAValue:
        """An operand of arithmetic. As in eager, a number is not rounded to half precision."""
        is_tensor = isinstance(value, SSAValue) and type_of(value).shape != ()
        return self.operand(value, self.dtype if is_tensor else self.dtype.widened)


def lowers(*operators: Any) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators, function))
        return function

    return register


def overloads(name: str, wanted: str) -> list[Any]:
    """Those of the `wanted` overloads that the operator has."""
    packet = getattr(aten, name)
    return [
        getattr(packet, overload) for overload in wanted.split() if overload in packet.overloads()
    ]


def shape_of(value: SSAValue) -> Shape:
    return type_of(value).shape


def wrap_dim(dim: int, value: SSAValue) -> int:
    return dim % max(len(shape_of(value)), 1)


def wrap_position(position: Size, size: Size) -> Size:
    """A position that may count from the end."""
    if expr.non_negative(position):
        return position
    if expr.non_negative(-position - 1):
        return position + size
    raise Declined


def replaced(values: Shape, dim: int, *new: Size) -> Shape:
    return (*values[:dim], *new, *values[dim + 1 :])
