"""Parses with xDSL's dialects, and with one op of our own for all of linalg's loop nests.

xDSL has few of the named ones, and its `linalg.generic` does not read several results.
"""

import re
from collections.abc import Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, Self

from xdsl.context import Context
from xdsl.dialects import affine, arith, builtin, cf, func, linalg, math, tensor
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.utils.mlir_lexer import MLIRTokenKind

from mlc.dialects.text import MOST_CHARACTERS, PlacingParser
from mlc.dialects.upstream.scalars import FUNCTIONS, PREDICATES

_ALIASES = {
    "module": "builtin.module",
    "call": "func.call",
    "return": "func.return",
    **{f"util.{name}": f"func.{name}" for name in ("func", "call", "return")},
}
_UNNAMED = ("linalg.index", "linalg.yield")
_RESOURCE = re.compile(r'(?<![\w.$-])([\w.$-]++)"?\s*+:\s*+"0x[0-9A-Fa-f]{8}([0-9A-Fa-f]*+)"')
"""A name and its bytes, after four that give their alignment."""


class NamedOp(Operation):
    """`name settings ins(...) outs(...) settings -> types`. It gives a result for each output."""

    traits = traits_def()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def operands(keyword: str) -> list[SSAValue]:
            if not parser.parse_optional_keyword(keyword):
                return []
            with parser.in_parens():
                found = parser.parse_comma_separated_list(none, parser.parse_unresolved_operand)
                parser.parse_punctuation(":")
                types = parser.parse_comma_separated_list(none, parser.parse_type)
                return list(parser.resolve_operands(found, types, parser.pos))

        def read_settings() -> None:
            settings.update(parser.parse_optional_attr_dict())
            while word := parser.parse_optional_keyword_in(words):
                parser.parse_optional_punctuation("=")
                with parser.in_parens() if word == "dimension" else nullcontext():
                    settings[word] = parser.parse_attribute()
                settings.update(parser.parse_optional_attr_dict())

        none, parens, settings = parser.Delimiter.NONE, parser.Delimiter.PAREN, dict[str, Any]()
        words = ("indexing_maps", "permutation", "dimensions", "dimension", "kind")
        if parser.parse_optional_punctuation("<"):  # The newer form of `kind = #...<name>`.
            settings["kind"] = builtin.StringAttr(f"<{parser.parse_identifier()}>")
            parser.parse_punctuation(">")
        read_settings()
        inputs, outputs = operands("ins"), operands("outs")
        regions = []
        if cls.name == "linalg.generic":
            if parser.parse_optional_keyword("attrs"):
                parser.parse_punctuation("=")
                parser.parse_optional_attr_dict()
            regions.append(parser.parse_region())
        read_settings()
        if arguments := parser.parse_optional_comma_separated_list(parens, parser.parse_argument):
            regions.append(parser.parse_region(arguments))
        has_types = parser.parse_optional_punctuation("->")
        if has_types and not parser.parse_optional_comma_separated_list(parens, parser.parse_type):
            parser.parse_comma_separated_list(none, parser.parse_type)
        types = [output.type for output in outputs]
        return cls(
            operands=inputs + outputs, result_types=types, attributes=settings, regions=regions
        )


class ScalarOp(Operation):
    """`name %a, %b flag<...> : type to type`. xDSL lacks some, and has others only on scalars."""

    traits = traits_def()

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        none, settings = parser.Delimiter.NONE, {}
        if predicates := PREDICATES.get(cls.name):
            number = predicates.index(parser.parse_keyword_in(predicates))
            settings["predicate"] = builtin.IntegerAttr(number, 64)
            parser.parse_punctuation(",")
        found = parser.parse_comma_separated_list(none, parser.parse_unresolved_operand)
        while parser.parse_optional_keyword_in(("fastmath", "overflow")):
            parser.parse_comma_separated_list(parser.Delimiter.ANGLE, parser.parse_identifier)
        parser.parse_punctuation(":")
        kind = parser.parse_type()
        operands = parser.resolve_operands(found, [kind] * len(found), parser.pos)
        result = parser.parse_type() if parser.parse_optional_keyword("to") else kind
        if predicates:
            is_tensor = isinstance(kind, builtin.TensorType)
            result = builtin.TensorType(builtin.i1, kind.shape) if is_tensor else builtin.i1
        return cls(operands=operands, result_types=[result], attributes=settings)


@cache
def _defined(name: str, syntax: type[Operation]) -> type[Operation]:
    return type(name, (syntax,), {"name": name})


class UpstreamParser(PlacingParser):
    def __init__(self, text: str, name: str, supported: Callable[[str], bool]) -> None:
        context = Context(allow_unregistered=True)
        dialects = (arith.Arith, math.Math, tensor.Tensor, linalg.Linalg, func.Func)
        for dialect in (builtin.Builtin, *dialects, affine.Affine, cf.Cf):
            context.load_dialect(dialect)
        code, *metadata = re.split(r"(?m)^[ \t]*+\{-#", text, maxsplit=1)
        super().__init__(context, code, name)
        self.resources: dict[str, str] = dict(_RESOURCE.findall("".join(metadata)))
        self.supported = supported

    def _get_op_by_name(self, name: str) -> type[Operation]:
        full = _ALIASES.get(name, name)
        if not self.supported(full):
            self.raise_at_name(f"mlc does not support the op {name}", name)
        if full.startswith(("linalg.", "tm_tensor.")) and full not in _UNNAMED:
            return _defined(full, NamedOp)
        is_scalar = full in PREDICATES or (full in FUNCTIONS and full != "arith.select")
        return _defined(full, ScalarOp) if is_scalar else self.ctx.get_op(full)

    def _parse_dialect_resource_handle(self, dialect_name: str, interface: Any) -> str:
        """xDSL would keep the data for as long as the process lives."""
        return self.parse_optional_str_literal() or self.parse_identifier()

    def _parse_dense_literal_type(self) -> Any:
        """xDSL writes out every element, even of a splat."""
        kind = super()._parse_dense_literal_type()
        if kind.element_count() > MOST_CHARACTERS // 4:
            raise ValueError(
                f"a constant can have {MOST_CHARACTERS // 4} elements; use linalg.fill"
            )
        return kind

    def parse_optional_location(self) -> builtin.LocationAttr | None:
        """Skips it: MLIR defines most after their use, and messages point into this file."""
        if not self.parse_optional_keyword("loc"):
            return None
        self.parse_punctuation("(")
        depth = 1
        while depth and self._current_token.kind is not MLIRTokenKind.EOF:
            depth += {"(": 1, ")": -1}.get(self._consume_token().text, 0)
        return builtin.UnknownLoc()
