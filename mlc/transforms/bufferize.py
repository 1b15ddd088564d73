"""From the tiled level to the host level."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mlc.dialects import core, fused, host, tiled
from mlc.dialects.builder import Builder, replace
from mlc.dialects.kernel import kernels_of
from mlc.errors import InvalidIRError


@dataclass(frozen=True)
class Bufferize(ModulePass):
    """Turns each call into allocations for its results and a launch that fills them."""

    name = "bufferize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels = kernels_of(op)
        blocks = {name: k.blocks for name, k in kernels.items() if isinstance(k, tiled.KernelOp)}
        for function in core.functions(op):
            for call in function.body.ops:
                if not isinstance(call, fused.CallOp):
                    continue
                if call.callee not in blocks:
                    raise InvalidIRError(f"@{call.callee} is not tiled; run tile before bufferize")
                build = Builder(call)
                updated = call.operands[kernels[call.callee].inputs :]
                new = [
                    build.add(host.AllocOp((), t)).result for t in call.result_types[len(updated) :]
                ]
                operands = [*call.operands, *new]
                build.add(host.LaunchOp(operands, callee=call.callee, blocks=blocks[call.callee]))
                replace(call, *updated, *new)
