"""The base of mlc's ops: typed properties, and a custom syntax declared in one line."""

from __future__ import annotations

import re
from abc import ABCMeta
from collections.abc import Mapping, Sequence
from types import UnionType
from typing import Any, ClassVar, Self, TypeAliasType, get_args, get_origin

from xdsl.ir import Attribute, Block, Operation, OpResult, Region, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from mlc.dialects.expr import Size
from mlc.dialects.literals import (
    LiteralAttr,
    format_literal,
    freeze,
    parse_literal,
    substituted,
    symbols_in,
)
from mlc.dialects.types import TensorType, parse_type, type_of
from mlc.errors import unknown_name

_REQUIRED: Any = object()
_item: Any = tuple.__getitem__
"""xDSL's tuples of values index themselves in Python, which is several times slower."""


class Property[T]:
    """Declares a property of an op: `dims = Property[tuple[int, ...]]()`."""

    def __init__(self, default: T = _REQUIRED) -> None:
        self.default = default

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, op: Op, owner: type | None = None) -> T:
        attribute: Any = op.properties.get(self.name)
        return self.default if attribute is None else attribute.data

    def __set__(self, op: Op, value: T) -> None:
        if self.default is not _REQUIRED and value == self.default:
            op.properties.pop(self.name, None)
        else:
            op.properties[self.name] = LiteralAttr(freeze(value))

    def verify(self, op: Op) -> None:
        attribute = op.properties.get(self.name)
        if attribute is None:
            require(self.default is not _REQUIRED, f"'{self.name}' is missing")
            return
        (expected,) = get_args(vars(self)["__orig_class__"])
        require(isinstance(attribute, LiteralAttr), f"'{self.name}' must be a literal")
        value = self.__get__(op)
        if not _conforms(value, expected):
            raise VerifyException(f"'{self.name}' cannot be {format_literal(value)}")


class _PlainInstances(ABCMeta):
    """Passes spend a tenth of their time in `isinstance` if it looks for virtual subclasses."""

    __instancecheck__ = type.__instancecheck__  # pyright: ignore[reportAssignmentType]


