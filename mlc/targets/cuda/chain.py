"""Kernels of two chained matmuls: their schedules and their source."""

import math
from dataclasses import dataclass
from itertools import product

from mlc.dialects import expr
from mlc.dialects.kernel import Chain, Kernel, main_loop
from mlc.dialects.types import type_of
from mlc.targets import KernelSource
from mlc.targets.cuda import tensor_cores
from mlc.targets.cuda.key_loop import KeyLoopCode, KeyLoopSchedule
from mlc.targets.cuda.source import KernelFile, Product
from mlc.targets.cuda.tensor_cores import BARRIER_BYTES, STAGING_BYTES
from mlc.targets.cuda.tile_code import WHOLE, Held
from mlc.targets.integers import round_up
from mlc.targets.problem import Problem


def _widths(kernel: Kernel, multiple: int) -> list[int]:
    """Of the two pairs of operands, rounded up. The results are as wide as the first pair."""
    widths = (type_of(x).shape[-1] for x in main_loop(kernel, Chain).operands[::2])
    return [round_up(width, multiple) for width in widths if isinstance(width, int)]


@dataclass(frozen=True)
class ChainSchedule(KeyLoopSchedule):
    row_stages: int = 1

    def live_values(self, kernel: Kernel) -> int:
        """Registers for the two products, the weights and the sums."""
        results = len(main_loop(kernel, Chain).results)
        return self.tile["k"] + results * (self.tile["k"] // 4 + _widths(kernel, 8)[0] // 2)

    def shared_bytes(self, kernel: Kernel) -> int:
        row = 2 * sum(_widths(kernel, 64))
        rows = self.row_stages * (row * self.tile["m"] + BARRIER_BYTES)
        keys = self.stages * (row * self.tile["k"] + BARRIER_BYTES)
        return rows + keys + self.consumers * STAGING_BYTES

    def rules(self, kernel: Kernel) -> dict[str, bool]:
        columns = _widths(kernel, 32)[0]
        registers = 128 if self.consumers == 3 else 208
        return {
            "tile.m must be 64, 128 or 192": self.tile["m"] in (64, 128, 192),
            f"tile.n must be {columns}": self.tile["n"] == columns,
            "tile.k must be a multiple of 16": self.tile["k"] % 16 == 0,
            "the tile must fit in registers": self.live_values(kernel) <= registers,
            "stages must be at least 2": self.stages >= 2,
            **self.common_rules(kernel),
        }


def schedules(problem: Problem) -> list[ChainSchedule]:
    kernel, chain = problem.kernel, main_loop(problem.kernel, Chain)
    keys = problem.sizes.hint(chain.keys)
    loads = tensor_cores.early_loads(chain.steps)
    by_key = [expr.symbols(op.offset) for op in loads if "k" in expr.symbols(op.offset)]
    # For each key, a thread holds a quarter of a float, or of two if they differ by row.
    fetched = sum(2 if "m" in names else 1 for names in by_key) / 4
    multiply = (sum(_widths(kernel, 16)) + len(chain.results) * _widths(kernel, 8)[0]) / 28
    weigh = 3 + len(chain.body.ops) / 2

    def cycles(schedule: ChainSchedule) -> float:
        height, step, consumers = schedule.tile["m"], schedule.tile["k"], schedule.consumers
        seen = (keys + height) / 2 if chain.triangle else keys
        each = tensor_cores.soft_maximum(
            consumers * multiply, multiply + weigh, consumers * weigh / 2
        )
        tile = math.ceil(seen / step) * (step * each + 250) + 1500
        return problem.waves(height, problem.columns) * tile * (1.02 if schedule.turns else 1)

    found = []
    for height, step, turns in product((64, 128, 192), (128, 64, 32, 16), (True, False)):
        tile = {"m": height, "n": _widths(kernel, 32)[0], "k": step}
        for stages, row_stages in ((4, 2), (4, 1), (3, 1), (2, 1)):
            schedule = ChainSchedule(tile, stages, problem.multiprocessors, turns, row_stages)
            registers = schedule.live_values(kernel) + fetched * step
            fits = registers <= (128 if height == 192 else 200) or (height, step) == (64, 16)
            if fits and schedule.is_legal(kernel):
                found.append(schedule)
                break
    return sorted(found, key=cycles)


def emit(file: KernelFile) -> KernelSource:
    schedule, chain = ChainSchedule.of(file.kernel), main_loop(file.kernel, Chain)
    keys, columns = schedule.tile["k"], _widths(file.kernel, 8)[0]
    code = KeyLoopCode(file, schedule, columns, [schedule.tile["m"], keys] * 2)
    for number, argument in enumerate(chain.body.args):
        code.scores.values[argument] = Held(f"values[{number}]", WHOLE)
    weights = {f"values[{number}]": value for number, value in enumerate(chain.returned)}
    code.hooks(code.scores, chain.steps, "fetch_scores", {"weigh": weights})
    code.epilogue(chain)
    threads, registers = tensor_cores.threads_and_registers(schedule.consumers, 208)
    constants = {
        "FIRST_WIDTH": _widths(file.kernel, 16)[0],
        "SECOND_WIDTH": _widths(file.kernel, 16)[1],
        "COLUMNS": columns,
        "RESULTS": len(chain.results),
        "KEYS": keys,
        "LOWER": chain.triangle == "lower",
        "UPPER": chain.triangle == "upper",
        "VECTOR": code.vector,
        "REGISTERS": registers,
        **schedule.constants("stages", "row_stages", "consumers", "turns", "backwards"),
    }
    dtype = type_of(chain.operands[0]).dtype.name
    products = [
        Product(dtype, keys),
        Product(dtype, columns, b_transposed=True, from_registers=True),
    ]
    hooks = ["operand", "fetch_scores", "weigh", "fetch", "finish"]
    return code.render("chain", hooks, constants, products=products, threads=threads)
