"""The layouts in which tensor cores can load their operands."""

from itertools import permutations

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import users
from mlc.dialects.indexing import Shape
from mlc.dialects.op import Op
from mlc.dialects.types import DType, type_of
from mlc.transforms import layouts
from mlc.transforms.fusion.places import Place, Places
from mlc.transforms.rewriting import through_views

_LINE_BYTES = 128
_MOST_PERMUTED = 5


def strides_for_copy(op: Op, number: int, places: Places, sizes: core.Sizes) -> Shape | None:
    """For a matrix that a matmul or a loop over keys takes. `None` if it can stay where it is."""
    value = op.operands[number]
    shape, dtype, place = type_of(value).shape, type_of(value).dtype, places.window(value)
    is_image = isinstance(op, graph.MatmulOp) and op.patches and number == 0
    may_turn = isinstance(op, graph.MatmulOp) and not is_image
    by_columns = may_turn and _runs_down(value, places, sizes)
    if dtype is DType.f8:  # The tensor cores cannot transpose these.
        by_columns = number == 1
    outer, inner = (-1, -2) if by_columns else (-2, -1)
    unit = 16 // dtype.size
    if place is not None:
        fits = _suits_tma(place, shape, outer, inner, unit)
        if is_image:  # Windows cannot slide over a broadcast.
            fits = fits and all(step != 0 or n == 1 for n, step in zip(shape, place.strides))
        if may_turn and _needs_whole_lines(op, number, inner, sizes):
            unit = _LINE_BYTES // dtype.size
            fits = fits and place.strides[outer] % unit == 0
        if fits:
            return None
    padded = list(shape)
    padded[inner] = expr.round_up(shape[inner], unit)
    order = (*range(len(shape) - 2), len(shape) + outer, len(shape) + inner)
    return indexing.dense_strides(tuple(padded), order)


def strides_for_result(value: SSAValue, order: tuple[int, ...]) -> Shape:
    """A matrix takes the padded rows of a copy of it, so that one store serves both."""
    dense = indexing.dense_strides(type_of(value).shape, _order_for_matmuls(value, order))
    copies = (op.type.strides for op in users(value) if isinstance(op, graph.MaterializeOp))
    return next((x for x in copies if x[1:] == dense[1:] == (1,)), dense)


def _runs_down(matrix: SSAValue, places: Places, sizes: core.Sizes) -> bool:
    """Whether neighbours in memory are neighbours in a column, and not in a row."""
    source, index = through_views(matrix)
    address = places[source].address(index)
    *_, down, across = layouts.steps(address, len(type_of(matrix).shape), sizes)
    return down == 1 and across != 1


def _suits_tma(place: Place, shape: Shape, outer: int, inner: int, unit: int) -> bool:
    """Rows must be contiguous, and start at multiples of 16 bytes."""
    strides = [stride for size, stride in zip(shape, place.strides) if size != 1]
    others = [place.start, *(stride for stride in strides if stride != 1)]
    return (
        place.strides[inner] == 1
        and strides.count(1) <= 1
        and (place.strides[outer] != 0 or shape[outer] == 1)
        and all(value % unit == 0 for value in others)
    )


def _needs_whole_lines(op: Op, number: int, inner: int, sizes: core.Sizes) -> bool:
    """Whether it pays to start each row on a cache line. Rows that straddle two load slowly."""
    value, uses = op.operands[number], sizes.hint(op.type.shape[-1 - number])
    is_computed = isinstance(through_views(value)[0].owner, core.MapOp)
    return sizes.hint(type_of(value).shape[inner]) >= 512 and uses >= (512 if is_computed else 8192)


def _order_for_matmuls(value: SSAValue, order: tuple[int, ...]) -> tuple[int, ...]:
    """`order`, or another with the same fastest dimension if that spares a matmul a copy."""
    views = [op for op in users(value) if isinstance(op, graph.ViewOp)]
    operands = [v for v in views if any(isinstance(op, graph.MatmulOp) for op in users(v.result))]
    if not operands or len(order) > _MOST_PERMUTED:
        return order

    def needs_copy(view: graph.ViewOp, strides: Shape) -> bool:
        address = indexing.offset(through_views(view.result)[1], strides)
        return indexing.as_strides(address, view.type.shape) is None

    def copies(order: tuple[int, ...]) -> int:
        strides = indexing.dense_strides(type_of(value).shape, order)
        return sum(needs_copy(view, strides) for view in operands)

    others = ((*outer, order[-1]) for outer in permutations(order[:-1]))
    return min(others, key=copies) if copies(order) else order
