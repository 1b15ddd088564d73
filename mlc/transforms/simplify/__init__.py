"""Folds that never change a value, apart from divisions that give halves and scattered sums."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, graph
from mlc.dialects.builder import Builder, users
from mlc.dialects.op import Op
from mlc.dialects.types import TensorType, type_of
from mlc.transforms.rewriting import rewrite
from mlc.transforms.simplify import arithmetic, lookups, positions, views


@dataclass(frozen=True)
class Simplify(ModulePass):
    """Composes views, folds casts and index arithmetic, and removes repeated and unused ops."""

    name = "simplify"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        rewrite(op, simplified)


def simplified(op: Op, build: Builder) -> SSAValue | list[SSAValue] | None:
    if isinstance(op, graph.MaterializeOp):
        return _already_new(op)
    if isinstance(op, core.ConstantOp | core.StridedOp | core.ExternOp):
        return None
    if not op.name.startswith(("mlc.", "graph.")) or not op.results:
        return None
    if isinstance(op.result.type, TensorType) and op.type.numel == 0:
        return _zeros(op, build)
    match op:
        case graph.ViewOp():
            return (
                views.compose(op, build)
                or lookups.scatter_directly(op, build)
                or views.slice_early(op, build)
            )
        case graph.ScatterOp() if type_of(op.operands[1]).numel == 0:
            return op.source
        case graph.ScatterOp():
            return lookups.scatter_directly(op, build)
        case graph.PadOp() if 0 in type_of(op.source).shape:
            return build.constant(op.fill, op.type.dtype, op.type.shape)
        case graph.PadOp():
            return positions.as_view(op, build)
        case graph.GatherOp():
            return positions.as_view(op, build) or lookups.gather_early(op, build)
        case core.MapOp():
            return arithmetic.fold_map(op, build) or lookups.scatter_late(op, build)
        case graph.RowOp():
            return arithmetic.fold_reduction(op, build)
        case graph.MatmulOp() | graph.KeyLoop() if type_of(op.operands[1]).shape[-2] == 0:
            return _zeros(op, build)
        case graph.AttentionOp():
            return views.share_heads(op, build)
    return None


def _zeros(op: Op, build: Builder) -> list[SSAValue]:
    return [build.constant(0, kind.dtype, kind.shape) for kind in map(type_of, op.results)]


def _already_new(op: graph.MaterializeOp) -> SSAValue | None:
    """A vendor's result needs no copy, unless something else may hand out its memory."""
    source = op.operands[0]
    if not isinstance(source.owner, core.ExternOp) or not source.owner.vendor:
        return None
    exposing = (core.ReturnOp, core.StridedOp, core.ExternOp)
    is_shared = any(isinstance(user, exposing) for user in users(source))
    return None if is_shared or source.type != op.type else source
