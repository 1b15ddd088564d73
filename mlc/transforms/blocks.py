"""Makes the buffers that are saved for backward parts of a few larger ones."""

from collections.abc import Iterator, Mapping
from itertools import accumulate

from xdsl.ir import Operation, SSAValue

from mlc.dialects import core, host
from mlc.dialects.builder import Builder, replace, users
from mlc.dialects.expr import Size
from mlc.dialects.kernel import Kernel
from mlc.dialects.types import tensor, type_of


def remove_block_copies(function: core.FuncOp, kernels: Mapping[str, Kernel]) -> None:
    """Lets launches work inside a block, where PyTorch would copy into it or out of it."""
    ops = list(function.body.ops)
    order = {op: position for position, op in enumerate(ops)}
    last_writes = {
        core.memory_of(x)[0]: order[op]
        for op in ops
        if isinstance(op, host.LaunchOp)
        for x in op.operands[kernels[op.callee].inputs :]
    }
    for op in (op for op in ops if _is_on_rows(op) and last_writes.keys().isdisjoint(op.results)):
        match op:
            case core.ExternOp(operator="aten.slice_copy.Tensor", args=(_, 0, int(start), _)):
                [block], [row] = op.operands, op.results
                if start >= 0 and _is_inner(row) and core.memory_of(block)[0] not in last_writes:
                    _move_into(block, start, op)
            case core.ExternOp(operator="aten.cat.default") if _takes_all_in_order(op):
                final = {x for x, position in last_writes.items() if position < order[op]}
                _write_into_block(op, final, order)


def _is_on_rows(op: Operation) -> bool:
    """Whether it is a call that mlc chose, on dense vectors of one dtype."""
    if not (isinstance(op, core.ExternOp) and op.vendor):
        return False
    kinds = [*map(type_of, (*op.operands, *op.results))]
    return all(kind.strides == (1,) and kind.dtype is kinds[0].dtype for kind in kinds)


def _takes_all_in_order(op: core.ExternOp) -> bool:
    return op.args == (tuple({"operand": number} for number in range(len(op.operands))),)


def _write_into_block(
    join: core.ExternOp, final: set[SSAValue], order: Mapping[Operation, int]
) -> None:
    """No launch writes the `final` buffers after `join`."""
    own: dict[Operation, int] = {}
    for number, part in enumerate(join.operands):
        buffer, _ = core.memory_of(part)
        is_whole = buffer in final and type_of(buffer).span == type_of(part).span
        if type(buffer.owner) is host.AllocOp and is_whole and _is_inner(buffer):
            own[buffer.owner] = number
    first = min([*own, join], key=order.__getitem__)
    block = Builder(first).add(host.AllocOp((), join.result_types[0])).result
    starts = list(accumulate((type_of(x).span for x in join.operands), initial=0))
    for number, part in enumerate(join.operands):
        if number not in own.values():
            operands = [_inside(block, starts[number], part, join), part]
            Builder(join).vendor("aten.copy_.default", [type_of(part)], *operands)
    for alloc, number in own.items():
        _move_into(block, starts[number], alloc)
    replace(join, block)


def join_saved(function: core.FuncOp, runs: Mapping[Operation, int], sizes: core.Sizes) -> None:
    """Allocated one by one, hundreds of saved buffers move at every step, and so need patching."""
    results = function.returned.operands
    seen = {core.memory_of(x)[0] for x in results[: len(results) - function.saves]}
    saved = (
        (op, (runs[op], op.type.dtype), sizes.hint(host.arena_bytes(op.type)))
        for op in function.body.ops
        if isinstance(op, host.AllocOp) and op.result not in seen
        if all(isinstance(x, host.LaunchOp | core.ReturnOp) for x in _readers(op.result))
    )
    for members in host.blocks_of(saved):
        if len(members) > 1:
            dtype = members[0].type.dtype
            lengths = [host.arena_bytes(op.type) // dtype.size for op in members]
            block = Builder(members[0]).add(host.AllocOp((), tensor(dtype, (sum(lengths),))))
            for op, start in zip(members, accumulate(lengths, initial=0)):
                _move_into(block.result, start, op)


def _readers(buffer: SSAValue) -> Iterator[Operation]:
    for op in users(buffer):
        yield from _readers(op.result) if isinstance(op, core.StridedOp) else [op]


def _is_inner(buffer: SSAValue) -> bool:
    """Whether its memory cannot reach the caller, as it could through a fallback's view."""
    return all(
        isinstance(op, host.LaunchOp) or (isinstance(op, core.ExternOp) and op.vendor)
        for op in _readers(buffer)
    )


def _inside(block: SSAValue, start: Size, like: SSAValue, before: Operation) -> SSAValue:
    return Builder(before).add(core.StridedOp([block], like.type, offset=start)).result


def _move_into(block: SSAValue, start: Size, maker: Operation) -> None:
    [buffer] = maker.results
    for view in users(buffer):
        if isinstance(view, core.StridedOp):
            view.set_operands([block])
            view.offset += start
    replace(maker, _inside(block, start, buffer, maker))
