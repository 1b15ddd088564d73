"""How sizes, lists and strings are written in the C++ host program, and how its lines break."""

import re
import textwrap
from collections.abc import Iterable

from mlc.dialects import expr
from mlc.dialects.expr import Expr, Size

_WIDTH = 100
_UNBROKEN = r'"[^"]*"|\{[^{}]{,60}\}|\([^(){}"]{,40}\)'
"""A string, a short list or short arguments."""
_PARENTHESISED_CALL = r"\*\((\w+\([^()]*\))\)"
"""As in `2*(max(a, b))`."""


def size(value: Size) -> str:
    """With the functions of `program.h`. `expr` holds a minimum as `a + b - max(a, b)`."""
    for atom in expr.atoms(value):
        if atom.kind == "max" and value == expr.minimum(atom.left, atom.right):
            return f"min({size(atom.left)}, {size(atom.right)})"
    text = expr.render(value, lambda kind, a, b: f"{kind}({size(a)}, {size(b)})")
    return re.sub(_PARENTHESISED_CALL, r"*\1", text)


def listed(items: Iterable[object]) -> str:
    """Source text, sizes and sequences of these, with commas between them."""

    def spell(item: object) -> str:
        if isinstance(item, list | tuple):
            return braced(item)
        return size(item) if isinstance(item, Expr) else str(item)

    return ", ".join(map(spell, items))


def braced(items: Iterable[object]) -> str:
    return "{" + listed(items) + "}"


def string(text: str) -> str:
    def spell(byte: int) -> str:
        is_plain = 32 <= byte < 127 and byte not in b'"\\?'
        return chr(byte) if is_plain else f"\\{byte:03o}"

    return '"' + "".join(map(spell, text.encode())) + '"'


def wrapped(statements: Iterable[str], depth: int) -> list[str]:
    """Lines break at spaces, but not within a string or a short list."""
    indent, lines = "  " * depth, []
    wrapper = textwrap.TextWrapper(
        _WIDTH, indent, indent + "    ", break_long_words=False, break_on_hyphens=False
    )
    for statement in statements:
        glued = re.sub(_UNBROKEN, lambda found: found[0].replace(" ", "\0"), statement)
        lines += [line.replace("\0", " ") for line in wrapper.wrap(glued)]
    return lines
