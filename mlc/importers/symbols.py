"""PyTorch's symbolic integers and tensor metadata, as mlc's sizes and types."""

from collections.abc import Mapping
from functools import reduce
from typing import Any

import sympy
import torch

from mlc.dialects import expr
from mlc.dialects.core import SymbolOp
from mlc.dialects.expr import Size
from mlc.dialects.types import DType, TensorType, tensor
from mlc.errors import UnsupportedError

DTYPES: dict[torch.dtype, DType] = {getattr(torch, dtype.torch_name): dtype for dtype in DType}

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
}


class Symbols:
    """Numbers PyTorch's symbols in order of appearance, so equal graphs give equal text."""

    def __init__(self, ranges: Mapping[Any, Any]) -> None:
        self.ranges = ranges
        self.declarations: list[SymbolOp] = []
        self._sizes: dict[sympy.Symbol, Size] = {}

    def size(self, value: int | torch.SymInt) -> Size:
        if not isinstance(value, torch.SymInt):
            return value
        return self._convert(value.node.expr, value.node.shape_env)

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
        operands = [self._convert(arg, environment) for arg in value.args if kind != "Rational"]
        if kind in ("Pow", "PowByNatural") and isinstance(operands[1], int) and operands[1] >= 0:
            return expr.product([operands[0]] * operands[1])
        divides = "Div" in kind or "Mod" in kind
        if kind not in _OPERATORS or (divides and expr.non_negative(-operands[1])):
            raise UnsupportedError(f"a size is given by {value}")
        return reduce(_OPERATORS[kind], operands)

    def _declare(self, symbol: sympy.Symbol, environment: Any) -> Size:
        if environment.is_unbacked_symint(symbol):
            raise UnsupportedError("a size depends on the data")
        hint = int(environment.size_hint(symbol))
        bounds = self.ranges.get(symbol) or environment.var_to_range[symbol]
        name = f"s{len(self.declarations)}"
        if bounds.lower < 0:
            # mlc's symbols are non-negative, so PyTorch is asked to guard on the sign.
            environment.evaluate_expr(symbol >= 0)
            self.declarations.append(SymbolOp(symbol=name, hint=abs(hint)))
            return expr.symbol(name) * (-1 if hint < 0 else 1)
        highest = int(bounds.upper) if bounds.upper < 2**62 else None
        # PyTorch assumes that a size is at least 2 while tracing; that is no limit on callers.
        lowest = int(bounds.lower) if bounds.lower > 2 else 0
        self.declarations.append(SymbolOp(symbol=name, hint=hint, lowest=lowest, highest=highest))
        return expr.symbol(name)
