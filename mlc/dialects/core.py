"""The `mlc` dialect: the ops that several levels share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any, Self

from xdsl.dialects.builtin import FileLineColLoc, LocationAttr, ModuleOp
from xdsl.ir import Block, Dialect, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator

from mlc.dialects import expr, indexing, scalar
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, Shape
from mlc.dialects.literals import LiteralAttr, Record, format_literal, parse_literal
from mlc.dialects.op import Op, Property, parse_argument, print_argument, print_body, require
from mlc.dialects.types import DType, SizeType, TensorType, type_of
from mlc.errors import InvalidIRError, unknown_name

PRECISIONS = ("native", "fp8")


class ConfigOp(Op):
    """The target, the GPU and the numeric switches that the module is compiled for."""

    name = "mlc.config"
    syntax = ""
    result_count = 0
    target = Property[str]("cuda")
    arch = Property[int](90)
    multiprocessors = Property[int](132)
    allow_tf32 = Property[bool](False)
    allow_tf32_convolutions = Property[bool](False)
    precision = Property[str]("native")
    autotune = Property[bool](False)
    """Whether schedules are timed, if the module is lowered where there is a GPU."""
    freeze = Property[bool](False)
    """Whether weights never change, so that what depends only on them is computed once."""
    deterministic = Property[bool](False)
    """Whether every run must give the same bits, which rules out atomic sums of floats."""
    pipeline = Property[str]("")
    """Edits of the list of passes, such as `remove fold-norms; insert my-pass before fuse`."""

    def check(self) -> None:
        require(self.multiprocessors > 0, "needs at least one multiprocessor")
        require(self.precision in PRECISIONS, unknown_name("precision", self.precision, PRECISIONS))


class SymbolOp(Op):
    """Declares a symbolic size. Schedules are chosen for `hint`, and are right for any value."""

    name = "mlc.symbol"
    syntax = "#symbol hint $hint"
    result_count = 0
    symbol = Property[str]()
    hint = Property[int]()
    lowest = Property[int](0)
    highest = Property[int | None](None)

    def check(self) -> None:
        require(self.symbol[:1] == "s" and self.symbol[1:].isdigit(), "a size is named s0, s1, ...")
        top = self.hint if self.highest is None else self.highest
        require(0 <= self.lowest <= self.hint <= top, "the hint is out of range")


class FuncOp(Op):
    """A function. `weights` gives, for each argument, its name as a weight or `none`.

    Its last `saves` results are only for its gradient function, so they may share an allocation.
    """

    name = "mlc.func"
    syntax = "@symbol"
    result_count = 0
    region_count = 1
    traits = traits_def(IsolatedFromAbove())
    symbol = Property[str]()
    weights = Property[tuple[str | None, ...]]()
    saves = Property[int](0)

    @property
    def returned(self) -> ReturnOp:
        last = self.body.last_op
        assert isinstance(last, ReturnOp)
        return last

    def check_types(self) -> None:
        require_values(self.body.args)

    def check(self) -> None:
        require(len(self.weights) == len(self.body.args), "needs one weight entry per argument")
        require(isinstance(self.body.last_op, ReturnOp), "must end with mlc.return")
        require(0 <= self.saves <= len(self.returned.operands), "saves more than it returns")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" @{self.symbol}(")
        with printer.indented(2):
            for number, (argument, weight) in enumerate(zip(self.body.args, self.weights)):
                printer.print_string(",\n" if number else "\n")
                print_argument(printer, argument)
                printer.print_string("" if weight is None else f" weight {format_literal(weight)}")
        printer.print_string(f") saves {self.saves}" if self.saves else ")")
        print_body(printer, self.regions[0])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        def argument() -> tuple[Parser.Argument, Any]:
            parsed = parse_argument(parser)
            is_weight = parser.parse_optional_keyword("weight")
            return parsed, parse_literal(parser) if is_weight else None

        symbol = parser.parse_symbol_name().data
        pairs = parser.parse_comma_separated_list(parser.Delimiter.PAREN, argument)
        saves = parser.parse_integer() if parser.parse_optional_keyword("saves") else 0
        op = cls(symbol=symbol, weights=[weight for _, weight in pairs], saves=saves)
        op.add_region(parser.parse_region([parsed for parsed, _ in pairs]))
        return op


class ReturnOp(Op):
    """Ends a function or a region with its results."""

    name = "mlc.return"
    result_count = 0
    traits = traits_def(IsTerminator())

    def check_types(self) -> None:
        require_values(self.operands)


class SizeOp(Op):
    """An integer, whose value is in its type."""

    name = "mlc.size"
    syntax = ""

    def check_types(self) -> None:
        require(isinstance(self.result.type, SizeType), "gives a size<...>")


class ConstantOp(Op):
    """One value, cast to the element type, in every element."""

    name = "mlc.constant"
    syntax = "$value"
    value = Property[bool | int | float]()

    @property
    def exact(self) -> float:
        return self.type.dtype.convert(self.value)

    def check(self) -> None:
        is_whole = not isinstance(self.value, float)
        require(is_whole or self.type.dtype.is_float, f"{self.value} is not an integer")
        require_castable(self.value, self.type.dtype)


class IndexOp(Op):
    """An expression of sizes and of each element's position, as a value."""

    name = "mlc.index"
    syntax = "$value"
    value = Property[Size]()

    def check(self) -> None:
        require(self.type.dtype is DType.i64, "gives i64")


