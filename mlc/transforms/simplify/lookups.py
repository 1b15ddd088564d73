"""Rules that make gathers and scatters touch only the elements that they are about."""

from collections.abc import Iterator
from itertools import islice, permutations

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder, users
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.literals import symbols_in
from mlc.dialects.types import tensor, type_of
from mlc.transforms.rewriting import looked_up, map_operands, through_views

_FEWEST_SKIPPED = 4
_MOST_STEPS = 8


def _keeps_lookups(value: SSAValue, index: Index, checks: Shape) -> bool:
    """Whether each lookup still has a dimension to itself, with the same range."""
    for number, check in enumerate(checks):
        name, dims = f"i{number}", zip(index, type_of(value).shape)
        if [(str(i), size) for i, size in dims if name in expr.symbols(i)] != [(name, check)]:
            return False
    return True


def _is_looked_up(index: Index) -> bool:
    return any(name.startswith("i") for name in symbols_in(index))


def _earlier_sources(value: SSAValue, index: Index, checks: Shape) -> Iterator[SSAValue]:
    """What a gather could read instead, if the maps in between were applied after it."""
    while True:
        value, index = through_views(value, index)
        is_stored = any(isinstance(user, graph.MaterializeOp) for user in users(value))
        if is_stored or not isinstance(value.owner, core.MapOp):
            return
        reads = {x: indexing.broadcast(index, type_of(x).shape) for x in value.owner.operands}
        varying = [read for read in reads.items() if _is_looked_up(read[1])]
        if len(varying) != 1 or not _keeps_lookups(*varying[0], checks):
            return
        value, index = varying[0]
        yield value


def gather_early(op: graph.GatherOp, build: Builder) -> SSAValue | None:
    """Takes a few elements before a map and not after it, as a loss does with a log-softmax.

    A widening cast always comes after, because its result would have to be stored.
    """
    shape, size = op.type.shape, op.type.dtype.size
    is_few = expr.non_negative(type_of(op.source).numel - _FEWEST_SKIPPED * op.type.numel)
    cast = map_operands(through_views(op.source)[0], "cast")
    if not (is_few or (cast and type_of(cast[0]).dtype.size < size)):
        return None
    index, checks = looked_up(op, indexing.identity(shape))
    sources = list(islice(_earlier_sources(op.source, index, checks), _MOST_STEPS))
    if not any(type_of(source).dtype.size <= size for source in sources):
        return None
    source, index = through_views(op.source, index)
    assert isinstance(source.owner, core.MapOp)

    def taken(x: SSAValue) -> SSAValue:
        inner = indexing.broadcast(index, type_of(x).shape)
        if x is not sources[0]:
            return build.view(x, inner, shape)
        result = tensor(type_of(x).dtype, shape)
        return build.add(graph.GatherOp([x, *op.operands[1:]], result, index=inner)).result

    operands = list(map(taken, source.owner.operands))
    return build.like(source.owner, operands, op.type)


def scatter_directly(op: graph.ScatterOp | graph.ViewOp, build: Builder) -> SSAValue | None:
    """Writing into a view, and the view back into its base, is one write into the base."""
    is_scatter = isinstance(op, graph.ScatterOp)
    part = op.operands[1] if is_scatter else op.result
    (written, where), shape = through_views(part), type_of(part).shape
    inner = written.owner
    if not isinstance(inner, graph.ScatterOp) or inner.type.numel != expr.product(shape):
        return None
    base, origin = through_views(inner.source, where)
    place = indexing.identity(shape)
    if is_scatter:
        if op.combine or op.operands[2:] or base is not op.source:
            return None
        place = indexing.compose(op.index, place)
    index, checks = looked_up(inner, indexing.identity(type_of(inner.operands[1]).shape))
    index = through_views(inner.source, index)[1]
    is_undone = origin == place and type_of(base).shape == op.type.shape
    if not is_undone or not _keeps_lookups(base, index, checks):
        return None
    operands = [base, *inner.operands[1:]]
    return build.add(graph.ScatterOp(operands, op.type, index=index, combine=inner.combine)).result


def scatter_late(op: core.MapOp, build: Builder) -> SSAValue | None:
    """Adds scattered terms last, so that a tied embedding's gradient needs no second tensor."""
    if op.function != "add":
        return None
    for sums, other in permutations(op.operands):
        if not isinstance(scatter := sums.owner, graph.ScatterOp) or scatter.combine != "sum":
            continue
        is_alike = sums.type == op.type and type_of(other).dtype.widened is op.type.dtype
        if is_alike and sums.has_one_use():
            operands = [build.map("add", scatter.source, other), *scatter.operands[1:]]
            return build.like(scatter, operands, op.type)
    return None
