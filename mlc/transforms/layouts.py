"""How a value runs through memory."""

from itertools import islice

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.expr import Size
from mlc.dialects.literals import symbols_in
from mlc.dialects.types import type_of
from mlc.transforms.rewriting import through_views

_MOST_VISITED = 32


def steps(address: Size, rank: int, sizes: core.Sizes) -> list[int]:
    """How far the address moves for a step along each dimension."""
    names = indexing.dim_names(rank)
    origin = sizes.hints | dict.fromkeys(names, 0)
    start = expr.evaluate(address, origin)
    return [abs(expr.evaluate(address, origin | {name: 1}) - start) for name in names]


def likely_steps(value: SSAValue, sizes: core.Sizes) -> list[int]:
    """Before fusion has chosen layouts: those of the nearest whole tensor that the value is from.

    Fusion follows what a kernel reads, so a convolution's channels stay innermost through the maps
    and pools after it.
    """
    shape = type_of(value).shape
    whole = symbols_in(indexing.identity(shape))
    reached = [through_views(value)]
    for source, index in islice(reached, _MOST_VISITED):
        op = source.owner
        if isinstance(op, graph.PadOp):
            reads = [through_views(op.source, indexing.compose(op.index, index))]
        elif isinstance(op, core.MapOp | graph.RowOp | graph.ConcatOp):
            reads = [
                through_views(x, indexing.broadcast(index, type_of(x).shape)) for x in op.operands
            ]
        elif isinstance(op, core.GENERATED):
            continue
        else:
            return steps(indexing.offset(index, type_of(source).strides), len(shape), sizes)
        for read in reads:
            if read not in reached and whole <= symbols_in(read[1]):
                reached.append(read)
    return [sizes.hint(stride) for stride in indexing.dense_strides(shape)]
