"""How sizes, constants and scalar functions are written in CUDA C++."""

import math
from collections.abc import Sequence

from mlc.dialects import expr
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.types import DType
from mlc.targets.scalars import ARITHMETIC, BITWISE, COMPARISONS

_FLOAT_OPERATORS = ARITHMETIC | {"div": "/"}
_RENAMED = {
    "abs": "absolute",
    "fmod": "truncated_remainder",
    "remainder": "floored_remainder",
    "pow": "power",
    "round": "rint",
}
_FOR_HALVES = {"div": "approximate_quotient", "gelu": "gelu_for_halves"}
"""Cheaper functions that are accurate enough for a result in half precision."""


def register_type(dtype: DType) -> str:
    return dtype.widened.name


class IndexSpeller:
    """Writes expressions in `Index`, which is unsigned, so one comparison tests a bound."""

    def __init__(self, is_narrow: bool) -> None:
        self.type = "u32" if is_narrow else "u64"
        self.signed_type = "i32" if is_narrow else "i64"

    def __call__(self, value: Size) -> str:
        return expr.render(value, self._spell)

    def operand(self, value: Size) -> str:
        return expr.render_operand(value, self._spell)

    def signed(self, value: Size) -> str:
        return f"{self.signed_type}({self(value)})"

    def condition(self, bounds: Sequence[Bound]) -> str:
        def test(value: Size, extent: Size) -> str:
            left = f"Index({value})" if isinstance(value, int) else self(value)
            return f"{left} < {self(extent)}"

        return " && ".join(test(*bound) for bound in bounds) or "true"

    def _spell(self, kind: str, a: Size, b: Size) -> str:
        if kind != "max" and expr.non_negative(a):
            return f"{self.operand(a)} {'/' if kind == 'floordiv' else '%'} {self.operand(b)}"
        name = {"max": "maximum", "floordiv": "floor_divide", "mod": "floored_remainder"}[kind]
        return f"Index({name}({self.signed(a)}, {self.signed(b)}))"


def constant(value: float, dtype: DType) -> str:
    exact = dtype.convert(value)
    if dtype is DType.i1:
        return str(exact).lower()
    if not dtype.is_float:
        return f"{dtype.name}({exact if exact > -(2**63) else '1ull << 63'})"
    if not math.isfinite(exact):
        sign = "-" if exact < 0 else ""
        text = "not_a_number()" if math.isnan(exact) else f"{sign}infinity()"
        return f"f64({text})" if dtype is DType.f64 else text
    # Nine digits identify any float.
    text = repr(exact) if dtype is DType.f64 else repr(float(f"{exact:.9g}")) + "f"
    return f"({text})" if text.startswith("-") else text


def call(function: str, operands: Sequence[str], compute: DType, result: DType) -> str:
    """The function of `operands`, which have the type `compute`, before any rounding."""
    if function == "where":
        return "{} ? {} : {}".format(*operands)
    if compute is DType.f32 and result.is_half:
        function = _FOR_HALVES.get(function, function)
    if compute is DType.f32 and result is DType.bf16 and function == "tanh":
        function = "approximate_tanh"
    operators = COMPARISONS | BITWISE | (_FLOAT_OPERATORS if compute.is_float else {})
    if function in operators:
        return f" {operators[function]} ".join(operands)
    if function == "bitcast":
        return f"bit_cast<{result.name}>({operands[0]})"
    if function == "neg" and compute.is_float:
        return f"-{operands[0]}"
    return f"{_RENAMED.get(function, function)}({', '.join(operands)})"


def cast(value: str, dtype: DType) -> str:
    return f"{dtype.name}({value})"
