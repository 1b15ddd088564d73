"""The values that ops hold as properties, and their text.

A literal is `none`, a boolean, a number, a string, a size expression, a bound (`n < 768`), a list
of literals or a record (`{stages = 4}`).
"""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from immutabledict import immutabledict
from xdsl.ir import Data
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer

from mlc.dialects import expr
from mlc.dialects.expr import Expr, Size
from mlc.dialects.indexing import Bound, Shape

type Record = Mapping[str, Any]

_WORDS = {"none": None, "true": True, "false": False, "inf": math.inf, "nan": math.nan}


@irdl_attr_definition
class LiteralAttr(Data[object]):
    name = "mlc.literal"

    @cached_property
    def text(self) -> str:
        return repr(self.data)

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> object:
        with parser.in_angle_brackets():
            return parse_literal(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{format_literal(self.data)}>")


def freeze(value: Any) -> Any:
    """`value` as the parser would return it: hashable, with plain expressions."""
    if isinstance(value, Expr):
        return expr.plain(value)
    if isinstance(value, Bound):
        return Bound(*map(freeze, value))
    if isinstance(value, list | tuple):
        return tuple(map(freeze, value))
    if isinstance(value, dict | immutabledict):
        return immutabledict({key: freeze(item) for key, item in value.items()})
    return value


def expressions(value: object) -> Iterator[Expr]:
    """Every expression inside a literal."""
    if isinstance(value, Expr):
        yield value
    elif isinstance(value, tuple | immutabledict):
        for item in value if isinstance(value, tuple) else value.values():
            yield from expressions(item)


def symbols_in(value: object) -> set[str]:
    """The names of the sizes and indices inside a literal."""
    return {name for found in expressions(value) for name in found.names}


def substituted(value: Any, values: Mapping[str, Size]) -> Any:
    """The literal with symbols replaced in every expression."""
    if isinstance(value, tuple):
        items = (substituted(item, values) for item in value)
        return Bound(*items) if isinstance(value, Bound) else tuple(items)
    return expr.substitute(value, values) if isinstance(value, Expr) else value


def format_literal(value: object) -> str:
    match value:
        case None | bool():
            return str(value).lower()
        case float() if math.isfinite(value):
            digits, e, exponent = repr(value).partition("e")
            return (digits if "." in digits else digits + ".0") + e + exponent
        case str():
            return '"' + "".join(map(_escape, value)) + '"'
        case Bound():
            return f"{value.value} < {value.extent}"
        case tuple():
            return "[" + ", ".join(map(format_literal, value)) + "]"
        case immutabledict():
            return "{" + ", ".join(f"{k} = {format_literal(v)}" for k, v in value.items()) + "}"
    return str(value)


def _escape(character: str) -> str:
    if character.isprintable():
        return json.dumps(character, ensure_ascii=False)[1:-1]
    return "".join(f"\\{byte:02X}" for byte in character.encode())


def parse_literal(parser: AttrParser) -> Any:
    if (text := parser.parse_optional_str_literal()) is not None:
        return text
    if (escaped := parser.parse_optional_bytes_literal()) is not None:
        return escaped.decode(errors="replace")
    items = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_literal(parser)
    )
    if items is not None:
        return tuple(items)
    entries = parser.parse_optional_comma_separated_list(
        parser.Delimiter.BRACES, lambda: _parse_entry(parser)
    )
    if entries is not None:
        return immutabledict(entries)
    negative = parser.parse_optional_punctuation("-") is not None
    if word := parser.parse_optional_keyword_in(["inf"] if negative else _WORDS):
        return -math.inf if negative else _WORDS[word]
    if (number := parser.parse_optional_float(allow_negative=False)) is not None:
        return -number if negative else number
    size = _parse_sum(parser, negative)
    return Bound(size, parse_size(parser)) if parser.parse_optional_punctuation("<") else size


def parse_size(parser: AttrParser) -> Size:
    return _parse_sum(parser, parser.parse_optional_punctuation("-") is not None)


def parse_sizes(parser: AttrParser) -> Shape | None:
    sizes = parser.parse_optional_comma_separated_list(
        parser.Delimiter.SQUARE, lambda: parse_size(parser)
    )
    return None if sizes is None else tuple(sizes)


def _parse_entry(parser: AttrParser) -> tuple[str, Any]:
    key = parser.parse_identifier()
    parser.parse_punctuation("=")
    return key, parse_literal(parser)


def _parse_sum(parser: AttrParser, negative: bool) -> Size:
    total: Size = 0
    while True:
        term = _parse_product(parser)
        total += -term if negative else term
        negative = parser.parse_optional_punctuation("-") is not None
        if not negative and not parser.parse_optional_punctuation("+"):
            return total


def _parse_product(parser: AttrParser) -> Size:
    value = _parse_factor(parser)
    while True:
        if parser.parse_optional_punctuation("*"):
            value *= _parse_factor(parser)
        elif operator := parser.parse_optional_keyword_in(("floordiv", "mod")):
            start = parser.pos
            divisor = _parse_factor(parser)
            if expr.non_negative(-divisor):
                parser.raise_error("a divisor must be positive", start)
            value = value // divisor if operator == "floordiv" else value % divisor
        else:
            return value


def _parse_factor(parser: AttrParser) -> Size:
    number = parser.parse_optional_integer(allow_boolean=False, allow_negative=False)
    if number is not None:
        return number
    if parser.parse_optional_punctuation("("):
        value = parse_size(parser)
        parser.parse_punctuation(")")
        return value
    start = parser.pos
    name = parser.parse_optional_identifier()
    if name is None or not name.isidentifier():
        parser.raise_error("expected a number, a name or '('", start)
    if name != "max":
        return expr.symbol(name)
    with parser.in_parens():
        first = parse_size(parser)
        parser.parse_punctuation(",")
        return expr.maximum(first, parse_size(parser))
