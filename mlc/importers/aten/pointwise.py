"""Elementwise operators. Each rounds once, to the dtype that eager gives it."""

import math
from functools import partial, reduce
from typing import Any

import torch
from torch import fx
from xdsl.ir import SSAValue

from mlc.dialects.expr import Expr
from mlc.dialects.scalar import FUNCTIONS
from mlc.dialects.types import DType, type_of
from mlc.importers.aten.call import Call, Declined, Number, Operand, aten, lowers, overloads
from mlc.importers.symbols import DTYPES

_FORMS = "default Tensor Scalar Tensor_Tensor Scalar_Tensor Tensor_Scalar"
_TAIL_OVER_BELL: tuple[Any, ...] = (
    *(-1.0864492e-06, 3.1706771e-05, -0.00040464229, 0.0029933063, -0.014431613),
    *(0.048825022, -0.12343645, 0.24641467, -0.39838995, 0.49998491),
)
"""A polynomial for the normal distribution's tail over `exp(-x * x / 2)`, from 0 to 5.5."""


def same_name(function: str, call: Call, *operands: Operand) -> SSAValue:
    if FUNCTIONS[function].domain == "float" and not call.dtype.is_float:
        return call.promoted(operands[0])  # Rounding an integer.
    return call.map(function, *map(call.promoted, operands))


def common_type(call: Call) -> DType:
    """The type in which eager compares the first two arguments."""
    examples = [x.meta["val"] if isinstance(x, fx.Node) else x for x in call.node.args[:2]]
    stand_ins = [{torch.SymInt: 0, torch.SymFloat: 0.0}.get(type(x), x) for x in examples]
    return DTYPES[torch.result_type(*stand_ins)]  # pyright: ignore


def compare(function: str, call: Call, a: Operand, b: Operand) -> SSAValue:
    common = common_type(call)
    return call.map(function, call.operand(a, common), call.operand(b, common))


def logical(function: str, call: Call, *operands: SSAValue) -> SSAValue:
    return call.map(function, *(call.cast(operand, DType.i1) for operand in operands))


for _name, _function in FUNCTIONS.items():
    if _function.is_predicate:
        lowers(*overloads(_name, "Tensor Scalar"))(partial(compare, _name))
    elif _name not in ("cast", "where", "gelu", "add", "sub"):
        lowers(*overloads(_name, _FORMS))(partial(same_name, _name))
    if _name.startswith("bitwise"):
        lowers(*overloads(_name.replace("bitwise", "logical"), "default"))(partial(logical, _name))


lowers(*overloads("true_divide", "Tensor Scalar"))(partial(same_name, "div"))


def add_scaled(function: str, call: Call, a: Operand, b: Operand, alpha: Number) -> SSAValue:
    b = call.promoted(b)
    scaled = b if alpha == 1 else call.map("mul", b, call.promoted(alpha))
    return call.map(function, call.promoted(a), scaled)


lowers(aten.add.Tensor, aten.add.Scalar)(partial(add_scaled, "add"))
lowers(aten.sub.Tensor, aten.sub.Scalar)(partial(add_scaled, "sub"))


@lowers(aten.div.Tensor_mode, aten.div.Scalar_mode)
def divide(call: Call, a: Operand, b: Operand, rounding_mode: str | None) -> SSAValue:
    a, b = call.promoted(a), call.promoted(b)
    if rounding_mode != "trunc":
        return call.map("floor_divide" if rounding_mode else "div", a, b)
    if call.dtype.is_float:
        return call.map("trunc", call.map("div", a, b, dtype=call.dtype))
    return call.map("floor_divide", call.map("sub", a, call.map("fmod", a, b)), b)


@lowers(aten.reciprocal.default)
def reciprocal(call: Call, x: SSAValue) -> SSAValue:
    return call.map("div", 1, call.promoted(x))


@lowers(aten.pow.Tensor_Scalar)
def power(call: Call, x: SSAValue, exponent: Number) -> SSAValue:
    x = call.promoted(x)
    if exponent in (2, 3):
        square = call.map("mul", x, x)
        return square if exponent == 2 else call.map("mul", square, x)
    if exponent in (0.5, -0.5):
        return call.map("sqrt" if exponent == 0.5 else "rsqrt", x)
    if isinstance(exponent, int) and exponent < 0 and not call.dtype.is_float:
        raise Declined  # An error in eager.
    return call.map("pow", x, call.promoted(exponent))


@lowers(aten.where.self)
def where(call: Call, condition: SSAValue, a: Operand, b: Operand) -> SSAValue:
    a, b = call.operand(a, call.dtype), call.operand(b, call.dtype)
    return call.map("where", call.cast(condition, DType.i1), a, b, dtype=call.dtype)


@lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)
def masked_fill(call: Call, x: SSAValue, mask: SSAValue, value: Operand) -> SSAValue:
    return where(call, mask, value, x)


@lowers(aten.clamp.default, aten.clamp.Tensor, aten.hardtanh.default)
def clamp(call: Call, x: SSAValue, low: Operand | None, high: Operand | None) -> SSAValue:
    x = call.promoted(x)
    for function, limit in (("maximum", low), ("minimum", high)):
        if limit is not None:
            x = _limited(call, function, x, limit)
    return x


