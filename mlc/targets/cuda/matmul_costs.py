"""The schedules worth trying for a matmul, and a model of their time.

The model's constants are fitted to timings of every schedule on an H100 (`docs/schedules.md`).
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from mlc.dialects import core, expr, kernel
from mlc.dialects.types import type_of
from mlc.dialects.work import instructions
from mlc.targets.cuda.matmul import MatmulSchedule, Operands
from mlc.targets.cuda.source import SHARED_BYTES
from mlc.targets.cuda.tensor_cores import soft_maximum, store_vector
from mlc.targets.integers import ceil_div, round_up
from mlc.targets.problem import Problem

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


def schedules(problem: Problem) -> list[MatmulSchedule]:
    model = MatmulModel(problem)
    return sorted(model.candidates(), key=model.cycles)


class MatmulModel:
    def __init__(self, problem: Problem) -> None:
        definition, sizes = problem.kernel, problem.sizes
        self.operands, self.multiprocessors = Operands(definition), problem.multiprocessors
        self.batches, self.rows, self.columns = problem.batches, problem.rows, problem.columns
        self.steps = max(sizes.hint(self.operands.steps), 1)
        is_wide = store_vector(definition) == 4 and not self.operands.is_f32
        self.unit = kernel.RUN if definition.reduces_runs or is_wide else 16
        ops = kernel.epilogue_of(definition)
        functions = [op.function for op in ops if isinstance(op, core.MapOp)]
        accesses = [op for op in ops if isinstance(op, kernel.Access)]
        self.epilogue_work = instructions(ops) + 2 * len(accesses) + 2 * self.operands.groups
        self.epilogue_code = self.epilogue_work - sum(_WAITING.get(name, 0) for name in functions)
        self.draws = "philox" in functions
        streams = [op for op in accesses if {"m", "n"} <= expr.symbols(op.offset)]
        self.streamed_bytes = sum(type_of(op.buffer).dtype.size for op in streams)
        buffers = map(type_of, definition.body.args)
        self.bytes = sum(sizes.hint(buffer.numel) * buffer.dtype.size for buffer in buffers)

    def tiles(self, schedule: MatmulSchedule) -> int:
        down = round_up(ceil_div(self.rows, schedule.tile["m"]), schedule.cluster)
        return self.batches * down * ceil_div(self.columns, schedule.tile["n"])

    def waves(self, schedule: MatmulSchedule) -> int:
        # A cluster takes pairs of multiprocessors from one group, so large ones leave some idle.
        usable = self.multiprocessors if schedule.split <= 2 else self.multiprocessors * 6 // 7
        for_each_tile = 4 if schedule.split == 3 else schedule.split
        return ceil_div(self.tiles(schedule), max(usable // for_each_tile, 1))

    def candidates(self) -> Iterator[MatmulSchedule]:
        for shape in self.shapes():
            if not self.is_worthwhile(shape):
                continue
            schedule = replace(shape, stages=self.stages(shape), rolled=self.rolls(shape))
            fits = schedule.stages >= 3 and self.fits_registers(schedule)
            if fits and all(schedule.rules_for(self.operands).values()):
                yield schedule

    def shapes(self) -> Iterator[MatmulSchedule]:
        """Schedules that have no stages yet."""
        operands = self.operands
        widths = range(self.unit, min(256 // operands.groups, self.columns + 63) + 1, self.unit)
        column_bytes = operands.groups * self.steps * operands.step_depth * operands.dtype.size
        for (rows, consumers, pingpong), columns, (cluster, split) in product(
            _TEAMS, widths, _CLUSTERS
        ):
            if rows * cluster >= 2 * max(self.rows, 64) or (cluster > 1 and operands.is_f32):
                continue
            tiles_in_l2 = max(_L2_PANEL_BYTES // (columns * column_bytes), 8)
            # Weaving slows each step a little, and shortens the epilogue.
            weaving_pays = pingpong or (consumers < 3 and self.steps <= 32) or operands.rounds
            yield MatmulSchedule(
                {"m": rows, "n": columns, "k": operands.step_depth},
                stages=0,
                consumers=consumers,
                panel=min(tiles_in_l2, ceil_div(self.columns, columns)),
                blocks=max(self.multiprocessors // cluster, 1) * cluster if split == 1 else 0,
                pingpong=pingpong,
                cluster=cluster,
                split=split,
                direct=weaving_pays and operands.can_weave and columns % 32 == 0 and split == 1,
            )

    def is_worthwhile(self, shape: MatmulSchedule) -> bool:
        """Pingpong needs a second tile. A split needs few tiles, or a long sum."""
        waves = self.waves(shape)
        if waves == 1:
            return not shape.pingpong
        return shape.split == 1 or (self.steps >= 8 * shape.split and waves <= 8)

    def stages(self, shape: MatmulSchedule) -> int:
        """As many as shared memory holds, and a block can use."""
        fixed = shape.shared_bytes(self.operands)
        each = replace(shape, stages=1).shared_bytes(self.operands) - fixed
        stages = min((SHARED_BYTES - fixed) // each, _MOST_STAGES)
        if self.waves(shape) == 1:
            return min(stages, max(ceil_div(self.steps, shape.split), 4))
        return stages

    def rolls(self, shape: MatmulSchedule) -> bool:
        """Whether the epilogue is too long to unroll, and registers are left for a loop."""
        if self.operands.is_f32:
            return 2 * self.unrolled_code(shape) > _MOST_CODE
        # A loop keeps all the sums to its end, beside a copy of one chunk.
        live = shape.live_values(self.operands) + 32 * shape.slabs * self.operands.groups
        has_room = live <= (104 if shape.consumers == 3 else 176)
        return has_room and self.unrolled_code(shape) > _MOST_CODE

    def fits_registers(self, schedule: MatmulSchedule) -> bool:
        """With the epilogue's temporaries. The smallest tiles must remain in any case."""
        if self.operands.is_f32 or (schedule.tile["m"] == 64 and schedule.tile["n"] <= 64):
            return True
        weight = 3 if self.draws else min(max(self.epilogue_work - 40, 0) // 8, 3)
        registers = schedule.live_values(self.operands) + 8 * schedule.slabs * weight
        return registers <= {1: 228, 2: 224, 3: 140}[schedule.consumers]

    def step_cycles(self, schedule: MatmulSchedule) -> float:
        """One step of the main loop: the slowest of the tensor cores and the memory system."""
        operands = self.operands
        rows, width = schedule.tile["m"], operands.groups * schedule.tile["n"]
        multiply, loaded = rows * width / 33, width / schedule.cluster
        if operands.is_f32:  # The instructions that split the operands and add up the steps.
            multiply = 150 + 6 * width + (550 + 5 * width) * schedule.consumers
            multiply += 290 if width > 48 else 0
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
        # Each copy takes this long to start.
        copies = 130 * (1 + operands.groups) if self.rows < 64 else 0
        latency = 1030 / (schedule.stages - 1)
        step = soft_maximum(multiply, from_l2, from_memory, queueing, latency, 135, copies)
        work = self.batches * self.rows * all_columns * self.steps
        if work > _POWER_LIMITED * self.multiprocessors:
            step += 0.72 * rows + 0.7 * loaded  # Loads cost power.
        if schedule.stages < 4 and not operands.is_f32:
            step *= 1.12
        # Sharing narrow right operands saves little, and ties two blocks together.
        return step * (1 + (schedule.cluster - 1) * 130 / (all_columns + 520))

    def unrolled_code(self, schedule: MatmulSchedule) -> float:
        """The epilogue's instructions."""
        return self.epilogue_code * _finished_elements(schedule) / (128 * schedule.sharers)

    def epilogue_cycles(self, schedule: MatmulSchedule) -> float:
        # Unrolled, a heavy epilogue on a large tile outgrows the instruction cache.
        code = 0 if schedule.rolled else self.unrolled_code(schedule)
        each = self.epilogue_work / 230 * max(code / 6000, 1) ** 2 + self.streamed_bytes / 31
        if self.operands.by_lanes:
            each += 0.65
        return 340 + _finished_elements(schedule) * each

    def cycles(self, schedule: MatmulSchedule) -> float:
        loop = ceil_div(self.steps, schedule.split) * self.step_cycles(schedule)
        epilogue, later_waves = self.epilogue_cycles(schedule), self.waves(schedule) - 1
        if schedule.pingpong:  # One consumer's epilogue overlaps the other's main loop.
            later_tiles = later_waves * soft_maximum(loop + 0.39 * epilogue, (loop + epilogue) / 2)
        else:
            later_tiles = later_waves * (1.05 * (loop + epilogue))
        if schedule.tile["n"] % 32:  # Its stores straddle cache lines.
            later_tiles *= 1.025
        exchange = 0
        if schedule.split > 1:
            sums = schedule.tile["m"] * schedule.tile["n"] * self.operands.groups
            exchange = 1560 + 0.23 * sums
            # Blocks that split a sum are not persistent, so each wave starts anew.
            exchange += later_waves * (exchange + 3000)
        return soft_maximum(loop + later_tiles, self.bytes / _BYTES_PER_CYCLE) + epilogue + exchange


def _finished_elements(schedule: MatmulSchedule) -> float:
    """Those of a tile that one block's epilogue handles, in whole chunks."""
    return schedule.tile["m"] * round_up(schedule.tile["n"], 32) / schedule.split
