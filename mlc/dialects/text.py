"""Modules to and from `.mlir` text."""

import re
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from io import StringIO
from pathlib import Path
from typing import NoReturn

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Operation
from xdsl.parser import Parser, ParserState
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError
from xdsl.utils.lexer import Input, Span
from xdsl.utils.mlir_lexer import MLIRLexer, MLIRTokenKind

from mlc import plugins
from mlc.dialects.core import MLC
from mlc.dialects.fused import FUSED
from mlc.dialects.graph import GRAPH
from mlc.dialects.host import HOST
from mlc.dialects.tiled import TILED
from mlc.dialects.verifier import verify
from mlc.errors import InvalidIRError, PluginError, unknown_name

DIALECTS = (MLC, GRAPH, FUSED, TILED, HOST)

MOST_CHARACTERS = 256 << 20
MOST_NESTING = 64
_LONGEST_EXCERPT = 2000
_BRACKETS = re.compile(r'//.*|"(?:[^"\\\n]++|\\.)*+"?|(?P<opens>[(\[{])|(?P<closes>[)\]}])')
"""It matches comments and strings too, to pass over the brackets in them."""
_CLEARER = {
    "Could not parse entire input!": "expected an op",
    " in block definition": "expected an op or '}'",
    "Unexpected character: \ufffd": "this is not UTF-8 text; convert UTF-16 or MLIR bytecode first",
    "End of file reached before closing string literal.": (
        "this string has an unknown escape, or is not closed on its line"
    ),
}
"""Words for those of xDSL's messages that do not name the cause."""


def make_context() -> Context:
    context = Context()
    for dialect in (Builtin, *DIALECTS):
        context.load_dialect(dialect)
    for name in plugins.dialects:
        if context.get_optional_dialect(name):
            raise PluginError(f"mlc already has a dialect called {name!r}")
        context.load_dialect(plugins.dialects[name])
    return context


def print_module(module: ModuleOp, *, locations: bool = False, generic: bool = False) -> str:
    stream = StringIO()
    Printer(stream, print_debuginfo=locations, print_generic_format=generic).print_op(module)
    return stream.getvalue() + "\n"


def read_text(file: str | Path | int) -> str:
    """The text of a `.mlir` file or descriptor. Bytes that are not UTF-8 are fine in comments."""
    owned = not isinstance(file, int)
    with open(file, encoding="utf-8-sig", errors="replace", closefd=owned) as stream:
        return stream.read(MOST_CHARACTERS + 1)


def parse_module(text: str, name: str = "<string>") -> ModuleOp:
    """Parses and verifies. A fault is an `MlcError` that starts with `name:line:column`.

    Text in upstream MLIR's linalg gives the graph level.
    """
    if len(text) > MOST_CHARACTERS:
        raise InvalidIRError(f"{name}: the text is longer than {MOST_CHARACTERS >> 20} MiB")
    try:
        _check_nesting(text, name)
        if _is_upstream(text):
            from mlc.dialects.upstream.reading import read_upstream  # It is slow to import.

            return read_upstream(text, name)
        parser = PlacingParser(make_context(), text, name)
        module = parser.parse_module()
    except ParseError as error:
        raise InvalidIRError(_explained(error)) from None
    verify(module, lambda op: str(parser.spans[op].get_location()))
    return module


def _is_upstream(text: str) -> bool:
    """The first function that is not in a comment decides."""
    for found in re.finditer(r"//.*|\b(?P<dialect>mlc|func|util)\.func\b", text):
        if found["dialect"]:
            return found["dialect"] != "mlc"
    return False


def _explained(error: ParseError) -> str:
    location, _, excerpt = error.span.print_with_context().partition("\n")
    cause = _CLEARER.get(error.msg, error.msg)
    if stray := re.fullmatch("Unexpected character: (.)", cause):  # It may be invisible.
        cause = f"unexpected character U+{ord(stray[1]):04X} {unicodedata.name(stray[1], '')}"
    is_legible = len(excerpt) < _LONGEST_EXCERPT and "".join(excerpt.split()).isprintable()
    return f"{location}: {cause}\n{excerpt if is_legible else ''}".rstrip()


def _check_nesting(text: str, name: str) -> None:
    depth = 0
    for found in _BRACKETS.finditer(text):
        if found.lastgroup:
            depth += 1 if found.lastgroup == "opens" else -1
        if depth > MOST_NESTING:
            span = Span(found.start(), found.end(), Input(text, name))
            raise ParseError(span, f"brackets are nested more than {MOST_NESTING} deep")


class _Lexer(MLIRLexer):
    # xDSL's pattern, made possessive: on an unclosed string, its own takes exponential time.
    _unescaped_characters_regex = re.compile(r'"(?:[^"\\\n\v\f]++|\\(?:["nt\\]|[0-9A-Fa-f]{2}))*"')


class PlacingParser(Parser):
    """Remembers where each op stands, and reports every failure with a place."""

    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, "", name)
        self._parser_state = ParserState(_Lexer(Input(text, name)))
        self.spans: dict[Operation, Span[str]] = {}

    def parse_module(self, allow_implicit_module: bool = True) -> ModuleOp:
        if self._current_token.kind is MLIRTokenKind.EOF:
            self.raise_error("there is no IR in this input", 0)
        with self._placing_failures():
            return super().parse_module(allow_implicit_module)

    def parse_operation(self) -> Operation:
        span = self._current_token.span
        with self._placing_failures():
            op = super().parse_operation()
            if isinstance(op, ModuleOp):
                op.verify(verify_nested_ops=False)
        self.spans[op] = span
        return op

    @contextmanager
    def _placing_failures(self) -> Iterator[None]:
        """xDSL's parsers and constructors raise errors of many types on malformed text."""
        span = self._current_token.span
        try:
            yield
        except ParseError:
            raise
        except RecursionError:
            self.raise_error("this is nested too deeply", span)
        except Exception as error:
            self.raise_error(str(error).partition("\n")[0] or "this is malformed", span)

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if op := self.ctx.get_optional_op(name, dialect_stack=["builtin"]):
            return op
        self.raise_at_name(unknown_name("op", name, [op.name for op in self.ctx.loaded_ops]), name)

    def raise_at_name(self, message: str, name: str) -> NoReturn:
        self.raise_error(message, max(self.lexer.input.content.rfind(name, 0, self.pos), 0))
