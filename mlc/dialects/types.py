"""Element types, and the tensor type that every level uses."""

from __future__ import annotations

import math
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache

from xdsl.ir import Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from mlc.dialects import expr, indexing
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.literals import format_literal, parse_size, parse_sizes
from mlc.errors import unknown_name


class DType(Enum):
    """An element type: its name in PyTorch, and its size in bytes."""

    i1 = ("bool", 1)
    u8 = ("uint8", 1)
    i8 = ("int8", 1)
    i16 = ("int16", 2)
    i32 = ("int32", 4)
    i64 = ("int64", 8)
    f8 = ("float8_e4m3fn", 1)
    f16 = ("float16", 2)
    bf16 = ("bfloat16", 2)
    f32 = ("float32", 4)
    f64 = ("float64", 8)

    __hash__ = object.__hash__  # Enum's own is written in Python.

    def __init__(self, torch_name: str, size: int) -> None:
        self.torch_name = torch_name
        self.size = size
        self.is_float = "float" in torch_name
        self.is_half = self.is_float and size == 2
        self.is_narrow = self.is_float and size < 4

    @property
    def widened(self) -> DType:
        """The type that arithmetic on this one is done in."""
        return DType.f32 if self.is_narrow else self

    @property
    def extremes(self) -> tuple[float, float]:
        """The lowest and the highest value."""
        if self.is_float:
            return -math.inf, math.inf
        if self is DType.i1:
            return False, True
        count = 256**self.size
        return (0, count - 1) if self is DType.u8 else (-count // 2, count // 2 - 1)

    def convert(self, value: float) -> float:
        """`value` after a cast to this type."""
        if self is DType.i1:
            return bool(value)
        if not self.is_float:
            low, high = self.extremes
            return (int(value) - low) % (high - low + 1) + low
        if self is DType.f64 or value == 0 or not math.isfinite(value):
            return float(value)
        if self is DType.f8:  # It has no infinity.
            unit = 2.0 ** (max(math.frexp(value)[1], -5) - 4)
            return math.copysign(min(abs(round(value / unit)) * unit, 448.0), value)
        # The bits of precision, and the power of 2 from which on values are infinite.
        digits, top = {DType.f16: (11, 16), DType.bf16: (8, 128), DType.f32: (24, 128)}[self]
        unit = 2.0 ** (max(math.frexp(value)[1], 3 - top) - digits)
        rounded = abs(round(value / unit)) * unit
        return math.copysign(rounded if rounded < 2.0**top else math.inf, value)


@dataclass(frozen=True)
class Layout:
    dtype: DType
    shape: Shape
    strides: Shape


@irdl_attr_definition
class TensorType(Data[Layout], TypeAttribute):
    """`f16[s0, 768]`: a tensor, a tile or (without brackets) one element.

    Strides are written only when they are not row-major. They matter for values that are in
    memory: arguments, results and buffers.
    """

    name = "mlc.tensor"

    @property
    def dtype(self) -> DType:
        return self.data.dtype

    @property
    def shape(self) -> Shape:
        return self.data.shape

    @property
    def strides(self) -> Shape:
        return self.data.strides

    @cached_property
    def numel(self) -> Size:
        return expr.product(self.shape)

    @cached_property
    def span(self) -> Size:
        """How many elements lie between the first and the last, both included."""
        last = indexing.offset(tuple(size - 1 for size in self.shape), self.strides)
        return 0 if self.numel == 0 else expr.maximum(last + 1, 0)

    @cached_property
    def _hash(self) -> int:
        return hash(self.data)

    def __hash__(self) -> int:
        return self._hash

    def __str__(self) -> str:
        text = self.dtype.name + (format_literal(self.shape) if self.shape else "")
        if self.strides != indexing.dense_strides(self.shape):
            text += f" strides {format_literal(self.strides)}"
        return text

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Layout:
        with parser.in_angle_brackets():
            return _parse_tensor(parser).data

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self}>")


@irdl_attr_definition
class SizeType(Data[Size], TypeAttribute):
    """`size<2*s0>`: an integer argument or result whose value is that expression."""

    name = "mlc.size"

    def __str__(self) -> str:
        return f"size<{self.data}>"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Size:
        with parser.in_angle_brackets():
            return parse_size(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")


@lru_cache(maxsize=1 << 14)
def tensor(dtype: DType, shape: Shape = (), strides: Shape | None = None) -> TensorType:
    return TensorType(Layout(dtype, shape, strides or indexing.dense_strides(shape)))


def type_of(value: SSAValue) -> TensorType:
    assert isinstance(value.type, TensorType)
    return value.type


def parse_type(parser: AttrParser) -> TensorType | SizeType:
    """Parses the short form of a type, which the custom syntax of every op uses."""
    if parser.parse_optional_keyword("size"):
        return SizeType(SizeType.parse_parameter(parser))
    return _parse_tensor(parser)


def _parse_tensor(parser: AttrParser) -> TensorType:
    start = parser.pos
    name = parser.parse_optional_identifier()
    if name is None:
        parser.raise_error("expected a type, such as f16[2, 768]")
    if name not in DType.__members__:
        parser.raise_error(unknown_name("element type", name, DType.__members__), start)
    shape = parse_sizes(parser) or ()
    strides = parse_sizes(parser) if parser.parse_optional_keyword("strides") else None
    if strides is not None and len(strides) != len(shape):
        parser.raise_error(f"{len(strides)} strides for {len(shape)} dimensions", start)
    if any(isinstance(size, int) and size < 0 for size in shape + (strides or ())):
        parser.raise_error("sizes and strides must not be negative", start)
    return tensor(DType[name], shape, strides)
