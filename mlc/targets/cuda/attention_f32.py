"""fp32 attention kernels: their schedules and their source."""

from dataclasses import dataclass
from itertools import product

from mlc.dialects.kernel import Attention, Kernel, main_loop
from mlc.targets import KernelSource
from mlc.targets.cuda import tensor_cores
from mlc.targets.cuda.attention import head_widths, render_attention
from mlc.targets.cuda.key_loop import KeyLoopSchedule
from mlc.targets.cuda.source import KernelFile, Product
from mlc.targets.cuda.tensor_cores import BARRIER_BYTES, STAGING_BYTES
from mlc.targets.integers import ceil_div, round_up
from mlc.targets.problem import Problem

_KEYS = 64
_PANEL = 64 * _KEYS
"""The elements of the keys or values in one slot of a ring."""
_PLANE_STAGES = 3


@dataclass(frozen=True)
class F32AttentionSchedule(KeyLoopSchedule):
    """Its `stages` hold panels that are not yet split."""

    def shared_bytes(self, kernel: Kernel) -> int:
        queries = self.tile["m"] * ceil_div(head_widths(kernel)[0], 32) * 128 + BARRIER_BYTES
        floats = self.stages * (4 * _PANEL + BARRIER_BYTES)
        planes = _PLANE_STAGES * (6 * _PANEL + BARRIER_BYTES)
        return queries + floats + planes + self.consumers * STAGING_BYTES

    def rules(self, kernel: Kernel) -> dict[str, bool]:
        return {
            "tile.m must be 64 or 128": self.tile["m"] in (64, 128),
            "tile.n must be a multiple of 16, up to 128": self.tile["n"] in range(16, 129, 16),
            f"tile.k must be {_KEYS}": self.tile["k"] == _KEYS,
            **self.common_rules(kernel),
        }


def schedules(problem: Problem) -> list[F32AttentionSchedule]:
    kernel, blocks = problem.kernel, problem.multiprocessors
    steps = ceil_div(problem.sizes.hint(main_loop(kernel, Attention).keys), _KEYS)

    def cycles(schedule: F32AttentionSchedule) -> float:
        rows, width = schedule.tile["m"], schedule.tile["n"]
        # A second consumer hides most of the softmax.
        exposed = 300 if schedule.turns else 800
        step = 12 * schedule.consumers * (head_widths(kernel)[0] + width) + exposed
        return problem.waves(rows, width) * (steps * step + 10 * width)

    # Blocks that divide the result's columns repeat the scores, but fill idle multiprocessors.
    widths = dict.fromkeys(round_up(ceil_div(problem.columns, parts), 16) for parts in (1, 2, 4))
    found = (
        F32AttentionSchedule({"m": rows, "n": width, "k": _KEYS}, 4, blocks, turns)
        for (rows, turns), width in product(((64, False), (128, True), (128, False)), widths)
    )
    return sorted((s for s in found if s.is_legal(kernel)), key=cycles)


def emit(file: KernelFile) -> KernelSource:
    schedule = F32AttentionSchedule.of(file.kernel)
    columns, consumers = schedule.tile["n"], schedule.consumers
    panels = ceil_div(columns, 64)
    threads, registers = tensor_cores.threads_and_registers(consumers, 200, assistants=56)
    constants = {
        "COLUMNS": columns,
        "ACROSS": file.kernel.tile_counts["n"],
        "PLANE_STAGES": _PLANE_STAGES,
        "STAGING_BYTES": consumers * STAGING_BYTES,
        "FETCH_EARLY": columns <= 64 or consumers == 1,
        "REGISTERS": registers,
        **schedule.constants("stages", "consumers", "turns", "backwards"),
    }
    return render_attention(
        file,
        schedule,
        "attention_f32",
        constants,
        box_keys=_KEYS,
        products=[
            Product("bf16", _KEYS, from_registers=True),
            Product("bf16", columns // panels, b_transposed=True, from_registers=True),
        ],
        threads=threads,
    )
