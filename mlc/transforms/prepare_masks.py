"""Does ahead of an attention what makes its masks and biases cheap inside it."""

import math
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder, replace
from mlc.dialects.core import constant_of
from mlc.dialects.op import Op
from mlc.dialects.types import DType, tensor, type_of
from mlc.transforms import layouts
from mlc.transforms.rewriting import (
    attention_like,
    map_operands,
    rewrite,
    through_views,
    without_repeats,
)

_FEWEST_SHARING = 4
"""Reading a mask once more costs little only if this many scores share each of its elements."""


@dataclass(frozen=True)
class PrepareMasks(ModulePass):
    """Lays a bias out along the keys, and counts the keys that a mask hides at either end.

    The kernel skips those keys, as it does with `causal`. They are counted for an attention in
    half precision that has at least `fewest` keys.
    """

    name = "prepare-masks"
    fewest: int = 512

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizes = core.Sizes(op)
        loops = [inner for inner in op.walk() if isinstance(inner, graph.KeyLoop)]
        seen: set[SSAValue] = set()
        for loop in loops:
            _lay_out(list(loop.extras), seen, sizes)

        def skipping(op: Op, build: Builder) -> list[SSAValue] | None:
            if not isinstance(op, graph.AttentionOp) or op.skips or not (mask := _mask_of(op)):
                return None
            if sizes.hint(op.keys) < self.fewest or not type_of(op.operands[0]).dtype.is_half:
                return None
            mask = without_repeats(build.expand(mask, op.score_shape), build)
            scores = sizes.hint(expr.product(op.score_shape))
            shared = scores // max(sizes.hint(type_of(mask).numel), 1)
            if shared < _FEWEST_SHARING or type_of(mask).shape[-1:] != (op.keys,):
                return None
            return _with_counts(op, _hidden_at_the_ends(mask, build), build)

        if any(loop.extras for loop in loops):
            rewrite(op, skipping)


def _lay_out(pending: list[SSAValue], seen: set[SSAValue], sizes: core.Sizes) -> None:
    """Stores a bias that is looked up, as in a table of relative positions, or is not in rows."""
    while pending:
        value = pending.pop()
        shape = type_of(value).shape
        if value in seen or len(shape) < 2 or 1 in shape[-2:]:
            continue
        seen.add(value)
        source, index = through_views(value)
        if isinstance(source.owner, core.MapOp):
            pending += source.owner.operands
        elif isinstance(view := value.owner, graph.ViewOp):
            build = Builder(view)
            address = indexing.offset(index, type_of(source).strides)
            steps = layouts.steps(address, len(shape), sizes)
            if min(steps[-2:]) > 1 or (isinstance(source.owner, graph.GatherOp) and 0 in steps):
                once = without_repeats(build.view(source, index, shape), build)
                if type_of(once).numel == type_of(source).numel:
                    replace(view, build.expand(build.materialize(once), shape))


def _mask_of(op: graph.AttentionOp) -> SSAValue | None:
    match map_operands(op.returned[0], "where"):
        case [BlockArgument(index=number), _, fill] if number and constant_of(fill) == -math.inf:
            return op.extras[number - 1]
    return None


def _hidden_at_the_ends(mask: SSAValue, build: Builder) -> list[SSAValue]:
    """For each query, how many keys its whole group is hidden from, at the front and the back."""
    *batch, rows, keys = type_of(mask).shape
    size = 1 if rows == 1 else graph.QUERY_GROUP
    grouped = (*batch, expr.ceil_div(rows, size), size, keys)
    *outer, group, row, key = indexing.identity(grouped)
    is_seen = build.pad(mask, (*outer, group * size + row, key), grouped, False)
    shape = (*batch, rows, 1)
    *outer, query, _ = indexing.identity(shape)
    (key,) = indexing.identity((keys,))
    counts = []
    for distance in (key, keys - 1 - key):
        distances, farthest = build.index(distance, (keys,)), build.index(keys)
        distances, farthest = build.cast(distances, DType.i32), build.cast(farthest, DType.i32)
        seen = build.map("where", is_seen, distances, farthest)
        least = build.reduce("min", seen, [len(batch) + 1, len(batch) + 2])
        counts.append(build.view(least, (*outer, query // size, 0, 0), shape))
    return counts


def _with_counts(op: graph.AttentionOp, counts: list[SSAValue], build: Builder) -> list[SSAValue]:
    new = attention_like(op, [*op.operands, *counts], op.result_types, build, skips=True)
    arguments = [new.body.insert_arg(tensor(DType.i32), len(new.body.args)) for _ in counts]
    assert new.body.last_op is not None
    new.body.last_op.set_operands([*new.body.last_op.operands, *arguments])
    return list(new.results)
