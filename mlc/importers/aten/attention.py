"""Attention and its gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, tensor, type_of
from mlc.importers.aten.call import Call, Declined, Number, lowers, shape_of
from mlc.importers.attention import (
    ATTENTION,
    BACKWARD,
    FORWARD,
    SDPA,
    Saved,
    drop_threshold,
    keep_factor,
)

_LOG2_E = math.log2(math.e)
_WIDEST_PAIR = 128
"""The gradients of wider keys and values do not fit in registers together."""

Extras = dict[str, SSAValue]
"""The tensors whose elements a region takes, by name."""


def _region(
    scores: Sequence[DType], extras: Extras, compute: Callable[..., Sequence[SSAValue]]
) -> Block:
    """`compute` takes a builder, the scores, and an element of each of `extras` by its name."""
    dtypes = [*scores, *(type_of(x).dtype for x in extras.values())]
    build = Builder(block := Block(arg_types=map(tensor, dtypes)))
    elements = dict(zip(extras, block.args[len(scores) :]))
    build.add(core.ReturnOp(compute(build, *block.args[: len(scores)], **elements)))
    return block


def _masked(build: Builder, score: SSAValue, mask: SSAValue | None) -> SSAValue:
    if mask is not None and type_of(mask).dtype is DType.i1:
        return build.map("where", mask, score, -math.inf)
    return score if mask is None else build.map("add", score, mask)


def _masks(call: Call, scores: Shape, mask: Any, seed: Any, rate: float) -> Extras:
    extras = {} if mask is None else {"mask": call.fitted(mask, scores)}
    if seed is not None:
        extras["kept"] = _kept(call, scores, seed, rate)
    return extras


def _kept(call: Call, scores: Shape, seed: SSAValue, rate: float) -> SSAValue:
    """What `mlc.importers.attention` drops, in arithmetic on 32 bits."""
    *batch, query, key = indexing.identity(scores)
    squares = (*scores[:-2], *(expr.ceil_div(size, 2) for size in scores[-2:]))
    counter = call.index(indexing.flatten((*batch, query // 2, key // 2), squares), scores)
    word = call.map("philox", call.view(seed, (0,), ()), counter)
    halves = (call.cast(x, DType.i32) for x in (call.map("bitwise_right_shift", word, 32), word))
    pair = call.map("where", call.cast(call.index(query % 2, scores), DType.i1), *halves)
    shift = call.cast(call.index(16 - key % 2 * 16, scores), DType.i32)
    return call.map("ge", call.map("bitwise_left_shift", pair, shift), drop_threshold(rate) << 16)


def _attend(
    call: Call,
    operands: Sequence[SSAValue],
    heads: Size | None,
    mask: SSAValue | None,
    seed: SSAValue | None,
    rate: float,
    causal: bool,
    scale: Number | None,
) -> Sequence[SSAValue]:
    """The result, and if the call has more results, its rows' statistics."""
    q, k, v = operands
    batch, wide = call.shape[:-2] or (1,), call.dtype.widened
    queries, keys, width = call.shape[-2], shape_of(k)[-2], shape_of(q)[-1]
    if not isinstance(width, int) or not isinstance(scale, int | float | None):
        raise Declined
    q = call.expand(q, (*batch, queries, width))
    k = call.expand(k, (*batch[:-1], heads or batch[-1], keys, width))
    v = call.expand(v, (*batch[:-1], heads or batch[-1], keys, call.shape[-1]))
    extras = _masks(call, (*batch, queries, keys), mask, seed, rate)

    def modify(
        build: Builder, score: SSAValue, mask: Any = None, kept: Any = None
    ) -> list[SSAValue]:
        factors = [build.map("where", kept, keep_factor(rate), 0, dtype=wide)] if kept else []
        return [_masked(build, score, mask), *factors]

    statistics = [tensor(wide, (*batch, queries, 1))] * (len(call.types) - 1)
    op = graph.AttentionOp(
        [q, k, v, *extras.values()],
        [tensor(call.dtype, (*batch, *call.shape[-2:])), *statistics],
        _region([wide], extras, modify),
        scale=1 / math.sqrt(width or 1) if scale is None else float(scale),
        causal=causal,
        zero_masked_rows=True,
    )
    return call.add(op).results


@lowers(ATTENTION, SDPA)
def attention(call: Call, *args: Any, scale: Number | None, enable_gqa: bool) -> SSAValue:
    *operands, mask, dropout, causal = args
    heads = [shape_of(x)[-3] if enable_gqa else None for x in operands[1:]]
    if dropout or heads[0] != heads[1] or not call.dtype.is_float:
        raise Declined
    (result,) = _attend(call, operands, heads[0], mask, None, 0, causal, scale)
    return call.reshape(result, call.shape)


