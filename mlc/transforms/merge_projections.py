"""Joins frozen weights that multiply the same input."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import graph, indexing
from mlc.dialects.builder import Builder, users
from mlc.dialects.types import type_of
from mlc.transforms.freeze import frozen_values
from mlc.transforms.projections import Projection, projections
from mlc.transforms.rewriting import clean_up


@dataclass(frozen=True)
class MergeProjections(ModulePass):
    """Makes one matmul of several whose results are cut into heads, as queries and keys are.

    Fusion can run matmuls side by side without joining their weights, but only if they are equally
    wide, and each tile is then a narrow piece of every one.
    """

    name = "merge-projections"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        frozen = frozen_values(op)
        for siblings in projections(op, frozen).values():
            for has_bias in (False, True):
                alike = [p for p in siblings if bool(p.bias) == has_bias and _is_cut_up(p.result)]
                dtypes = {(p.matmul.type.dtype, type_of(p.result).dtype) for p in alike}
                if len(alike) > 1 and len(dtypes) == 1:
                    _merge(alike)
        if frozen:
            clean_up(op)


def _is_cut_up(value: SSAValue) -> bool:
    """Anything else may be an epilogue, which needs the matmul to itself."""
    width = type_of(value).shape[-1]
    return all(
        isinstance(op, graph.ViewOp) and width not in op.type.shape[-2:] for op in users(value)
    )


def _merge(parts: list[Projection]) -> None:
    first = parts[0].matmul
    build = Builder(first)
    for part in parts:
        part.prepare_before(first)

    weights = build.concat([build.transpose(part.matmul.operands[1]) for part in parts], 0)
    whole = build.matmul(first.operands[0], build.transpose(weights), first.type.dtype)
    if biases := [part.bias for part in parts if part.bias]:
        whole = build.map(
            "add", whole, build.concat(biases, 0), dtype=type_of(parts[0].result).dtype
        )
    start = 0
    for part in parts:
        shape = part.matmul.type.shape
        row, column = indexing.identity(shape)
        part.result.replace_all_uses_with(build.view(whole, (row, start + column), shape))
        start += shape[1]
