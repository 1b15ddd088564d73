"""Matmul and convolution kernels: what a schedule says, and the source that it gives."""

from dataclasses import dataclass
from functools import cached_property

from xdsl.ir import SSAValue

from mlc.dialects import expr
from mlc.dialects.kernel import Kernel, Matmul, epilogue_of, main_loop
from mlc.dialects.types import DType, type_of
from mlc.targets import KernelSource
from mlc.targets.cuda import tensor_cores
from mlc.targets.cuda.source import SHARED_BYTES, CudaSchedule, KernelFile, Product
from mlc.targets.cuda.tensor_cores import BARRIER_BYTES, STAGING_BYTES, TensorCoreCode
from mlc.targets.integers import ceil_div
from mlc.targets.tensor_maps import (
    TensorMap,
    image_map,
    is_column_major,
    moving_batch_dims,
    tensor_map,
    window_of,
    woven,
)


class Operands:
    """What the main loop of one kernel multiplies."""

    def __init__(self, kernel: Kernel) -> None:
        self.op = main_loop(kernel, Matmul)
        self.left, self.rights, self.rounds = self.op.operands[0], self.op.rights, self.op.rounds
        self.dtype = type_of(self.left).dtype
        self.groups = len(self.rights)
        self.is_f32 = self.dtype is DType.f32
        self.depth = type_of(self.left).shape[-1]
        self.step_depth = max(128 // self.dtype.size, 64)
        # The tensor cores call an operand transposed if it is not contiguous along the depth.
        self.left_transposed = is_column_major(self.left)
        self.right_transposed = not is_column_major(self.rights[0])
        vector = tensor_cores.store_vector(kernel)
        self.by_lanes = vector == 1
        """Whether the epilogue gives each thread single columns, and not vectors."""
        self.can_weave = (
            vector == 8
            and not (self.right_transposed or self.is_f32)
            and kernel.extents["n"] % 8 == 0
            and len(moving_batch_dims(kernel)) <= 1
        )
        loads = tensor_cores.early_loads(epilogue_of(kernel))
        self._row_loads = [] if self.by_lanes else tensor_cores.row_loads(loads)
        self._chunk_loads = [
            (op.type.dtype.size, "m" in expr.symbols(op.offset))
            for op in loads
            if op not in self._row_loads
        ]

    def width(self, right: SSAValue) -> expr.Size:
        """A right operand's contiguous extent."""
        return type_of(right).shape[-1 if self.right_transposed else -2]

    def row_registers(self, slabs: int) -> int:
        """For what the epilogue loads once for each row."""
        return sum(2 * slabs if "m" in expr.symbols(op.offset) else 1 for op in self._row_loads)

    def chunk_registers(self, slabs: int) -> int:
        """For what it loads for each 32 columns."""
        if self.by_lanes:
            return sum(16 * slabs if by_row else 1 for _, by_row in self._chunk_loads)
        return sum(2 * size * (2 * slabs if by_row else 1) for size, by_row in self._chunk_loads)

    @cached_property
    def steps(self) -> expr.Size:
        patches = self.op.convolution
        return (patches.taps if patches else 1) * expr.ceil_div(self.depth, self.step_depth)


@dataclass(frozen=True)
class MatmulSchedule(CudaSchedule):
    stages: int
    consumers: int
    panel: int
    """How many tiles along `n` are finished, for all `m`, before the next ones."""
    blocks: int = 0
    pingpong: bool = False
    cluster: int = 1
    split: int = 1
    direct: bool = False
    """Whether the right operands are woven as they load, so that sums need no rearranging."""
    rolled: bool = False
    """Whether the epilogue is a loop over 32 columns at a time, and not written out for each."""

    @property
    def sharers(self) -> int:
        """How many consumers work on one tile."""
        return 1 if self.pingpong else self.consumers

    @property
    def staging_bytes(self) -> int:
        return self.consumers * STAGING_BYTES if self.split == 1 and not self.direct else 0

    @property
    def slabs(self) -> int:
        """Of 64 rows, for each consumer."""
        return self.tile["m"] // (64 * self.sharers)

    def accumulators(self, operands: Operands) -> int:
        """For each consumer thread."""
        count = self.tile["m"] * self.tile["n"] * operands.groups // (128 * self.sharers)
        return 3 * count + 48 if operands.is_f32 else count

    def spare_registers(self, operands: Operands) -> int:
        """Those that the loads of the epilogue's chunks can have."""
        limit = {1: 216, 2: 192 if operands.is_f32 else 208, 3: 136}[self.consumers]
        return limit - self.accumulators(operands) - operands.row_registers(self.slabs)

    def live_values(self, operands: Operands) -> int:
        """Registers for the sums and for the epilogue's first loads."""
        loads = operands.row_registers(self.slabs) + operands.chunk_registers(self.slabs)
        return self.accumulators(operands) + loads + self.rounding_registers(operands)

    def rounding_registers(self, operands: Operands) -> int:
        pieces = ceil_div(operands.groups * self.tile["n"], 16 * self.consumers)
        return 4 * pieces + 16 if operands.rounds else 0

    def fetches_early(self, operands: Operands) -> bool:
        """Whether registers are left to start the epilogue's loads before the main loop."""
        spare = self.spare_registers(operands) - self.rounding_registers(operands)
        return spare >= operands.chunk_registers(self.slabs)

    def stage_bytes(self, operands: Operands) -> int:
        extent = self.tile["m"] + operands.groups * self.tile["n"] * (2 if operands.rounds else 1)
        return extent * self.tile["k"] * operands.dtype.size

    def shared_bytes(self, operands: Operands) -> int:
        notes = 8 * operands.groups * self.tile["n"] + BARRIER_BYTES if operands.is_f32 else 0
        ring = self.stages * (self.stage_bytes(operands) + BARRIER_BYTES)
        return ring + (self.stages + 1) * notes + self.staging_bytes

    def rules(self, kernel: Kernel) -> dict[str, bool]:
        return self.rules_for(Operands(kernel))

    def rules_for(self, operands: Operands) -> dict[str, bool]:
        rows, columns, groups = self.tile["m"], self.tile["n"], operands.groups
        row_unit, column_unit = 64 * self.sharers, 16
        if operands.right_transposed:  # Its boxes are 128 bytes wide.
            column_unit = 32 if operands.is_f32 else 64
        is_alike = len(set(map(is_column_major, operands.rights))) == 1
        is_transposed = operands.left_transposed or operands.right_transposed
        rows_fit = rows % row_unit == 0 and rows <= 256
        sums_fit = self.accumulators(operands) <= (96 if self.consumers == 3 else 192)
        cluster_fits = self.cluster <= 2 and self.blocks % self.cluster == 0
        rules = {
            "the right operands must be laid out alike": is_alike,
            "there are at most 3 consumers": self.consumers <= 3,
            "pingpong takes 2 consumers": self.consumers == 2 or not self.pingpong,
            f"tile.m must be a multiple of {row_unit}, up to 256": rows_fit,
            f"tile.n must be a multiple of {column_unit}": columns % column_unit == 0,
            f"tile.n must be at most {256 // groups}": groups * columns <= 256,
            f"tile.k must be {operands.step_depth}": self.tile["k"] == operands.step_depth,
            "the accumulators must fit in registers": sums_fit,
            "there must be 2 stages or more": self.stages >= 2,
            "the stages must fit in shared memory": self.shared_bytes(operands) <= SHARED_BYTES,
            "cluster must be 1 or 2, and divide blocks": cluster_fits,
        }
        if self.split > 1:
            rules |= self._split_rules(operands)
        if self.direct:
            is_woven = operands.can_weave and columns % 32 == 0 and self.split == 1
            rules["direct needs operands that can be woven, whole chunks and no split"] = is_woven
        if operands.rounds:
            can_round = not self.pingpong and operands.width(operands.rights[0]) % 8 == 0
            rules["rounding needs rows of whole 16 bytes, and no pingpong"] = can_round
        if operands.is_f32:
            has_one_slab = not self.pingpong and rows == row_unit and self.consumers <= 2
            rules["fp32 takes 64 rows for each of 1 or 2 consumers"] = has_one_slab
        if operands.dtype is DType.f8:
            rules["FP8 operands must be contiguous along the depth"] = not is_transposed
        return rules

    def _split_rules(self, operands: Operands) -> dict[str, bool]:
        has_own_tile = not self.pingpong and self.cluster == 1 and not self.blocks
        chunks = (4 * self.sharers * ceil_div(self.tile["n"], 32) + self.split - 1) * self.slabs
        sums_fit = chunks * operands.groups * 2048 <= self.stages * self.stage_bytes(operands)
        may_split = has_own_tile and sums_fit and self.split <= 8
        return {
            "split needs a block for each tile, and stages that hold its sums": may_split,
            "split needs a step for each block": expr.non_negative(operands.steps - self.split),
        }


def emit(file: KernelFile) -> KernelSource:
    schedule, operands = MatmulSchedule.of(file.kernel), Operands(file.kernel)
    tile, code = schedule.tile, TensorCoreCode(file, schedule.tile["n"])
    rows, columns = (file.kernel.extents[name] for name in "mn")
    # Rows that the matrix does not have are not loaded. What they give is never stored.
    is_short = isinstance(rows, int) and not (operands.left_transposed or operands.is_f32)
    unused_rows = max(tile["m"] - rows, 0) if is_short else 0
    left_rows = tile["k" if operands.left_transposed else "m"] - unused_rows
    right_rows = tile["k" if operands.right_transposed else "n"] // schedule.cluster
    if patches := operands.op.convolution:
        maps = [image_map(operands.left, patches, left_rows)]
        maps += [tensor_map(right, [0], right_rows) for right in operands.rights]
        _add_operands_by_tap(code, maps[1:])
        positions = ", ".join(
            f"u32({file.index(n)})" for n in patches.pixels(type_of(operands.left).shape)[1:]
        )
        geometry = f"Patches<{', '.join(str(n) for pair in patches for n in pair)}>{{{positions}}}"
    else:
        windows = [operands.left, *operands.rights]
        maps = code.operands(windows, [left_rows, *[right_rows] * operands.groups])
        geometry = "NoPatches{}"
    if schedule.direct:
        maps[1:] = map(woven, maps[1:])
    code.epilogue(operands.op, schedule.slabs)
    hooks = ["operand", "Fetches(fetch_rows, fetch)", "finish"]
    if operands.is_f32:
        code.elements(maps)
        hooks.append("element")
    if operands.op.copies:
        _add_copies(code, operands)
        hooks.append("copy")
    sizes = map(file.index, (rows, columns, operands.depth))
    arguments = ["order", code.batch_count, *sizes, geometry, *hooks]
    code.lines.append(f"matmul<Schedule>({', '.join(arguments)});")

    threads, registers = tensor_cores.threads_and_registers(
        schedule.consumers, schedule.live_values(operands), 88 if operands.is_f32 else 0
    )
    constants = {
        "ROWS": tile["m"],
        "COLUMNS": tile["n"],
        "DEPTH": tile["k"],
        "GROUPS": operands.groups,
        "UNUSED_ROWS": unused_rows,
        "OVERLAP_M": rows % 8 == 0 or not operands.left_transposed,
        "OVERLAP_N": columns % 8 == 0 or (code.vector == 1 and not operands.right_transposed),
        "VECTOR": code.vector,
        "FETCH_EARLY": schedule.fetches_early(operands),
        "SPARE": schedule.spare_registers(operands),
        "A_TRANSPOSED": operands.left_transposed,
        "B_TRANSPOSED": operands.right_transposed,
        "ROUNDS": operands.rounds,
        "REGISTERS": registers,
        **schedule.constants("stages", "consumers", "pingpong", "cluster", "split", "direct"),
        **schedule.constants("rolled", "panel", "backwards", "staging_bytes"),
    }
    dtype, width = operands.dtype.name, operands.groups * tile["n"]
    if operands.is_f32:  # The tensor cores multiply pieces of the operands.
        product = Product("f16", width, from_registers=True)
    else:
        product = Product(dtype, width, operands.left_transposed, operands.right_transposed)
    return file.render(
        code.lines,
        maps,
        header="matmul_f32.cuh" if operands.is_f32 else "matmul.cuh",
        constants=constants,
        products=[product],
        threads=threads,
        shared_bytes=schedule.shared_bytes(operands),
        cluster=schedule.cluster * schedule.split,
    )


def _add_copies(code: TensorCoreCode, operands: Operands) -> None:
    """Adds the function `copy`, which says where each rounded right operand is written."""
    copies, index = operands.op.copies, code.file.index
    *others, last = (code.file.buffers[window_of(copy).operands[0]] for copy in copies)
    start = "".join(f"group == {number} ? {name} : " for number, name in enumerate(others)) + last
    width = operands.width(copies[0])
    sizes = f"u32({index(type_of(copies[0]).numel // width)}), u32({index(width)})"
    copy = f"Copy<{operands.dtype.name}>{{{start}, {sizes}}}"
    code.lines += [f"auto copy = [&](u32 group) INLINE {{ return {copy}; }};", ""]


def _add_operands_by_tap(code: TensorCoreCode, filters: list[TensorMap]) -> None:
    """Adds the function `operand` for a convolution, whose right operands go by tap."""
    choice = "".join(f"which == {number} ? &map{number} : " for number in range(len(filters)))
    tap = "0" if filters[0].shape[2] == 1 else "int(tap)"
    matrix = f"Matrix<3>{{{choice}&map{len(filters)}, {{{tap}}}}}"
    code.add_function("operand", "int which, Index tap", [f"return {matrix};"])
