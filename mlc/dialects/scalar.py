"""The scalar functions that `mlc.map` applies, at every level.

Each means what PyTorch's function of the same name means; `fma` is `a*b + c`, rounded once,
`bitcast` reads an fp32 or an fp64 as an integer or the reverse, `flushed_exp2` may give 0 for a
result below the normal range, and `philox` is defined below.
Floating-point operands may have different types: the function is computed in fp32 (fp64 if an
operand or the result is) and rounded to the result's type. Other operands have the type of the
result, and wrap in it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

from mlc.dialects.types import DType

Domain = Literal["float", "integer", "any"]


@dataclass(frozen=True)
class ScalarFunction:
    arity: int
    domain: Domain
    cost: int
    """Roughly, in instructions."""
    is_predicate: bool = False


def _table(names: str, function: ScalarFunction) -> dict[str, ScalarFunction]:
    return dict.fromkeys(names.split(), function)


FUNCTIONS = {
    **_table("cast bitcast neg abs", ScalarFunction(1, "any", 1)),
    **_table("add sub mul maximum minimum", ScalarFunction(2, "any", 1)),
    **_table("eq ne lt le gt ge", ScalarFunction(2, "any", 1, is_predicate=True)),
    **_table("floor_divide remainder fmod pow", ScalarFunction(2, "any", 40)),
    "where": ScalarFunction(3, "any", 1),
    "fma": ScalarFunction(3, "float", 1),
    "bitwise_not": ScalarFunction(1, "integer", 1),
    **_table("bitwise_and bitwise_or bitwise_xor", ScalarFunction(2, "integer", 1)),
    **_table("bitwise_left_shift bitwise_right_shift", ScalarFunction(2, "integer", 1)),
    "philox": ScalarFunction(2, "integer", 8),
    **_table("floor ceil round trunc", ScalarFunction(1, "float", 1)),
    **_table("sqrt rsqrt exp exp2 flushed_exp2 sigmoid", ScalarFunction(1, "float", 10)),
    **_table("log log2 log10 log1p expm1 tanh erf erfc gelu", ScalarFunction(1, "float", 20)),
    **_table("sin cos tan asin acos atan", ScalarFunction(1, "float", 30)),
    **_table("sinh cosh asinh acosh atanh lgamma", ScalarFunction(1, "float", 30)),
    "copysign": ScalarFunction(2, "float", 1),
    "div": ScalarFunction(2, "float", 10),
    **_table("atan2 hypot logaddexp", ScalarFunction(2, "float", 40)),
}

REDUCTIONS = {
    "sum": "add",
    "prod": "mul",
    "max": "maximum",
    "min": "minimum",
    "logsumexp": "logaddexp",
}
"""The scalar function with which each kind of reduction combines two values."""


def compute_type(function: str, operands: Sequence[DType], result: DType) -> DType:
    """The type in which `function` is computed. It does not apply to `cast`."""
    types = list(operands[1:] if function == "where" else operands)
    if not types[0].is_float:
        return types[0]
    return DType.f64 if DType.f64 in (*types, result) else DType.f32


def reduction_identity(kind: str, dtype: DType) -> float:
    lowest, highest = dtype.extremes
    return dtype.convert({"sum": 0, "prod": 1, "min": highest}.get(kind, lowest))


def philox(seed: Any, counter: Any) -> Any:
    """64 random bits from two tensors of i64, by seven rounds of Philox-2x32.

    The seed flips bits of the counter. The key is fixed, so that it takes no registers.
    """
    word = 2**32 - 1
    first, second = (counter ^ seed) & word, (counter ^ seed) >> 32 & word
    for step in range(7):
        product = first * 0xD256D193
        first, second = (product >> 32 ^ second ^ step * 0x9E3779B9) & word, product & word
    return second << 32 | first
