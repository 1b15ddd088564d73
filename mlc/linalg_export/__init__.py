"""Prints the graph level as upstream MLIR's linalg on tensors, for IREE and other compilers."""

from collections.abc import Callable
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mlc.dialects import core, functions, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.levels import level_of
from mlc.dialects.op import Op
from mlc.dialects.types import type_of
from mlc.errors import OptionError
from mlc.linalg_export.tensors import FunctionWriter
from mlc.transforms.legalize import spelled_out_attention
from mlc.transforms.rewriting import rewrite
from mlc.transforms.simplify import simplified

_FORMULAS: dict[str, Callable[..., SSAValue]] = {
    "sigmoid": lambda f, x: f("div", 1, f("add", 1, f("exp", f("neg", x)))),
    "gelu": lambda f, x: f("mul", f("mul", x, 0.5), f("add", 1, f("erf", f("mul", x, 0.5**0.5)))),
    "remainder": lambda f, a, b: f("sub", a, f("mul", f("floor_divide", a, b), b)),
    "flushed_exp2": lambda f, x: f("exp2", x),
    "bitwise_not": lambda f, x: f("bitwise_xor", x, -1, dtype=type_of(x).dtype),
}
"""The scalar functions that upstream lacks, in terms of others."""


def to_linalg(module: ModuleOp) -> str:
    """The entry function. Weights stay arguments, and keep their names as `mlc.weight`."""
    if (level := level_of(module)) != "graph" or functions.init_function(module):
        raise OptionError(
            f"linalg needs the graph level, without @init, and not this {level} level"
        )
    module = module.clone()
    rewrite(module, _plainer)
    return FunctionWriter().function(functions.entry_function(module))


def _plainer(op: Op, build: Builder) -> SSAValue | list[SSAValue] | None:
    """Leaves only ops that are one nest of loops."""
    match op:
        case graph.AttentionOp():
            return spelled_out_attention(op, build)
        case core.MapOp() if op.function in _FORMULAS:
            value = _FORMULAS[op.function](build.map, *op.operands)
            return build.expand(build.cast(value, op.type.dtype), op.type.shape)
        case graph.ConvolutionOp() if any(op.padding):
            margins = (0, 0, *op.padding)
            shape = tuple(n + 2 * p for n, p in zip(type_of(op.operands[0]).shape, margins))
            index = tuple(i - p for i, p in zip(indexing.identity(shape), margins))
            operands = [build.pad(op.operands[0], index, shape, 0), op.operands[1]]
            settings: Any = op.literals | {"padding": [0] * len(op.padding)}
            return build.add(graph.ConvolutionOp(operands, op.type, **settings)).result
        case core.StridedOp() if (kind := type_of(op.operands[0])).numel == kind.span:
            address = op.offset + indexing.offset(indexing.identity(op.type.shape), op.type.strides)
            index = tuple(address // step % size for step, size in zip(kind.strides, kind.shape))
            return build.view(op.operands[0], index, op.type.shape)
    return simplified(op, build)
