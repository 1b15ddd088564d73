"""Keeps a program from running on sizes that tracing did not cover.

Dynamo guards on what it has assumed. A graph from `torch.export` has to carry it along.
"""

import operator
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain, product
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.fx import map_arg
from torch.utils._pytree import tree_leaves
from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import core, expr, graph, indexing
from mlc.dialects.op import Op
from mlc.dialects.types import TensorType, type_of
from mlc.importers.nodes import named_arguments
from mlc.importers.symbols import Bounds, hint_of
from mlc.importers.torch_hooks.exporting import Comparison

_REFLECTION = 2
"""Among the padding modes of `grid_sample`."""


def narrowed_ranges(program: ExportedProgram, made: Iterable[Comparison]) -> dict[Any, Bounds]:
    """For the sizes at whose value 0 or 1 the model would take another path than was traced."""
    if not program.range_constraints:
        return {}
    # Each comparison, as one of the gap between its two sides with 0.
    comparisons: set[Any] = {
        (compare, _expression(a) - _expression(b), a.node.shape_env)
        for compare, a, b in chain(made, *map(_implied, program.graph.nodes))
        if isinstance(a, torch.SymInt) and isinstance(b, int | torch.SymInt)
    }
    ranges: dict[Any, Bounds] = {}
    for compare, gap, environment in comparisons:
        if any(map(environment.is_unbacked_symint, gap.free_symbols)):
            continue
        hints = {symbol: hint_of(symbol, environment) for symbol in gap.free_symbols}
        for symbol, value, others in product(hints, (0, 1), (hints, dict.fromkeys(hints, 1))):
            known = program.range_constraints.get(symbol) or environment.var_to_range[symbol]
            lowest = ranges[symbol].lower if symbol in ranges else 0
            differs = _holds(compare, gap, others | {symbol: value}) != _holds(compare, gap, hints)
            if differs and lowest <= value < hints[symbol] and known.lower <= 2:
                ranges[symbol] = Bounds(value + 1, known.upper)
    return ranges


def _holds(compare: Any, gap: Any, sizes: Mapping[Any, int]) -> bool | None:
    try:
        return compare(int(gap.subs(sizes)), 0)
    except (ZeroDivisionError, AssertionError):
        return None


def _implied(node: Any) -> Iterator[Comparison]:
    """By an operator that treats a small size, or a negative position, as a case of its own."""
    if getattr(node.target, "namespace", None) != "aten":
        return
    name = str(node.target).split(".")[1].removesuffix("_copy").removesuffix("_")
    given: Any = map_arg(named_arguments(node), lambda source: source.meta.get("val"))
    shape = getattr(next(iter(given.values()), None), "shape", ())
    if name in ("squeeze", "chunk", "unsafe_chunk"):
        # `squeeze` takes no dimension, one or several.
        dims = tree_leaves(given.get("dim", [])) or range(len(shape))
        yield from ((operator.eq, shape[dim], 1) for dim in dims if shape)
    if name in ("select", "slice", "slice_scatter", "narrow", "tensor_split"):
        yield from ((operator.lt, position, 0) for position in tree_leaves(given))
    if name == "slice":
        ends = (abs(given[end]) for end in ("start", "end") if isinstance(given[end], int))
        yield from ((operator.lt, shape[given["dim"]], end) for end in ends)
    # With aligned corners, these divide by a size less one.
    if given.get("align_corners") and name.startswith("upsample"):
        yield from ((operator.eq, size, 1) for size in node.meta["val"].shape[2:])
    if given.get("align_corners") and given.get("padding_mode") == _REFLECTION:
        yield from ((operator.eq, size, 1) for size in shape[2:])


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


def _expression(size: int | torch.SymInt) -> Any:
    return size if isinstance(size, int) else size.node.expr
