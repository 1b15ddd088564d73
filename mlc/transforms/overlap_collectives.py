"""Lets kernels run while collectives are in flight."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass

from mlc.dialects import core, fused
from mlc.dialects.builder import move_before
from mlc.dialects.collectives import is_start, is_wait
from mlc.dialects.kernel import kernels_of

_MOST_IN_FLIGHT = 4
"""Each holds its operands and its results in memory."""


@dataclass(frozen=True)
class OverlapCollectives(ModulePass):
    """Starts each collective once its operands are ready, and waits just before its result is used.

    Collectives keep their order, which all ranks must agree on. A start rises no further than
    the wait before it, so weights are gathered one ahead and not all at once. Nothing passes a
    kernel that writes in place, or a fallback, which may communicate too.
    """

    name = "overlap-collectives"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels = kernels_of(op)
        for function in core.functions(op):
            ops = list(function.body.ops)
            passable: set[Operation] = {
                x
                for x in ops
                if isinstance(x, core.StridedOp | core.SizeOp)
                or (isinstance(x, fused.CallOp) and len(x.operands) == kernels[x.callee].inputs)
                or (isinstance(x, core.ExternOp) and x.vendor)
            }
            for start in filter(is_start, ops):
                _raise(start, passable)
            for wait in filter(is_wait, ops):
                if is_start(wait.operands[0].owner):
                    _sink(wait, passable)


def _raise(start: Operation, passable: set[Operation]) -> None:
    """The views that are its operands move with it."""
    moving, needed = [start], set(start.operands)
    place, op = start, start.prev_op
    while op and op in passable and not (is_start(op) or is_wait(op)):
        if needed.isdisjoint(op.results):
            place = op
        elif isinstance(op, core.StridedOp):
            moving.insert(0, op)
            needed.update(op.operands)
        else:
            break
        op = op.prev_op
    if place is not start:
        move_before(moving, place)


def _sink(wait: Operation, passable: set[Operation]) -> None:
    place, in_flight = wait.next_op, 1
    while place and place in passable and wait.results[0] not in place.operands:
        in_flight += is_start(place)
        if in_flight > _MOST_IN_FLIGHT:
            break
        place = place.next_op
    assert place is not None  # Nothing passes the return.
    move_before([wait], place)
