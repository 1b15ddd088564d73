"""From the tiled level to the host level."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, fused, host, tiled
from mlc.dialects.builder import Builder, replace, users
from mlc.dialects.kernel import Kernel, kernels_of
from mlc.dialects.types import type_of
from mlc.errors import InvalidIRError


@dataclass(frozen=True)
class Bufferize(ModulePass):
    """Turns each call into allocations for its results and a launch that fills them."""

    name = "bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels = kernels_of(op)
        blocks = {name: k.blocks for name, k in kernels.items() if isinstance(k, tiled.KernelOp)}
        for function in core.functions(op):
            for call in list(function.body.ops):
                if not isinstance(call, fused.CallOp):
                    continue
                if call.callee not in blocks:
                    raise InvalidIRError(f"@{call.callee} is not tiled; run tile before bufferize")
                build = Builder(call)
                updated = _updated(call, kernels)
                new = [_allocate(x, build, kernels) for x in call.results[len(updated) :]]
                operands = [*call.operands, *new]
                build.add(host.LaunchOp(operands, callee=call.callee, blocks=blocks[call.callee]))
                replace(call, *updated, *new)


def _updated(call: fused.CallOp, kernels: Mapping[str, Kernel]) -> Sequence[SSAValue]:
    return call.operands[kernels[call.callee].inputs :]


def _allocate(result: SSAValue, build: Builder, kernels: Mapping[str, Kernel]) -> SSAValue:
    """If all but kernels see the buffer through one view of all of it, it takes that shape.

    A kernel that updates the buffer hands it on with its type, so that must stay.
    """

    def is_reader(op: Operation) -> bool:
        return isinstance(op, fused.CallOp) and result not in _updated(op, kernels)

    match [op for op in users(result) if not is_reader(op)]:
        case [core.StridedOp() as view] if view.offset == 0:
            if view.type.span == view.type.numel == type_of(result).span:
                buffer = build.add(host.AllocOp((), view.type)).result
                replace(view, buffer)
                return buffer
    return build.add(host.AllocOp((), result.type)).result
