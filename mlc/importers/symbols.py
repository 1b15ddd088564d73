"""PyTorch's symbolic integers and tensor metadata, as mlc's sizes and types."""

from collections.abc import Mapping
from functools import reduce
from typing import Any, NamedTuple

import sympy
import torch

from mlc.dialects import expr
from mlc.dialects.core import SymbolOp
from mlc.dialects.expr import Size
from mlc.dialects.types import DType, TensorType, tensor
from mlc.errors import UnsupportedError

# The cast to f8 saturates in the IR, and does not in PyTorch.
DTYPES: dict[torch.dtype, DType] = {
    getattr(torch, t.torch_name): t for t in DType if t is not DType.f8
}

_OPERATORS = {
    "Add": lambda a, b: a + b,
    "Mul": lambda a, b: a * b,
    "FloorDiv": lambda a, b: a // b,
    "CleanDiv": lambda a, b: a // b,
    "CeilDiv": expr.ceil_div,
    "Mod": lambda a, b: a % b,
    "PythonMod": lambda a, b: a % b,
    "Max": expr.maximum,
    "Min": expr.minimum,
    # A condition is positive where it holds, and 0 elsewhere.
    "And": expr.minimum,
    "Or": expr.maximum,
    "Equality": lambda a, b: expr.maximum(1 - expr.maximum(a - b, b - a), 0),
    "Unequality": lambda a, b: expr.maximum(a - b, b - a),
    "GreaterThan": lambda a, b: expr.maximum(a - b + 1, 0),
    "StrictGreaterThan": lambda a, b: expr.maximum(a - b, 0),
    "LessThan": lambda a, b: expr.maximum(b - a + 1, 0),
    "StrictLessThan": lambda a, b: expr.maximum(b - a, 0),
}
_ROUNDINGS = {
    "TruncToInt": lambda a, b: expr.maximum(a, 0) // b - expr.maximum(-a, 0) // b,
    "FloorToInt": lambda a, b: a // b,
    "CeilToInt": expr.ceil_div,
}
_SHORT_FACTOR = 1 << 10
"""A float that is a ratio of smaller integers multiplies any size without a rounding."""


class Bounds(NamedTuple):
    """A range whose lower end holds for callers even if it is 1 or 2."""

    lower: int
    upper: Any


class Symbols:
    """Numbers PyTorch's symbols in order of appearance, so equal graphs give equal text."""

    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self.ranges = ranges
        self.declarations: list[SymbolOp] = []
        self._sizes: dict[sympy.Symbol, Size] = {}
        self._environment: Any = None
        self.hints: dict[str, int] = {}

    def size(self, value: int | torch.SymInt) -> Size:
        if not isinstance(value, torch.SymInt):
            return value
        self._environment = value.node.shape_env
        return self._convert(value.node.expr, self._environment)

    def guards(self) -> list[Any]:
        """What tracing has assumed of the sizes so far."""
        return [guard.expr for guard in self._environment.guards] if self._environment else []

    def condition(self, claim: Any) -> Size | None:
        """A size that is 0 where `claim` is false, unless the symbols' ranges imply the claim."""
        claim = self._environment.replace(claim) if self._environment else claim
        if not claim.free_symbols or self._environment._maybe_evaluate_static(claim, axioms=()):
            return None
        holds = self._convert(claim, self._environment)
        return None if isinstance(holds, int) and holds else holds

    def describe(self, claim: Any) -> str:
        claim = self._environment.replace(claim)
        own_names = {old: sympy.Symbol(str(new)) for old, new in self._sizes.items()}
        return str(claim.xreplace(own_names))

    def type(self, value: torch.Tensor) -> TensorType:
        if value.dtype not in DTYPES:
            raise UnsupportedError(f"a tensor has the dtype {value.dtype}")
        if value.layout != torch.strided or value.is_neg():
            raise UnsupportedError("a tensor is sparse or lazily negated")
        shape, strides = (tuple(map(self.size, sizes)) for sizes in (value.shape, value.stride()))
        return tensor(DTYPES[value.dtype], shape, strides)

    def _convert(self, value: Any, environment: Any) -> Size:
        if value.is_Integer:
            return int(value)
        if value.is_Symbol:
            if value not in self._sizes:
                self._sizes[value] = self._declare(value, environment)
            return self._sizes[value]
        kind = type(value).__name__
        if kind in _ROUNDINGS and (ratio := _exact_ratio(value.args[0])):
            above, below = (self._convert(part, environment) for part in ratio)
            if expr.non_negative(below):
                return _ROUNDINGS[kind](above, below)
        if kind == "Abs":
            return expr.maximum(size := self._convert(value.args[0], environment), -size)
        parts = () if kind in _ROUNDINGS else value.args
        operands = [self._convert(part, environment) for part in parts]
        if kind in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] >= 0:
            return expr.product([operands[0]] * operands[1])
        divides = "Div" in kind or "Mod" in kind
        if kind not in _OPERATORS or (divides and expr.non_negative(-operands[1])):
            raise UnsupportedError(f"a size is given by {value}")
        return reduce(_OPERATORS[kind], operands)

    def _declare(self, symbol: sympy.Symbol, environment: Any) -> Size:
        if environment.is_unbacked_symint(symbol):
            raise UnsupportedError("a size depends on the data")
        hint = hint_of(symbol, environment)
        bounds = self.ranges.get(symbol) or environment.var_to_range[symbol]
        name = f"s{len(self.declarations)}"
        self.hints[name] = abs(hint)
        if bounds.lower < 0:
            # mlc's symbols are non-negative, so PyTorch is asked to guard on the sign.
            environment.evaluate_expr(symbol >= 0)
            self.declarations.append(SymbolOp(symbol=name, hint=abs(hint)))
            return expr.symbol(name) * (-1 if hint < 0 else 1)
        highest = int(bounds.upper) if bounds.upper < 2**62 else None
        # PyTorch assumes that a size is at least 2 while tracing; that is no limit on callers.
        lowest = int(bounds.lower) if bounds.lower > 2 or isinstance(bounds, Bounds) else 0
        self.declarations.append(SymbolOp(symbol=name, hint=hint, lowest=lowest, highest=highest))
        return expr.symbol(name)


def _exact_ratio(value: Any) -> tuple[Any, Any] | None:
    """`n / 2` or `0.75 * n` as a ratio of integers, but not `0.3 * n`, which is rounded."""
    if type(value).__name__ == "IntTrueDiv":
        return value.args
    factor, size = value.as_coeff_Mul()
    above, below = float(factor).as_integer_ratio()
    if type(size).__name__ == "ToFloat" and max(above, below) < _SHORT_FACTOR:
        return above * size.args[0], sympy.Integer(below)
    return None


def hint_of(symbol: sympy.Symbol, environment: Any) -> int:
    examples = getattr(environment, "backed_var_to_val", None) or environment.var_to_val
    return int(examples[symbol])
