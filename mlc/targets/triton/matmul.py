"""Matmul kernels: `tl.dot` on tiles from the copy engine."""

from itertools import product

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, fused, indexing, kernel
from mlc.dialects.indexing import Bound
from mlc.dialects.patches import Patches
from mlc.dialects.types import DType, type_of
from mlc.errors import InvalidIRError
from mlc.targets import KernelSource
from mlc.targets.analysis import hinted_extents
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


def schedules(
    definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int
) -> list[TritonSchedule]:
    matmul = kernel.main_loop(definition, kernel.Matmul)
    batches, rows, columns = hinted_extents(definition, sizes)
    groups = len(matmul.results)

    size = type_of(matmul.operands[0]).dtype.size
    depth = max(SWIZZLE_BYTES // size, 64)

    def waves(m: int, n: int) -> int:
        tiles = batches * -(-rows // m) * -(-columns // n)
        return -(-tiles // multiprocessors)

    def cycles(tile: tuple[int, int]) -> float:
        m, n = tile
        if size == 4:  # Splitting is most of the work, and two blocks overlap theirs.
            return -(-waves(m, n) // 2) * (2 * m + n * groups)
        gathering = 3 if matmul.patches else 1
        return waves(m, n) * max(m * n * groups / 32, (gathering * m + n * groups) * 3)

    def schedule(m: int, n: int, warps: int, kilobytes: int, persistent: int = 0) -> TritonSchedule:
        rows = m + n * groups * (1 + 2 * matmul.rounds)
        stages = min(max(1024 * kilobytes // (rows * depth * size), 3), 6)
        tile = {"m": m, "n": n, "k": depth}
        return TritonSchedule(tile, warps, stages, persistent * multiprocessors)

    widths = [
        n
        for n in (16, 32, 64, 128)
        if (is_column_major(matmul.operands[1]) or n * size >= SWIZZLE_BYTES)
        and n >= kernel.RUN * definition.reduces_runs
    ]
    # fp32 also needs registers for the pieces of its operands.
    most = max(128 * 192 if size < 4 and not matmul.rounds else 64 * 96, 64 * widths[0] * groups)
    found = []
    for m, n in sorted(
        (t for t in product((64, 128), widths) if t[0] * t[1] * groups <= most), key=cycles
    ):
        # Where two blocks share a multiprocessor, one's epilogue overlaps the other's main loop.
        resident = 2 if waves(m, n) > 1 or size == 4 else 1
        choices = (4, 8)[:: -1 if matmul.patches else 1] if m == 128 and n * groups > 64 else (4,)
        # In a flattened loop, Triton does not overlap the products of several right operands.
        may_persist = waves(m, n) > resident and groups == 1
        for warps in choices:
            options = [schedule(m, n, warps, 110 if resident == 2 else 200)]
            if may_persist:
                # The epilogue cannot reuse the stages' memory, and with 8 warps it takes 32 KB.
                room, together = (100, 2) if resident == 2 and warps == 4 else (160, 1)
                is_first = size < 4 and together == 2
                options.insert(not is_first, schedule(m, n, warps, room, together))
            found += options
    is_plain = size < 4 and groups == 1 and not (matmul.patches or matmul.rounds)
    if is_plain and waves(128, 256) > 1 and columns >= 256:
        # It loads the least, but nothing overlaps its epilogue or fills its last wave.
        is_best = waves(128, 256) >= _MANY_WAVES
        found.insert(0 if is_best else 2, schedule(128, 256, 8, 160, 1))
    return found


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
    totals = [
        code.define(r, f"tl.zeros([{tile['m']}, {tile['n']}], tl.float32)") for r in matmul.results
    ]
    left, copies = matmul.operands[0], dict(zip(matmul.rights, matmul.copies))
    patches, steps = matmul.convolution, expr.ceil_div(type_of(left).shape[-1], tile["k"])
    all_steps = spelling.index(steps * (patches.taps if patches else 1))
    dot = "prelude.dot_f32" if type_of(left).dtype is DType.f32 else "tl.dot"
    for name in "mn":
        code.span(name, f"{name}0.to({code.index_type})", tile[name], name == "n")
    with code.block(f"for step in range(0, tl.cast({all_steps}, tl.int32)):"):
        if patches:
            code.lines.append(f"tap = tl.cast(step // {spelling.operand(steps)}, tl.int32)")
            code.lines.append(
                f"k0 = tl.cast(step % {spelling.operand(steps)}, tl.int32) * {tile['k']}"
            )
            code.lines.append(f"left = {_load_pixels(code, left, patches)}")
        else:
            code.lines.append(f"k0 = step * {tile['k']}")
            code.lines.append(f"left = {_load(code, left, 'm', 'k')}")
        for total, right in zip(totals, matmul.rights):
            loaded = _load(code, right, "k", "n", by_tap=bool(patches))
            loaded += ".to(left.dtype)" * matmul.rounds
            if right in copies:
                code.lines += [f"right = {loaded}", *_keep(code, copies[right], loaded := "right")]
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
    return loaded + f".reshape({shape})" * bool(ones) + ".T" * is_column_major(window)


def _keep(code: TileCode, copy: SSAValue, value: str) -> list[str]:
    """The first tile of rows writes out a step of a rounded right operand."""
    window, index = window_of(copy), (expr.symbol("k"), expr.symbol("n"))
    address = spelling.operand(indexing.offset(index, window.type.strides))
    mask = " & ".join(spelling.conditions(list(map(Bound, index, window.type.shape))))
    return [
        f"k = (k0 + tl.arange(0, {code.kernel.tile['k']})[:, None]).to({code.index_type})",
        f"tl.store({code.names[window.operands[0]]} + {address}, {value}, (m0 == 0) & {mask})",
    ]


def _load_pixels(code: TileCode, image: SSAValue, patches: Patches) -> str:
    """What one tap of the filter reads for each row of the tile."""
    window, tile = window_of(image), code.kernel.tile
    m, tap, c = map(expr.symbol, ("m", "tap", "c"))
    code.lines.append(f"c = k0 + tl.arange(0, {tile['k']})[None, :]")
    _, down, across = patches.pixels(window.type.shape)
    taps = tap // patches.filter[1], tap % patches.filter[1]
    h, w = map(patches.source, (0, 1), (m // across % down, m % across), taps)
    index = (m // (across * down), h, w, c)
    address = window.offset + indexing.offset(index, window.type.strides)
    mask = " & ".join(spelling.conditions(list(map(Bound, index, window.type.shape))))
    pointers = f"{code.names[window.operands[0]]} + {spelling.operand(address)}"
    return f"tl.load({pointers}, mask={mask}, other=0)"
