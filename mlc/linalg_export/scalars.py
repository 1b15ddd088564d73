"""Writes the ops of arith and math that compute one element or one index."""

import math
import struct
from collections.abc import Iterable, Sequence
from functools import reduce

from mlc.dialects import core, expr, scalar
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.literals import format_literal
from mlc.dialects.types import DType, type_of
from mlc.dialects.upstream.scalars import FUNCTIONS
from mlc.errors import UnsupportedError

_LOGICAL = {"add": "bitwise_or", "maximum": "bitwise_or", "minimum": "bitwise_and"}
_NAMES = {DType.u8: "i8", DType.f8: "f8E4M3FN"}


def element_type(dtype: DType) -> str:
    return _NAMES.get(dtype, dtype.name)


class ScalarWriter:
    """Each method adds lines, and gives the name of the value that they compute."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.indent = "  "
        self.indices: dict[str, str] = {}
        """The values of the names in expressions."""

    def let(self, text: str) -> str:
        name = f"%{len(self.lines)}"
        self.lines.append(f"{self.indent}{name} = {text}")
        return name

    def index(self, value: Size) -> str:
        if isinstance(value, int):
            return self.let(f"arith.constant {value} : index")
        return self._combined("addi", (self._term(*term) for term in value.terms))

    def knows(self, value: Size) -> bool:
        return self.indices.keys() >= expr.symbols(value)

    def _term(self, atoms: expr.Monomial, coefficient: int) -> str:
        factors = [self._factor(atom) for atom in atoms]
        if coefficient != 1 or not factors:
            factors.append(self.index(coefficient))
        return self._combined("muli", factors)

    def _factor(self, atom: expr.Atom) -> str:
        if atom.kind == "symbol" and atom.text.startswith("d"):
            return self.let(f"linalg.index {atom.text[1:]} : index")
        if atom.kind == "symbol":
            if atom.text not in self.indices:
                raise UnsupportedError(f"{atom.text}, a size that only a stride gives,")
            return self.indices[atom.text]
        a, b = self.index(atom.left), self.index(atom.right)
        if atom.kind == "max":
            return self._combined("maxsi", [a, b])
        quotient = self._combined("floordivsi", [a, b])
        if atom.kind == "floordiv":
            return quotient
        return self._combined("subi", [a, self._combined("muli", [quotient, b])])

    def _combined(self, name: str, indices: Iterable[str]) -> str:
        return reduce(lambda a, b: self.let(f"arith.{name} {a}, {b} : index"), indices)

    def holds(self, bounds: Sequence[Bound]) -> str:
        result = self.constant(True, DType.i1)
        for value, extent in bounds:
            test = self.let(f"arith.cmpi ult, {self.index(value)}, {self.index(extent)} : index")
            result = self.let(f"arith.andi {result}, {test} : i1")
        return result

    def constant(self, value: float, dtype: DType) -> str:
        if not math.isfinite(value):
            bits = self.let(f"arith.constant 0x{struct.pack('>f', value).hex()} : f32")
            return self.cast(bits, DType.f32, dtype)
        text = format_literal(dtype.convert(value)) if dtype.is_float else int(value)
        return self.let(f"arith.constant {text} : {element_type(dtype)}")

    def cast(self, x: str, source: DType, dtype: DType) -> str:
        if element_type(source) == element_type(dtype):
            return x
        if dtype is DType.i1:
            return self.apply("ne", [x, self.constant(0, source)], source)
        if source.is_float and dtype.is_float and source.size == dtype.size:
            return self.cast(self.cast(x, source, DType.f32), DType.f32, dtype)
        if source.is_float != dtype.is_float:
            name = f"fpto{_suffix(dtype)}" if source.is_float else f"{_suffix(source)}tofp"
        elif source.size <= dtype.size:
            name = f"ext{_suffix(source)}"
        else:
            name = "truncf" if source.is_float else "trunci"
        return self.let(f"arith.{name} {x} : {element_type(source)} to {element_type(dtype)}")

    def map(self, op: core.MapOp, args: Sequence[str]) -> str:
        dtypes, work = [type_of(x).dtype for x in op.operands], op.compute_type
        if op.function == "cast":
            return self.cast(args[0], dtypes[0], op.type.dtype)
        first = 1 if op.function == "where" else 0  # A condition keeps its type.
        casts = [self.cast(x, own, work) for x, own in zip(args[first:], dtypes[first:])]
        values = [*args[:first], *casts]
        if op.function == "bitcast":
            return self.let(f"arith.bitcast {values[0]} : {work.name} to {op.type.dtype.name}")
        result = self.apply(op.function, values, work)
        is_predicate = scalar.FUNCTIONS[op.function].is_predicate
        return result if is_predicate else self.cast(result, work, op.type.dtype)

    def apply(self, function: str, args: Sequence[str], dtype: DType) -> str:
        """A function of `mlc.map`, on values that all have this type."""
        if function == "neg" and not dtype.is_float:
            function, args = "sub", [self.constant(0, dtype), *args]
        if dtype is DType.i1:
            function = _LOGICAL.get(function, function)
        return self.let(f"{_op_for(function, dtype)} {', '.join(args)} : {element_type(dtype)}")


def _suffix(dtype: DType) -> str:
    """How upstream marks its ops for floats, and for unsigned and signed integers."""
    if dtype.is_float:
        return "f"
    return "ui" if dtype in (DType.i1, DType.u8) else "si"


def _op_for(function: str, dtype: DType) -> str:
    """The text in front of the operands."""
    suffix = _suffix(dtype)
    if scalar.FUNCTIONS[function].is_predicate:
        if dtype.is_float:
            order = "u" if function == "ne" else "o"  # Only `ne` holds for a NaN.
            return f"arith.cmpf {order}{function},"
        sign = "" if function in ("eq", "ne") else suffix[0]
        return f"arith.cmpi {sign}{function},"
    for name, ours in FUNCTIONS.items():
        if ours == function and suffix in _suffixes_of(name):
            return name
    raise UnsupportedError(f"{function} of {dtype.name}")


def _suffixes_of(name: str) -> tuple[str, ...]:
    """The kinds of element that an upstream op takes."""
    if name == "arith.select":
        return "f", "si", "ui"
    if name.endswith(("si", "ui")):
        return (name[-2:],)
    return ("si", "ui") if name.endswith("i") else ("f",)
