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
    places: list[tuple[int, str, int, Size]] = []
    for number, argument in enumerate(function.body.args):
        if isinstance(argument.type, SizeType):
            places.append((number, "value", 0, argument.type.data))
        else:
            tensor = type_of(argument)
            places += [(number, "size", dim, size) for dim, size in enumerate(tensor.shape)]
            places += [(number, "stride", dim, size) for dim, size in enumerate(tensor.strides)]
    places = sorted((p for p in places if expr.symbols(p[3])), key=lambda p: p[1] == "stride")
    wanted = {name for place in places for name in expr.symbols(place[3])}
    found: dict[str, SizeSource] = {}
    for _ in wanted:
        for number, part, dim, size in places:
            unknown = expr.symbols(size) - found.keys()
            parts = expr.split_linear(size, unknown) if len(unknown) == 1 else None
            if parts and len(parts[0]) == 1:
                ((atom, scale),), rest = parts[0].items(), parts[1]
                if atom.kind == "symbol" and isinstance(scale, int):
                    formula = (expr.symbol("given") - rest) * (scale // abs(scale)) // abs(scale)
                    found[atom.text] = SizeSource(atom.text, number, part, dim, formula)
    if missing := sorted(wanted - found.keys()):
        raise UnsupportedError(f"the size {missing[0]} cannot be worked out from the arguments")
    return list(found.values())