class WithinOp(Op):
    """Whether all the bounds hold at each element's position."""

    name = "mlc.within"
    syntax = "$bounds"
    bounds = Property[tuple[Bound, ...]]()

    def check(self) -> None:
        require(self.type.dtype is DType.i1, "gives i1")


GENERATED = (ConstantOp, IndexOp, WithinOp)
"""The ops that make a tensor from no operands."""


class MapOp(Op):
    """Applies a scalar function to each element. Operands broadcast as in NumPy."""

    name = "mlc.map"
    syntax = "#function(%*)"
    function = Property[str]()

    @property
    def compute_type(self) -> DType:
        dtypes = [type_of(operand).dtype for operand in self.operands]
        return scalar.compute_type(self.function, dtypes, self.type.dtype)

    def check(self) -> None:
        name, result = self.function, self.type.dtype
        if name not in scalar.FUNCTIONS:
            require(False, unknown_name("function", name, scalar.FUNCTIONS))
        function = scalar.FUNCTIONS[name]
        require(len(self.operands) == function.arity, f"{name} takes {function.arity} operands")
        require_broadcast(self.operands, self.type.shape)
        dtypes = [type_of(operand).dtype for operand in self.operands]
        if name == "cast":
            return
        if name == "bitcast":
            pairs = ({DType.f32, DType.i32}, {DType.f64, DType.i64})
            is_pair = {dtypes[0].widened, result} in pairs
            require(is_pair, "bitcast pairs f32 with i32, f64 with i64")
            return
        require(name != "philox" or result is DType.i64, "philox works on i64")
        if name == "where":
            require(dtypes.pop(0) is DType.i1, "the condition must be i1")
        if function.is_predicate:
            require(result is DType.i1, f"{name} gives i1")
        else:
            dtypes.append(result)
        floats = all(dtype.is_float for dtype in dtypes)
        require(floats or len(set(dtypes)) == 1, f"{name} cannot mix these types; add a cast")
        fits = function.domain in ("any", "float" if floats else "integer")
        require(fits, f"{name} takes {function.domain} operands")


class StridedOp(Op):
    """The operand's memory seen with the result's shape and strides, from `offset` on."""

    name = "mlc.strided"
    syntax = "%"
    offset = Property[Size](0)

    def check(self) -> None:
        require(type_of(self.operands[0]).dtype is self.type.dtype, "cannot change the dtype")


def memory_of(value: SSAValue) -> tuple[SSAValue, Size]:
    """The buffer that a value lies in, and how many bytes from its start."""
    if not isinstance(view := value.owner, StridedOp):
        return value, 0
    buffer, offset = memory_of(view.operands[0])
    return buffer, offset + view.offset * view.type.dtype.size


