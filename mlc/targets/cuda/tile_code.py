"""Writes the ops of a tiled kernel as C++ on each thread's share of the tiles."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from itertools import count

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, kernel, scalar, tiled
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.op import Op
from mlc.dialects.types import type_of
from mlc.targets.analysis import Pattern, is_uniform, pattern
from mlc.targets.cuda import spelling
from mlc.targets.scalars import needs_rounding, spelled


class Grain(IntEnum):
    """How many different values a thread holds along an axis."""

    ONE = 0
    PER_VECTOR = 1
    PER_ELEMENT = 2


Grains = tuple[Grain, Grain]
Combining = graph.Reduction | kernel.RunReduce
WHOLE: Grains = (Grain.PER_ELEMENT, Grain.PER_ELEMENT)


@dataclass(frozen=True)
class Axis:
    """A thread has `vectors` runs of `width` indices, `stride` apart, from `<name>0` on."""

    name: str
    vectors: int
    width: int
    stride: int

    def count(self, grain: Grain) -> int:
        return (1, self.vectors, self.vectors * self.width)[grain]

    def subscript(self, counter: str, grain: Grain, held: Grain) -> str:
        """Into an array of the grain `held`, from a loop of the grain `grain`."""
        if self.count(held) == 1:
            return "0"
        return counter if self.count(held) == self.count(grain) else f"{counter} / {self.width}"

    def position(self, counter: str, grain: Grain) -> str:
        vector = self.subscript(counter, grain, Grain.PER_VECTOR)
        terms = [f"{self.name}0"]
        if grain is not Grain.ONE and self.vectors > 1:
            terms.append(f"{vector} * {self.stride}")
        if grain is Grain.PER_ELEMENT and self.width > 1:
            terms.append(f"{counter} % {self.width}" if self.vectors > 1 else counter)
        return " + ".join(terms)


@dataclass(frozen=True)
class Held:
    """A value in registers: a literal, an array, or an array of vectors along one axis."""

    name: str
    grains: Grains = (Grain.ONE, Grain.ONE)
    is_array: bool = True
    is_packed: bool = False
    """Whether its elements are `Packed`, as a load leaves them."""
    packed_axis: int | None = None
    """The axis along which those hold a whole vector, and not one value."""


class TileCode:
    """Collects the lines for ops that share one layout."""

    def __init__(
        self,
        axes: tuple[Axis, Axis],
        index: spelling.IndexSpeller,
        buffers: dict[SSAValue, str],
    ) -> None:
        self.axes, self.index, self.buffers = axes, index, buffers
        self.values: dict[SSAValue, Held] = {}
        self.lines: list[str] = []
        self.row_owner = "true"
        """The condition under which a thread stores a value that a whole row shares."""
        self._numbers = count()

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        outer, self.lines = self.lines, []
        yield
        self.lines = [*outer, opening, *(f"  {line}" for line in self.lines), closing]

    def add(self, ops: Iterable[Op]) -> None:
        for op in ops:
            match op:
                case core.ConstantOp():
                    literal = spelling.constant(op.value, op.type.dtype)
                    self.values[op.result] = Held(literal, is_array=False)
                case core.IndexOp():
                    spell = self.index if expr.non_negative(op.value) else self.index.signed
                    self.define(op.result, self.grains([op.value]), spell(op.value), [op.value])
                case core.WithinOp():
                    condition = self.index.condition(op.bounds)
                    self.define(
                        op.result, self.grains(bounds=op.bounds), condition, _sizes(op.bounds)
                    )
                case core.MapOp():
                    self.map(op)
                case tiled.LoadOp():
                    self.lines.append(self.declare_load(op) + ";")
                    self.load(op)
                case tiled.StoreOp():
                    self.store(op)
                case tiled.RunReduceOp():  # Neighbouring threads share one run of each row.
                    self.reduce(op, 1, kernel.RUN // self.axes[1].count(Grain.PER_ELEMENT), 0)
                case _:
                    raise AssertionError(f"{op.name} is not elementwise")

    def element(
        self, value: SSAValue, grains: Grains, counters: tuple[str, str] = ("i", "j")
    ) -> str:
        """The value at `counters`, in a loop of `grains`."""
        held = self.values[value]
        if not held.is_array:
            return held.name
        stored, lane = held.grains, "0"
        if held.packed_axis is not None:
            stored = _replaced(stored, held.packed_axis, Grain.PER_VECTOR)
            axis, counter = self.axes[held.packed_axis], counters[held.packed_axis]
            lane = f"{counter} % {axis.width}" if axis.vectors > 1 else counter
        subscripts = list(map(Axis.subscript, self.axes, counters, grains, stored))
        if held.is_packed:
            subscripts.append(lane)
        return held.name + "".join(f"[{subscript}]" for subscript in subscripts)

    def extents(self, grains: Grains) -> tuple[int, int]:
        return self.axes[0].count(grains[0]), self.axes[1].count(grains[1])

    def each(self, grains: Grains, statement: str, uses: Iterable[Size] = ()) -> str:
        """A loop over a thread's elements, with the indices that `uses` need in scope."""
        names = {name for size in uses for name in expr.symbols(size)}
        positions = [
            f"{axis.name} = {axis.position(counter, grain)}"
            for axis, counter, grain in zip(self.axes, "ij", grains)
            if axis.name in names
        ]
        body = f"{{ Index {', '.join(positions)}; {statement} }}" if positions else statement
        return "EACH({}, {}) {}".format(*self.extents(grains), body)

    def define(
        self, result: SSAValue, grains: Grains, value: str, uses: Iterable[Size] = ()
    ) -> str:
        name, kind = self.new_name(), spelling.register_type(type_of(result).dtype)
        self.values[result] = Held(name, grains)
        declaration = "{} {}[{}][{}];".format(kind, name, *self.extents(grains))
        self.lines.append(f"{declaration} {self.each(grains, f'{name}[i][j] = {value};', uses)}")
        return name

    def new_name(self) -> str:
        return f"v{next(self._numbers)}"

    def grains(
        self,
        sizes: Sequence[Size] = (),
        bounds: Sequence[Bound] = (),
        values: Sequence[SSAValue] = (),
    ) -> Grains:
        """The coarsest grains that tell apart all values of these."""

        def of_indices(axis: Axis) -> Grain:
            if not any(axis.name in expr.symbols(size) for size in (*sizes, *_sizes(bounds))):
                return Grain.ONE
            is_alike = all(pattern(s, axis.name, axis.width) is Pattern.UNIFORM for s in sizes)
            if is_alike and all(is_uniform(b, axis.name, axis.width) for b in bounds):
                return Grain.PER_VECTOR
            return Grain.PER_ELEMENT

        def along(number: int) -> Grain:
            held = (self.values[x].grains[number] for x in values)
            return max([of_indices(self.axes[number]), *held])

        return along(0), along(1)

    def map(self, op: core.MapOp) -> None:
        grains = self.grains(values=op.operands)
        value = spelled(op, [self.element(operand, grains) for operand in op.operands], spelling)
        self.define(op.result, grains, _rounded(value, op))

    def reduce(self, op: Combining, stride: int, threads: int, scratch: int) -> None:
        """Combines a thread's own columns, then those of the `threads` threads of each row."""
        (source,) = op.operands
        rows = self.values[source].grains[0]
        name = self.define(op.result, (rows, Grain.ONE), _neutral(op))
        whole, total = (rows, Grain.PER_ELEMENT), f"{name}[i][0]"
        self.lines.append(
            self.each(whole, f"{total} = {_combined(op, total, self.element(source, whole))};")
        )
        if threads > 1:
            self.lines.append(f"reduce_rows<{stride}, {threads}>({name}, {_meeting(op, scratch)});")
        if (rounded := _rounded(total, op)) != total:
            self.lines.append(self.each((rows, Grain.ONE), f"{total} = {rounded};"))

    def scan(self, op: tiled.ScanOp, stride: int, threads: int, scratch: int) -> None:
        (terms, before), by_row = op.operands, (Grain.PER_ELEMENT, Grain.ONE)
        values = self.define(op.results[0], WHOLE, self.element(terms, WHOLE))
        totals = self.define(op.results[1], by_row, self.element(before, by_row))
        arguments = f"{values}, {totals}, {_neutral(op)}, {_meeting(op, scratch)}"
        self.lines.append(f"scan_rows<{stride}, {threads}, {self.axes[1].width}>({arguments});")
        if needs_rounding(op):
            value = f"{values}[i][j]"
            self.lines.append(self.each(WHOLE, f"{value} = {_rounded(value, op)};"))

    def declare_load(self, op: kernel.Load, prefix: str = "") -> str:
        grains, vector = self._access_shape(op)
        name = self.new_name()
        held = grains if vector is None else _replaced(grains, vector, Grain.PER_ELEMENT)
        self.values[op.result] = Held(prefix + name, held, is_packed=True, packed_axis=vector)
        return "{} {}[{}][{}]".format(self._packed_type(op, vector), name, *self.extents(grains))

    def load(self, op: kernel.Load) -> None:
        vector = self._access_shape(op)[1]
        is_unaligned = vector is not None and self._pattern(op, vector) is Pattern.UNALIGNED
        function = "template load<false>" if is_unaligned else "load"
        self._access(op, f"{self.values[op.result].name}[i][j].{function}", [])

    def store(self, op: tiled.StoreOp) -> None:
        grains, vector = self._access_shape(op)
        counters = ("i", "j")
        if vector is not None:  # The store asks a function for each element `e` of its vector.
            axis = self.axes[vector]
            counter = f"({counters[vector]} * {axis.width} + e)" if axis.vectors > 1 else "e"
            counters = _replaced(counters, vector, counter)
            grains = _replaced(grains, vector, Grain.PER_ELEMENT)
        value = self.element(op.operands[1], grains, counters)
        function = f"[&](int e) INLINE {{ return {value}; }}"
        method = f"combine<Combine::{op.combine.upper()}>" if op.combine else "store"
        self._access(op, f"{self._packed_type(op, vector)}::{method}", [function])

    def _packed_type(self, op: kernel.Access, vector: int | None) -> str:
        width = 1 if vector is None else self.axes[vector].width
        return f"Packed<{type_of(op.buffer).dtype.name}, {width}>"

    def _pattern(self, op: kernel.Access, axis: int) -> Pattern:
        return pattern(op.offset, self.axes[axis].name, self.axes[axis].width)

    def _access_shape(self, op: kernel.Access) -> tuple[Grains, int | None]:
        """The grains of the access's loop, and the axis along which it moves whole vectors."""
        grains = self.grains([op.offset], op.guards, op.operands[1:])
        if isinstance(op, kernel.Store) and op.combine:  # Every element counts, alike or not.
            grains = WHOLE
        movable = [Pattern.CONTIGUOUS]
        if isinstance(op, kernel.Load):
            movable.append(Pattern.UNALIGNED)
        for number, axis in enumerate(self.axes):
            others = [b for b in op.guards if not _is_edge(b, axis)]
            if (
                axis.width > 1
                and self._pattern(op, number) in movable
                and self.grains([], others, op.lookups)[number] is not Grain.PER_ELEMENT
            ):
                return _replaced(grains, number, Grain.PER_VECTOR), number
        return grains, None

    def _access(self, op: kernel.Access, function: str, arguments: list[str]) -> None:
        grains, vector = self._access_shape(op)
        guards, count = list(op.guards), []
        if vector is not None:
            axis = self.axes[vector]
            ragged = [b for b in guards if not is_uniform(b, axis.name, axis.width)]
            if ragged:
                left = reduce(expr.minimum, (extent - value for value, extent in ragged))
                count = [self.index.signed(left)]
        wanted = self.index.condition(guards)
        if isinstance(op, kernel.Store) and grains[1] is Grain.ONE and self.row_owner != "true":
            wanted = f"{self.row_owner} && {wanted}".removesuffix(" && true")
        lookups = ""
        for number, (lookup, size) in enumerate(zip(op.lookups, op.checks)):
            value = self.element(lookup, grains)
            wanted = f"checked({wanted}, {value}, {self.index(size)})"
            lookups += f"Index i{number} = {value}; "
        pointer = f"{self.buffers[op.buffer]} + {self.index.operand(op.offset)}"
        optional = [wanted, *count] if wanted != "true" else []
        statement = f"{lookups}{function}({', '.join([pointer, *arguments, *optional])});"
        statement = f"{{ {statement} }}" if lookups else statement
        self.lines.append(self.each(grains, statement, [op.offset, *_sizes(op.guards)]))


