"""Keeps a program from running on sizes that tracing did not cover.

Dynamo guards on what it has assumed. A graph from `torch.export` has to carry it along.
"""

from collections.abc import Mapping

from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.op import Op
from mlc.dialects.types import TensorType, type_of


def exclude_unsafe_sizes(module: ModuleOp) -> None:
    """Tracing takes each size to be at least 2. This allows 1 and 0 where they are in range."""
    sizes = core.Sizes(module)
    ops = [op for function in core.functions(module) for op in core.ops_of(function.body)]
    for name, declaration in sizes.symbols.items():
        for value in reversed(range(declaration.lowest, min(2, declaration.hint))):
            if not all(_stays_in_range(op, sizes.hints | {name: value}) for op in ops):
                declaration.lowest = value + 1
                break


def _stays_in_range(op: Op, sizes: Mapping[str, int]) -> bool:
    def concrete(kind: TensorType) -> tuple[int, ...]:
        return tuple(expr.evaluate(size, sizes) for size in kind.shape)

    shapes = [concrete(kind) for kind in op.result_types if isinstance(kind, TensorType)]
    if any(size < 0 for shape in shapes for size in shape):
        return False
    if isinstance(op, graph.ReduceOp) and op.kind in ("max", "min"):
        return 0 in shapes[0] or 0 not in concrete(type_of(op.operands[0]))
    if not isinstance(op, graph.ViewOp) or 0 in shapes[0]:
        return True
    index = tuple(expr.substitute(i, sizes) for i in op.index)
    reached = indexing.compose(index, indexing.identity(shapes[0]))
    return all(map(expr.within, reached, concrete(type_of(op.source))))
