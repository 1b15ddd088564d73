"""Matmul kernels: `tl.dot` on tiles from the copy engine."""

from itertools import product

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, fused, kernel
from mlc.dialects.types import type_of
from mlc.errors import InvalidIRError
from mlc.targets import KernelSource
from mlc.targets.tensor_maps import (
    batch_coordinates,
    is_column_major,
    moving_batch_dims,
    tensor_map,
)
from mlc.targets.triton import spelling
from mlc.targets.triton.schedule import TritonSchedule
from mlc.targets.triton.tile_code import TileCode

_PANEL_ROWS = 8
"""Tiles run down panels of this many rows, so that neighbours share operands in L2."""


def schedules(
    definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int
) -> list[TritonSchedule]:
    matmul = kernel.main_loop(definition, kernel.Matmul)
    *batch, rows, columns = (max(sizes.hint(n), 1) for n in definition.extents.values())
    groups = len(matmul.results)

    def cycles(tile: tuple[int, int]) -> float:
        m, n = tile
        waves = -(
            -sizes.hint(expr.product(batch)) * -(-rows // m) * -(-columns // n) // multiprocessors
        )
        return waves * max(m * n * groups / 32, (m + n * groups) * 3)

    widths = (32, 64, 128) if is_column_major(matmul.operands[1]) else (64, 128)
    tiles = [(m, n) for m, n in product((64, 128), widths) if m * n * groups <= 128 * 192]
    found = []
    for m, n in sorted(tiles, key=cycles):
        # Two blocks share a multiprocessor, so one's epilogue overlaps the other's main loop.
        stages = min(max(110 * 1024 // ((m + n * groups) * 128), 3), 6)
        choices = (8, 4) if m == 128 and n * groups > 64 else (4,)
        found += [TritonSchedule({"m": m, "n": n, "k": 64}, warps, stages) for warps in choices]
    return found


def emit(code: TileCode) -> KernelSource:
    definition, schedule = code.kernel, TritonSchedule.of(code.kernel)
    matmul = kernel.main_loop(definition, kernel.Matmul)
    tile, counts = definition.tile, definition.tile_counts
    down, across = (spelling.operand(counts[name]) for name in "mn")
    batch = {name: count for name, count in counts.items() if name not in ("m", "n")}
    code.split("block", {**batch, "tile": counts["m"] * counts["n"]})
    code.lines += [
        f"first = tile // ({_PANEL_ROWS} * {across}) * {_PANEL_ROWS}",
        f"height = tl.minimum({down} - first, {_PANEL_ROWS})",
        f"m0 = (first + (tile - first * {across}) % height).to(tl.int32) * {tile['m']}",
        f"n0 = ((tile - first * {across}) // height).to(tl.int32) * {tile['n']}",
    ]
    totals = [
        code.define(r, f"tl.zeros([{tile['m']}, {tile['n']}], tl.float32)") for r in matmul.results
    ]
    left, *rights = matmul.operands
    depth = spelling.index(type_of(left).shape[-1])
    with code.block(f"for k0 in range(0, tl.cast({depth}, tl.int32), {tile['k']}):"):
        code.lines.append(f"left = {_load(code, left, 'm', 'k')}")
        code.lines += [
            f"{t} = tl.dot(left, {_load(code, b, 'k', 'n')}, {t})" for t, b in zip(totals, rights)
        ]
    for name in "mn":
        code.span(name, f"{name}0.to({code.index_type})", tile[name], name == "n")
    code.add(kernel.epilogue_of(definition))
    return code.render(schedule.warps, schedule.stages)


def _load(code: TileCode, window: SSAValue, rows: str, columns: str) -> str:
    """Adds a descriptor for the operand, and gives the expression that loads one tile of it."""
    outer, inner = (columns, rows) if is_column_major(window) else (rows, columns)
    shape = [code.kernel.tile[outer], code.kernel.tile[inner]]
    if shape[1] < 64 or shape[0] > 256:
        raise InvalidIRError(
            f"@{code.kernel.symbol}: tile.{inner} must be at least 64, and tile.{outer} at most 256"
        )
    held = tensor_map(window, moving_batch_dims(code.kernel), shape[0])
    name, ones = f"map{len(code.tensor_maps)}", [1] * len(held.shape[2:])
    code.tensor_maps.append(held)
    code.signature[name] = (
        f"tensordesc<{spelling.signature_name(type_of(window).dtype)}{ones + shape}>"
    )
    batch = [
        f"tl.cast({spelling.index(i)}, tl.int32)" for i in batch_coordinates(code.kernel, held)
    ]
    loaded = f"{name}.load([{', '.join([*reversed(batch), outer + '0', inner + '0'])}])"
    return (
        loaded + (f".reshape({shape})" if ones else "") + (".T" if is_column_major(window) else "")
    )
