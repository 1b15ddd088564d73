"""Rules that compose views, and move them ahead of the work that they discard or repeat."""

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.indexing import identity
from mlc.dialects.types import type_of
from mlc.transforms.rewriting import attention_like, through_views


def compose(op: graph.ViewOp, build: Builder) -> SSAValue | None:
    shape = op.type.shape
    source, index = through_views(op.result)
    match producer := source.owner:
        case core.ConstantOp():
            return build.constant(producer.value, op.type.dtype, shape)
        case core.IndexOp():
            return build.index(indexing.at(producer.value, index), shape)
    is_identity = shape == type_of(source).shape and index == identity(shape)
    return build.view(source, index, shape) if is_identity or source is not op.source else None


def slice_early(op: graph.ViewOp, build: Builder) -> SSAValue | None:
    """Reduces only the rows that are used, so that their users can join the kernel."""
    shape, producer = op.type.shape, op.source.owner
    unused = type_of(op.source).numel - op.type.numel
    if not (unused != 0 and expr.non_negative(unused) and _is_own_reduction(op.source)):
        return None
    index = indexing.compose(op.index, identity(shape))
    if isinstance(producer, core.MapOp):
        operands = [
            build.view(x, indexing.broadcast(index, type_of(x).shape), shape)
            for x in producer.operands
        ]
        return build.like(producer, operands, op.type)
    assert isinstance(producer, graph.ReduceOp)
    (terms,), dims = producer.operands, producer.dims
    whole = (*shape, *(type_of(terms).shape[dim] for dim in dims))
    columns = dict(zip(dims, identity(whole)[len(shape) :]))
    terms = build.view(terms, tuple(columns.get(dim, i) for dim, i in enumerate(index)), whole)
    totals = build.reduce(producer.kind, terms, range(len(shape), len(whole)), op.type.dtype)
    return build.reshape(totals, shape)


def _is_own_reduction(value: SSAValue, depth: int = 4) -> bool:
    """Whether it is a reduction, or a few maps and views of one, that nothing else uses."""
    op = value.owner
    if not (depth and value.has_one_use()):
        return False
    if isinstance(op, core.MapOp | graph.ViewOp):
        whole = (x for x in op.operands if type_of(x).numel == op.type.numel)
        return any(_is_own_reduction(x, depth - 1) for x in whole)
    return isinstance(op, graph.ReduceOp)


def share_heads(op: graph.AttentionOp, build: Builder) -> list[SSAValue] | None:
    """Keys and values that repeat each head, as `repeat_kv` makes them, need no copy."""
    q, k, v, *extras = op.operands
    heads = type_of(k).shape[-3]
    if not isinstance(heads, int):
        return None

    def is_repeated(x: SSAValue, group: int) -> bool:
        *batch, head, row, column = identity(type_of(x).shape)
        return through_views(x) == through_views(x, (*batch, head // group * group, row, column))

    def once(x: SSAValue, group: int) -> SSAValue:
        *outer, _, keys, width = type_of(x).shape
        *batch, head, row, column = identity(shape := (*outer, heads // group, keys, width))
        return build.view(x, (*batch, head * group, row, column), shape)

    for group in range(heads, 1, -1):
        if heads % group == 0 and is_repeated(k, group) and is_repeated(v, group):
            operands = [q, once(k, group), once(v, group), *extras]
            return list(attention_like(op, operands, op.result_types, build).results)
    return None
