"""The ops of arith and math, as `mlc.map`. An op says whether its integers have a sign."""

from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects import core, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.types import DType, type_of

_MATH = """acos acosh asin asinh atan atan2 atanh ceil copysign cos cosh erf erfc exp exp2 expm1
floor fma log log10 log1p log2 rsqrt sin sinh sqrt tan tanh trunc absf=abs absi=abs powf=pow
ipowi=pow roundeven=round"""
_ARITH = """addf=add subf=sub mulf=mul divf=div remf=fmod negf=neg maximumf=maximum minimumf=minimum
addi=add subi=sub muli=mul andi=bitwise_and ori=bitwise_or xori=bitwise_xor shli=bitwise_left_shift
maxsi=maximum minsi=minimum remsi=fmod floordivsi=floor_divide shrsi=bitwise_right_shift
maxui=maximum minui=minimum remui=fmod divui=floor_divide shrui=bitwise_right_shift select=where
bitcast extf=cast truncf=cast extsi=cast extui=cast trunci=cast index_cast=cast index_castui=cast
sitofp=cast uitofp=cast fptosi=cast"""
FUNCTIONS = {
    f"{dialect}.{word.partition('=')[0]}": word.rpartition("=")[2]
    for dialect, words in (("math", _MATH), ("arith", _ARITH))
    for word in words.split()
}
"""The ops that are one scalar function, once their integers have a sign."""

_FLOAT_ORDERS = "false oeq ogt oge olt ole one ord ueq ugt uge ult ule une uno true"
_INTEGER_ORDERS = "eq ne slt sle sgt sge ult ule ugt uge"
PREDICATES: dict[str, Sequence[str]] = {
    "arith.cmpf": _FLOAT_ORDERS.split(),
    "arith.cmpi": _INTEGER_ORDERS.split(),
}
"""In the order of their numbers."""
_OPPOSITES = dict(ueq="one", ugt="ole", uge="olt", ult="oge", ule="ogt", une="oeq", uno="ord")


class Unsupported(Exception):
    """Valid upstream IR that the graph level cannot express."""


class Folder(Builder):
    """Composes views as it goes, since every operand of a linalg op is seen through one."""

    def view(self, value: SSAValue, index: Index, shape: Shape) -> SSAValue:
        if isinstance(inner := value.owner, graph.ViewOp):
            value, index = inner.source, indexing.compose(inner.index, index)
        if (number := core.constant_of(value)) is not None:
            return self.constant(number, type_of(value).dtype, shape)
        return super().view(value, index, shape)

    def scalar(self, name: str, args: list[SSAValue], dtype: DType, is_index: bool) -> SSAValue:
        """The op `name`, element by element. An `index` counts as never negative."""
        if name in COMPOSITES:
            return COMPOSITES[name](self, dtype, *args)
        function = FUNCTIONS[name]
        if name.endswith("ui") or name == "arith.uitofp":
            args = [x if is_index else self.unsigned(x) for x in args]
        elif function not in ("where", "bitwise_and", "bitwise_or", "bitwise_xor"):
            args = list(map(self.signed, args))
        work = type_of(args[-1]).dtype
        if function in ("cast", "bitcast") and dtype is not DType.i1:
            if function == "bitcast" and work.size < 4:
                raise Unsupported(f"a bitcast of {work.name}")
            return self.map(function, *args, dtype=dtype)
        result = args[0] if function == "cast" else self.map(function, *args, dtype=work)
        if dtype is DType.i1 and not work.is_float and work is not dtype:
            result = self.map("bitwise_and", result, 1, dtype=work)
        return self.cast(result, dtype)

    def signed(self, x: SSAValue) -> SSAValue:
        is_bit = type_of(x).dtype is DType.i1
        return self.map("neg", self.cast(x, DType.i32)) if is_bit else x

    def unsigned(self, x: SSAValue) -> SSAValue:
        if (size := type_of(x).dtype.size) == 8:
            raise Unsupported("unsigned arithmetic on i64")
        return self.map("bitwise_and", self.cast(x, DType.i64), 256**size - 1)

    def compare_integers(self, predicate: str, a: SSAValue, b: SSAValue) -> SSAValue:
        a, b = self.signed(a), self.signed(b)
        if predicate[0] == "u":  # Flipping the sign bit gives the unsigned order.
            a, b = (self.map("bitwise_xor", x, type_of(x).dtype.extremes[0]) for x in (a, b))
        return self.map(predicate[-2:], a, b)

    def compare_floats(self, predicate: str, a: SSAValue, b: SSAValue) -> SSAValue:
        if predicate in ("true", "false"):
            return self.constant(predicate == "true", DType.i1, type_of(a).shape)
        if predicate in _OPPOSITES:
            return self.map("bitwise_not", self.compare_floats(_OPPOSITES[predicate], a, b))
        if predicate in ("one", "ord"):
            upper = self.map("gt" if predicate == "one" else "ge", a, b)
            return self.map("bitwise_or", self.map("lt", a, b), upper)
        return self.map(predicate[1:], a, b)

    def is_nan(self, x: SSAValue) -> SSAValue:
        return self.map("ne", x, x)


def _ignoring_nan(function: str) -> Callable[..., SSAValue]:
    def extreme(build: Folder, dtype: DType, a: SSAValue, b: SSAValue) -> SSAValue:
        first, second = (build.map("where", build.is_nan(x), y, x) for x, y in ((a, b), (b, a)))
        return build.map(function, first, second, dtype=dtype)

    return extreme


def _truncating_division(build: Folder, dtype: DType, a: SSAValue, b: SSAValue) -> SSAValue:
    return build.map("floor_divide", build.map("sub", a, build.map("fmod", a, b)), b)


def _round_away(build: Folder, dtype: DType, x: SSAValue) -> SSAValue:
    whole = build.map("trunc", x)
    is_far = build.map("ge", build.map("abs", build.map("sub", x, whole)), 0.5)
    further = build.map("add", whole, build.map("copysign", 1, x))
    return build.map("where", is_far, further, whole, dtype=dtype)


def _integer_power(build: Folder, dtype: DType, x: SSAValue, n: SSAValue) -> SSAValue:
    if (exponent := core.constant_of(n)) in (2, 3):
        return build.map("mul", build.map("mul", x, x) if exponent == 3 else x, x, dtype=dtype)
    return build.map("pow", x, build.cast(n, dtype.widened), dtype=dtype)


COMPOSITES: dict[str, Callable[..., Any]] = {
    "arith.maxnumf": _ignoring_nan("maximum"),
    "arith.minnumf": _ignoring_nan("minimum"),
    "arith.divsi": _truncating_division,
    "math.round": _round_away,
    "math.fpowi": _integer_power,
}
