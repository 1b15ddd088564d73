"""Matrix products."""

from xdsl.ir import SSAValue

from mlc.dialects import expr, indexing
from mlc.dialects.types import DType, type_of
from mlc.importers.aten.call import Call, Declined, Number, aten, lowers, overloads, shape_of
from mlc.importers.linear import LINEAR


def product(call: Call, a: SSAValue, b: SSAValue, dtype: DType) -> SSAValue:
    if dtype.is_float:
        return call.matmul(a, b, dtype)
    shape = (*call.shape, shape_of(a)[-1])
    *batch, m, n, k = indexing.identity(shape)
    a, b = call.view(a, (*batch, m, k), shape), call.view(b, (*batch, k, n), shape)
    terms = call.map("mul", call.cast(a, dtype), call.cast(b, dtype))
    return call.reshape(call.reduce("sum", terms, [len(shape) - 1]), call.shape)


@lowers(*overloads("mm", "default dtype"), *overloads("bmm", "default dtype"))
def matmul(call: Call, a: SSAValue, b: SSAValue, *dtype: object) -> SSAValue:
    if type_of(a).dtype is not type_of(b).dtype:
        raise Declined
    return product(call, a, b, call.dtype)


@lowers(aten.addmm.default, aten.baddbmm.default)
def add_matmul(
    call: Call, bias: SSAValue, a: SSAValue, b: SSAValue, beta: Number, alpha: Number
) -> SSAValue:
    def scaled(value: SSAValue, factor: Number) -> SSAValue:
        return value if factor == 1 else call.map("mul", value, call.promoted(factor))

    if {type_of(x).dtype for x in (bias, a, b)} != {call.dtype}:
        raise Declined
    result = scaled(product(call, a, b, call.dtype.widened), alpha)
    return result if beta == 0 else call.map("add", result, scaled(bias, beta))


@lowers(LINEAR)
def linear(call: Call, x: SSAValue, weight: SSAValue, bias: SSAValue | None) -> SSAValue:
    *rows, depth = shape_of(x)
    x, weight = call.reshape(x, (expr.product(rows), depth)), call.transpose(weight)
    if bias is None:
        return call.reshape(product(call, x, weight, call.dtype), call.shape)
    return call.reshape(call.cast(add_matmul(call, bias, x, weight, 1, 1), call.dtype), call.shape)


@lowers(aten.addbmm.default)
def add_batch(call: Call, bias: SSAValue, a: SSAValue, b: SSAValue, **factors: Number) -> SSAValue:
    (rows, columns), depth = call.shape, shape_of(a)[0] * shape_of(a)[2]
    a = call.reshape(call.permute(a, [1, 0, 2]), (rows, depth))
    return add_matmul(call, bias, a, call.reshape(b, (depth, columns)), **factors)
