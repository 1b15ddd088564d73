"""For passes that give calls other kernels."""

from collections.abc import Callable, Hashable, Sequence

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue

from mlc.dialects import core, fused, kernel
from mlc.dialects.builder import erase


class Definitions:
    def __init__(self, module: ModuleOp) -> None:
        self.module = module
        self.kernels = kernel.kernels_of(module)
        self._made: dict[Hashable, str] = {}
        self._called_before = self._called()

    def editable(self, call: object) -> fused.KernelOp | None:
        """The kernel that an op calls, unless somebody has chosen its schedule."""
        found = self.kernels[call.callee] if isinstance(call, fused.CallOp) else None
        return found if isinstance(found, fused.KernelOp) and found.schedule is None else None

    def updated_by(self, op: Operation) -> Sequence[SSAValue]:
        """The operands that a call writes in place."""
        return op.operands[self.kernels[op.callee].inputs :] if isinstance(op, fused.CallOp) else ()

    def define(self, key: Hashable, make: Callable[[], fused.KernelOp], like: str) -> str:
        """The name of the kernel that `make` gives. It goes next to the kernel called `like`."""
        if key not in self._made:
            new, number = make(), len(self.kernels)
            stem = new.symbol.rstrip("0123456789").rstrip("_")
            while f"{stem}_{number}" in self.kernels:
                number += 1
            new.symbol = self._made[key] = f"{stem}_{number}"
            self.module.body.block.insert_op_after(new, self.kernels[like])
            self.kernels[new.symbol] = new
        return self._made[key]

    def erase_replaced(self) -> None:
        for name in self._called_before - self._called():
            erase(self.kernels[name])

    def _called(self) -> set[str]:
        ops = (op for function in core.functions(self.module) for op in function.body.ops)
        return {op.callee for op in ops if isinstance(op, kernel.Invocation)}
