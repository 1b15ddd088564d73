"""How a function's symbolic sizes follow from its arguments."""

from typing import NamedTuple

from mlc.dialects import expr
from mlc.dialects.core import FuncOp
from mlc.dialects.expr import Size
from mlc.dialects.types import SizeType, type_of
from mlc.errors import UnsupportedError


class SizeSource(NamedTuple):
    """`symbol` is `formula`, where `given` is an argument or one of its sizes or strides."""

    symbol: str
    argument: int
    part: str
    """`"value"`, `"size"` or `"stride"`."""
    dim: int
    formula: Size


def size_sources(function: FuncOp) -> list[SizeSource]:
    """A source for each symbol in the signature. A formula may use the symbols before it."""
    sizes: list[tuple[int, str, int, Size]] = []
    strides: list[tuple[int, str, int, Size]] = []
    for number, argument in enumerate(function.body.args):
        if isinstance(argument.type, SizeType):
            sizes.append((number, "value", 0, argument.type.data))
        else:
            tensor = type_of(argument)
            sizes += [(number, "size", dim, size) for dim, size in enumerate(tensor.shape)]
            strides += [(number, "stride", dim, step) for dim, step in enumerate(tensor.strides)]
    places = [place for place in sizes + strides if expr.symbols(place[-1])]
    wanted = {name for *_, size in places for name in expr.symbols(size)}
    found: dict[str, SizeSource] = {}
    for _ in wanted:  # A symbol that one round finds may let the next find another.
        for number, part, dim, size in places:
            unknown = expr.symbols(size) - found.keys()
            if len(unknown) == 1 and (formula := _solved(size, *unknown)) is not None:
                (name,) = unknown
                found[name] = SizeSource(name, number, part, dim, formula)
    if missing := sorted(wanted - found.keys()):
        raise UnsupportedError(f"the size {missing[0]} cannot be worked out from the arguments")
    return list(found.values())


def _solved(size: Size, name: str) -> Size | None:
    """Solves `given = size` for the symbol, if `size` is a multiple of it plus a rest."""
    weights, rest = expr.split_linear(size, [name]) or ({}, 0)
    match list(weights.items()):
        case [(atom, int(scale))] if atom.kind == "symbol":
            difference = expr.symbol("given") - rest
            return (difference if scale > 0 else -difference) // abs(scale)
    return None
