"""Which scatters may write into their destination's own memory."""

from collections.abc import Sequence

from xdsl.ir import BlockArgument, Operation, SSAValue

from mlc.dialects import core, graph
from mlc.dialects.builder import users
from mlc.dialects.op import Op
from mlc.dialects.types import type_of


def in_place_scatters(ops: Sequence[Op], stored: set[SSAValue]) -> set[Op]:
    """Those whose destination is read for the last time before them, and is theirs to change.

    An argument is theirs if they lead, one after another, to the value that it is assigned.
    """
    numbers: dict[Operation, int] = {op: number for number, op in enumerate(ops)}

    def is_last(op: graph.ScatterOp) -> bool:
        pending, seen = [op.source], set[Operation]()
        while pending:
            value = pending.pop()
            for user in users(value):
                if user in seen or _sees_final_value(user, value):
                    continue
                seen.add(user)
                if numbers[user] > numbers[op] or isinstance(user, core.StridedOp | graph.AssignOp):
                    return False
                if isinstance(user, core.ExternOp) and not user.vendor:  # It may return a view.
                    return False
                if not isinstance(user, core.ExternOp):
                    pending += [result for result in user.results if result not in stored]
        return True

    last = {op for op in ops if isinstance(op, graph.ScatterOp) and is_last(op)}
    chosen = {op for op in last if op.source in stored and _is_dense(op.source)}
    for target, value in (op.operands for op in ops if isinstance(op, graph.AssignOp)):
        chain = []
        while isinstance(value.owner, graph.ScatterOp) and value.owner in last:
            chain.append(value.owner)
            value = value.owner.source
        if value is target:
            chosen.update(chain)
    return set[Op](chosen)


def _sees_final_value(user: Operation, value: SSAValue) -> bool:
    """Whether the op means an argument's memory as the function leaves it."""
    if not isinstance(value, BlockArgument):
        return False
    if isinstance(user, core.StridedOp):
        return all(isinstance(op, core.ReturnOp) for op in users(user.result))
    is_target = isinstance(user, graph.AssignOp) and user.operands[1] is not value
    return is_target or isinstance(user, core.ReturnOp)


def _is_dense(value: SSAValue) -> bool:
    """Only a copy can have been given gaps or repeats."""
    kind = type_of(value)
    return kind.span == kind.numel or not isinstance(value.owner, graph.MaterializeOp)
