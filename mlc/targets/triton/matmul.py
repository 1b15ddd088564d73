"""Matmul kernels: `tl.dot` on tiles from the copy engine."""

from collections.abc import Iterator
from itertools import product

from xdsl.ir import SSAValue

from mlc.dialects import expr, indexing, kernel
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.patches import Patches
from mlc.dialects.types import type_of
from mlc.errors import InvalidIRError
from mlc.targets import KernelSource
from mlc.targets.integers import ceil_div
from mlc.targets.problem import Problem
from mlc.targets.tensor_maps import (
    SWIZZLE_BYTES,
    batch_coordinates,
    is_column_major,
    moving_batch_dims,
    tensor_map,
    window_of,
)
from mlc.targets.triton import spelling
from mlc.targets.triton.schedule import TritonSchedule
from mlc.targets.triton.tile_code import TileCode

_PANEL_ROWS = 8
"""Tiles run down panels of this many rows, so that neighbours share operands in L2."""
_MANY_WAVES = 8


def schedules(problem: Problem) -> list[TritonSchedule]:
    model = _MatmulModel(problem)
    found = [each for m, n in model.tiles() for each in model.schedules_for(m, n)]
    waves = problem.waves(128, 256)
    if model.is_plain and waves > 1 and problem.columns >= 256:
        # It loads the least, but nothing overlaps its epilogue or fills its last wave.
        widest = model.schedule(128, 256, warps=8, kilobytes=160, persistent=1)
        found.insert(0 if waves >= _MANY_WAVES else 2, widest)
    return found


