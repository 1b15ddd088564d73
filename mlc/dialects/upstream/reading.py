"""Turns an upstream function into `@main`, op by op."""

import re
import struct
from bisect import bisect_right
from collections.abc import Sequence
from itertools import count
from typing import Any

from xdsl.dialects import builtin, func
from xdsl.ir import Attribute, Block, Operation, SSAValue

from mlc.dialects import core, expr, functions
from mlc.dialects.builder import Builder, erase
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.literals import symbols_in
from mlc.dialects.types import DType, TensorType, tensor, type_of
from mlc.dialects.upstream.ops import rule_for
from mlc.dialects.upstream.scalars import Folder, Unsupported
from mlc.dialects.upstream.sizes import declared_shape, dtype_of, shape_of
from mlc.dialects.upstream.syntax import UpstreamParser
from mlc.dialects.verifier import verify
from mlc.errors import InvalidIRError, MlcError, UnsupportedError

HINT = 128
"""The size that schedules are chosen for where a type has a `?`."""
_FRAMES = ("builtin.module", "func.func", "func.return", "linalg.yield", "tensor.yield")


def read_upstream(text: str, name: str) -> builtin.ModuleOp:
    parser = UpstreamParser(text, name, lambda op: op in _FRAMES or bool(rule_for(op)))
    source, equal = parser.parse_module(), dict[str, Size]()
    while True:
        try:
            module = Reader(parser, source, equal).module()
        except _Equal as found:
            equal = {k: expr.substitute(v, found.sizes) for k, v in equal.items()} | found.sizes
        else:
            verify(module, _place)
            return module


def _place(op: Operation) -> str | None:
    if isinstance(where := op.location, builtin.FileLineColLoc):
        return f"{core.source_line(where)}:{where.column.data}"


class _Equal(Exception):
    """A `?` has turned out to follow from other sizes, so reading starts again."""

    def __init__(self, name: str, size: Size) -> None:
        self.sizes = {name: size}