@lowers(FORWARD)
def forward(
    call: Call, q: SSAValue, k: SSAValue, v: SSAValue, mask: Any, *args: Any
) -> list[SSAValue]:
    result, shift, total = _attend(call, (q, k, v), shape_of(k)[-3], mask, *args)
    offset = call.map("neg", call.map("log2", total))
    offset = call.map("where", call.map("eq", total, 0), -math.inf, offset)
    if mask is not None and type_of(mask).dtype is not DType.i1:  # It is added, and may be huge.
        return [result, shift, offset]
    return [result, call.constant(0, call.dtype), call.map("fma", shift, -_LOG2_E, offset)]


def _backward_weights(
    saved: Saved, build: Builder, score: SSAValue, spread: SSAValue, **extras: SSAValue
) -> dict[str, SSAValue]:
    """For one query and one key: the gradient of their score, and the weight of the value.

    `score` is the query times the key, and `spread` the result's gradient times the value.
    """
    mask, offset = extras.get("mask"), extras["offset"]
    if "shift" in extras:  # With the forward pass's roundings.
        score = _masked(build, build.map("mul", score, saved.scale), mask)
        exponent = build.map("fma", build.map("sub", score, extras["shift"]), _LOG2_E, offset)
    else:
        exponent = _masked(build, build.map("fma", score, saved.scale * _LOG2_E, offset), mask)
    weight, less = build.map("flushed_exp2", exponent), build.map("neg", extras["along"])
    if shape_of(saved.k)[-2] == 1:  # The weight is constant, and rounding must not say otherwise.
        weight, spread, less = build.map("round", weight), build.map("sub", spread, spread), 0
    if "kept" not in extras:
        return {
            "of_score": build.map("mul", weight, build.map("add", spread, less)),
            "weight": weight,
        }
    wide = type_of(saved.q).dtype.widened
    factor = build.map("where", extras["kept"], keep_factor(saved.rate), 0, dtype=wide)
    of_score = build.map("mul", weight, build.map("fma", spread, factor, less))
    return {"of_score": of_score, "weight": build.map("mul", weight, factor)}


@lowers(BACKWARD)
def backward(call: Call, grad: SSAValue, *arguments: Any) -> list[SSAValue]:
    """One pass over the keys for each query, and one over the queries for each key."""
    saved, wide = Saved(*arguments), call.dtype.widened
    *outer, heads, queries, width = shape_of(saved.q)
    groups, keys, value_width = *shape_of(saved.k)[-3:-1], shape_of(saved.v)[-1]
    extras = _masks(call, (*outer, heads, queries, keys), saved.mask, saved.seed, saved.rate)
    extras["offset"] = saved.offset
    if saved.shift is not None:
        extras["shift"] = saved.shift
    extras["along"] = call.reduce("sum", call.map("mul", grad, saved.result), [len(outer) + 2])

    def grouped(x: SSAValue, own_heads: Size = heads) -> SSAValue:
        """With a dimension for the groups, and one for the heads in a group."""
        rows = (1, 1, *shape_of(x))[-2:]
        x = call.expand(x, (*outer, own_heads, *rows))
        x = call.reshape(x, (*outer, groups, own_heads // groups, *rows))
        return call.expand(x, (*outer, groups, heads // groups, *rows))

    grad = call.expand(grad, (*outer, heads, queries, value_width))
    q, k = grouped(saved.q), grouped(saved.k, groups)
    grad, v = grouped(grad), grouped(saved.v, groups)

    def chain(operands: list[SSAValue], wanted: list[str], by_key: bool) -> Sequence[SSAValue]:
        """A sum for each `wanted` weight, over the second operand of the pair in its place."""

        def compute(build: Builder, *products: SSAValue, **elements: SSAValue) -> list[SSAValue]:
            score, spread = products if wanted[0] == "of_score" else reversed(products)
            weights = _backward_weights(saved, build, score, spread, **elements)
            return [weights[name] for name in wanted]

        turned = (call.transpose(x) if by_key else x for x in map(grouped, extras.values()))
        op = graph.ChainOp(
            [*operands, *turned],
            [tensor(wide, shape_of(operands[0]))] * len(wanted),
            _region([wide, wide], extras, compute),
            triangle=("upper" if by_key else "lower") if saved.causal else None,
        )
        return call.add(op).results

    def for_each_key(operands: list[SSAValue], wanted: list[str]) -> list[SSAValue]:
        by_head = chain(operands, wanted, by_key=True)
        return [call.reduce("sum", x, [len(outer) + 1]) for x in by_head]

    (of_q,) = chain([q, k, grad, v], ["of_score"], by_key=False)
    if width == value_width and expr.non_negative(_WIDEST_PAIR - width):
        of_k, of_v = for_each_key([k, q, v, grad], ["of_score", "weight"])
    else:
        (of_k,) = for_each_key([k, q, v, grad], ["of_score"])
        (of_v,) = for_each_key([v, grad, k, q], ["weight"])
    found = call.map("mul", of_q, saved.scale), call.map("mul", of_k, saved.scale), of_v
    return [call.reshape(x, kind.shape) for x, kind in zip(found, call.types)]
