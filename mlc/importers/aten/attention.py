"""Attention and its gradients."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, tensor, type_of
from mlc.importers.aten.call import Call, Declined, Number, lowers, shape_of
from mlc.importers.attention import ATTENTION, BACKWARD, FORWARD, SDPA, drop_threshold, keep_factor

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
    call: Call, operands: Sequence[SSAValue], heads: Any, mask: Any, seed: Any, *options: Any
) -> Sequence[SSAValue]:
    """The result, and if the call has more results, its rows' statistics."""
    (q, k, v), (rate, causal, scale) = operands, options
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
    return call.reshape(
        _attend(call, operands, heads[0], mask, None, 0, causal, scale)[0], call.shape
    )


@lowers(FORWARD)
def forward(
    call: Call, q: SSAValue, k: SSAValue, v: SSAValue, mask: Any, *args: Any
) -> list[SSAValue]:
    result, shift, total = _attend(call, (q, k, v), shape_of(k)[-3], mask, *args)
    offset = call.map("neg", call.map("log2", total))
    offset = call.map("where", call.map("eq", total, 0), -math.inf, offset)
    if not call.dtype.is_half or (mask is not None and type_of(mask).dtype is not DType.i1):
        return [result, shift, offset]
    return [result, call.constant(0, call.dtype), call.map("fma", shift, -_LOG2_E, offset)]


@lowers(BACKWARD)
def backward(
    call: Call, grad: SSAValue, q: SSAValue, k: SSAValue, v: SSAValue, *args: Any
) -> list[SSAValue]:
    """One pass over the keys for each query, and one over the queries for each key."""
    mask, seed, result, shift, offset, rate, causal, scale = args
    (*outer, heads, queries, width), wide = shape_of(q), call.dtype.widened
    groups, keys = shape_of(k)[-3:-1]
    batch = (*outer, groups, heads // groups)
    extras = _masks(call, (*outer, heads, queries, keys), mask, seed, rate)
    extras |= {"offset": offset} | ({"shift": shift} if shift else {})
    extras["along"] = call.reduce("sum", call.map("mul", grad, result), [len(outer) + 2])

    def grouped(x: SSAValue, own_heads: Any = heads) -> SSAValue:
        rows = (1, 1, *shape_of(x))[-2:]
        x = call.expand(x, (*outer, own_heads, *rows))
        return call.expand(
            call.reshape(x, (*outer, groups, own_heads // groups, *rows)), (*batch, *rows)
        )

    def weigh(build: Builder, score: SSAValue, spread: SSAValue, **x: SSAValue) -> list[SSAValue]:
        if "shift" in x:  # With the forward pass's roundings.
            score = build.map(
                "sub", _masked(build, build.map("mul", score, scale), x.get("mask")), x["shift"]
            )
            exponent = build.map("fma", score, _LOG2_E, x["offset"])
        else:
            exponent = _masked(
                build, build.map("fma", score, scale * _LOG2_E, x["offset"]), x.get("mask")
            )
        weight, less = build.map("flushed_exp2", exponent), build.map("neg", x["along"])
        if keys == 1:  # The weight is then constant, and rounding must not say otherwise.
            weight, spread, less = build.map("round", weight), build.map("sub", spread, spread), 0
        if "kept" not in x:
            return [build.map("mul", weight, build.map("add", spread, less)), weight]
        factor = build.map("where", x["kept"], keep_factor(rate), 0, dtype=wide)
        change = build.map("fma", spread, factor, less)
        return [build.map("mul", weight, change), build.map("mul", weight, factor)]

    def chain(pairs: list[list[SSAValue]], by_key: bool, wanted: list[int]) -> Sequence[SSAValue]:
        """Sums with those of the two weights that are `wanted`, which decides the pairs' order."""
        order = -1 if wanted == [1] else 1

        def compute(build: Builder, *scores: SSAValue, **x: SSAValue) -> list[SSAValue]:
            weights = weigh(build, *scores[::order], **x)
            return [weights[number] for number in wanted]

        operands = [x for pair in pairs[::order] for x in pair[:: -1 if by_key else 1]]
        turned = (call.transpose(x) if by_key else x for x in map(grouped, extras.values()))
        op = graph.ChainOp(
            [*operands, *turned],
            [tensor(wide, shape_of(operands[0]))] * len(wanted),
            _region([wide, wide], extras, compute),
            triangle=("upper" if by_key else "lower") if causal else None,
        )
        return call.add(op).results

    grad = call.expand(grad, (*outer, heads, queries, shape_of(v)[-1]))
    pairs = [[grouped(q), grouped(k, groups)], [grouped(grad), grouped(v, groups)]]
    (of_q,) = chain(pairs, False, [0])
    together = width == shape_of(v)[-1] and expr.non_negative(_WIDEST_PAIR - width)
    parts = (chain(pairs, True, wanted) for wanted in ([[0, 1]] if together else [[0], [1]]))
    of_k, of_v = (call.reduce("sum", x, [len(outer) + 1]) for part in parts for x in part)
    found = call.map("mul", of_q, scale), call.map("mul", of_k, scale), of_v
    return [call.reshape(x, kind.shape) for x, kind in zip(found, call.types)]
