"""The schedules worth trying for a matmul, and a model of their time.

The model's constants are fitted to timings of every schedule on an H100 (`docs/schedules.md`).
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from mlc.dialects import core, expr, fused, kernel, scalar
from mlc.dialects.types import type_of
from mlc.targets.analysis import hinted_extents
from mlc.targets.cuda.matmul import MatmulSchedule, Operands
from mlc.targets.cuda.source import SHARED_BYTES
from mlc.targets.cuda.tensor_cores import soft_maximum, store_vector

_BYTES_PER_CYCLE = 1950
_L2_BYTES_PER_CYCLE = 9000
_POWER_LIMITED = 640_000
"""From this many steps of one element for each multiprocessor, the clock follows the power."""
_L2_PANEL_BYTES = 12 << 20
_MOST_STAGES = 8
_MOST_CODE = 4000
"""A longer epilogue outgrows the instruction cache."""
_WAITING = {"flushed_exp2": 8, "gelu": 8}
"""The part of a function's cost that is the special function unit's time, and not code."""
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
        self.batches, self.rows, self.columns = hinted_extents(definition, sizes)
        self.steps = max(sizes.hint(self.operands.steps), 1)
        is_wide = store_vector(definition) == 4 and not self.operands.is_f32
        self.unit = kernel.RUN if definition.reduces_runs or is_wide else 16
        ops = kernel.epilogue_of(definition)
        work = sum(scalar.FUNCTIONS[op.function].cost for op in ops if isinstance(op, core.MapOp))
        accesses = [op for op in ops if isinstance(op, kernel.Access)]
        self.epilogue_work = work + 2 * len(accesses) + 2 * self.operands.groups
        self.epilogue_code = self.epilogue_work - sum(
            _WAITING.get(op.function, 0) for op in ops if isinstance(op, core.MapOp)
        )
        self.draws = any(isinstance(op, core.MapOp) and op.function == "philox" for op in ops)
        streams = [op for op in accesses if {"m", "n"} <= expr.symbols(op.offset)]
        self.streamed_bytes = sum(type_of(op.buffer).dtype.size for op in streams)
        buffers = map(type_of, definition.body.args)
        self.bytes = sum(sizes.hint(buffer.numel) * buffer.dtype.size for buffer in buffers)

    def tiles(self, schedule: MatmulSchedule) -> int:
        down = -(-self.rows // (schedule.tile["m"] * schedule.cluster)) * schedule.cluster
        return self.batches * down * -(-self.columns // schedule.tile["n"])

    def waves(self, schedule: MatmulSchedule) -> int:
        # A cluster takes pairs of multiprocessors from one group, so large ones leave some idle.
        usable = self.multiprocessors if schedule.split <= 2 else self.multiprocessors * 6 // 7
        return -(
            -self.tiles(schedule) // max(usable // (schedule.split + (schedule.split == 3)), 1)
        )

    def candidates(self) -> Iterator[MatmulSchedule]:
        operands = self.operands
        widths = range(self.unit, min(256 // operands.groups, self.columns + 63) + 1, self.unit)
        for (rows, consumers, pingpong), columns, (cluster, split) in product(
            _TEAMS, widths, _CLUSTERS
        ):
            if rows * cluster >= 2 * max(self.rows, 64) or (cluster > 1 and operands.is_f32):
                continue
            tile = {"m": rows, "n": columns, "k": operands.step_depth}
            column_bytes = operands.groups * self.steps * tile["k"] * operands.dtype.size
            panel = min(
                max(_L2_PANEL_BYTES // (columns * column_bytes), 8),
                -(-self.columns // columns),
            )
            blocks = max(self.multiprocessors // cluster, 1) * cluster * (split == 1)
            # Weaving slows each step a little, and shortens the epilogue.
            pays = pingpong or (consumers < 3 and self.steps <= 32) or operands.rounds
            direct = pays and operands.can_weave and columns % 32 == 0 and split == 1
            schedule = MatmulSchedule(
                tile, 0, consumers, panel, blocks, pingpong, cluster, split, direct
            )
            is_one_wave = self.waves(schedule) == 1
            is_long = self.steps >= 8 * split and self.waves(schedule) <= 8
            if (is_one_wave and pingpong) or (split > 1 and not (is_one_wave or is_long)):
                continue
            fixed, one = (replace(schedule, stages=n).shared_bytes(operands) for n in (0, 1))
            stages = (SHARED_BYTES - fixed) // (one - fixed)
            stages = min(
                stages, _MOST_STAGES, max(-(-self.steps // split), 4) if is_one_wave else stages
            )
            schedule = replace(schedule, stages=stages)
            # A loop keeps all the sums to its end, beside a copy of one chunk.
            live = schedule.live_values(operands) + 32 * schedule.slabs * operands.groups
            has_room = operands.is_f32 or live <= (104 if consumers == 3 else 176)
            is_long = self.unrolled_code(schedule) * (1 + operands.is_f32) > _MOST_CODE
            schedule = replace(schedule, rolled=has_room and is_long)
            weight = 3 if self.draws else min(max(self.epilogue_work - 40, 0) // 8, 3)
            temporaries = 8 * schedule.slabs * weight
            registers = (schedule.live_values(operands) + temporaries) * (not operands.is_f32)
            fits = registers <= {1: 228, 2: 224, 3: 140}[consumers] or (rows, columns) <= (64, 64)
            if stages >= 3 and fits and all(schedule.rules_for(operands).values()):
                yield schedule

    def step_cycles(self, schedule: MatmulSchedule) -> float:
        """One step of the main loop: the slowest of the tensor cores and the memory system."""
        operands = self.operands
        rows, width = schedule.tile["m"], operands.groups * schedule.tile["n"]
        multiply, loaded = rows * width / 33, width / schedule.cluster
        if operands.is_f32:  # The instructions that split the operands and add up the steps.
            multiply = 150 + 6 * width + (550 + 5 * width) * schedule.consumers + 290 * (width > 48)
        if operands.rounds:  # Shared memory takes in and gives out 128 bytes in a cycle.
            multiply, loaded = rows * (2 + width / 64) + 5 * width + 150, 2 * loaded
        active = self.tiles(schedule) * schedule.split / self.waves(schedule)
        row_bytes = schedule.tile["k"] * operands.dtype.size
        all_columns = self.columns * operands.groups
        from_l2 = (rows + loaded) * row_bytes * active / _L2_BYTES_PER_CYCLE
        # With few rows, right operands are read about once, and so come from memory.
        from_memory = loaded * row_bytes * active / 4400 * min(2000 / self.rows, 1)
        # Small ones lie in few of the L2 cache's banks, for which all blocks then queue.
        queueing = 11 * loaded * active / (self.batches * all_columns * self.steps)
        copies = 130 * (1 + operands.groups) * (self.rows < 64)  # Each takes this long to start.
        latency = 1030 / (schedule.stages - 1)
        step = soft_maximum(multiply, from_l2, from_memory, queueing, latency, 135, copies)
        if (
            self.batches * self.rows * all_columns * self.steps
            > _POWER_LIMITED * self.multiprocessors
        ):
            step += 0.72 * rows + 0.7 * loaded  # Loads cost power.
        step *= 1.12 if schedule.stages < 4 and not operands.is_f32 else 1
        # Sharing narrow right operands saves little, and ties two blocks together.
        return step * (1 + (schedule.cluster - 1) * 130 / (all_columns + 520))

    def unrolled_code(self, schedule: MatmulSchedule) -> float:
        """The epilogue's instructions."""
        elements = schedule.tile["m"] * -(-schedule.tile["n"] // 32) * 32 / schedule.split
        return self.epilogue_code * elements / (128 * schedule.sharers)

    def epilogue_cycles(self, schedule: MatmulSchedule) -> float:
        elements = schedule.tile["m"] * -(-schedule.tile["n"] // 32) * 32 / schedule.split
        # Unrolled, a heavy epilogue on a large tile outgrows the instruction cache.
        code = 0 if schedule.rolled else self.unrolled_code(schedule)
        each = (
            self.epilogue_work / 230 * max(code / 6000, 1) ** 2
            + self.streamed_bytes / 31
            + 0.65 * self.operands.by_lanes
        )
        return 340 + elements * each

    def cycles(self, schedule: MatmulSchedule) -> float:
        loop = -(-self.steps // schedule.split) * self.step_cycles(schedule)
        epilogue = self.epilogue_cycles(schedule)
        overlapped = soft_maximum(loop + 0.39 * epilogue, (loop + epilogue) / 2)
        later_tiles = (self.waves(schedule) - 1) * (
            overlapped if schedule.pingpong else 1.05 * (loop + epilogue)
        )
        sums = schedule.tile["m"] * schedule.tile["n"] * self.operands.groups
        exchange = (1560 + 0.23 * sums) * (schedule.split > 1)
        later_tiles *= 1.025 if schedule.tile["n"] % 32 else 1  # Its stores straddle cache lines.
        # Blocks that split a sum are not persistent, so each wave starts anew.
        exchange += (self.waves(schedule) - 1) * (exchange + 3000) * (schedule.split > 1)
        return soft_maximum(loop + later_tiles, self.bytes / _BYTES_PER_CYCLE) + epilogue + exchange
