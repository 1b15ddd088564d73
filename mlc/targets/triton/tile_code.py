"""Writes the ops of a tiled kernel as Triton, a line for each."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, indexing, kernel, scalar, tiled
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.literals import format_literal
from mlc.dialects.op import Op
from mlc.dialects.types import DType, type_of
from mlc.targets import KernelSource
from mlc.targets.analysis import Pattern, fits_32_bits, grid_indices, pattern
from mlc.targets.scalars import needs_rounding, spelled
from mlc.targets.templates import render
from mlc.targets.tensor_maps import TensorMap
from mlc.targets.triton import spelling


class TileCode:
    """One kernel's function. Halves are held as floats that have been rounded."""

    def __init__(self, definition: tiled.KernelOp, sizes: core.Sizes, arch: int) -> None:
        self.kernel = definition
        self.index_type = "tl.int32" if fits_32_bits(definition, sizes) else "tl.int64"
        self.names: dict[SSAValue, str] = dict(kernel.buffer_names(definition))
        self.signature = {
            name: "*" + spelling.signature_name(type_of(b).dtype) for b, name in self.names.items()
        }
        self.tensor_maps: list[TensorMap] = []
        self.columns = "n"
        """The index that runs along a tile's columns, and how many there are."""
        self.width = definition.tile["n"]
        self.starts_early = arch >= 90
        self.lines = [f"{s} = size{s[1:]}.to({self.index_type})" for s in definition.size_symbols()]
        if self.starts_early:
            self.lines.append("prelude.wait_for_previous_kernel()")
        self.lines.append(f"block = tl.program_id(0).to({self.index_type})")
        self._numbers = count()

    @contextmanager
    def block(self, opening: str) -> Iterator[None]:
        outer, self.lines = self.lines, []
        yield
        self.lines = [*outer, opening, *(f"    {line}" for line in self.lines)]

    def split(self, position: str, extents: dict[str, Size]) -> None:
        """Defines a name for each index of the grid point number `position`."""
        for name, value in grid_indices(position, extents).items():
            text = spelling.index(value) if value != 0 else f"{position} * 0"
            self.lines.append(f"{name} = {text}")

    def span(self, name: str, start: str, size: int, is_column: bool) -> None:
        """Defines the index `name` as `size` values from `start` on."""
        subscript = "None, :" if is_column else ":, None"
        self.lines.append(f"{name} = {start} + tl.arange(0, {size})[{subscript}]")
        if is_column:
            self.columns, self.width = name, size

    def shape(self, value: SSAValue) -> list[Size]:
        rows, columns = type_of(value).shape
        return [rows, 1 if columns == 1 else self.width]

    def define(self, value: SSAValue, text: str) -> str:
        self.names[value] = name = f"v{next(self._numbers)}"
        self.lines.append(f"{name} = {text}")
        return name

    def add(self, ops: Iterable[Op]) -> None:
        for op in ops:
            match op:
                case core.ConstantOp():
                    shape = self.shape(op.result)
                    self.define(op.result, spelling.constant(op.value, op.type.dtype, shape))
                case core.IndexOp():
                    zero = spelling.constant(0, DType.i64)
                    self.define(op.result, f"{zero} + {spelling.operand(op.value)}")
                case core.WithinOp():
                    tests = [spelling.constant(True, DType.i1), *spelling.conditions(op.bounds)]
                    self.define(op.result, " & ".join(tests))
                case core.MapOp():
                    self._map(op)
                case tiled.LoadOp():
                    self._load(op)
                case tiled.StoreOp():
                    self._store(op)
                case tiled.ReduceOp():
                    total = f"prelude.row_{op.kind}({self.names[op.operands[0]]})"
                    self.define(op.result, _rounded(total, op))
                case tiled.ScanOp():
                    self._scan(op)
                case tiled.RunReduceOp():
                    rows, columns = self.shape(op.result)
                    runs = rows * columns // kernel.RUN
                    terms = f"{self.names[op.operands[0]]}.reshape({runs}, {kernel.RUN})"
                    totals = f"prelude.row_{op.kind}({terms}).broadcast_to({runs}, {kernel.RUN})"
                    self.define(op.result, _rounded(f"{totals}.reshape({rows}, {columns})", op))
                case tiled.LoopOp():
                    self._loop(op)
                case _:
                    raise AssertionError(f"{op.name} is not elementwise")

    def render(self, warps: int, stages: int) -> KernelSource:
        sizes = {f"size{name[1:]}": "i64" for name in self.kernel.size_symbols()}
        text = render(
            "mlc.targets.triton",
            "kernel.py.j2",
            name=self.kernel.symbol,
            domain=f"Over {format_literal(self.kernel.domain)}.",
            warps=warps,
            stages=stages,
            starts_early=self.starts_early,
            signature=self.signature | sizes,
            body=self.lines,
        )
        return KernelSource(f"{self.kernel.symbol}.py", text, tuple(self.tensor_maps))

    def _map(self, op: core.MapOp) -> None:
        value = spelled(op, [self.names[x] for x in op.operands], spelling)
        if indexing.broadcast_shapes(type_of(x).shape for x in op.operands) != op.type.shape:
            value = f"tl.broadcast_to({value}, {self.shape(op.result)})"
        self.define(op.result, _rounded(value, op))

    def _access(self, op: kernel.Access, tiles: Sequence[SSAValue]) -> tuple[str, str]:
        """The pointers, and the keyword for their mask."""
        guards = op.guards
        is_product = isinstance(self.kernel.anchor, kernel.Matmul | graph.KeyLoop)
        if is_product and not op.results and pattern(op.offset, "n", kernel.RUN) is Pattern.UNIFORM:
            guards += (Bound(expr.symbol("n") % kernel.RUN, 1),)  # The whole run holds one value.
        tests = spelling.conditions(guards)
        for number, (lookup, size) in enumerate(zip(op.lookups, op.checks)):
            wanted, index = " & ".join(tests) or "True", self.names[lookup]
            self.lines.append(f"ok = prelude.checked({wanted}, {index}, {spelling.index(size)})")
            self.lines.append(f"i{number} = {index}.to({self.index_type})")
            tests = ["ok"]
        addressed = expr.symbols(op.offset)
        used = addressed | {name for bound in guards for name in expr.symbols(bound.value)}
        if isinstance(op, kernel.Store) and op.combine:  # Every element counts, alike or not.
            used = {"m", self.columns}
        own = (
            self.kernel.tile["m"] if "m" in used else 1,
            self.width if self.columns in used else 1,
        )
        shape = indexing.broadcast_shapes([own, *(tuple(self.shape(tile)) for tile in tiles)])
        assert shape is not None
        pointers = f"{self.names[op.buffer]} + {spelling.operand(op.offset)}"
        needed = {name for name, size in zip(("m", self.columns), shape) if size != 1}
        if not needed or not needed <= addressed:
            pointers = f"tl.broadcast_to({pointers}, {list(shape)})"
        return pointers, f", mask={' & '.join(tests)}" if tests else ""

    def _load(self, op: tiled.LoadOp) -> None:
        pointers, mask = self._access(op, [op.result])
        value = f"tl.load({pointers}{mask}, other=0)" if mask else f"tl.load({pointers})"
        if op.type.dtype is DType.i1:
            value += " != 0"
        elif op.type.dtype.is_narrow:
            value += ".to(tl.float32)"
        self.define(op.result, value)

    def _store(self, op: tiled.StoreOp) -> None:
        pointers, mask = self._access(op, op.operands[1:])
        operands = f"{pointers}, {self.names[op.operands[1]]}{mask}"
        if op.combine:
            atomic = "add" if op.combine == "sum" else op.combine
            self.lines.append(f'tl.atomic_{atomic}({operands}, sem="relaxed")')
        else:
            self.lines.append(f"tl.store({operands})")

    def _scan(self, op: tiled.ScanOp) -> None:
        (terms, before), dtype = (self.names[x] for x in op.operands), op.type.dtype.widened
        terms = f"tl.broadcast_to({terms}, {self.shape(op.result)})"
        for result, function in zip(op.results, ("running", "row")):
            operands = [before, f"prelude.{function}_{op.kind}({terms})"]
            total = spelling.call(scalar.REDUCTIONS[op.kind], operands, dtype, dtype)
            self.define(result, _rounded(total, op) if result is op.result else total)

    def _loop(self, op: tiled.LoopOp) -> None:
        for start, carried, result in zip(op.operands, op.body.args, op.results):
            self.names[result] = self.define(carried, self.names[start])
        *body, returned = core.ops_of(op.body)
        end = spelling.index(self.kernel.extents["n"])
        with self.block(f"for start in range(0, {end}, {self.width}):"):
            self.span("n", f"tl.cast(start, {self.index_type})", self.width, is_column=True)
            self.add(body)
            for carried, value in zip(op.body.args, returned.operands):
                self.lines.append(f"{self.names[carried]} = {self.names[value]}")


def _rounded(value: str, op: Op) -> str:
    half = spelling.type_name(op.type.dtype)
    return f"({value}).to({half}).to(tl.float32)" if needs_rounding(op) else value