def _replaced[T](pair: tuple[T, T], axis: int, value: T) -> tuple[T, T]:
    return (value, pair[1]) if axis == 0 else (pair[0], value)


def _neutral(op: Combining) -> str:
    dtype = op.type.dtype.widened
    return spelling.constant(scalar.reduction_identity(op.kind, dtype), dtype)


def _combined(op: Combining, a: str, b: str) -> str:
    dtype = op.type.dtype.widened
    return spelling.call(scalar.REDUCTIONS[op.kind], [a, b], dtype, dtype)


def _meeting(op: Combining, scratch: int) -> str:
    """The last arguments of `reduce_rows` and `scan_rows`."""
    kind, total = spelling.register_type(op.type.dtype), _combined(op, "a", "b")
    return f"shared_base() + {scratch}, []({kind} a, {kind} b) {{ return {total}; }}"


def _is_edge(bound: Bound, axis: Axis) -> bool:
    """Whether the bound holds up to some position along the axis, and from there on does not."""
    start = bound.value - expr.symbol(axis.name)
    return axis.name not in expr.symbols(start) and expr.non_negative(start)


def _sizes(bounds: Iterable[Bound]) -> list[Size]:
    return [bound.value for bound in bounds]


def _rounded(value: str, op: Op) -> str:
    return f"round_to<{op.type.dtype.name}>({value})" if needs_rounding(op) else value