class _MatmulModel:
    def __init__(self, problem: Problem) -> None:
        self.problem, self.op = problem, kernel.main_loop(problem.kernel, kernel.Matmul)
        self.groups, self.size = len(self.op.results), type_of(self.op.operands[0]).dtype.size
        self.is_f32 = self.size == 4
        self.is_plain = self.groups == 1 and not (self.is_f32 or self.op.patches or self.op.rounds)

    def tiles(self) -> list[tuple[int, int]]:
        """Rows and columns, the fastest first."""
        narrowest = 16 if is_column_major(self.op.operands[1]) else SWIZZLE_BYTES // self.size
        if self.problem.kernel.reduces_runs:
            narrowest = max(narrowest, kernel.RUN)
        widths = [n for n in (16, 32, 64, 128) if n >= narrowest]
        # fp32 also needs registers for the pieces of its operands.
        sums = 64 * 96 if self.is_f32 or self.op.rounds else 128 * 192
        most = max(sums, 64 * narrowest * self.groups)
        fitting = ((m, n) for m, n in product((64, 128), widths) if m * n * self.groups <= most)
        return sorted(fitting, key=self.cycles)

    def cycles(self, tile: tuple[int, int]) -> float:
        rows, width, waves = tile[0], tile[1] * self.groups, self.problem.waves(*tile)
        if self.is_f32:  # Splitting is most of the work, and two blocks overlap theirs.
            return ceil_div(waves, 2) * (2 * rows + width)
        gathering = 3 if self.op.patches else 1
        return waves * max(rows * width / 32, (gathering * rows + width) * 3)

    def schedules_for(self, m: int, n: int) -> Iterator[TritonSchedule]:
        waves = self.problem.waves(m, n)
        # Where two blocks share a multiprocessor, one's epilogue overlaps the other's main loop.
        resident = 2 if waves > 1 or self.is_f32 else 1
        choices = (4,)
        if m == 128 and n * self.groups > 64:
            choices = (8, 4) if self.op.patches else (4, 8)
        for warps in choices:
            plain = self.schedule(m, n, warps, kilobytes=110 if resident == 2 else 200)
            # In a flattened loop, Triton does not overlap the products of several right operands.
            if waves <= resident or self.groups > 1:
                yield plain
            # The epilogue cannot reuse the stages' memory, and with 8 warps it takes 32 KB.
            elif warps == 8:
                yield from (plain, self.schedule(m, n, warps, kilobytes=160, persistent=1))
            else:
                persistent = self.schedule(m, n, warps, kilobytes=100, persistent=2)
                yield from (plain, persistent) if self.is_f32 else (persistent, plain)

    def schedule(
        self, m: int, n: int, warps: int, kilobytes: int, persistent: int = 0
    ) -> TritonSchedule:
        """The stages take about `kilobytes`. Each multiprocessor has `persistent` blocks."""
        depth = max(SWIZZLE_BYTES // self.size, 64)
        rows = m + n * self.groups * (3 if self.op.rounds else 1)
        stages = min(max(1024 * kilobytes // (rows * depth * self.size), 3), 6)
        blocks = persistent * self.problem.multiprocessors
        return TritonSchedule({"m": m, "n": n, "k": depth}, warps, stages, blocks)


def emit(code: TileCode) -> KernelSource:
    schedule = TritonSchedule.of(code.kernel)
    if schedule.blocks:
        # Flattened into one loop, a tile's first loads overlap the epilogue of the tile before.
        tiles = spelling.index(expr.product(code.kernel.tile_counts.values()))
        steps = f"tl.program_id(0), tl.cast({tiles}, tl.int32), {schedule.blocks}"
        with code.block(f"for turn in tl.range({steps}, flatten=True):"):
            code.lines.append(f"number = tl.cast(turn, {code.index_type})")
            _add_tile(code, "number")
    else:
        _add_tile(code, "block")
    return code.render(schedule.warps, schedule.stages)


def _add_tile(code: TileCode, position: str) -> None:
    definition = code.kernel
    matmul = kernel.main_loop(definition, kernel.Matmul)
    tile, counts = definition.tile, definition.tile_counts
    down, across = (spelling.operand(counts[name]) for name in "mn")
    batch = {name: count for name, count in counts.items() if name not in ("m", "n")}
    code.split(position, {**batch, "tile": counts["m"] * counts["n"]})
    code.lines += [
        f"first = tile // ({_PANEL_ROWS} * {across}) * {_PANEL_ROWS}",
        f"height = tl.minimum({down} - first, {_PANEL_ROWS})",
        f"m0 = (first + (tile - first * {across}) % height).to(tl.int32) * {tile['m']}",
        f"n0 = ((tile - first * {across}) // height).to(tl.int32) * {tile['n']}",
    ]
    totals = [code.define(x, spelling.zeros(tile["m"], tile["n"])) for x in matmul.results]
    left, copies = matmul.operands[0], dict(zip(matmul.rights, matmul.copies))
    patches, steps = matmul.convolution, expr.ceil_div(type_of(left).shape[-1], tile["k"])
    all_steps = spelling.index(steps * (patches.taps if patches else 1))
    dot = spelling.dot(type_of(left).dtype)
    for name in "mn":
        code.span(name, f"{name}0.to({code.index_type})", tile[name], name == "n")
    with code.block(f"for step in range(0, tl.cast({all_steps}, tl.int32)):"):
        if patches:
            per_tap = spelling.operand(steps)
            code.lines.append(f"tap = tl.cast(step // {per_tap}, tl.int32)")
            code.lines.append(f"k0 = tl.cast(step % {per_tap}, tl.int32) * {tile['k']}")
            code.lines.append(f"left = {_load_pixels(code, left, patches)}")
        else:
            code.lines.append(f"k0 = step * {tile['k']}")
            code.lines.append(f"left = {_load(code, left, 'm', 'k')}")
        for total, right in zip(totals, matmul.rights):
            loaded = _load(code, right, "k", "n", by_tap=bool(patches))
            if matmul.rounds:
                loaded += ".to(left.dtype)"
            if right in copies:
                code.lines += [f"right = {loaded}", *_keep(code, copies[right], "right")]
                loaded = "right"
            code.lines.append(f"{total} = {dot}(left, {loaded}, {total})")
    # If a cast is the first to read the sums, the assembler waits after every product of the loop.
    code.lines += [f"{total} += 0.0" for total in totals]
    code.add(kernel.epilogue_of(definition))


def _load(code: TileCode, window: SSAValue, rows: str, columns: str, by_tap: bool = False) -> str:
    """Adds a descriptor for the operand, and gives the expression that loads one tile of it."""
    outer, inner = (columns, rows) if is_column_major(window) else (rows, columns)
    shape = [code.kernel.tile[outer], code.kernel.tile[inner]]
    held = tensor_map(window, [0] if by_tap else moving_batch_dims(code.kernel), shape[0])
    if shape[1] < held.box[0] or shape[0] > 256:
        limits = f"tile.{inner} must be at least {held.box[0]}, and tile.{outer} at most 256"
        raise InvalidIRError(f"@{code.kernel.symbol}: {limits}")
    name, ones = f"map{len(code.tensor_maps)}", [1] * len(held.shape[2:])
    code.tensor_maps.append(held)
    dtype = spelling.signature_name(type_of(window).dtype)
    code.signature[name] = f"tensordesc<{dtype}{ones + shape}>"
    places = (
        [expr.symbol("tap") % held.shape[2]] if by_tap else batch_coordinates(code.kernel, held)
    )
    batch = [f"tl.cast({spelling.index(place)}, tl.int32)" for place in reversed(places)]
    loaded = f"{name}.load([{', '.join([*batch, outer + '0', inner + '0'])}])"
    if ones:
        loaded += f".reshape({shape})"
    return f"{loaded}.T" if is_column_major(window) else loaded


def _keep(code: TileCode, copy: SSAValue, value: str) -> list[str]:
    """The first tile of rows writes out a step of a rounded right operand."""
    pointers, mask = _element(code, copy, (expr.symbol("k"), expr.symbol("n")))
    return [
        f"k = (k0 + tl.arange(0, {code.kernel.tile['k']})[:, None]).to({code.index_type})",
        f"tl.store({pointers}, {value}, (m0 == 0) & {mask})",
    ]


def _load_pixels(code: TileCode, image: SSAValue, patches: Patches) -> str:
    """What one tap of the filter reads for each row of the tile."""
    m, tap, c = map(expr.symbol, ("m", "tap", "c"))
    code.lines.append(f"c = k0 + tl.arange(0, {code.kernel.tile['k']})[None, :]")
    _, down, across = patches.pixels(type_of(image).shape)
    h = patches.source(0, m // across % down, tap // patches.filter[1])
    w = patches.source(1, m % across, tap % patches.filter[1])
    pointers, mask = _element(code, image, (m // (across * down), h, w, c))
    return f"tl.load({pointers}, mask={mask}, other=0)"


def _element(code: TileCode, value: SSAValue, index: tuple[Size, ...]) -> tuple[str, str]:
    """The pointers to an operand at `index`, and the mask of those that lie inside it."""
    window = window_of(value)
    address = window.offset + indexing.offset(index, window.type.strides)
    mask = " & ".join(spelling.conditions(list(map(Bound, index, window.type.shape))))
    return f"{code.names[window.operands[0]]} + {spelling.operand(address)}", mask
