"""How much one launch of a kernel moves and computes, at the sizes' hints."""

from collections.abc import Iterable

from xdsl.ir import Operation

from mlc.dialects import core, expr, graph, scalar
from mlc.dialects.builder import users
from mlc.dialects.kernel import Kernel, Matmul
from mlc.dialects.types import type_of


def bytes_moved(kernel: Kernel, sizes: core.Sizes) -> int:
    """Each buffer once, or as much of it as the kernel's accesses can reach."""
    points = sizes.hint(expr.product(kernel.extents.values()))
    total = 0
    for buffer in kernel.body.args:
        kind, ops = type_of(buffer), users(buffer)
        reached = (
            sizes.hint(op.type.numel) if isinstance(op, core.StridedOp) else points for op in ops
        )
        is_scored = any(op.parent_op() is not kernel for op in ops)
        count = sizes.hint(kind.span)
        total += (count if is_scored else min(count, sum(reached))) * kind.dtype.size
    return total


def instructions(ops: Iterable[Operation]) -> int:
    """Roughly, for the scalar functions among `ops` at one point."""
    return sum(scalar.FUNCTIONS[op.function].cost for op in ops if isinstance(op, core.MapOp))


def flops(kernel: Kernel, sizes: core.Sizes) -> int:
    """Those of its products if it has any, and else one for each function at each point."""
    points, anchor = expr.product(kernel.extents.values()), kernel.anchor
    if isinstance(anchor, Matmul):
        right = type_of(anchor.operands[1]).shape
        depth = expr.product(right[:2]) if anchor.patches else right[-2]
        return 2 * sizes.hint(points * depth) * len(anchor.results)
    if isinstance(anchor, graph.KeyLoop):
        widths = sum(type_of(x).shape[-1] for x in anchor.operands[: 2 * anchor.scores : 2])
        widths += kernel.extents["n"] * sum(map(anchor.is_whole, anchor.results))
        is_halved = not anchor.literals.keys().isdisjoint(("causal", "triangle"))
        return (1 if is_halved else 2) * sizes.hint(expr.product(anchor.score_shape) * widths)
    maps = (op for op in kernel.walk() if isinstance(op, core.MapOp) and op.function != "cast")
    return sizes.hint(points) * (len(list(maps)) + (anchor is not None))
