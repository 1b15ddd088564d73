"""Finds the matmuls whose right operands are frozen weights, for passes that rewrite those."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mlc.dialects import core, graph
from mlc.dialects.builder import move_before, users
from mlc.dialects.op import Op
from mlc.dialects.types import type_of


class Projection(NamedTuple):
    matmul: graph.MatmulOp
    bias: SSAValue | None
    result: SSAValue
    """With the bias."""

    def prepare_before(self, place: Op) -> None:
        """Moves the ops that give the weights and the bias in front of `place`."""
        _hoist([self.matmul.operands[1], *([self.bias] if self.bias else [])], place)


def projections(module: ModuleOp, frozen: set[SSAValue]) -> dict[SSAValue, list[Projection]]:
    """By their left operand, in order."""
    found: dict[SSAValue, list[Projection]] = {}
    if not frozen:  # There may be no `@main`.
        return found
    for op in core.main_function(module).body.ops:
        if isinstance(op, graph.MatmulOp) and not op.patches and len(op.type.shape) == 2:
            left, right = op.operands
            if right in frozen and left not in frozen:
                found.setdefault(left, []).append(_with_bias(op, frozen))
    return found


def _with_bias(op: graph.MatmulOp, frozen: set[SSAValue]) -> Projection:
    match users(op.result):
        case [core.MapOp(function="add", operands=[op.result, bias]) as add] if bias in frozen:
            kind = type_of(bias)
            if kind.shape == op.type.shape[1:] and kind.dtype is type_of(op.operands[0]).dtype:
                return Projection(op, bias, add.result)
    return Projection(op, None, op.result)


def _hoist(values: Sequence[SSAValue], place: Op) -> None:
    for op in (value.owner for value in values):
        if isinstance(op, Op) and not op.is_before_in_block(place):
            _hoist(op.operands, place)
            move_before([op], place)
