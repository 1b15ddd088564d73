"""Tools for passes that rewrite the graph level."""

import math
from collections.abc import Callable, Hashable
from operator import attrgetter
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, BlockArgument, Operation, SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder, erase, identity_key
from mlc.dialects.indexing import Bound, Index, Shape
from mlc.dialects.literals import symbols_in
from mlc.dialects.op import Op
from mlc.dialects.types import type_of

Rule = Callable[[Op, Builder], SSAValue | list[SSAValue] | None]
"""Returns what replaces the op's results, or `None` to keep the op."""

_PURE = (
    *core.GENERATED,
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
_FIRST_USE = attrgetter("first_use")


def rewrite(module: ModuleOp, rule: Rule) -> None:
    """Applies `rule` to each op in order, and to the ops that it makes.

    Equal ops are merged and unused ones erased along the way, so that use counts stay true.
    """
    for function in core.functions(module):
        _rewrite_block(function.body, rule)


def clean_up(module: ModuleOp) -> None:
    """Merges equal ops, and erases unused ones."""
    rewrite(module, lambda op, build: None)


def through_views(value: SSAValue, index: Index | None = None) -> tuple[SSAValue, Index]:
    """The value that `value` is a view of, and where in it the element at `index` lies."""
    if index is None:
        index = indexing.identity(type_of(value).shape)
    while isinstance(view := value.owner, graph.ViewOp):
        value, index = view.source, indexing.compose(view.index, index)
    return value, index


def reshaped_from(value: SSAValue) -> SSAValue:
    """What `value` is a view of, if it has the same rows in the same order; else `value`."""
    source, index = through_views(value)
    old, new = type_of(source), type_of(value)
    has_same_rows = old.shape[-1:] == new.shape[-1:] and old.numel == new.numel
    return source if has_same_rows and indexing.keeps_order(index, old.shape, new.shape) else value


def operands_at(op: Op, index: Index) -> list[tuple[SSAValue, Index, tuple[Bound, ...]]]:
    """The elements that the op reads for the one at `index`, and when it reads each."""
    match op:
        case graph.ViewOp():
            return [(op.source, indexing.compose(op.index, index), ())]
        case graph.PadOp():
            inner = indexing.compose(op.index, index)
            bounds = list(map(Bound, inner, type_of(op.source).shape))
            return [(op.source, inner, indexing.unproved(bounds))]
        case graph.ConcatOp():
            parts, position = [], index[op.dim]
            for part in op.operands:
                size = type_of(part).shape[op.dim]
                inner = (*index[: op.dim], position, *index[op.dim + 1 :])
                parts.append((part, inner, indexing.unproved([Bound(position, size)])))
                position -= size
            return parts
        case graph.GatherOp() | graph.ScatterOp() | graph.AssignOp():
            operands = op.operands[1:]  # The first is addressed or written, and not simply read.
        case graph.KeyLoop():
            operands = op.extras
        case _:
            operands = op.operands
    return [(x, indexing.broadcast(index, type_of(x).shape), ()) for x in operands]


def looked_up(op: graph.IndexedOp, index: Index) -> tuple[Index, Shape]:
    """Where a gather or a scatter goes, and the size that each index operand must stay below."""
    sizes = dict(zip(map(str, op.index), type_of(op.source).shape))
    names = [f"i{number}" for number in range(len(sizes)) if f"i{number}" in sizes]
    lookups = {name: expr.index(name, sizes[name]) for name in names}
    position = tuple(expr.substitute(i, lookups) for i in indexing.compose(op.index, index))
    return position, tuple(sizes[name] for name in names)


def map_operands(value: SSAValue, function: str) -> list[SSAValue]:
    """What `value` is that function of, or nothing if it is not."""
    op = value.owner
    return list(op.operands) if isinstance(op, core.MapOp) and op.function == function else []


def without_repeats(value: SSAValue, build: Builder) -> SSAValue:
    """The value with size 1 along the dimensions where nothing varies."""
    shape = type_of(value).shape
    if not shape:
        return value
    source, index = through_views(value)
    match producer := source.owner:
        case core.ConstantOp():
            return build.constant(producer.value, producer.type.dtype)
        case core.IndexOp():
            used = expr.symbols(indexing.at(producer.value, index))
        case _:
            if isinstance(source, BlockArgument):  # It may have been broadcast by its strides.
                index = tuple(i for i, step in zip(index, type_of(source).strides) if step != 0)
            used = symbols_in(index)
    names = indexing.dim_names(len(shape))
    narrow = tuple(size if name in used else 1 for name, size in zip(names, shape))
    return build.view(value, indexing.identity(narrow), narrow)


def finite_size(value: SSAValue, build: Builder) -> SSAValue:
    """The absolute value, or 0 if that is not finite: one such element must not spoil a scale."""
    size = build.map("abs", value)
    return build.map("where", build.map("lt", size, math.inf), size, 0)


def attention_like(
    op: graph.AttentionOp, operands: Any, types: Any, build: Builder, **changes: Any
) -> graph.AttentionOp:
    """Another attention with the same region."""
    region = op.regions[0].clone().detach_block(0)
    return build.add(graph.AttentionOp(operands, types, region, **op.literals | changes))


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
        made = _between(previous, op)
        if value is not None:
            for result, new in zip(op.results, value if isinstance(value, list) else [value]):
                result.replace_all_uses_with(new)
            _erase_unused(op)
        for new in reversed(made):
            _erase_unused(new)
        kept = [new for new in made if new.parent is not None]
        op = kept[0] if kept else following


def _between(first: Operation | None, last: Operation) -> list[Operation]:
    """The ops after `first`, or from the start of the block, that come before `last`."""
    found, op = [], last.prev_op
    while op is not None and op is not first:
        found.append(op)
        op = op.prev_op
    return found[::-1]


def _erase_unused(first: Operation) -> None:
    pending = [first]
    while pending:
        op = pending.pop()
        if not any(map(_FIRST_USE, op.results)) and isinstance(op, _REMOVABLE) and op.parent:
            pending += [x.owner for x in op.operands if isinstance(x.owner, Operation)]
            erase(op)
