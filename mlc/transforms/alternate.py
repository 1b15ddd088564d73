"""Lets each kernel start on the data that the one before it wrote last."""

from collections import Counter
from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, fused
from mlc.dialects.functions import repeated_functions
from mlc.dialects.kernel import kernels_of
from mlc.dialects.types import type_of
from mlc.targets import target_of

CACHED_BYTES = 16 << 20
"""A smaller result is still whole in the L2 cache when its reader starts."""


@dataclass(frozen=True)
class Alternate(ModulePass):
    """Runs a kernel's tiles in the opposite order to the kernel that wrote its large input.

    Only the end of such an input is still in L2, and reading from the start would evict it unused.
    A kernel's first call decides. A schedule that has the entry `backwards` keeps it.
    """

    name = "alternate"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if not target_of(op).runs_backwards:
            return
        kernels, sizes = kernels_of(op), core.Sizes(op)
        first_calls: dict[str, fused.CallOp] = {}
        for function in repeated_functions(op):
            for call in function.body.ops:
                if isinstance(call, fused.CallOp):
                    first_calls.setdefault(call.callee, call)
        for name, call in first_calls.items():
            written = Counter[str]()
            for value in call.operands:
                if writer := _writer(value):
                    written[writer] += sizes.hint(type_of(value).span) * type_of(value).dtype.size
            for writer, size in written.most_common(1):
                own, before = kernels[name].schedule, kernels[writer].schedule or {}
                if own and size > CACHED_BYTES and not before.get("backwards"):
                    kernels[name].schedule = {**own, "backwards": own.get("backwards", True)}


def _writer(value: SSAValue) -> str | None:
    call = core.memory_of(value)[0].owner
    return call.callee if isinstance(call, fused.CallOp) else None
