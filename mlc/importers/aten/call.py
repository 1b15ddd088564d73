"""What a lowering works with, and the table that lowerings register in."""

import math
from collections.abc import Callable, Mapping, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import torch
from torch import fx
from xdsl.ir import Block, SSAValue

from mlc.dialects import expr, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.expr import Expr, Size
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, TensorType, type_of

aten: Any = torch.ops.aten
prims: Any = torch.ops.prims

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


type Number = float | Expr | RuntimeFloat
type Operand = SSAValue | Number


class Call(Builder):
    """A builder that knows the call being lowered and the types that eager gives its results.

    PyTorch guards that sizes which meet are equal, or 1, but they may be written differently
    (`s0*s1` and `s2`). Operands are viewed with the sizes that they must have.
    """

    def __init__(
        self, block: Block, node: fx.Node, types: list[TensorType], hints: Mapping[str, int]
    ) -> None:
        super().__init__(block)
        self.block = block
        self.node = node
        self.types = types
        self.hints = hints

    @property
    def dtype(self) -> DType:
        return self.types[0].dtype

    @property
    def shape(self) -> Shape:
        return self.types[0].shape

    def at_start(self) -> "Call":
        """The same call, adding its ops in front of all others."""
        call = copy(self)
        call.place = self.block.first_op or self.block
        return call

    def hint(self, size: Size) -> int:
        return expr.evaluate(size, self.hints)

    def may_broadcast(self, size: Size) -> bool:
        return isinstance(size, Expr) and self.hint(size) == 1

    def present(self, *results: SSAValue | None) -> list[Any]:
        """Leaves out the results for which eager gives `None`."""
        return [x for x, example in zip(results, self.node.meta["val"]) if example is not None]

    def expand(self, value: SSAValue, shape: Shape) -> SSAValue:
        own = shape_of(value)
        pairs = zip(indexing.broadcast(indexing.identity(shape), own), own)
        index = tuple(i % size if self.may_broadcast(size) else i for i, size in pairs)
        return self.view(value, index, shape)

    def aligned(self, values: Sequence[Any]) -> list[Any]:
        """The values, with the tensors among them able to broadcast against one another."""
        shapes = [shape_of(value) for value in values if isinstance(value, SSAValue)]
        if indexing.broadcast_shapes(shapes) is not None:
            return list(values)
        common = [
            max(sizes, key=lambda n: (n != 1, not self.may_broadcast(n), n in self.shape))
            for sizes in zip_longest(*map(reversed, shapes), fillvalue=1)
        ]
        shape = tuple(reversed(common))
        return [self.fitted(x, shape) if isinstance(x, SSAValue) else x for x in values]

    def fitted(self, value: SSAValue, shape: Shape) -> SSAValue:
        """`value`, able to broadcast to `shape`."""
        own = shape_of(value)
        wanted = shape[len(shape) - len(own) :]
        return self.expand(value, tuple(1 if size == 1 else n for size, n in zip(own, wanted)))

    def map(self, function: str, *args: SSAValue | float, dtype: DType | None = None) -> SSAValue:
        return super().map(function, *self.aligned(args), dtype=dtype)

    def matmul(self, a: SSAValue, b: SSAValue, dtype: DType) -> SSAValue:
        *batch, _, depth = shape_of(a)
        return super().matmul(a, self.expand(b, (*batch, depth, shape_of(b)[-1])), dtype)

    def where(self, condition: SSAValue, x: SSAValue, other: SSAValue | float) -> SSAValue:
        """A choice that keeps the type of `x`."""
        return self.map("where", condition, x, other, dtype=type_of(x).dtype)

    def positions(self, shape: Shape, dim: int) -> SSAValue:
        """Each element's position along `dim`, as a value that broadcasts to `shape`."""
        along = (shape[dim], *[1] * len(shape[dim + 1 :]))
        return self.index(indexing.identity(along)[0], along)

    def operand(self, value: Operand, dtype: DType) -> SSAValue:
        """A tensor or a number, as a value of `dtype`."""
        match value:
            case SSAValue():
                return self.cast(value, dtype)
            case RuntimeFloat():
                return self.cast(value.value, dtype)
            case Expr():
                return self.cast(self.index(value), dtype)
            case float() if not (dtype.is_float or dtype is DType.i1 or math.isfinite(value)):
                raise Declined  # PyTorch says why, if the value is ever needed.
            case int() | float():
                return self.constant(value, dtype)
        raise Declined

    def promoted(self, value: Operand) -> SSAValue:
        """An operand of arithmetic. As in eager, a number is not rounded to half precision."""
        is_tensor = isinstance(value, SSAValue) and type_of(value).shape != ()
        return self.operand(value, self.dtype if is_tensor else self.dtype.widened)


def lowers[Lowering: Callable[..., Any]](*operators: Any) -> Callable[[Lowering], Lowering]:
    def register(function: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(operators, function))
        return function

    return register


def overloads(name: str, wanted: str) -> list[Any]:
    """Those of the `wanted` overloads that the operator has."""
    packet = getattr(aten, name, None)
    known = packet.overloads() if packet else ()
    return [getattr(packet, overload) for overload in wanted.split() if overload in known]


def shape_of(value: SSAValue) -> Shape:
    return type_of(value).shape


def wrap_dim(dim: int, value: SSAValue) -> int:
    return dim % max(len(shape_of(value)), 1)


def wrap_position(position: Size, size: Size) -> Size:
    """A position that may count from the end."""
    is_negative = expr.minimum(expr.maximum(-position, 0), 1)
    return position + is_negative * size


def replaced(values: Shape, dim: int, *new: Size) -> Shape:
    return (*values[:dim], *new, *values[dim + 1 :])


def per_dimension(values: Sequence[Any], rank: int) -> list[Any]:
    """A window's size or step, which may be given once for all dimensions."""
    return (list(values) * rank)[:rank]
