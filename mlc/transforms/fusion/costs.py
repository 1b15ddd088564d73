"""The cost model of fusion: whether a value is stored once or computed again by each user."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, graph, scalar
from mlc.dialects.builder import users
from mlc.dialects.op import Op
from mlc.dialects.types import type_of
from mlc.plugins import CostModel
from mlc.transforms.rewriting import through_views

SECONDS_PER_INSTRUCTION = 1 / 20e12
SECONDS_PER_LAUNCH = 1.5e-6
_LOAD_INSTRUCTIONS = 2
_HIDDEN = 20
"""This many instructions for each element cost nothing in a kernel that waits for memory."""
_MOST_REPEATED = 48
_MOST_INLINED = 128
"""Limits, in instructions, that keep kernels short whatever the sizes are."""

_ALWAYS_STORED = (
    graph.RowOp,
    graph.MatmulOp,
    graph.KeyLoop,
    graph.ScatterOp,
    graph.MaterializeOp,
)


@dataclass
class _Recipe:
    """What it takes to compute a value from the values in memory."""

    instructions: int = 0
    sources: dict[SSAValue, int] = field(default_factory=dict)
    """How many elements of each are read."""
    alone: dict[SSAValue, bool] = field(default_factory=dict)
    """Whether nothing else needs each."""


def stored_values(ops: Sequence[Op], model: CostModel) -> set[SSAValue]:
    """The values to compute once. One that only its own kernel uses never reaches memory."""
    sizes = model.sizes
    stored = {x for op in ops if isinstance(op, _ALWAYS_STORED) for x in op.results}
    addressed = {through_views(x)[0] for op in ops for x in _addressed_operands(op)}
    recipes: dict[SSAValue, _Recipe] = {}
    for op in ops:
        if not isinstance(op, (graph.ViewOp, *graph.INLINABLE, *core.GENERATED)):
            continue
        count = sizes.hint(op.type.numel)
        recipe = _Recipe(_instructions(op))
        for operand in dict.fromkeys(op.operands):
            inner = recipes.get(operand)
            if inner is None:
                inner = _Recipe(_LOAD_INSTRUCTIONS, {operand: count}, {operand: True})
            is_alone = len(users(operand)) == 1
            recipe.instructions += inner.instructions
            for source, read in inner.sources.items():
                recipe.sources[source] = min(read, count, sizes.hint(type_of(source).span))
                recipe.alone[source] = is_alone and inner.alone[source]
        is_worth_it = False
        if isinstance(op, graph.INLINABLE):
            is_worth_it = model.stores(op, _pays_to_store(op, recipe, stored, sizes))
        if is_worth_it or op.result in addressed:
            stored.add(op.result)
        else:
            recipes[op.result] = recipe
    return set[SSAValue](stored)


def _addressed_operands(op: Op) -> Sequence[SSAValue]:
    """The operands that must be in memory."""
    match op:
        case graph.KeyLoop():
            return op.operands[: op.matrices]
        case graph.MatmulOp() | core.ExternOp():
            return op.operands
        case graph.GatherOp():
            return [op.source]
    return []


def _instructions(op: Op) -> int:
    if isinstance(op, core.MapOp):
        return scalar.FUNCTIONS[op.function].cost
    return 0 if isinstance(op, graph.ViewOp | core.ConstantOp) else 2


def _pays_to_store(op: Op, recipe: _Recipe, stored: set, sizes: core.Sizes) -> bool:
    count = sizes.hint(op.type.numel)
    demands = _demands(op.result, sizes)
    read = sum(n * type_of(source).dtype.size for source, n in recipe.sources.items())
    # Next to a source of its own size, it can be computed from registers, without a launch.
    near = [s for s in recipe.sources if s in stored and sizes.hint(type_of(s).numel) == count]
    rides, own, uses = bool(near), count * op.type.dtype.size, len(demands)
    if not rides:
        is_cheaper = uses > 1 and read > own * (1 if recipe.instructions > _HIDDEN else 1.25)
    elif any(recipe.alone[source] for source in near):  # That source then stays in registers.
        is_cheaper = read > own
    else:
        loaded = read - max(count * type_of(source).dtype.size for source in near)
        is_cheaper = loaded + (1 + uses) * own <= uses * read
    if is_cheaper:
        return True
    # A mask that is saved can then be written by the kernel that applies it.
    is_saved = any(isinstance(user, graph.MaterializeOp) for user in users(op.result))
    if is_saved and len(demands) > 1 and read < count and op.type.dtype.size == 1:
        return True
    if recipe.instructions > (_MOST_REPEATED if len(demands) > 1 else _MOST_INLINED):
        return True
    repeats = (sum(demands) - count) * recipe.instructions * SECONDS_PER_INSTRUCTION
    is_slow = repeats > SECONDS_PER_LAUNCH and recipe.instructions > _HIDDEN
    is_broadcast = max(demands, default=0) > count
    return is_broadcast and (rides or is_slow)


def _demands(value: SSAValue, sizes: core.Sizes) -> list[int]:
    """For each op that uses the value, directly or through views, how often it reads it."""
    found: list[int] = []
    for user in users(value):
        if isinstance(user, graph.ViewOp):
            found += _demands(user.result, sizes)
        elif isinstance(user, graph.PadOp):  # Windows overlap, but a mere border reads nothing.
            own, padded = (max(sizes.hint(type_of(x).numel), 1) for x in (value, user.result))
            found.append(own * max(padded // own, 1))
        elif isinstance(user, graph.KeyLoop):
            found.append(sizes.hint(expr.product(user.score_shape)))
        elif isinstance(user, core.MapOp):
            found.append(sizes.hint(user.type.numel))
        else:
            found.append(sizes.hint(type_of(value).numel))
    return found
