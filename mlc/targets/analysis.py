"""Facts about a kernel's indices and addresses that every target needs."""

from collections.abc import Mapping
from enum import Enum

from mlc.dialects import core, expr, graph, indexing, kernel
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.literals import expressions
from mlc.dialects.op import Op
from mlc.dialects.types import type_of

_MARGIN = 1 << 20
"""More than a tile can reach past the end of its domain."""


class Pattern(Enum):
    """How an address moves across an aligned run of consecutive indices."""

    UNIFORM = 0
    CONTIGUOUS = 1
    SCATTERED = 2
    UNALIGNED = 3
    """Contiguous, but not from a multiple of the run's length."""


def _across_run(value: Size, axis: str, width: int) -> Size:
    return expr.substitute(value, {axis: width * expr.symbol("run") + expr.index("lane", width)})


def pattern(address: Size, axis: str, width: int) -> Pattern:
    """A contiguous run also starts at a multiple of `width`."""
    address = _across_run(address, axis, width)
    if "lane" not in expr.symbols(address):
        return Pattern.UNIFORM
    start = address - expr.index("lane", width)
    if "lane" in expr.symbols(start):
        return Pattern.SCATTERED
    return Pattern.CONTIGUOUS if start % width == 0 else Pattern.UNALIGNED


def is_gathering(address: Size, sizes: core.Sizes) -> bool:
    """Whether neighbours along `n` soon lie far apart, so that a warp's access is not coalesced."""
    origin = dict.fromkeys(expr.symbols(address), 0) | sizes.hints
    places = [expr.evaluate(address, origin | {"n": n}) for n in range(32)]
    return pattern(address, "n", 8) is Pattern.SCATTERED and max(places) - min(places) > 128


def is_uniform(bound: Bound, axis: str, width: int) -> bool:
    """Whether the bound holds for all of an aligned run or for none of it."""
    value = _across_run(bound.value, axis, width)
    if "lane" not in expr.symbols(value):
        return True
    return bound.extent % width == 0 and "lane" not in expr.symbols(value // width)


def fits_32_bits(definition: kernel.Kernel, sizes: core.Sizes) -> bool:
    """Whether every index, address and step towards one provably stays below 2**31."""
    extents = definition.extents
    if isinstance(anchor := definition.anchor, graph.KeyLoop):
        extents["k"] = anchor.keys
    values = [expr.product(definition.extents.values()), *extents.values()]
    values += [type_of(buffer).shape[0] for buffer in definition.body.args]
    for op in definition.body.walk():
        assert isinstance(op, Op)
        checks = op.checks if isinstance(op, kernel.Access) else ()
        ranges = extents | {f"i{number}": size for number, size in enumerate(checks)}
        indices = {name: expr.index(name, extent) for name, extent in ranges.items()}
        if isinstance(op, core.IndexOp) and isinstance(op.value, int):
            values.append(op.value)
        for found in expressions(tuple(op.literals.values())):
            for part in _parts(found):
                low, high = expr.limits(expr.substitute(part, indices))
                is_open = not indices.keys().isdisjoint(expr.symbols(low) | expr.symbols(high))
                values += [_magnitude(part, ranges)] if is_open else [-low, high]
    return all(sizes.at_most(v, 2**31 - _MARGIN) and sizes.at_most(-v, 2**31) for v in values)


def _magnitude(value: Size, extents: dict[str, Size]) -> Size:
    """A coarse limit of `abs(value)`, for products whose factors may be negative."""

    def of(atom: expr.Atom) -> Size:
        if atom.kind == "symbol":
            return extents.get(atom.left, expr.symbol(atom.left))
        left, right = _magnitude(atom.left, extents), _magnitude(atom.right, extents)
        if atom.kind == "floordiv":
            return left // atom.right + 1
        return right if atom.kind == "mod" else left + right

    if isinstance(value, int):
        return abs(value)
    return sum(abs(scale) * expr.product(map(of, atoms)) for atoms, scale in value.terms)


def _parts(value: Size) -> list[expr.Expr]:
    operands = (x for atom in expr.atoms(value) for x in (atom.left, atom.right))
    return [x for x in (value, *operands) if isinstance(x, expr.Expr)]


def grid_indices(position: str, extents: Mapping[str, Size]) -> dict[str, Size]:
    """The indices of the grid point number `position`."""
    whole = expr.index(position, expr.product(extents.values()))
    return dict(zip(extents, indexing.unflatten(whole, tuple(extents.values()))))
