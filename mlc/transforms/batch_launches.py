"""Runs small kernels that do not depend on one another in one launch."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, fused, kernel
from mlc.dialects.builder import Builder, add_argument_like, replace
from mlc.dialects.indexing import Bound
from mlc.dialects.types import type_of
from mlc.transforms.definitions import Definitions

_MOST_BYTES = 4 << 20
"""With more traffic than this, a kernel takes longer than its launch."""
_LONGEST_RAGGED = 1 << 17
"""Kernels of different lengths all run over the longest, which is cheap only if it is short."""
_FARTHEST = 40
"""How many launches a call may pass. Its inputs or its results stay in memory meanwhile."""
_MOST_OPS = 500
_MOST_OPS_WITH_REDUCTIONS = 30
_LOADS_IN_FLIGHT = 16
_ROWS_IN_FLIGHT = 4
"""A load that is reduced takes more registers, because a thread holds more of it."""


@dataclass(frozen=True)
class BatchLaunches(ModulePass):
    """Makes one kernel whose body holds the bodies of several, side by side.

    It takes short pointwise kernels, such as an optimizer's, or small calls of one kernel, such as
    the sums that give biases their gradients. A call moves up to an earlier one, or else down.
    """

    name = "batch-launches"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        definitions = Definitions(op)
        for function in core.functions(op):
            roots: dict[SSAValue, SSAValue] = {}
            batches = [_batch_of(inner, roots, definitions) for inner in function.body.ops]
            moved_up = _gathered(batches)
            batches = _gathered(reversed(moved_up))[::-1]
            if any(len(batch.ops) > 1 for batch in batches):
                for batch in batches:
                    _place(batch.ops, function.body, definitions)
        definitions.erase_replaced()


@dataclass
class _Batch:
    ops: list[Any]
    reads: set[SSAValue]
    writes: set[SSAValue]
    kind: Hashable = None
    """Batches of one kind can merge."""
    fullness: float = 0


def _batch_of(op: Operation, roots: dict[SSAValue, SSAValue], definitions: Definitions) -> _Batch:
    """`roots` gains the buffer that each of the op's results lies in, if that is not a new one."""
    memory = [roots.get(x, x) for x in op.operands]
    updated = [roots.get(x, x) for x in definitions.updated_by(op)]
    roots.update(zip(op.results, memory if isinstance(op, core.StridedOp) else updated))
    batch = _Batch([op], {*op.operands, *memory}, {*op.results, *updated})
    if definition := definitions.editable(op):
        batch.kind = _kind(definition)
        most = _MOST_OPS_WITH_REDUCTIONS if definition.anchor else _MOST_OPS
        body = definition.body
        batch.fullness = max(len(body.ops) / most, len(body.args) / kernel.MOST_BUFFERS)
    return batch


def _kind(definition: fused.KernelOp) -> Hashable:
    """Short, flat kernels are all of one kind, and any other small kernel is its own."""
    sizes: list[Any] = [type_of(x).span * type_of(x).dtype.size for x in definition.body.args]
    plain = (*core.GENERATED, core.MapOp, kernel.Access, fused.ReduceOp)
    if not all(isinstance(op, plain) for op in definition.body.ops) or definition.size_symbols():
        return None
    rows, length = definition.extents.values()
    if any(map(expr.symbols, sizes)) or sum(sizes) > _MOST_BYTES or 0 in (rows, length):
        return None
    is_flat = definition.anchor is None and rows == 1
    return () if is_flat and expr.non_negative(_LONGEST_RAGGED - length) else definition.symbol