class ExternOp(Op):
    """Calls a PyTorch operator.

    In `args` and `kwargs`, `{operand = 0}` is an operand, `{torch = "float16"}` a constant of
    PyTorch and `{device = "cpu"}` a device (`none` for the program's own). The results are the
    tensors that the call returns. `vendor` marks a call that mlc chose, to cuBLAS or cuDNN;
    any other is a fallback.
    """

    name = "mlc.extern"
    syntax = "$operator(%*)"
    result_count = None
    operator = Property[str]()
    args = Property[tuple[Any, ...]](())
    kwargs = Property[Record | None](None)
    vendor = Property[bool](False)

    def check(self) -> None:
        parts = self.operator.split(".")
        is_name = len(parts) == 3 and all(map(str.isidentifier, parts))
        require(is_name, "an operator is written namespace.name.overload")
        require(all(map(str.isidentifier, self.kwargs or ())), "keywords must be identifiers")
        self._check_argument((self.args, tuple((self.kwargs or {}).values())))

    def _check_argument(self, value: object) -> None:
        match value:
            case {"operand": int(number)}:
                require(0 <= number < len(self.operands), f"has no operand {number}")
            case {"torch": str(name)}:
                require(name.isidentifier(), f"{name!r} is not a constant of PyTorch")
            case {"device": str() | None}:
                pass
            case Bound() | {}:
                require(False, f"{format_literal(value)} is not an argument")
            case tuple():
                for item in value:
                    self._check_argument(item)


def require_values(values: Sequence[SSAValue]) -> None:
    for value in values:
        require(isinstance(value.type, TensorType | SizeType), f"cannot take {value.type}")


def require_castable(value: float, dtype: DType) -> None:
    try:
        dtype.convert(value)
    except (OverflowError, ValueError):
        require(False, f"{value} cannot be cast to {dtype.name}")


def require_broadcast(operands: Sequence[SSAValue], shape: Shape) -> None:
    for operand in operands:
        fits = indexing.broadcast_shapes([type_of(operand).shape, shape]) == shape
        require(fits, f"{operand.type} does not broadcast to {format_literal(shape)}")


def constant_of(value: SSAValue) -> float | None:
    return value.owner.exact if isinstance(value.owner, ConstantOp) else None


def ops_of(block: Block) -> Iterator[Op]:
    """The block's ops. The one in hand may be erased or moved."""
    for op in block.ops:
        assert isinstance(op, Op)
        yield op


def functions(module: ModuleOp) -> list[FuncOp]:
    return [op for op in module.ops if isinstance(op, FuncOp)]


def main_function(module: ModuleOp) -> FuncOp:
    for function in functions(module):
        if function.symbol == "main":
            return function
    raise InvalidIRError("the module has no function called @main")


def config_of(module: ModuleOp) -> ConfigOp:
    return next((op for op in module.ops if isinstance(op, ConfigOp)), None) or ConfigOp()


def source_line(where: LocationAttr) -> str | None:
    """The user's `file:line` that an op came from."""
    return f"{where.filename.data}:{where.line.data}" if isinstance(where, FileLineColLoc) else None


class Sizes:
    """What a module knows of its symbolic sizes."""

    def __init__(self, module: ModuleOp) -> None:
        self.symbols = {op.symbol: op for op in module.ops if isinstance(op, SymbolOp)}
        self.hints = {name: op.hint for name, op in self.symbols.items()}

    def hint(self, size: Size) -> int:
        return size if isinstance(size, int) else expr.evaluate(size, self.hints)

    def at_most(self, size: Size, limit: int) -> bool:
        """Whether `size <= limit` for every declared value of the symbols."""
        tops = {name: self.symbols[name].highest for name in expr.symbols(size)}
        ranges = {name: expr.index(name, top + 1) for name, top in tops.items() if top is not None}
        return expr.non_negative(limit - expr.substitute(size, ranges))


MLC = Dialect(
    "mlc",
    [
        ConfigOp,
        SymbolOp,
        FuncOp,
        ReturnOp,
        SizeOp,
        ConstantOp,
        IndexOp,
        WithinOp,
        MapOp,
        StridedOp,
        ExternOp,
    ],
    [TensorType, SizeType, LiteralAttr],
)
