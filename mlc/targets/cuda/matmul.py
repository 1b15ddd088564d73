"""Matmul kernels: their schedules, the cost model that picks one, and their source."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product

from mlc.dialects import core, expr, fused, kernel, scalar
from mlc.dialects.kernel import Kernel, Matmul, main_loop
from mlc.dialects.types import type_of
from mlc.targets import KernelSource
from mlc.targets.cuda import tensor_cores
from mlc.targets.cuda.source import SHARED_BYTES, KernelFile
from mlc.targets.cuda.tensor_cores import BARRIER_BYTES, STAGING_BYTES, Product, TensorCoreCode
from mlc.targets.schedules import TileSchedule
from mlc.targets.tensor_maps import is_column_major

DEPTH = 64
_L2_PANEL_BYTES = 12 << 20


@dataclass(frozen=True)
class MatmulSchedule(TileSchedule):
    stages: int
    consumers: int
    blocks: int
    panel: int
    """How many tiles along `n` are finished, for all `m`, before the next ones."""
    pingpong: bool = False
    cluster: int = 1
    prefetch: int = 0
    """How many steps of the right operands go to L2 before the previous kernel has ended."""

    def accumulators(self, groups: int) -> int:
        """For each consumer thread."""
        return (
            self.tile["m"]
            * self.tile["n"]
            * groups
            // (128 * (1 if self.pingpong else self.consumers))
        )

    def stage_bytes(self, groups: int) -> int:
        return (self.tile["m"] + groups * self.tile["n"]) * DEPTH * 2 + BARRIER_BYTES

    def shared_bytes(self, groups: int) -> int:
        return self.stages * self.stage_bytes(groups) + self.consumers * STAGING_BYTES

    def faults(self, kernel: Kernel) -> dict[str, bool]:
        matmul = main_loop(kernel, Matmul)
        groups, rows = len(matmul.results), 64 * (1 if self.pingpong else self.consumers)
        columns = 32 if is_column_major(matmul.operands[1]) else 64
        alike = len({is_column_major(b) for b in matmul.operands[1:]}) == 1
        return {
            "the right operands must be laid out alike": not alike,
            "consumers must be 1, 2 or 3, and 2 for pingpong": self.consumers > 3
            or (self.pingpong and self.consumers != 2),
            f"tile.m must be a multiple of {rows}, up to 256": self.tile["m"] % rows != 0
            or self.tile["m"] > 256,
            f"tile.n must be a multiple of {columns}": self.tile["n"] % columns != 0,
            f"tile.n must be at most {256 // groups}": groups * self.tile["n"] > 256,
            f"tile.k must be {DEPTH}": self.tile["k"] != DEPTH,
            "the accumulators do not fit in registers": self.accumulators(groups)
            > (128 if self.consumers == 3 else 192),
            "stages must be at least 2": self.stages < 2,
            "the stages do not fit in shared memory": self.shared_bytes(groups) > SHARED_BYTES,
            "cluster must be 1 or 2, and divide blocks": self.cluster not in (1, 2)
            or self.blocks % self.cluster != 0,
        }


class MatmulModel:
    """Estimates a schedule's time, in cycles, from the sizes alone."""

    def __init__(self, definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int) -> None:
        self.kernel, self.multiprocessors = definition, multiprocessors
        matmul = main_loop(definition, Matmul)
        *batch, self.rows, self.columns = (
            max(sizes.hint(n), 1) for n in definition.extents.values()
        )
        self.batches = sizes.hint(expr.product(batch))
        self.steps = -(-sizes.hint(type_of(matmul.operands[0]).shape[-1]) // DEPTH)
        self.groups = len(matmul.results)
        ops = list(definition.body.ops)
        work = sum(scalar.FUNCTIONS[op.function].cost for op in ops if isinstance(op, core.MapOp))
        accesses = [op for op in ops if isinstance(op, kernel.Access)]
        self.streams = sum({"m", "n"} <= expr.symbols(op.offset) for op in accesses)
        self.epilogue_work = work + 2 * len(accesses) + 2 * self.groups

    def tiles(self, schedule: MatmulSchedule) -> int:
        down = -(-self.rows // (schedule.tile["m"] * schedule.cluster)) * schedule.cluster
        return self.batches * down * -(-self.columns // schedule.tile["n"])

    def candidates(self) -> Iterator[MatmulSchedule]:
        shapes = ((64, 1, False), (128, 2, False), (256, 2, False), (64, 2, True), (128, 2, True))
        for (rows, consumers, pingpong), columns, cluster in product(
            shapes, range(32, 257, 32), (1, 2)
        ):
            tile = {"m": rows, "n": columns, "k": DEPTH}
            panel = max(
                _L2_PANEL_BYTES // max(columns * self.groups * self.steps * DEPTH * 2, 1), 8
            )
            blocks = max(self.multiprocessors // cluster, 1) * cluster
            panel = min(panel, -(-self.columns // columns))
            schedule = MatmulSchedule(tile, 2, consumers, blocks, panel, pingpong, cluster)
            is_one_wave = self.tiles(schedule) <= self.multiprocessors
            # Half the shared memory is left to the next kernel where start-up time matters.
            is_lean = is_one_wave and schedule.accumulators(self.groups) <= 64
            room = (
                SHARED_BYTES // 2 - 1024 if is_lean else SHARED_BYTES
            ) - consumers * STAGING_BYTES
            stages = min(room // schedule.stage_bytes(self.groups), 8)
            schedule = replace(schedule, stages=stages, prefetch=min(self.steps, 64) * is_one_wave)
            fits = schedule.accumulators(self.groups) <= (
                160 if self.streams <= self.groups else 128
            )
            if stages >= 3 and fits and not any(schedule.faults(self.kernel).values()):
                yield schedule

    def cycles(self, schedule: MatmulSchedule) -> float:
        rows, width = schedule.tile["m"], self.groups * schedule.tile["n"]
        waves = -(-self.tiles(schedule) // self.multiprocessors)
        multiply = rows * max(width, 32 + width // 2) / 32
        load = (rows + width / schedule.cluster) * DEPTH * 2 / 48
        main_loop = self.steps * max(multiply, load)
        elements = rows * schedule.tile["n"]
        warps = 1 if schedule.pingpong else schedule.consumers
        epilogue = elements * self.epilogue_work / 128 * (1 + 0.6 / warps) + 300
        start = 400 * (schedule.cluster - 1)
        if schedule.pingpong:
            return (
                start
                + main_loop
                + epilogue
                + (waves - 1) * max(main_loop, (main_loop + epilogue) / 2)
            )
        return start + waves * (main_loop + epilogue)


def schedules(
    definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int
) -> list[MatmulSchedule]:
    model = MatmulModel(definition, sizes, multiprocessors)
    return sorted(model.candidates(), key=model.cycles)


def emit(file: KernelFile) -> KernelSource:
    schedule, matmul = MatmulSchedule.of(file.kernel), main_loop(file.kernel, Matmul)
    a, b = matmul.operands[:2]
    groups, tile = len(matmul.results), schedule.tile
    # The tensor cores call an operand transposed if it is not contiguous along K.
    a_transposed, b_transposed = is_column_major(a), not is_column_major(b)
    code = TensorCoreCode(file)
    a_rows = DEPTH if a_transposed else tile["m"]
    b_rows = (DEPTH if b_transposed else tile["n"]) // schedule.cluster
    maps = code.operands(matmul.operands, [a_rows, *[b_rows] * groups])
    code.epilogue(matmul)
    sizes = ", ".join(map(file.index, (*type_of(a).shape[-2:-1], *type_of(b).shape[:-3:-1])))
    code.lines.append(f"matmul<Schedule>({code.batch_count}, {sizes}, operand, fetch, finish);")
    launch = tensor_cores.launch_shape(schedule.consumers, schedule.accumulators(groups))
    dtype = tensor_cores.element_type(a)
    constants = {
        "ROWS": tile["m"],
        "COLUMNS": tile["n"],
        "GROUPS": groups,
        "A_TRANSPOSED": a_transposed,
        "B_TRANSPOSED": b_transposed,
        "REGISTERS": launch["registers"],
    }
    for name in ("stages", "consumers", "pingpong", "cluster", "panel", "prefetch"):
        constants[name.upper()] = getattr(schedule, name)
    return file.render(
        code.lines,
        maps,
        header="matmul.cuh",
        dtype=dtype,
        schedule=constants,
        products=[Product(dtype, groups * tile["n"], a_transposed, b_transposed)],
        threads=launch["threads"],
        shared_bytes=schedule.shared_bytes(groups),
        cluster=schedule.cluster,
    )
