"""Index maps: tuples of expressions that say which element of a tensor is meant."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

from mlc.dialects import expr
from mlc.dialects.expr import Size

type Shape = tuple[Size, ...]
type Index = tuple[Size, ...]


class Bound(NamedTuple):
    """The condition `0 <= value < extent`, written `value < extent`."""

    value: Size
    extent: Size


def dim_names(rank: int) -> list[str]:
    return [f"d{dim}" for dim in range(rank)]


@lru_cache(maxsize=4096)
def identity(shape: Shape) -> Index:
    """The index `d0, d1, ...` that runs over all of `shape`."""
    return tuple(map(expr.index, dim_names(len(shape)), shape))


def at(value: Size, index: Index) -> Size:
    """An expression in `d0, d1, ...`, taken at `index`."""
    return expr.substitute(value, dict(zip(dim_names(len(index)), index)))


@lru_cache(maxsize=1 << 14)
def compose(outer: Index, index: Index) -> Index:
    return tuple(at(value, index) for value in outer)


def broadcast(index: Index, shape: Shape) -> Index:
    """Where an operand of `shape` is read for the result's element at `index`."""
    return tuple(0 if size == 1 else i for i, size in zip(index[len(index) - len(shape) :], shape))


def broadcast_shapes(shapes: Iterable[Shape]) -> Shape | None:
    return _broadcast_shapes(*shapes)


@lru_cache(maxsize=4096)
def _broadcast_shapes(*shapes: Shape) -> Shape | None:
    result: Shape = ()
    for shape in shapes:
        rank = max(len(result), len(shape))
        first, second = ((1,) * (rank - len(sizes)) + sizes for sizes in (result, shape))
        pairs = list(zip(first, second))
        if any(a != b and 1 not in (a, b) for a, b in pairs):
            return None
        result = tuple(b if a == 1 else a for a, b in pairs)
    return result


@lru_cache(maxsize=4096)
def dense_strides(shape: Shape, order: tuple[int, ...] | None = None) -> Shape:
    """The strides of a tensor without gaps. `order` lists its dimensions, outermost first."""
    strides: list[Size] = [1] * len(shape)
    step: Size = 1
    for dim in reversed(order or range(len(shape))):
        strides[dim] = step
        step = step * (shape[dim] or 1)
    return tuple(strides)


@lru_cache(maxsize=1 << 14)
def offset(index: Index, strides: Shape) -> Size:
    return sum((i * stride for i, stride in zip(index, strides)), start=0)


def flatten(index: Index, shape: Shape) -> Size:
    return offset(index, dense_strides(shape))


def unflatten(position: Size, shape: Shape, order: tuple[int, ...] | None = None) -> Index:
    """The index of the element at `position` when `shape` is laid out densely in `order`."""
    strides = dense_strides(shape, order)
    return tuple(position // stride % (size or 1) for stride, size in zip(strides, shape))


@lru_cache(maxsize=4096)
def reshape(source: Shape, result: Shape) -> Index:
    return unflatten(flatten(identity(result), result), source)


def keeps_order(index: Index, source: Shape, result: Shape) -> bool:
    """Whether a view with this index goes through the source's elements as a reshape does."""
    return flatten(index, source) == flatten(identity(result), result)


@lru_cache(maxsize=1 << 14)
def as_strides(address: Size, shape: Shape) -> tuple[Shape, Size] | None:
    """The strides and the start of an address that is linear in `d0, d1, ...`."""
    names = dim_names(len(shape))
    parts = expr.split_linear(address, names)
    if parts is None or any(atom.kind != "symbol" for atom in parts[0]):
        return None
    weights = {atom.text: weight for atom, weight in parts[0].items()}
    if not all(map(expr.non_negative, weights.values())):
        return None
    return tuple(weights.get(name, 0) for name in names), parts[1]


@lru_cache(maxsize=4096)
def invert(shuffle: Size, name: str, extent: Size) -> Size | None:
    """The inverse of a map that permutes `0 <= name < extent` by moving its digits."""
    position = expr.index(name, extent)
    parts = expr.split_linear(shuffle, [name])
    if parts is None:
        return None
    inverse: Size = 0
    for digit, weight in parts[0].items():
        if not expr.non_negative(weight):
            return None
        whole = expr.as_atom(digit.left) if digit.kind == "mod" else digit
        place = whole.right if whole and whole.kind == "floordiv" else 1
        base = digit.right if digit.kind == "mod" else extent // place
        inverse += position // weight % base * place
    undone = expr.substitute(shuffle, {name: inverse}) == position
    return inverse if undone and expr.within(inverse, extent) else None


def unproved(bounds: Sequence[Bound]) -> tuple[Bound, ...]:
    """The bounds that need a test at run time."""
    return tuple(dict.fromkeys(bound for bound in bounds if not expr.within(*bound)))
