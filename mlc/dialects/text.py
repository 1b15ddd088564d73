"""Modules to and from `.mlir` text."""

from io import StringIO
from pathlib import Path

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.ir import Operation
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import ParseError, VerifyException
from xdsl.utils.lexer import Span

from mlc.dialects.core import MLC
from mlc.dialects.fused import FUSED
from mlc.dialects.graph import GRAPH
from mlc.dialects.host import HOST
from mlc.dialects.tiled import TILED
from mlc.dialects.verifier import verify
from mlc.errors import InvalidIRError, unknown_name

DIALECTS = (MLC, GRAPH, FUSED, TILED, HOST)


def make_context() -> Context:
    context = Context()
    for dialect in (Builtin, *DIALECTS):
        context.load_dialect(dialect)
    return context


def print_module(module: ModuleOp, *, locations: bool = False, generic: bool = False) -> str:
    stream = StringIO()
    Printer(stream, print_debuginfo=locations, print_generic_format=generic).print_op(module)
    return stream.getvalue() + "\n"


def read_text(file: str | Path | int) -> str:
    """The text of a `.mlir` file or descriptor. Bytes that are not UTF-8 are fine in comments."""
    owned = not isinstance(file, int)
    with open(file, encoding="utf-8-sig", errors="replace", closefd=owned) as stream:
        return stream.read()


def parse_module(text: str, name: str = "<string>") -> ModuleOp:
    """Parses and verifies. A fault is an `InvalidIRError` that starts with `name:line:column`."""
    try:
        parser = _Parser(make_context(), text, name)
        module = parser.parse_module()
    except ParseError as error:
        location, _, excerpt = error.span.print_with_context().partition("\n")
        raise InvalidIRError(f"{location}: {error.msg}\n{excerpt}".rstrip()) from None
    verify(module, lambda op: str(parser.spans[op].get_location()))
    return module


class _Parser(Parser):
    """Remembers where each op stands, and reports every failure with a place."""

    def __init__(self, context: Context, text: str, name: str) -> None:
        super().__init__(context, text, name)
        self.spans: dict[Operation, Span[str]] = {}

    def parse_operation(self) -> Operation:
        span = self._current_token.span
        try:
            op = super().parse_operation()
        except RecursionError:
            self.raise_error("this is nested too deeply", span)
        except (VerifyException, ValueError) as error:
            self.raise_error(str(error), span)
        self.spans[op] = span
        return op

    def _get_op_by_name(self, name: str) -> type[Operation]:
        if op := self.ctx.get_optional_op(name, dialect_stack=["builtin"]):
            return op
        start = max(self.lexer.input.content.rfind(name, 0, self.pos), 0)
        self.raise_error(unknown_name("op", name, [op.name for op in self.ctx.loaded_ops]), start)
