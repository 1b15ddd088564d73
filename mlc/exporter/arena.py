"""Gives every intermediate buffer a constant offset, which suits the highest sizes."""

from collections import defaultdict

from xdsl.ir import Operation

from mlc.dialects import core, expr, host
from mlc.dialects.builder import Builder, replace
from mlc.dialects.core import memory_of
from mlc.dialects.expr import Size
from mlc.errors import UnsupportedError
from mlc.transforms.packing import Buffer, pack


def plan_arena(function: core.FuncOp, sizes: core.Sizes) -> int:
    """Leaves a `host.alloc` only for the results, and gives the arena's size in bytes."""
    results = {memory_of(x)[0] for x in function.returned.operands}
    uses: dict[Operation, list[int]] = defaultdict(list)
    position = 0
    for op in (op for op in function.body.ops if isinstance(op, host.LaunchOp)):
        position += op.order != "follows"  # Such a launch overlaps the one before.
        for buffer, _ in map(memory_of, op.operands):
            if buffer not in results and isinstance(buffer.owner, Operation):
                uses[buffer.owner].append(position)
    buffers = [
        Buffer(op, _highest(host.arena_bytes(op.type), sizes), range(used[0], used[-1] + 1))
        for op, used in uses.items()
        if isinstance(op, host.AllocOp | host.TemporaryOp)
    ]
    top, offsets = pack(buffers)
    for (op, *_), offset in offsets.items():
        replace(op, Builder(op).add(host.TemporaryOp((), op.results[0].type, offset=offset)).result)
    return top


def _highest(size: Size, sizes: core.Sizes) -> int:
    ranges = {name: expr.index(name, (op.highest or 0) + 1) for name, op in sizes.symbols.items()}
    if not isinstance(limit := expr.limits(expr.substitute(size, ranges))[1], int):
        raise UnsupportedError(f"a buffer has {size} bytes, for which no upper bound is known")
    return limit
