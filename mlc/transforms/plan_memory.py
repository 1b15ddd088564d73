"""Places intermediate buffers in one arena."""

from collections import defaultdict
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, host
from mlc.dialects.builder import Builder, replace, users
from mlc.dialects.expr import Size
from mlc.dialects.functions import repeated_functions


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Gives an arena offset to each buffer that only launches use, between two extern calls.

    The arena is shared by all programs, so nothing may stay in it while other code runs. It never
    shrinks, so `@init` does not use it.
    """

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in repeated_functions(op):
            if not any(isinstance(inner, host.TemporaryOp) for inner in function.body.ops):
                for alloc, offset in _offsets(_lifetimes(function)).items():
                    temporary = host.TemporaryOp((), alloc.type, offset=offset)
                    replace(alloc, Builder(alloc).add(temporary).result)


def _lifetimes(function: core.FuncOp) -> dict[host.AllocOp, range]:
    """For each buffer that can live in the arena, the positions of the ops that it spans."""
    positions, runs, run = {}, {}, 0
    for position, op in enumerate(function.body.ops):
        run += isinstance(op, core.ExternOp)
        positions[op], runs[op] = position, run
    lifetimes: dict[host.AllocOp, range] = {}
    for op in positions:
        launches = users(op.result) if isinstance(op, host.AllocOp) else []
        if launches and all(isinstance(x, host.LaunchOp) and runs[x] == runs[op] for x in launches):
            lifetimes[op] = range(positions[op], max(positions[x] for x in launches) + 1)
    return lifetimes


def _offsets(lifetimes: dict[host.AllocOp, range]) -> dict[host.AllocOp, Size]:
    """Static buffers take the first gap that fits. Symbolic ones follow, in reused slots."""
    sizes = {op: host.arena_bytes(op.type) for op in lifetimes}
    offsets: dict[host.AllocOp, Size] = {}
    live: list[tuple[int, int, int]] = []
    top: Size = 0
    for op, size in sizes.items():
        if isinstance(size, int):
            live = sorted(entry for entry in live if entry[2] > lifetimes[op].start)
            offset = 0
            for start, end, _ in live:
                if start - offset >= size:
                    break
                offset = max(offset, end)
            live.append((offset, offset + size, lifetimes[op].stop))
            offsets[op], top = offset, expr.maximum(top, offset + size)
    free_from: dict[Size, dict[Size, int]] = defaultdict(dict)
    for op, size in sizes.items():
        if not isinstance(size, int):
            slots = free_from[size]
            offset = next((o for o, free in slots.items() if free <= lifetimes[op].start), top)
            if offset == top:
                top += size
            offsets[op], slots[offset] = offset, lifetimes[op].stop
    return offsets