def _gathered(batches: Iterable[_Batch]) -> list[_Batch]:
    """Merges each into the first of its kind that follows all that it has a conflict with."""
    placed: list[_Batch] = []
    written: dict[SSAValue, int] = {}
    touched: dict[SSAValue, int] = {}
    with_room: dict[Hashable, list[int]] = defaultdict(list)
    for batch in batches:
        if not isinstance(batch.ops[0], fused.CallOp | core.StridedOp | core.SizeOp):
            with_room.clear()  # Nothing passes a fallback, whose results may be views.
        conflicts = [written.get(x, -1) for x in batch.reads]
        conflicts += [touched.get(x, -1) for x in batch.writes]
        slots = with_room[batch.kind]
        first = bisect_right(slots, max(-1, *conflicts, len(placed) - _FARTHEST))
        while first < len(slots) and placed[slots[first]].fullness + batch.fullness > 1:
            del slots[first]
        if first < len(slots):
            slot = slots[first]
            host = placed[slot]
            host.ops += batch.ops
            host.reads |= batch.reads
            host.writes |= batch.writes
            host.fullness += batch.fullness
        else:
            slot = len(placed)
            placed.append(batch)
            if batch.kind is not None:
                slots.append(slot)
        written.update(dict.fromkeys(batch.writes, slot))
        touched.update({x: max(touched.get(x, -1), slot) for x in batch.reads | batch.writes})
    return placed


def _place(ops: list[Any], body: Block, definitions: Definitions) -> None:
    """Moves the ops to the end of the function, as one call if there are several."""
    if len(ops) == 1:
        ops[0].detach()
        body.add_op(ops[0])
        return
    calls: list[fused.CallOp] = sorted(ops, key=lambda call: call.callee)
    kernels = [definitions.kernels[call.callee] for call in calls]
    counts = [len(call.operands) for call in calls]
    key = tuple(zip((call.callee for call in calls), counts))
    callee = definitions.define(key, partial(_side_by_side, kernels, counts), calls[0].callee)
    inputs, targets, updated, allocated = [], [], [], []
    for call, own in zip(calls, kernels):
        count = len(call.operands) - own.inputs
        inputs += call.operands[: own.inputs]
        targets += call.operands[own.inputs :]
        updated += call.results[:count]
        allocated += call.results[count:]
    results = updated + allocated
    build = Builder(body)
    build.location = calls[0].location
    new = build.add(fused.CallOp([*inputs, *targets], [x.type for x in results], callee=callee))
    twins = dict(zip(results, new.results))
    for call in calls:
        replace(call, *(twins[result] for result in call.results))


def _side_by_side(kernels: list[kernel.Kernel], operand_counts: list[int]) -> fused.KernelOp:
    """Its buffers are all the inputs, then all that are updated, then all that are new."""
    body = Block()
    values: list[dict[SSAValue, SSAValue]] = [{} for _ in kernels]
    for role in range(3):
        for own, count, twins in zip(kernels, operand_counts, values):
            ends = (0, own.inputs, count, None)
            for buffer in own.body.args[ends[role] : ends[role + 1]]:
                twins[buffer] = add_argument_like(body, buffer)
    longest = max(kernels, key=lambda own: own.extents["n"])  # pyright: ignore
    # Loads keep their order in the emitted code, so several bodies start theirs before any waits.
    first, in_flight = None, 0
    most = _ROWS_IN_FLIGHT if longest.anchor else _LOADS_IN_FLIGHT
    for own, twins in zip(kernels, values):
        copies = [op.clone(twins) for op in core.ops_of(own.body)]
        if own.domain != longest.domain:
            for op in copies:
                _guard(op, own.extents["n"])
        loads = [op for op in copies if isinstance(op, fused.LoadOp) and not op.checks]
        others = [op for op in copies if op not in loads]
        if first is None or in_flight + len(loads) > most:
            first, in_flight = others[0], 0
        body.add_ops(others)
        body.insert_ops_before(loads, first)
        in_flight += len(loads)
    merged = fused.KernelOp(
        body=body,
        symbol=f"batched_{kernels[0].symbol.removeprefix('batched_')}",
        inputs=sum(own.inputs for own in kernels),
        domain=longest.domain,
    )
    merged.location = kernels[0].location
    return merged


def _guard(op: Operation, length: expr.Size) -> None:
    if isinstance(op, kernel.Access):
        n = expr.symbol("n")
        if isinstance(op, kernel.Store) and length == 1:
            op.address = (op.offset + n,)  # Only the first thread is to write it.
        if op.checks or "n" in expr.symbols(op.offset) or isinstance(op, kernel.Store):
            op.guards = (*op.guards, Bound(n, length))
