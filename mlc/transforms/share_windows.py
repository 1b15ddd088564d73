"""Lets neighbouring outputs of a depthwise convolution or a pool share their loads."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, fused, graph, kernel, scalar
from mlc.dialects.builder import Builder, SharingBuilder, block_like, erase
from mlc.dialects.expr import Size
from mlc.dialects.literals import expressions, substituted
from mlc.dialects.op import Op
from mlc.dialects.types import DType, type_of
from mlc.transforms.rewriting import map_operands

_PIXELS = (4, 5, 6, 3, 7, 2)
"""How many outputs a row may take, in order of preference. It has to divide the image's width."""
_MOST_KEPT = 0.6
_MOST_TAPS = 128
_WIDEST_WINDOW = 32
_WIDEST_PART = 16
_FEWEST_CHANNELS = 8


@dataclass(frozen=True)
class ShareWindows(ModulePass):
    """Gives each row of a sliding-window reduction several outputs, and unrolls the window's width.

    A thread then loads each weight once for all of them, and each pixel once for all the windows
    that it lies in. It acts where at least `fewest` rows remain to fill the GPU.
    """

    name = "share-windows"
    fewest: int = 200_000

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizes = core.Sizes(op)
        for old in list(op.ops):
            if isinstance(old, fused.KernelOp) and old.schedule is None:
                found = (x for x in _ways(old) if sizes.hint(x.parallel) >= self.fewest)
                if way := next(found, None):
                    Builder(old).add(way.kernel())
                    erase(old)


def _ways(old: fused.KernelOp) -> Iterator["_Sharing"]:
    """Those in which the windows of a row's outputs overlap."""
    ops, taps = list(core.ops_of(old.body)), old.extents["n"]
    is_plain = not any(isinstance(op, kernel.Store) and op.combine for op in ops)
    reductions = [type(op) for op in ops if isinstance(op, graph.Reduction)]
    if reductions != [fused.ReduceOp] or not is_plain:
        return
    channels = min((n for n in _moduli(ops, "m") if n >= _FEWEST_CHANNELS), default=None)
    if not channels or not isinstance(taps, int):
        return
    loads = [op for op in ops if isinstance(op, kernel.Load)]
    width = min(_moduli(ops, "n"), default=taps)
    if taps > _MOST_TAPS and width < taps:  # The window is an image, as in a filter's gradient.
        width = max(part for part in range(1, _WIDEST_PART + 1) if width % part == 0)
    if width > _WIDEST_WINDOW or taps % width != 0:
        return
    for pixels in _PIXELS:
        if old.extents["m"] % (channels * pixels) == 0:
            way = _Sharing(old, channels, pixels, width)
            if way.pays([op for op in loads if "n" in expr.symbols(op.offset)]):
                yield way


def _moduli(ops: list[Op], name: str) -> set[int]:
    """The numbers by which the ops divide an index into digits."""
    values = (value for op in ops for value in expressions(tuple(op.literals.values())))
    atoms = (atom for value in values for atom in expr.atoms(value) if atom.kind != "max")
    return {a.right for a in atoms if a.left == expr.symbol(name) and isinstance(a.right, int)}


class _Sharing:
    """Copies a kernel's ops for each of `pixels` outputs and `width` taps, but equal ones once."""

    def __init__(self, old: fused.KernelOp, channels: int, pixels: int, width: int) -> None:
        self.old, self.channels, self.pixels, self.width = old, channels, pixels, width
        self.extents = {"m": old.extents["m"] // pixels, "n": old.extents["n"] // width}
        self.block, self.buffers = block_like(old.body.args)
        self.build = SharingBuilder(self.block)
        self._copies: dict[tuple[Op, int, int], Op] = {}

    @property
    def parallel(self) -> Size:
        """How many rows there are, or parts of rows if they are long enough to be shared out."""
        rows, columns = self.extents.values()
        return rows * (1 if expr.non_negative(_MOST_TAPS - columns * self.width) else columns)

    def position(self, pixel: int, tap: int) -> dict[str, Size]:
        m, n = map(expr.index, self.extents, self.extents.values())
        row = (m // self.channels * self.pixels + pixel) * self.channels + m % self.channels
        return {"m": row, "n": n * self.width + tap}

    def pays(self, loads: list[kernel.Load]) -> bool:
        """Whether some windows overlap, and enough loads are spared."""
        pairs = list(product(range(self.pixels), range(self.width)))
        counts = [
            len({substituted((load.offset, load.guards), self.position(*pair)) for pair in pairs})
            for load in loads
        ]
        overlaps = any(max(self.pixels, self.width) < count < len(pairs) for count in counts)
        return overlaps and sum(counts) <= _MOST_KEPT * len(pairs) * len(loads)

    def kernel(self) -> fused.KernelOp:
        for op in core.ops_of(self.old.body):
            if isinstance(op, fused.ReduceOp):
                self._reduce(op)
            elif not op.results:
                for pixel, tap in product(range(self.pixels), range(self.width)):
                    self._copy(op, pixel, tap)
        old, domain = self.old, kernel.domain_of(*self.extents.values())
        return fused.KernelOp(body=self.block, symbol=old.symbol, inputs=old.inputs, domain=domain)

    def _reduce(self, op: fused.ReduceOp) -> None:
        """Tap by tap, so that few values are live at once."""
        term, totals = op.operands[0], dict[int, SSAValue]()
        is_dot = op.kind == "sum" and type_of(term).dtype is DType.f32
        factors = map_operands(term, "mul") if is_dot else []
        combine = "fma" if factors else scalar.REDUCTIONS[op.kind]
        for tap, pixel in product(range(self.width), range(self.pixels)):
            if tap == 0:
                totals[pixel] = self._value(term, pixel, tap)
            else:
                values = [self._value(x, pixel, tap) for x in factors or [term]]
                totals[pixel] = self.build.map(combine, *values, totals[pixel])
        self.build.location = op.location
        for pixel, total in totals.items():
            new = self.build.add(fused.ReduceOp([total], op.type, kind=op.kind))
            self._copies |= {(op, pixel, tap): new for tap in range(self.width)}

    def _value(self, value: SSAValue, pixel: int, tap: int) -> SSAValue:
        if isinstance(value.owner, Op):
            return self._copy(value.owner, pixel, tap).result
        return self.buffers[value]

    def _copy(self, op: Op, pixel: int, tap: int) -> Op:
        if (op, pixel, tap) not in self._copies:
            operands = [self._value(x, pixel, tap) for x in op.operands]
            literals = op.literals_at(self.position(pixel, tap))
            copy = type(op)(operands, op.result_types, **literals)
            self.build.location = op.location
            self._copies[op, pixel, tap] = self.build.add_once(copy)
        return self._copies[op, pixel, tap]
