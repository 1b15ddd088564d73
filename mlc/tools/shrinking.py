"""Cuts a function down to the few ops that a fault needs."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from mlc.dialects import core, expr, kernel
from mlc.dialects.builder import users
from mlc.dialects.types import SizeType
from mlc.tools import progress

_COPIED = (core.ConstantOp, core.SizeOp)
"""These go wherever a user of theirs goes."""
_MOST_STRETCHES = 32
"""A fault that needs a part of each of so many stretches is not going to be small."""


def cut_out(
    ops: Sequence[Operation], seen: Mapping[Operation, Sequence[Any]], sizes: Mapping[str, int]
) -> tuple[ModuleOp, list[Any]]:
    """A module of only these ops of one function, and its arguments, from what each has `seen`.

    It returns each result that the rest of the function uses, so that kernels store the same.
    """
    function, module, inside = ops[0].parent_op(), ops[0].get_toplevel_object(), set(ops)
    assert isinstance(function, core.FuncOp) and isinstance(module, ModuleOp)
    body = Block(arg_types=[SizeType(expr.symbol(name)) for name in sizes])
    arguments = list(sizes.values())
    weights: list[str | None] = [None] * len(sizes)
    names = dict[SSAValue, str | None](zip(function.body.args, function.weights))
    twins: dict[SSAValue, SSAValue] = {}
    for op in ops:
        for operand, value in zip(op.operands, seen[op]):
            if operand in twins:
                continue
            if isinstance(operand.owner, _COPIED):
                body.add_op(operand.owner.clone(twins))
                continue
            twins[operand] = body.insert_arg(operand.type, len(arguments))
            twins[operand].name_hint = operand.name_hint
            name = names.get(operand) or "@"  # Names with an @ refer to other functions.
            arguments.append(value)
            weights.append(None if name.startswith("@") else name)
        body.add_op(op.clone(twins))
    results = [twins[x] for op in ops for x in op.results if not inside.issuperset(users(x))]
    body.add_op(core.ReturnOp(results))
    called = {op.callee for op in ops if isinstance(op, kernel.Invocation)}
    kept = [op for op in module.ops if isinstance(op, core.ConfigOp)]
    kept += [op for name, op in core.Sizes(module).symbols.items() if name in sizes]
    kept += [op for name, op in kernel.kernels_of(module).items() if name in called]
    main = core.FuncOp(body=body, symbol="main", weights=weights)
    return ModuleOp([*(op.clone() for op in kept), main]), arguments


def drop_ops(function: core.FuncOp, fails: Callable[[list[Operation]], bool]) -> None:
    """Drops ever shorter stretches of ops while the rest `fails`, until none can go."""
    kept = [op for op in function.body.ops if not isinstance(op, (*_COPIED, core.ReturnOp))]
    stretches = 2 if fails(kept) else math.inf
    while stretches <= _MOST_STRETCHES:
        before, length = len(kept), math.ceil(len(kept) / stretches)
        for start in reversed(range(0, before, length)):
            progress.doing(f"shrinking: {len(kept)} ops are left")
            if (fewer := kept[:start] + kept[start + length :]) and fails(fewer):
                kept = fewer
        if length == 1 and len(kept) == before:
            return
        stretches = math.ceil(len(kept) / math.ceil(length / 2))
