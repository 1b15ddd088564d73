"""Tools for passes that rewrite the graph level."""

import math
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder, erase
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.op import Op
from mlc.dialects.types import type_of

Rule = Callable[[Op, Builder], SSAValue | list[SSAValue] | None]
"""Returns what replaces the op's results, or `None` to keep the op."""

_PURE = (
    core.ConstantOp,
    core.IndexOp,
    core.WithinOp,
    core.MapOp,
    core.StridedOp,
    graph.IndexedOp,
    graph.ConcatOp,
    graph.RowOp,
    graph.MatmulOp,
    graph.ConvolutionOp,
    graph.KeyLoop,
)
_REMOVABLE = (*_PURE, graph.MaterializeOp)
_TYPE, _FIRST_USE = attrgetter("type"), attrgetter("first_use")


def rewrite(module: ModuleOp, rule: Rule) -> None:
    """Applies `rule` to each op in order, and to the ops that it makes.

    Equal ops are merged and unused ones erased along the way, so that use counts stay true.
    """
    for function in core.functions(module):
        _rewrite_block(function.body, rule)


def clean_up(module: ModuleOp) -> None:
    """Merges equal ops, and erases unused ones."""
    rewrite(module, lambda op, build: None)


def identity_key(op: Op) -> Hashable:
    """Equal for ops that compute the same. Text keeps 0.0 apart from -0.0 and from 0."""
    return type(op), *op.operands, *map(_TYPE, op.results), op.literals_text


def through_views(value: SSAValue, index: Index | None = None) -> tuple[SSAValue, Index]:
    """The value that `value` is a view of, and where in it the element at `index` lies."""
    if index is None:
        index = indexing.identity(type_of(value).shape)
    while isinstance(view := value.owner, graph.ViewOp):
        value, index = view.source, indexing.compose(view.index, index)
    return value, index


def reshaped_from(value: SSAValue) -> SSAValue:
    """What `value` is a view of, if it has the same rows in the same order; else `value`."""
    (source, index), shape = through_views(value), type_of(value).shape
    own = type_of(source).shape
    in_order = indexing.flatten(index, own) == indexing.flatten(indexing.identity(shape), shape)
    is_same = own[-1:] == shape[-1:] and type_of(source).numel == type_of(value).numel
    return source if in_order and is_same else value


def looked_up(op: graph.IndexedOp, index: Index) -> tuple[Index, Shape]:
    """Where a gather or a scatter goes, and the size that each index operand must stay below."""
    pairs = zip(op.index, type_of(op.source).shape)
    sizes = dict(sorted((str(i), size) for i, size in pairs if str(i).startswith("i")))
    lookups = {name: expr.index(name, size) for name, size in sizes.items()}
    return tuple(expr.substitute(i, lookups) for i in indexing.compose(op.index, index)), (
        *sizes.values(),
    )


def map_operands(value: SSAValue, function: str) -> list[SSAValue]:
    """What `value` is that function of, or nothing if it is not."""
    op = value.owner
    return list(op.operands) if isinstance(op, core.MapOp) and op.function == function else []


def finite_size(value: SSAValue, build: Builder) -> SSAValue:
    """The absolute value, or 0 if that is not finite: one such element must not spoil a scale."""
    size = build.map("abs", value)
    return build.map("where", build.map("lt", size, math.inf), size, 0)


def _rewrite_block(block: Block, rule: Rule) -> None:
    for op in reversed(list(block.ops)):
        _erase_unused(op)
    seen: dict[Hashable, Op] = {}
    op = block.first_op
    while op is not None:
        assert isinstance(op, Op)
        previous, following = op.prev_op, op.next_op
        if isinstance(op, graph.KeyLoop):
            _rewrite_block(op.body, rule)
        value = rule(op, Builder(op))
        if value is None and isinstance(op, _PURE) and not op.regions:
            twin = seen.get(key := identity_key(op))
            if twin is not None and twin is not op and twin.parent is not None:
                value = twin.result
            else:
                seen[key] = op
        made = []
        while (last := (made[-1] if made else op).prev_op) is not previous:
            made.append(last)
        if value is not None:
            for result, new in zip(op.results, value if isinstance(value, list) else [value]):
                result.replace_all_uses_with(new)
            _erase_unused(op)
        for new in made:
            _erase_unused(new)
        kept = [new for new in made if new.parent is not None]
        op = kept[-1] if kept else following


def _erase_unused(first: Operation) -> None:
    pending = [first]
    while pending:
        op = pending.pop()
        if not any(map(_FIRST_USE, op.results)) and isinstance(op, _REMOVABLE) and op.parent:
            pending += [x.owner for x in op.operands if isinstance(x.owner, Operation)]
            erase(op)


def attention_like(
    op: graph.AttentionOp, operands: Any, types: Any, build: Builder, **changes: Any
) -> graph.AttentionOp:
    """Another attention with the same region."""
    region = op.regions[0].clone().detach_block(0)
    return build.add(graph.AttentionOp(operands, types, region, **op.literals | changes))