class Reader:
    """Builds one module. `equal` gives the `?`s that are known to follow from other sizes."""

    def __init__(self, parser: UpstreamParser, source: Operation, equal: dict[str, Size]) -> None:
        self.parser, self.equal = parser, equal
        self.lines = [0, *(end.end() for end in re.finditer("\n", parser.lexer.input.content))]
        self.functions = {f.sym_name.data: f for f in source.walk() if isinstance(f, func.FuncOp)}
        self.main, self.init = Block(), Block()
        self.build = Folder(self.main)
        self.values: dict[SSAValue, SSAValue] = {}
        self.folded: list[SSAValue] = []
        """What `@init` returns."""
        self.domain: Shape = ()
        """The loops around the op in hand."""
        self.calls: list[Operation] = []

    def module(self) -> builtin.ModuleOp:
        public = [f for f in self.functions.values() if "private" not in str(f.sym_visibility)]
        entry = self.functions.get("main") or (public[0] if len(public) == 1 else None)
        if entry is None:
            raise InvalidIRError(f"{self.parser.lexer.input.name}: needs a @main, or one function")
        main = self.placed(entry, self.function)
        names = sorted(symbols_in(tuple(map(shape_of, self.main.args))))
        ops: list[Operation] = [core.SymbolOp(symbol=name, hint=HINT) for name in names]
        if self.folded:
            self.init.add_op(core.ReturnOp(self.folded))
            ops.append(core.FuncOp(body=self.init, symbol=functions.INIT, weights=()))
        return builtin.ModuleOp([*ops, main])

    def function(self, op: Any) -> core.FuncOp:
        names = (f"s{number}" for number in count())
        for number, argument in enumerate(op.body.block.args):
            declared = declared_shape(argument.type)
            sizes = [size if size >= 0 else expr.symbol(next(names)) for size in declared]
            shape = tuple(expr.substitute(size, self.equal) for size in sizes)
            kind = tensor(dtype_of(argument.type), shape)
            self.main.insert_arg(kind, number).name_hint = argument.name_hint
        marks = [x.data.get("mlc.weight") for x in op.arg_attrs or ()]
        marks = marks or [None] * len(self.main.args)
        results = self.run(op.body.block, self.main.args)
        self.build.add(core.ReturnOp([self.build.materialize(x) for x in results]))
        for inner in reversed(list(self.main.ops)):
            if inner.results and inner.results[0].first_use is None:
                erase(inner)
        weights = [None if mark is None else mark.data for mark in marks]
        weights += map(functions.folded_name, range(len(self.folded)))
        return core.FuncOp(body=self.main, symbol=functions.MAIN, weights=weights)

    def placed(self, op: Operation, work: Any) -> Any:
        """Gives the op's place to what `work` builds, and to its failures."""
        start, name = self.parser.spans[op].start, self.parser.lexer.input.name
        line = bisect_right(self.lines, start)
        column, outer = start - self.lines[line - 1] + 1, self.build.location
        place = (builtin.StringAttr(name), builtin.IntAttr(line), builtin.IntAttr(column))
        self.build.location = builtin.FileLineColLoc(*place)
        where = f"{name}:{line}:{column}: {op.name}"
        try:
            return work(op)
        except (MlcError, _Equal):
            raise
        except Unsupported as error:
            raise UnsupportedError(f"{where}: mlc does not support {error}") from None
        except Exception as error:  # Upstream's verifiers have not seen this text.
            raise InvalidIRError(f"{where}: this op is malformed ({error!r})") from None
        finally:
            self.build.location = outer

    def run(self, block: Block, args: Sequence[SSAValue | None]) -> list[Any]:
        """What the block yields. Whatever depends on an argument that is `None` is, too."""
        self.values.update(zip(block.args, args, strict=True))  # pyright: ignore
        *ops, last = block.ops
        for op in ops:
            self.placed(op, self.step)
        if not last.name.endswith(("yield", "return")):
            raise ValueError("a region must end by yielding or returning")
        return [self.values[x] for x in last.operands]

    def step(self, op: Operation) -> None:
        operands: list[Any] = [self.values[x] for x in op.operands]
        if None in operands:
            found: Any = [None] * len(op.results)
        else:
            rule = rule_for(op.name)
            assert rule is not None
            found = rule(self, op, *operands)
        for old, new in zip(op.results, found if isinstance(found, list) else [found], strict=True):
            self.values[old] = new
            if new is not None:
                self.check_type(new, old.type)

    def check_type(self, value: SSAValue, declared: Attribute) -> None:
        if type_of(value).dtype is not dtype_of(declared):
            raise ValueError(f"it gives {type_of(value).dtype.name}, not {declared}")
        if isinstance(declared, builtin.TensorType):
            for size, wanted in zip(shape_of(value), declared_shape(declared), strict=True):
                if wanted >= 0:
                    self.equate(size, wanted)

    def equate(self, a: Size, b: Size) -> None:
        if a == b:
            return
        for name in sorted(expr.symbols(a - b), reverse=True):
            for rest in (expr.symbol(name) - (a - b), expr.symbol(name) + (a - b)):
                if name not in expr.symbols(rest) and expr.non_negative(rest):
                    raise _Equal(name, rest)
        if isinstance(a - b, int):
            raise ValueError(f"the sizes {a} and {b} differ")
        raise Unsupported(f"sizes that may differ: {a} and {b}")

    def stored(self, data: bytes, kind: TensorType) -> SSAValue:
        """`@init` makes the tensor once, from its bytes as 32-bit words."""
        build, words = Builder(self.init), tensor(DType.i32, (expr.ceil_div(len(data), 4),))
        numbers = struct.unpack(f"<{words.numel}i", data + bytes(-len(data) % 4))
        raw = build.vendor("aten._list_to_tensor.default", [words], numbers)
        raw = build.vendor("aten._to_copy.default", [words], *raw, device={"device": None})
        flat = tensor(kind.dtype, (4 * words.numel // kind.dtype.size,))
        cast = build.vendor("aten.view.dtype", [flat], *raw, {"torch": kind.dtype.torch_name})
        self.folded.append(build.add(core.StridedOp(cast, kind)).result)
        return self.main.insert_arg(kind, len(self.main.args))