class Op(Operation, metaclass=_PlainInstances):
    """An op whose text is `name syntax optional-properties : result-types region`.

    In `syntax`, `%` is an operand, `%*` the remaining ones, and `%?` the same inside a
    `with(...)` that is left out when empty. `$x` is the property `x` as a literal, `#x` as a
    bare word and `@x` as a symbol. Anything else stands for itself.
    Properties that `syntax` leaves out are written as `x value` unless they have their default.
    """

    syntax: ClassVar[str] = "%*"
    result_count: ClassVar[int | None] = 1
    region_count: ClassVar[int] = 0
    traits = traits_def()

    _pieces: ClassVar[list[str]]
    _declared: ClassVar[dict[str, Property[Any]]]
    _trailing: ClassVar[list[str]]

    def __init_subclass__(cls) -> None:
        cls._pieces = re.findall(r"%[*?]?|[$#@]?\w+|.", cls.syntax)
        members = (item for base in reversed(cls.__mro__) for item in vars(base).items())
        cls._declared = {name: p for name, p in members if isinstance(p, Property)}
        placed = {piece[1:] for piece in cls._pieces if piece[0] in "$#@"}
        cls._trailing = [name for name in cls._declared if name not in placed]

    def __init__(
        self,
        operands: Sequence[SSAValue] = (),
        types: Attribute | Sequence[Attribute] = (),
        body: Block | None = None,
        **properties: Any,
    ) -> None:
        super().__init__(
            operands=operands,
            result_types=[types] if isinstance(types, Attribute) else types,
            regions=[] if body is None else [Region(body)],
        )
        for name, value in properties.items():
            self._declared[name].__set__(self, value)

    @property
    def result(self) -> OpResult:
        return _item(self.results, 0)

    @property
    def type(self) -> TensorType:
        return type_of(_item(self.results, 0))

    @property
    def body(self) -> Block:
        return self.regions[0].block

    @property
    def literals(self) -> dict[str, Any]:
        """The properties that are set, as keywords for the constructor."""
        given: Any = self.properties
        return {name: given[name].data for name in self._declared if name in given}

    def literals_at(self, position: Mapping[str, Size]) -> dict[str, Any]:
        """As `literals`, with the indices that `position` names replaced."""
        return {name: substituted(value, position) for name, value in self.literals.items()}

    @property
    def symbols_used(self) -> set[str]:
        """The names of the sizes and indices in its properties."""
        return symbols_in(tuple(self.literals.values()))

    @property
    def literals_text(self) -> frozenset[tuple[str, str]]:
        """The properties, to compare and to hash."""
        given: Any = self.properties
        return frozenset([(name, literal.text) for name, literal in given.items()])

    def check(self) -> None:
        """Verifies what is particular to the op, once its structure is known to be right."""

    def verify_(self) -> None:
        self.check_structure()
        self.check()

    def check_structure(self) -> None:
        fixed, given = self._pieces.count("%"), len(self.operands)
        more = "%*" in self._pieces or "%?" in self._pieces
        require(given == fixed or (more and given > fixed), f"has {given} operands, needs {fixed}")
        require(self.result_count in (None, len(self.results)), "has the wrong number of results")
        blocks = [len(region.blocks) for region in self.regions]
        require(
            blocks == [1] * self.region_count, f"needs {self.region_count} single-block regions"
        )
        for name in self.properties.keys() - self._declared.keys():
            raise VerifyException(unknown_name("property", name, self._declared))
        for declared in self._declared.values():
            declared.verify(self)
        self.check_types()

    def check_types(self) -> None:
        arguments = [arg for region in self.regions for arg in region.block.args]
        for value in (*self.operands, *self.results, *arguments):
            require(isinstance(value.type, TensorType), f"cannot take the type {value.type}")

    def print(self, printer: Printer) -> None:
        operands = iter(self.operands)
        is_bare = not self._pieces or (self._pieces == ["%*"] and not self.operands)
        if not is_bare:
            printer.print_string(" ")
        for piece in self._pieces:
            if piece == "%":
                printer.print_ssa_value(next(operands))
            elif piece == "%*":
                printer.print_list(operands, printer.print_ssa_value)
            elif piece == "%?":
                if rest := list(operands):
                    with printer.delimited(" with(", ")"):
                        printer.print_list(rest, printer.print_ssa_value)
            elif piece[0] in "$#@":
                value = getattr(self, piece[1:])
                forms = {"$": format_literal(value), "#": value, "@": f"@{value}"}
                printer.print_string(forms[piece[0]])
            else:
                printer.print_string(piece)
        self.print_trailing(printer)
        if self.results:
            printer.print_string(" : " + ", ".join(str(r.type) for r in self.results))
        for region in self.regions:
            if region.block.args:
                printer.print_string(" ")
                print_arguments(printer, region.block.args)
            print_body(printer, region)

    def print_trailing(self, printer: Printer) -> None:
        for name in self._trailing:
            if name in self.properties:
                value = getattr(self, name)
                is_flag = self._declared[name].default is False
                printer.print_string(f" {name}" if is_flag else f" {name} {format_literal(value)}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        operands: list[SSAValue] = []
        properties: dict[str, Any] = {}
        for piece in cls._pieces:
            if piece == "%":
                operands.append(parser.expect(lambda: _operand(parser), "expected an operand"))
            elif piece == "%*":
                operands += _operands(parser)
            elif piece == "%?":
                if parser.parse_optional_keyword("with"):
                    with parser.in_parens():
                        operands += _operands(parser)
            elif piece[0] == "$":
                properties[piece[1:]] = parse_literal(parser)
            elif piece[0] == "#":
                properties[piece[1:]] = parser.parse_identifier()
            elif piece[0] == "@":
                properties[piece[1:]] = parser.parse_symbol_name().data
            elif piece != " ":
                parser.parse_characters(piece)
        properties |= cls.parse_trailing(parser)
        types = []
        if cls.result_count != 0 and parser.parse_optional_punctuation(":"):
            types = parser.parse_comma_separated_list(
                parser.Delimiter.NONE, lambda: parse_type(parser)
            )
        elif cls.result_count:
            parser.raise_error("expected ':' and the result's type")
        op = cls(operands, types, **properties)
        for _ in range(cls.region_count):
            op.add_region(parser.parse_region(parse_arguments(parser)))
        return op

    @classmethod
    def parse_trailing(cls, parser: Parser) -> dict[str, Any]:
        properties: dict[str, Any] = {}
        while name := parser.parse_optional_keyword_in(cls._trailing):
            is_flag = cls._declared[name].default is False
            properties[name] = True if is_flag else parse_literal(parser)
        word = parser._current_token.text  # pyright: ignore[reportPrivateUsage]
        if word.isidentifier() and word != "loc":  # The next op's name would hold a dot.
            parser.raise_error(unknown_name(f"property of {cls.name}", word, cls._trailing))
        return properties


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def print_arguments(printer: Printer, arguments: Sequence[SSAValue]) -> None:
    with printer.in_parens():
        printer.print_list(arguments, lambda argument: print_argument(printer, argument))


def print_argument(printer: Printer, argument: SSAValue) -> None:
    printer.print_ssa_value(argument)
    printer.print_string(f": {argument.type}")


def print_body(printer: Printer, region: Region) -> None:
    printer.print_string(" ")
    printer.print_region(region, print_entry_block_args=False, print_empty_block=False)


def parse_argument(parser: Parser) -> Parser.Argument:
    name = parser.parse_argument(expect_type=False)
    parser.parse_punctuation(":")
    return name.resolve(parse_type(parser))


def parse_arguments(parser: Parser) -> list[Parser.Argument]:
    arguments = parser.parse_optional_comma_separated_list(
        parser.Delimiter.PAREN, lambda: parse_argument(parser)
    )
    return arguments or []


def _operand(parser: Parser) -> SSAValue | None:
    """An operand needs no type in the text, because it must already be defined."""
    operand = parser.parse_optional_unresolved_operand()
    if operand is None:
        return None
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"{operand.span.text} is used before it is defined", operand.span)
    return values[operand.index]


def _operands(parser: Parser) -> list[SSAValue]:
    found: list[SSAValue] = []
    while operand := _operand(parser):
        found.append(operand)
        if not parser.parse_optional_punctuation(","):
            break
    return found


def _conforms(value: object, expected: Any) -> bool:
    if isinstance(expected, TypeAliasType):
        return _conforms(value, expected.__value__)
    origin, arguments = get_origin(expected), get_args(expected)
    if origin is UnionType:
        return any(_conforms(value, option) for option in arguments)
    if origin is tuple:
        return type(value) is tuple and all(_conforms(item, arguments[0]) for item in value)
    if origin is Mapping:
        return isinstance(value, Mapping)
    return expected is Any or type(value) is expected
