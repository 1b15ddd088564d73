"""Graph ops as calls of PyTorch's own kernels, which mlc chooses and so are no fallbacks."""

import math
from typing import Any

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.core import constant_of
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, TensorType, tensor, type_of
from mlc.transforms.rewriting import looked_up, map_operands


def vendor_call(
    build: Builder, name: str, result: TensorType, *args: Any, **kwargs: Any
) -> SSAValue:
    return build.vendor(f"aten.{name}.default", [result], *args, **kwargs)[0]


def vendor_matmul(op: graph.MatmulOp, build: Builder) -> SSAValue:
    shape = op.type.shape
    batch = (expr.product(shape[:-2]),) if shape[:-2] else ()
    a, b = (build.reshape(x, (*batch, *type_of(x).shape[-2:])) for x in op.operands)
    result = tensor(type_of(a).dtype, (*batch, *shape[-2:]))
    product = vendor_call(build, "bmm" if batch else "mm", result, a, b)
    return build.cast(build.reshape(product, shape), op.type.dtype)


def _channels_last(shape: Shape) -> Shape:
    return indexing.dense_strides(shape, (0, *range(2, len(shape)), 1) if len(shape) > 3 else None)


def vendor_convolution(op: graph.ConvolutionOp, build: Builder) -> SSAValue:
    image, weight = op.operands
    result = tensor(op.type.dtype, op.type.shape, _channels_last(op.type.shape))
    steps = (op.stride, op.padding, op.dilation, False, [0] * len(op.stride), op.groups)
    return vendor_call(build, "convolution", result, image, weight, None, *steps)


def vendor_attention(op: graph.AttentionOp, build: Builder) -> SSAValue | None:
    """Covers the regions that PyTorch's own attention can express: none, or one mask."""
    q, k, v, *masks = op.operands
    if op.has_modifier and (op.causal or not _only_masks(op)):
        return None
    if not op.zero_masked_rows or len(op.results) > 1 or len(op.returned) > 1:
        return None
    if op.type.dtype is not type_of(q).dtype:
        return None
    shape = op.type.shape
    rank = len(shape)
    # The fused kernels of the vendor put the heads inside the sequence.
    strides = indexing.dense_strides(shape, (*range(rank - 3), rank - 2, rank - 3, rank - 1))
    return vendor_call(
        build,
        "scaled_dot_product_attention",
        tensor(op.type.dtype, shape, strides),
        *(q, k, v, masks[0] if op.has_modifier else None, 0.0, op.causal),
        scale=op.scale,
        enable_gqa=type_of(k).shape[-3] != shape[-3],
    )


def _only_masks(op: graph.AttentionOp) -> bool:
    """Whether the region adds its one operand to the score, or hides it where that is false."""
    if len(op.extras) != 1:
        return False
    (score, mask), result = op.body.args, op.returned[0]
    if choices := map_operands(result, "where"):
        return choices[:2] == [mask, score] and constant_of(choices[2]) == -math.inf
    return map_operands(result, "add") == [score, mask]


def vendor_scatter(op: graph.ScatterOp, build: Builder) -> SSAValue | None:
    """PyTorch's own kernel, which sorts, where the order of the writes could change the result."""
    source, values, *lookups = op.operands
    may_collide = any(type_of(lookup).numel != 1 for lookup in lookups)
    if not (op.type.dtype.is_float if op.combine else may_collide):
        return None
    shape, total = type_of(values).shape, op.type.numel
    index, checks = looked_up(op, indexing.identity(shape))
    address = indexing.flatten(index, op.type.shape)
    zeros = {f"i{number}": 0 for number in range(len(lookups))}
    start = expr.substitute(address, zeros)
    addresses, inside = build.index(start, shape), build.constant(True, DType.i1)
    for name, lookup, size in zip(zeros, lookups, checks):
        step = build.index(expr.substitute(address, zeros | {name: 1}) - start)
        addresses = build.map("add", addresses, build.map("mul", lookup, step))
        tests = build.map("ge", lookup, 0), build.map("lt", lookup, build.index(size))
        inside = build.map("bitwise_and", inside, build.map("bitwise_and", *tests))
    addresses = build.map("where", inside, addresses, build.index(total))
    call = core.ExternOp(
        [build.reshape(source, (total,)), addresses, values],
        tensor(op.type.dtype, (total,)),
        operator="aten.index_put.default",
        args=[{"operand": 0}, [{"operand": 1}], {"operand": 2}, bool(op.combine)],
        vendor=True,
    )
    return build.reshape(build.add(call).result, op.type.shape)
