"""The schedules worth trying for a matmul, and a model of their time."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from mlc.dialects import core, expr, fused, kernel, scalar
from mlc.targets.cuda.matmul import MatmulSchedule, Operands
from mlc.targets.cuda.source import SHARED_BYTES

_L2_PANEL_BYTES = 12 << 20
_MOST_STAGES = 8
_TEAMS = (
    (64, 1, False),
    (128, 2, False),
    (192, 3, False),
    (256, 2, False),
    (64, 2, True),
    (128, 2, True),
)
"""Rows, consumers, and whether they take turns."""
_CLUSTERS = ((1, 1), (2, 1), (1, 2), (1, 3), (1, 4))
"""Blocks that share columns, and blocks that share a sum."""


def schedules(
    definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int
) -> list[MatmulSchedule]:
    model = MatmulModel(definition, sizes, multiprocessors)
    return sorted(model.candidates(), key=model.cycles)


class MatmulModel:
    def __init__(self, definition: fused.KernelOp, sizes: core.Sizes, multiprocessors: int) -> None:
        self.operands, self.multiprocessors = Operands(definition), multiprocessors
        *batch, self.rows, self.columns = (
            max(sizes.hint(n), 1) for n in definition.extents.values()
        )
        self.batches = max(sizes.hint(expr.product(batch)), 1)
        self.steps = max(sizes.hint(self.operands.steps), 1)
        ops = kernel.epilogue_of(definition)
        work = sum(scalar.FUNCTIONS[op.function].cost for op in ops if isinstance(op, core.MapOp))
        accesses = [op for op in ops if isinstance(op, kernel.Access)]
        self.epilogue_work = work + 2 * len(accesses) + 2 * self.operands.groups
        loads = [op for op in accesses if op.results]
        # Two chunks' loads are in flight, each of one or two rows of eight elements.
        self.fetch_registers = sum(
            4 * op.type.dtype.size * (1 + ("m" in expr.symbols(op.offset))) for op in loads
        )

    def tiles(self, schedule: MatmulSchedule) -> int:
        down = -(-self.rows // (schedule.tile["m"] * schedule.cluster)) * schedule.cluster
        return self.batches * down * -(-self.columns // schedule.tile["n"])

    def waves(self, schedule: MatmulSchedule) -> int:
        # A cluster must lie in one group of multiprocessors, so large ones leave some idle.
        usable = self.multiprocessors if schedule.split <= 2 else self.multiprocessors * 10 // 11
        return -(-self.tiles(schedule) // max(usable // schedule.split, 1))

    def candidates(self) -> Iterator[MatmulSchedule]:
        operands = self.operands
        widths = range(32, min(256 // operands.groups, max(self.columns + 63, 64)) + 1, 32)
        for (rows, consumers, pingpong), columns, (cluster, split) in product(
            _TEAMS, widths, _CLUSTERS
        ):
            if rows * cluster >= 2 * max(self.rows, 64):
                continue
            tile = {"m": rows, "n": columns, "k": operands.step_depth}
            column_bytes = operands.groups * self.steps * tile["k"] * operands.dtype.size
            panel = min(
                max(_L2_PANEL_BYTES // (columns * column_bytes), 8), -(-self.columns // columns)
            )
            blocks = max(self.multiprocessors // cluster, 1) * cluster * (split == 1)
            schedule = MatmulSchedule(tile, 0, consumers, panel, blocks, pingpong, cluster, split)
            is_one_wave = self.waves(schedule) == 1
            if (is_one_wave and pingpong) or (split > 1 and not is_one_wave):
                continue
            stages = (SHARED_BYTES - schedule.shared_bytes(operands) - 256) // schedule.stage_bytes(
                operands
            )
            stages = min(
                stages, _MOST_STAGES, max(-(-self.steps // split), 4) if is_one_wave else stages
            )
            schedule = replace(schedule, stages=stages, prefetch=is_one_wave)
            registers = schedule.accumulators(operands) + self.fetch_registers
            registers += 16 * operands.groups
            registers = schedule.accumulators(operands) if operands.is_f32 else registers
            fits = registers <= {1: 240, 2: 220, 3: 152}[consumers] or (rows, columns) <= (64, 64)
            if (
                stages >= 3 - operands.is_f32
                and fits
                and not any(schedule.faults_for(operands).values())
            ):
                yield schedule

    def cycles(self, schedule: MatmulSchedule) -> float:
        rows, width = schedule.tile["m"], self.operands.groups * schedule.tile["n"]
        waves = self.waves(schedule)
        multiply = rows * max(width, 32 + width // 2) / 32 * (6 if self.operands.is_f32 else 1)
        load = (
            (rows + width / schedule.cluster) * schedule.tile["k"] * self.operands.dtype.size / 48
        )
        main_loop = -(-self.steps // schedule.split) * max(multiply, load)
        elements = rows * schedule.tile["n"]
        epilogue = elements * self.epilogue_work / 128 * (1 + 0.6 / schedule.sharers) + 300
        start = 400 * (schedule.cluster - 1) + (2800 + rows * width / 3) * (schedule.split > 1)
        if schedule.pingpong:
            return (
                start
                + main_loop
                + epilogue
                + (waves - 1) * max(main_loop, (main_loop + epilogue) / 2)
            )
        return start + waves * (main_loop + epilogue)
