"""Matrix products, convolution and attention."""

import math

from xdsl.ir import Block, SSAValue

from mlc.dialects import core, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.types import DType, tensor, type_of
from mlc.importers.aten.call import Call, Declined, Number, aten, lowers, overloads, shape_of
from mlc.importers.torch_hooks import ATTENTION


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


@lowers(aten.addbmm.default)
def add_batch(call: Call, bias: SSAValue, a: SSAValue, b: SSAValue, **factors: Number) -> SSAValue:
    (rows, columns), depth = call.shape, shape_of(a)[0] * shape_of(a)[2]
    a = call.reshape(call.permute(a, [1, 0, 2]), (rows, depth))
    return add_matmul(call, bias, a, call.reshape(b, (depth, columns)), **factors)


@lowers(ATTENTION, aten.scaled_dot_product_attention.default)
def attention(
    call: Call,
    q: SSAValue,
    k: SSAValue,
    v: SSAValue,
    mask: SSAValue | None,
    dropout: float,
    causal: bool,
    scale: Number | None,
    enable_gqa: bool,
) -> SSAValue:
    width = shape_of(q)[-1]
    if dropout or not isinstance(width, int) or not isinstance(scale, int | float | None):
        raise Declined
    batch = call.shape[:-2] or (1,)
    heads = shape_of(k)[-3] if enable_gqa else batch[-1]
    if enable_gqa and shape_of(v)[-3] != heads:
        raise Declined
    queries, keys = call.shape[-2], shape_of(k)[-2]
    q = call.expand(q, (*batch, queries, width))
    k = call.expand(k, (*batch[:-1], heads, keys, width))
    v = call.expand(v, (*batch[:-1], heads, keys, call.shape[-1]))
    masks = [] if mask is None else [call.fitted(mask, (*batch, queries, keys))]
    op = graph.AttentionOp(
        [q, k, v, *masks],
        tensor(call.dtype, (*batch, *call.shape[-2:])),
        masking_region(call.dtype.widened, [type_of(x).dtype for x in masks]),
        scale=1 / math.sqrt(width or 1) if scale is None else float(scale),
        causal=causal,
        zero_masked_rows=True,
    )
    return call.reshape(call.add(op).result, call.shape)


def masking_region(score_type: DType, masks: list[DType]) -> Block:
    block = Block(arg_types=[tensor(dtype) for dtype in (score_type, *masks)])
    build = Builder(block)
    score: SSAValue = block.args[0]
    for mask, dtype in zip(block.args[1:], masks):
        if dtype is DType.i1:
            score = build.map("where", mask, score, -math.inf)
        else:
            score = build.map("add", score, mask)
    build.add(core.ReturnOp([score]))
    return block