def _limited(call: Call, function: str, x: SSAValue, limit: Operand) -> SSAValue:
    """A number beyond an integer type's range limits nothing. Before 2.15, PyTorch wraps it."""
    dtype = call.dtype
    may_exceed = isinstance(limit, Expr) or (type(limit) is int and dtype.convert(limit) != limit)
    if dtype.is_float or not may_exceed or torch.__version__ < "2.15":
        return call.map(function, x, call.promoted(limit))
    wide = call.map(function, call.cast(x, DType.i64), call.operand(limit, DType.i64))
    return call.cast(wide, dtype)


@lowers(aten.relu.default)
def relu(call: Call, x: SSAValue) -> SSAValue:
    return call.map("maximum", x, 0)


@lowers(aten.leaky_relu.default)
def leaky_relu(call: Call, x: SSAValue, slope: Number) -> SSAValue:
    return call.map("where", call.map("gt", x, 0), x, call.map("mul", x, call.promoted(slope)))


@lowers(aten.silu.default)
def silu(call: Call, x: SSAValue) -> SSAValue:
    return call.map("mul", x, call.map("sigmoid", x))


def _gelu_slope(call: Call, x: SSAValue, factor: int) -> SSAValue:
    scale = 2 * math.sqrt(2 / math.pi)
    return call.map("add", call.map("mul", call.map("mul", x, x), factor * 0.044715 * scale), scale)


def _gelu_gate(call: Call, x: SSAValue) -> SSAValue:
    """(1 + tanh(u)) / 2 is sigmoid(2u), which is cheaper and does not cancel."""
    return call.map("sigmoid", call.map("mul", x, _gelu_slope(call, x, 1)))


@lowers(aten.gelu.default)
def gelu(call: Call, x: SSAValue, approximate: str) -> SSAValue:
    return call.map("gelu", x) if approximate == "none" else call.map("mul", x, _gelu_gate(call, x))


def _gelu_derivative_for_halves(call: Call, x: SSAValue) -> SSAValue:
    """At half the instructions: the tail and the density share one exponential."""
    distance = call.map("abs", x)
    near = call.map("minimum", distance, 5.5)
    ratio = reduce(lambda total, term: call.map("fma", total, near, term), _TAIL_OVER_BELL)
    bell = call.map("flushed_exp2", call.map("mul", call.map("mul", x, x), -0.5 / math.log(2)))
    on_left = call.map("mul", bell, call.map("fma", distance, -1 / math.sqrt(2 * math.pi), ratio))
    return call.where(call.map("lt", x, 0), on_left, call.map("sub", 1, on_left))


@lowers(aten.gelu_backward.default)
def gelu_backward(call: Call, grad: SSAValue, x: SSAValue, approximate: str) -> SSAValue:
    if approximate == "none" and call.dtype.is_half:
        return call.map("mul", grad, _gelu_derivative_for_halves(call, x))
    if approximate == "none":
        error = call.map("erf", call.map("mul", x, math.sqrt(0.5)))
        gate = call.map("add", call.map("mul", error, 0.5), 0.5)
        bell = call.map("exp", call.map("mul", call.map("mul", x, x), -0.5))
        rise = call.map("mul", bell, 1 / math.sqrt(2 * math.pi))
    else:
        gate = _gelu_gate(call, x)
        bell = call.map("mul", gate, call.map("sub", 1, gate))
        rise = call.map("mul", bell, _gelu_slope(call, x, 3))
    return call.map("mul", grad, call.map("add", gate, call.map("mul", x, rise)))


@lowers(aten.isnan.default)
def isnan(call: Call, x: SSAValue) -> SSAValue:
    return call.map("ne", x, x)


@lowers(aten.isinf.default)
def isinf(call: Call, x: SSAValue) -> SSAValue:
    return call.map("eq", call.map("abs", call.cast(x, DType.f64)), math.inf)


@lowers(aten.sign.default)
def sign(call: Call, x: SSAValue) -> SSAValue:
    above, below = (call.cast(call.map(test, x, 0), DType.i8) for test in ("gt", "lt"))
    return call.map("sub", above, below)


@lowers(aten.signbit.default)
def signbit(call: Call, x: SSAValue) -> SSAValue:
    return call.map("lt", call.map("copysign", 1, x) if type_of(x).dtype.is_float else x, 0)


@lowers(aten.angle.default)
def angle(call: Call, x: SSAValue) -> SSAValue:
    x = call.promoted(x)
    return call.map("where", call.map("lt", x, 0), math.pi, call.where(isnan(call, x), x, 0))


@lowers(aten.ldexp.Tensor)
def ldexp(call: Call, x: SSAValue, exponent: SSAValue) -> SSAValue:
    return call.map("mul", call.promoted(x), call.map("exp2", call.cast(exponent, DType.f64)))


@lowers(aten.round.decimals)
def round_to_decimals(call: Call, x: SSAValue, decimals: int) -> SSAValue:
    if not call.dtype.is_float:
        raise Declined
    scale, (there, back) = 10.0 ** abs(decimals), ("div", "mul") if decimals < 0 else ("mul", "div")
    return call.map(back, call.map("round", call.map(there, x, scale)), scale)


def ignoring_nan(function: str, call: Call, *operands: SSAValue) -> SSAValue:
    a, b = map(call.promoted, operands)
    best = call.map("where", call.map("ne", b, b), a, call.map(function, a, b))
    return call.map("where", call.map("ne", a, a), b, best)


lowers(aten.fmax.default)(partial(ignoring_nan, "maximum"))
lowers(aten.fmin.default)(partial(ignoring_nan, "minimum"))


for _name, _side in (("__lshift__", "left"), ("__rshift__", "right")):
    lowers(*overloads(_name, "Tensor Scalar"))(partial(same_name, f"bitwise_{_side}_shift"))
