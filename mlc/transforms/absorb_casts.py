"""Lets a matmul with few rows round its fp32 weights itself, as autocast asks of it."""

from dataclasses import dataclass
from functools import partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, fused, kernel
from mlc.dialects.builder import Builder, erase, replace, users
from mlc.dialects.types import DType, tensor, type_of
from mlc.targets import target_of
from mlc.targets.tensor_maps import is_column_major, window_of
from mlc.transforms.definitions import Definitions


@dataclass(frozen=True)
class AbsorbCasts(ModulePass):
    """Moves the kernels that round right operands into the first matmul that uses the results.

    Reading the weights then overlaps multiplying by them. If anything later needs the rounded
    weights, as a backward pass does, the matmul writes them out too. Each tile of rows rounds them
    anew, so this stops at `most_rows`.
    """

    name = "absorb-casts"
    most_rows: int = 1024

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not target_of(op).rounds_operands:
            return
        definitions, sizes = Definitions(op), core.Sizes(op)
        for function in core.functions(op):
            # For each cast that nothing has used yet, its call.
            unused: dict[SSAValue, fused.CallOp] = {}
            for call in list(function.body.ops):
                definition, operands = definitions.editable(call), list(call.operands)
                if isinstance(call, core.ExternOp) or definitions.updated_by(call):
                    unused.clear()  # It may write what a cast has read.
                elif definition and isinstance(call, fused.CallOp):
                    if _is_cast(definition):
                        unused[call.result] = call
                    elif self._pays(definition, sizes):
                        _absorb(call, definition, unused, definitions)
                for operand in operands:
                    unused.pop(operand, None)
        definitions.erase_replaced()

    def _pays(self, definition: fused.KernelOp, sizes: core.Sizes) -> bool:
        matmul, rows = definition.anchor, definition.extents["m"]
        if not isinstance(matmul, kernel.Matmul) or matmul.patches or len(definition.domain) > 2:
            return False
        is_few = expr.non_negative(rows - 1) and sizes.hint(rows) <= self.most_rows
        return is_few and all(_is_whole(right) for right in matmul.rights)


def _is_cast(definition: fused.KernelOp) -> bool:
    n = (expr.symbol("n"),)
    match list(definition.body.ops):
        case [
            fused.LoadOp(guards=()) as load,
            core.MapOp(function="cast") as cast,
            fused.StoreOp(guards=(), combine=None) as store,
        ] if load.address == store.address == n and store.operands[1] is cast.result:
            shapes = {type_of(buffer).shape for buffer in definition.body.args}
            narrows = load.type.dtype is DType.f32 and cast.type.dtype.is_half
            return narrows and shapes == {(definition.extents["n"],)}
    return False


def _is_whole(right: SSAValue) -> bool:
    """Whether it is all of a buffer that has no other use, in rows of whole 16 bytes."""
    window, kind = window_of(right), type_of(right)
    buffer, row = window.operands[0], kind.shape[0 if is_column_major(right) else 1]
    is_alone = len(users(buffer)) == 1 and right.has_one_use()
    return is_alone and kind.numel == kind.span == type_of(buffer).span and row % 8 == 0


def _positions(definition: kernel.Kernel) -> list[int]:
    """Of the right operands' buffers."""
    rights = kernel.main_loop(definition, kernel.Matmul).rights
    return [definition.body.args.index(window_of(right).operands[0]) for right in rights]


def _absorb(
    call: fused.CallOp,
    definition: fused.KernelOp,
    unused: dict[SSAValue, fused.CallOp],
    definitions: Definitions,
) -> None:
    positions, operands = _positions(definition), list(call.operands)
    rounded = [operands[position] for position in positions]
    if not all(x in unused and operands.count(x) == 1 for x in rounded):
        return
    keeps = any(len(users(x)) > 1 for x in rounded)
    for position, x in zip(positions, rounded):
        operands[position] = unused[x].operands[0]
    make = partial(_rounding, definition, keeps)
    callee = definitions.define((call.callee, keeps), make, call.callee)
    types = [*call.result_types, *(x.type for x in rounded if keeps)]
    new = Builder(call).add(fused.CallOp(operands, types, callee=callee))
    count = len(call.results)
    replace(call, *new.results[:count])
    for x, copy in zip(rounded, new.results[count:]):
        x.replace_all_uses_with(copy)
    for x in rounded:
        erase(unused[x])


def _rounding(definition: fused.KernelOp, keeps: bool) -> fused.KernelOp:
    new = definition.clone()
    matmul, body = kernel.main_loop(new, kernel.Matmul), new.body
    build, copies = Builder(matmul), list[SSAValue]()
    for position, right in zip(_positions(new), matmul.rights):
        narrow, old = type_of(right), body.args[position]
        wide = body.insert_arg(tensor(DType.f32, type_of(old).shape), position)
        wide.name_hint = old.name_hint
        window = core.StridedOp([wide], tensor(DType.f32, narrow.shape, narrow.strides))
        replace(window_of(right), build.add(window).result)
        body.erase_arg(old)
        if keeps:
            kept = body.insert_arg(old.type, len(body.args))
            kept.name_hint = "rounded"
            copies.append(build.add(core.StridedOp([kept], narrow)).result)
    matmul.set_operands([*matmul.operands, *copies])
    return new
