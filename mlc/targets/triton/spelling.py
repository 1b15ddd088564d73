"""How sizes, constants and scalar functions are written in Triton."""

import math
import re
from collections.abc import Sequence

from mlc.dialects import expr
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.types import DType
from mlc.targets.scalars import ARITHMETIC, BITWISE, COMPARISONS

_ON_BOOLEANS = {"add": "|", "mul": "&", "maximum": "|", "minimum": "&"}
_RENAMED = {
    "where": "tl.where",
    "abs": "tl.abs",
    "fma": "tl.fma",
    "flushed_exp2": "tl.exp2",
    "round": "libdevice.rint",
}
_IN_PRELUDE = {
    *("maximum", "minimum", "floor_divide", "remainder", "fmod", "pow", "sqrt", "div"),
    *("sigmoid", "gelu", "logaddexp", "philox", "bitwise_left_shift", "bitwise_right_shift"),
}


def type_name(dtype: DType) -> str:
    return "tl." + {"i1": "int1", "f8": "float8e4nv"}.get(dtype.name, dtype.torch_name)


def signature_name(dtype: DType) -> str:
    """Booleans are bytes in memory."""
    return {"i1": "i8", "f8": "fp8e4nv"}.get(dtype.name) or re.sub("^f", "fp", dtype.name)


def index(value: Size) -> str:
    return expr.render(value, _spell)


def operand(value: Size) -> str:
    return expr.render_operand(value, _spell)


def _spell(kind: str, a: Size, b: Size) -> str:
    if kind == "max":
        return f"tl.maximum({index(a)}, {index(b)})"
    if expr.non_negative(a):
        return f"{operand(a)} {'//' if kind == 'floordiv' else '%'} {operand(b)}"
    rest = f"({operand(a)} % {operand(b)} + {operand(b)}) % {operand(b)}"  # Triton's `%` truncates.
    return f"({index(a)} - {rest}) // {operand(b)}" if kind == "floordiv" else rest


def conditions(bounds: Sequence[Bound]) -> list[str]:
    tests: list[str] = []
    for value, extent in bounds:
        if not expr.symbols(value) | expr.symbols(extent):
            tests.append(constant(expr.within(value, extent), DType.i1))
            continue
        if not expr.non_negative(value):
            tests.append(f"({index(value)} >= 0)")
        tests.append(f"({index(value)} < {index(extent)})")
    return tests


def constant(value: float, dtype: DType, shape: Sequence[Size] = (1, 1)) -> str:
    exact, held = dtype.convert(value), dtype.widened
    if dtype.is_float and exact == 0 and math.copysign(1, exact) < 0:  # `tl.full` drops this sign.
        bits = DType.i64 if held is DType.f64 else DType.i32
        sign = -(1 << (8 * bits.size - 1))
        return f"{constant(sign, bits, shape)}.to({type_name(held)}, bitcast=True)"
    text = repr(exact) if math.isfinite(exact) else f'float("{exact}")'
    return f"tl.full({list(shape)}, {text}, {type_name(held)})"


def zeros(rows: int, columns: int) -> str:
    """The start of a sum."""
    return f"tl.zeros([{rows}, {columns}], tl.float32)"


def dot(dtype: DType) -> str:
    """The function that adds the product of two tiles to a sum."""
    return "prelude.dot_f32" if dtype is DType.f32 else "tl.dot"


def call(function: str, operands: Sequence[str], compute: DType, result: DType) -> str:
    """The function of `operands`, which have the type `compute`, before any rounding."""
    if compute is DType.i1 and function in COMPARISONS:
        operands = [f"{x}.to(tl.int8)" for x in operands]
    operators = ARITHMETIC | BITWISE | COMPARISONS | (_ON_BOOLEANS if compute is DType.i1 else {})
    if function in operators or (function == "div" and result.is_half):
        return f" {operators.get(function, '/')} ".join(operands)
    if function == "bitcast":
        return f"{operands[0]}.to({type_name(result)}, bitcast=True)"
    if function == "neg":  # Triton's `-x` is `0 - x`, which loses the sign of a zero.
        return f"{operands[0]} * -1.0" if compute.is_float else f"-{operands[0]}"
    if function == "gelu" and result.is_half and compute is DType.f32:
        return f"prelude.gelu_for_halves({operands[0]})"
    if function == "bitwise_not" and compute is DType.u8:
        return f"{operands[0]} ^ 255"  # The interpreter overflows on an unsigned `~`.
    if function == "bitwise_not":
        return f"{operands[0]} == 0" if compute is DType.i1 else f"~{operands[0]}"
    library = "prelude." if function in _IN_PRELUDE else "libdevice."
    return f"{_RENAMED.get(function, library + function)}({', '.join(operands)})"


def cast(value: str, dtype: DType) -> str:
    return f"({value} != 0)" if dtype is DType.i1 else f"{value}.to({type_name(dtype)})"
