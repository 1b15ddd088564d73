"""Attention kernels: their schedules and their source."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from mlc.dialects.expr import Size
from mlc.dialects.kernel import Attention, Kernel, main_loop
from mlc.dialects.types import DType, type_of
from mlc.targets import KernelSource
from mlc.targets.cuda import spelling, tensor_cores
from mlc.targets.cuda.key_loop import KeyLoopCode, KeyLoopSchedule
from mlc.targets.cuda.source import KernelFile, Product
from mlc.targets.cuda.tensor_cores import BARRIER_BYTES, STAGING_BYTES
from mlc.targets.cuda.tile_code import WHOLE, Held
from mlc.targets.integers import ceil_div, round_up
from mlc.targets.problem import Problem


@dataclass(frozen=True)
class AttentionSchedule(KeyLoopSchedule):
    query_stages: int = 1
    cluster: int = 1
    resident: int = 1
    """How many blocks share a multiprocessor."""

    def live_values(self, kernel: Kernel) -> int:
        """Registers for scores, weights and the result."""
        return self.tile["k"] * 3 // 4 + head_widths(kernel)[1] // 2

    def shared_bytes(self, kernel: Kernel) -> int:
        q_blocks, v_blocks = (ceil_div(width, 64) for width in head_widths(kernel))
        queries = self.query_stages * (q_blocks * self.tile["m"] * 128 + BARRIER_BYTES)
        keys = self.stages * (max(q_blocks, v_blocks) * self.tile["k"] * 128 + BARRIER_BYTES)
        return queries + keys + self.consumers * STAGING_BYTES

    def rules(self, kernel: Kernel) -> dict[str, bool]:
        columns, keys = round_up(head_widths(kernel)[1], 32), self.tile["k"]
        registers = 132 if self.consumers == 3 else 200
        cluster_fits = self.cluster <= 2 and self.blocks % self.cluster == 0
        may_reside = self.resident == 1 or self.consumers == 1
        return {
            "tile.m must be 64, 128 or 192": self.tile["m"] in (64, 128, 192),
            f"tile.n must be {columns}": self.tile["n"] == columns,
            "tile.k must be a multiple of 16, up to 256": keys % 16 == 0 and keys <= 256,
            "the tile must fit in registers": self.live_values(kernel) <= registers,
            "stages must be at least 2": self.stages >= 2,
            "cluster must be 1 or 2, and divide blocks": cluster_fits,
            "only blocks of 64 rows can share a multiprocessor": may_reside,
            **self.common_rules(kernel, self.resident),
        }


def head_widths(definition: Kernel) -> tuple[int, int]:
    """The head sizes of the keys and of the values, as the tensor cores see them."""
    _, k, v = (type_of(x).shape[-1] for x in main_loop(definition, Attention).operands)
    assert isinstance(k, int) and isinstance(v, int)
    return round_up(k, 16), round_up(v, 8)


class AttentionModel:
    """Estimates a schedule's time, in cycles, from the sizes alone."""

    def __init__(self, problem: Problem) -> None:
        self.kernel, self.multiprocessors = problem.kernel, problem.multiprocessors
        self.attention = main_loop(self.kernel, Attention)
        self.batches, self.queries = problem.batches, problem.rows
        self.keys = problem.sizes.hint(self.attention.keys)
        self.key_width, self.value_width = head_widths(self.kernel)

    def tile(self, rows: int, keys: int) -> dict[str, int]:
        return {"m": rows, "n": round_up(self.value_width, 32), "k": keys}

    def registers(self, rows: int) -> int:
        """Those that are left for a schedule's live values."""
        most = 200
        if self.attention.steps:  # A modifier needs registers of its own, and so do factors.
            most -= 56
        if len(self.attention.returned) > 1:
            most -= 32
        most = max(most, 24 + self.value_width // 2)  # Steps of 32 keys must remain.
        return most - 64 if rows == 192 else most

    def candidates(self) -> Iterator[AttentionSchedule]:
        """For each shape, the one with the most stages that fit."""
        for rows, keys, cluster, turns in product(
            (64, 128, 192), (128, 96, 64, 32), (1, 2), (True, False)
        ):
            if (cluster > 1 and self.queries <= rows) or (turns and self.keys <= keys):
                continue
            is_one_wave = self.batches * ceil_div(self.queries, rows) <= self.multiprocessors
            needed = max(2 * ceil_div(self.keys, keys), 2) if is_one_wave else 6
            for stages, query_stages in ((6, 2), (4, 2), (4, 1), (3, 1), (2, 1)):
                schedule = AttentionSchedule(
                    self.tile(rows, keys),
                    stages=min(stages, needed),
                    blocks=max(self.multiprocessors // cluster, 1) * cluster,
                    turns=turns,
                    query_stages=1 if is_one_wave else query_stages,
                    cluster=cluster,
                )
                fits = schedule.live_values(self.kernel) <= self.registers(rows)
                if fits and schedule.is_legal(self.kernel):
                    yield schedule
                    break
        if self.keys <= 256:
            yield from self.resident_candidates()

    def resident_candidates(self) -> Iterator[AttentionSchedule]:
        """With few keys, independent blocks hide one another's start and end."""
        for keys, (resident, registers) in product((128, 64), ((2, 140), (3, 84))):
            tile, blocks = self.tile(64, keys), resident * self.multiprocessors
            schedule = AttentionSchedule(tile, 256 // keys, blocks, resident=resident)
            if schedule.live_values(self.kernel) <= registers and schedule.is_legal(self.kernel):
                yield schedule

    def cycles(self, schedule: AttentionSchedule) -> float:
        rows, keys = schedule.tile["m"], schedule.tile["k"]
        cluster, steps = schedule.cluster, ceil_div(self.keys, keys)
        tiles = self.batches * round_up(ceil_div(self.queries, rows), cluster)
        together = min(schedule.resident, ceil_div(tiles, self.multiprocessors))
        consumers = schedule.consumers * together
        multiply = consumers * (self.key_width + self.value_width) / 24
        # Fewer consumers leave more of the softmax's latencies exposed.
        softmax = {1: 1.6, 2: 2.25, 3: 3}[consumers] * (6.3 + len(self.attention.body.ops) / 2)
        step = keys * tensor_cores.soft_maximum(multiply, softmax) + 60 * consumers
        if schedule.stages < 4 and steps > 1:
            step *= 1.2
        if schedule.turns and steps > 2:
            step *= 0.985
        if cluster > 1:
            # Sharing loads helps where the copy engine is slow: on rows that are not whole lines.
            step *= 0.98 if self.value_width % 64 else 1.01
        ends = (1500 if schedule.query_stages == 1 else 1000) / together
        return ceil_div(tiles, self.multiprocessors * together) * (steps * step + ends)


def schedules(problem: Problem) -> list[AttentionSchedule]:
    model = AttentionModel(problem)
    return sorted(model.candidates(), key=model.cycles)


def render_attention(
    file: KernelFile,
    schedule: KeyLoopSchedule,
    loop: str,
    constants: Mapping[str, Size],
    box_keys: int,
    skips: bool = False,
    **settings: Any,
) -> KernelSource:
    """Writes the hooks and the constants that both main loops take, and the call of `loop`."""
    attention, tile = main_loop(file.kernel, Attention), schedule.tile
    key_width, value_width = head_widths(file.kernel)
    code = KeyLoopCode(file, schedule, min(tile["n"], value_width), [tile["m"], box_keys, box_keys])

    code.scores.values[attention.body.args[0]] = Held("values", WHOLE)
    returned, has_factors = attention.returned, len(attention.returned) > 1
    functions = {
        "modify": {"values": returned[0]} if attention.has_modifier else {},
        "find_factors": {"values": returned[1]} if has_factors else {},
    }
    code.hooks(code.scores, attention.steps_for(returned), "fetch_scores", functions)
    scale = spelling.constant(attention.scale, DType.f32)
    arguments = [scale, "operand", "fetch_scores", *functions, "fetch", "finish"]
    if skips:
        code.row_values("count_skipped", attention.steps_for(attention.skipped), attention.skipped)
        arguments.append("count_skipped")
    code.epilogue(attention)
    common = {
        "WIDTH": key_width,
        "VECTOR": code.vector,
        "CAUSAL": attention.causal,
        "HAS_FACTORS": has_factors,
        "HAS_STATISTICS": len(attention.results) > 1,
        "ZERO_MASKED_ROWS": attention.zero_masked_rows,
    }
    return code.render(loop, arguments, {**common, **constants}, **settings)


def emit(file: KernelFile) -> KernelSource:
    schedule, attention = AttentionSchedule.of(file.kernel), main_loop(file.kernel, Attention)
    keys, value_width = schedule.tile["k"], head_widths(file.kernel)[1]
    threads, registers = tensor_cores.threads_and_registers(schedule.consumers, 200)
    dtype = type_of(attention.operands[0]).dtype.name
    constants = {
        "VALUE_WIDTH": value_width,
        "KEYS": keys,
        "MODIFIED": attention.has_modifier or attention.scale <= 0,
        "REGISTERS": registers,
        **schedule.constants("stages", "query_stages", "consumers", "turns"),
        **schedule.constants("cluster", "backwards"),
    }
    return render_attention(
        file,
        schedule,
        "attention",
        constants,
        box_keys=keys // schedule.cluster,
        skips=attention.skips,
        products=[
            Product(dtype, keys),
            Product(dtype, value_width, b_transposed=True, from_registers=True),
        ],
        threads=threads,
        cluster=schedule.cluster,
        resident_blocks=schedule.resident,
    )
