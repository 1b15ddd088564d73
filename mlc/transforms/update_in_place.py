"""Lets a kernel write an argument itself, in place of a buffer that is then copied there."""

from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, OpResult, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, fused
from mlc.dialects.builder import Builder, block_like, replace, users
from mlc.dialects.expr import product
from mlc.dialects.types import type_of
from mlc.transforms.definitions import Definitions


@dataclass(frozen=True)
class UpdateInPlace(ModulePass):
    """Removes the copy that ends an update such as `x += y`.

    No later kernel may read the old value. The kernel itself may, if it is pointwise and computes
    each new element from the one that it replaces.
    """

    name = "update-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        definitions = Definitions(op)
        for function in core.functions(op):
            positions = {inner: number for number, inner in enumerate(function.body.ops)}
            copies: dict[fused.CallOp, dict[int, fused.CallOp]] = {}
            for copy in positions:
                if not (isinstance(copy, fused.CallOp) and _is_update(copy, definitions)):
                    continue
                value = copy.operands[0]
                if isinstance(value, OpResult) and _may_skip(copy, value, positions, definitions):
                    assert isinstance(value.op, fused.CallOp)
                    copies.setdefault(value.op, {}).setdefault(value.index, copy)
            for call, by_result in copies.items():
                _redirect(call, by_result, definitions)
        definitions.erase_replaced()


def _is_update(call: fused.CallOp, definitions: Definitions) -> bool:
    """Whether the call copies a whole buffer, as it lies, over an argument."""
    kernel = definitions.editable(call)
    if kernel is None or (kernel.inputs, len(call.operands)) != (1, 2):
        return False
    match list(kernel.body.ops):
        case [fused.LoadOp() as load, fused.StoreOp() as store] if store.operands[1] is load.result:
            spans = {type_of(x).span for x in call.operands} | {product(kernel.extents.values())}
            is_plain = load.literals == store.literals == {"address": load.address}
            return is_plain and len(spans) == 1 and isinstance(call.operands[1], BlockArgument)
    return False


def _may_skip(
    copy: fused.CallOp, value: OpResult, positions: dict[Operation, int], definitions: Definitions
) -> bool:
    call, target = value.op, copy.operands[1]
    kernel = definitions.editable(call)
    if kernel is None or value.index < len(call.operands) - kernel.inputs:
        return False
    for user in users(value):  # The argument must not become a result, or be written again.
        reader = definitions.editable(user)
        if reader is None or value in user.operands[reader.inputs :]:
            return False
    others = [op for op in users(target) if op is not copy and not isinstance(op, core.ReturnOp)]
    if not all(isinstance(op, fused.CallOp) and positions[op] <= positions[call] for op in others):
        return False
    if target not in call.operands:
        return True
    old = [buffer for buffer, x in zip(kernel.body.args, call.operands) if x is target]
    match [op for buffer in old for op in users(buffer)], users(kernel.outputs[value.index]):
        case [fused.LoadOp() as load], [fused.StoreOp() as store] if kernel.anchor is None:
            return load.literals == store.literals and _depends_on(store, load)
    return False


def _depends_on(last: Operation, first: Operation) -> bool:
    reached: set[SSAValue] = set(first.results)
    op = first
    while (op := op.next_op) is not None and op is not last:
        if not reached.isdisjoint(op.operands):
            reached.update(op.results)
    return not reached.isdisjoint(last.operands)


def _redirect(
    call: fused.CallOp, copies: dict[int, fused.CallOp], definitions: Definitions
) -> None:
    kernel = definitions.editable(call)
    assert kernel is not None
    updated = len(call.operands) - kernel.inputs
    # A call's results that are written in place come first.
    order = sorted(range(len(call.results)), key=lambda n: n >= updated and n not in copies)
    make = partial(_reordered, kernel, order)
    callee = definitions.define((call.callee, *order), make, call.callee)
    targets = [copies[number].operands[1] for number in sorted(copies)]
    types = [(copies[n].operands[1] if n in copies else call.results[n]).type for n in order]
    new = Builder(call).add(fused.CallOp([*call.operands, *targets], types, callee=callee))
    results = dict(zip(order, new.results))
    for number, copy in copies.items():
        replace(copy, results[number])
    replace(call, *(results[number] for number in range(len(order))))


def _reordered(kernel: fused.KernelOp, outputs: list[int]) -> fused.KernelOp:
    buffers = [*kernel.body.args[: kernel.inputs], *(kernel.outputs[n] for n in outputs)]
    body, values = block_like(buffers)
    body.add_ops([op.clone(values) for op in kernel.body.ops])
    copy = fused.KernelOp(body=body, **kernel.literals)
    copy.location = kernel.location
    return copy
