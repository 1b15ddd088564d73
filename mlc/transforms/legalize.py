"""Leaves only matmuls, convolutions and attentions that the target has a kernel for."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.op import Op
from mlc.dialects.types import DType, tensor, type_of
from mlc.targets import target_of
from mlc.transforms.rewriting import rewrite
from mlc.transforms.simplify import simplified
from mlc.transforms.vendor_calls import (
    vendor_attention,
    vendor_convolution,
    vendor_matmul,
    vendor_scatter,
)

_SHORT_DEPTH = 8


@dataclass(frozen=True)
class Legalize(ModulePass):
    """Makes a product with a vector a reduction, and sends what has no kernel to the vendor.

    A short fp32 matmul becomes a reduction too, which is more accurate. In a `deterministic`
    module, the vendor also gets a scatter whose writes could come in any order.
    """

    name = "legalize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)

        def legal(op: Op, build: Builder) -> SSAValue | list[SSAValue] | None:
            match op:
                case graph.MatmulOp() if op.patches:
                    return None
                case graph.MatmulOp() if _has_vector(op) or _is_short_f32(op):
                    return _matmul_as_reduction(op, build)
                case graph.MatmulOp() if not target.has_kernel(op):
                    return vendor_matmul(op, build)
                case graph.ScatterOp() if target.config.deterministic:
                    return simplified(op, build) or vendor_scatter(op, build)
                case graph.ConvolutionOp():
                    return vendor_convolution(op, build)
                case graph.AttentionOp() if not target.has_kernel(op):
                    return vendor_attention(op, build) or spelled_out_attention(op, build)
                case graph.ChainOp() if not target.has_kernel(op):
                    return _spelled_out_chain(op, build)
            return simplified(op, build)

        rewrite(op, legal)


def _has_vector(op: graph.MatmulOp) -> bool:
    rows, columns = op.type.shape[-2:]
    return 1 in (rows, columns, type_of(op.operands[0]).shape[-1])


def _is_short_f32(op: graph.MatmulOp) -> bool:
    """Such a sum rounds so little that the tensor cores' pieces would add most of its error."""
    left = type_of(op.operands[0])
    depth = left.shape[-1]
    return left.dtype is DType.f32 and isinstance(depth, int) and depth <= _SHORT_DEPTH


def _matmul_as_reduction(op: graph.MatmulOp, build: Builder) -> SSAValue:
    a, b = op.operands
    shape = (*op.type.shape, type_of(a).shape[-1])
    *batch, m, n, k = indexing.identity(shape)
    left, right = build.view(a, (*batch, m, k), shape), build.view(b, (*batch, k, n), shape)
    terms = build.map("mul", left, right)
    return build.reshape(build.reduce("sum", terms, [len(shape) - 1], op.type.dtype), op.type.shape)


def _inlined(op: graph.KeyLoop, scores: list[SSAValue], build: Builder) -> list[SSAValue]:
    """What the region returns, for all scores at once."""
    values = dict[SSAValue, SSAValue](zip(op.body.args, [*scores, *op.extras]))
    for step in op.steps:
        result = tensor(step.type.dtype, op.score_shape)
        values[step.result] = build.like(step, [values[x] for x in step.operands], result)
    return [build.expand(values[x], op.score_shape) for x in op.returned]


def _triangle(value: SSAValue, which: str, fill: float, build: Builder) -> SSAValue:
    shape = type_of(value).shape
    *_, m, k = indexing.identity(shape)
    is_inside = build.map("ge", build.index(m - k if which == "lower" else k - m, shape), 0)
    return build.map("where", is_inside, value, fill)


def spelled_out_attention(op: graph.AttentionOp, build: Builder) -> list[SSAValue]:
    q, k, v = op.operands[:3]
    dtype, batch = type_of(q).dtype, op.type.shape[:-2]

    def for_each_head(x: SSAValue) -> SSAValue:
        shape = (*batch, *type_of(x).shape[-2:])
        *outer, head, row, column = indexing.identity(shape)
        shared = head // (batch[-1] // type_of(x).shape[-3])
        return build.view(x, (*outer, shared, row, column), shape)

    scores = build.matmul(q, build.transpose(for_each_head(k)), dtype.widened)
    scores, *factors = _inlined(op, [build.map("mul", scores, op.scale)], build)
    scores = _triangle(scores, "lower", -math.inf, build) if op.causal else scores
    last = [len(batch) + 1]
    top = build.reduce("max", scores, last)
    is_masked = build.map("eq", top, -math.inf)
    shift = build.map("where", is_masked, 0, top)
    powers = build.map("exp", build.map("sub", scores, shift))
    total = build.reduce("sum", powers, last)
    weights = build.map("div", powers, total)
    if op.zero_masked_rows:
        weights = build.map("where", is_masked, 0, weights)
    weights = build.map("mul", weights, *factors) if factors else weights
    result = build.matmul(build.cast(weights, dtype), for_each_head(v), op.type.dtype)
    return [result, shift, total]


def _spelled_out_chain(op: graph.ChainOp, build: Builder) -> list[SSAValue]:
    lefts, rights, wide = op.operands[:4:2], op.operands[1:4:2], op.type.dtype
    scores = [build.matmul(a, build.transpose(b), wide) for a, b in zip(lefts, rights)]
    weights = _inlined(op, scores, build)
    if op.triangle:
        weights = [_triangle(x, op.triangle, 0, build) for x in weights]
    pairs = zip(weights, rights)
    return [build.matmul(build.cast(x, type_of(b).dtype), b, wide) for x, b in pairs]
