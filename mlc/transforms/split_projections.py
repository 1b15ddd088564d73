"""Cuts a matmul whose columns the model takes apart, so that the parts get epilogues."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.builder import Builder, users
from mlc.dialects.op import Op
from mlc.dialects.types import tensor, type_of
from mlc.targets import target_of
from mlc.transforms.rewriting import clean_up

_ALIGNED_COLUMNS = 8
"""A part's weights start at a multiple of this, as the copy engine wants."""


@dataclass(frozen=True)
class SplitProjections(ModulePass):
    """Makes a matmul of each half or third of the columns, if a map follows one of them.

    Fusion runs the parts side by side. So `gate, up = (x @ w).chunk(2)` and its activation become
    one kernel, which never stores either.
    """

    name = "split-projections"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target, is_changed = target_of(op), False
        for matmul in [inner for inner in op.walk() if isinstance(inner, graph.MatmulOp)]:
            if not matmul.patches and target.has_kernel(matmul):
                is_changed |= any(_split(matmul, count) for count in (2, 3))
        if is_changed:
            clean_up(op)


def _split(matmul: graph.MatmulOp, count: int) -> bool:
    shape, chain = matmul.type.shape, list[Op]([matmul])
    if not isinstance(shape[-1], int) or shape[-1] % (count * _ALIGNED_COLUMNS) or not shape[-1]:
        return False
    while len(after := users(chain[-1].result)) == 1 and isinstance(after[0], core.MapOp):
        chain.append(after[0])
    width = shape[-1] // count
    views = [op for op in after if isinstance(op, graph.ViewOp)]
    if views != after or chain[-1].type.shape != shape:
        return False
    parts: dict[expr.Size, list[graph.ViewOp]] = {}
    for view in views:
        parts.setdefault(_index(view)[-1] // width, []).append(view)
    size = expr.product((*shape[:-1], width))
    has_epilogue = any(all(_is_mapped(view, size) for view in part) for part in parts.values())
    if not has_epilogue or not all(isinstance(number, int) for number in parts):
        return False
    for number, part in parts.items():
        value = _columns(chain, number * width, width)
        for view in part:
            *outer, column = _index(view)
            index = (*outer, column - number * width)
            view.result.replace_all_uses_with(Builder(view).view(value, index, view.type.shape))
    return True


def _index(view: graph.ViewOp) -> indexing.Index:
    return indexing.compose(view.index, indexing.identity(view.type.shape))


def _is_mapped(view: graph.ViewOp, size: expr.Size) -> bool:
    return view.type.numel == size and all(isinstance(op, core.MapOp) for op in users(view.result))


def _columns(chain: list[Op], start: expr.Size, width: int) -> SSAValue:
    """Some columns of the last result of a matmul and the maps after it."""

    def cut(x: SSAValue, build: Builder) -> SSAValue:
        if type_of(x).shape[-1:] in ((), (1,)):
            return x
        *outer, column = indexing.identity(shape := (*type_of(x).shape[:-1], width))
        return build.view(x, (*outer, start + column), shape)

    matmul, *maps = chain
    build, (left, right) = Builder(matmul), matmul.operands
    shape = (*matmul.type.shape[:-1], width)
    value = build.like(matmul, [left, cut(right, build)], tensor(matmul.type.dtype, shape))
    for previous, op in zip(chain, maps):
        build = Builder(op)
        operands = [value if x is previous.result else cut(x, build) for x in op.operands]
        value = build.like(op, operands, tensor(op.type.dtype, (*op.type.shape[:-1], width)))
    return value
