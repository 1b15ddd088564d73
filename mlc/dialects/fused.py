"""The `fused` dialect: one op for each kernel, whose body computes a single element."""

from collections.abc import Sequence

from xdsl.ir import Dialect, SSAValue

from mlc.dialects import graph, kernel
from mlc.dialects.core import StridedOp
from mlc.dialects.op import require
from mlc.dialects.types import type_of


class KernelOp(kernel.Kernel):
    name = "fused.kernel"

    def check(self) -> None:
        super().check()
        for op in self.body.walk():
            scalars = all(type_of(result).shape == () for result in op.results)
            require(scalars or isinstance(op, StridedOp), f"{op.name} must give one element here")


class LoadOp(kernel.Load):
    name = "fused.load"


class StoreOp(kernel.Store):
    name = "fused.store"


class ReduceOp(graph.Reduction):
    """Reduces a value over all `n`."""

    name = "fused.reduce"
    syntax = "#kind %"


class ScanOp(graph.Reduction):
    """Reduces a value over this `n` and those before it."""

    name = "fused.scan"
    syntax = "#kind %"


class RunReduceOp(kernel.RunReduce):
    name = "fused.reduce_runs"


class MatmulOp(kernel.Matmul):
    name = "fused.matmul"


class AttentionOp(kernel.Attention):
    name = "fused.attention"


class ChainOp(kernel.Chain):
    name = "fused.chain"


class CallOp(kernel.Invocation):
    """Runs a kernel, with one result for each of its outputs.

    Operands past the kernel's inputs are updated in place, and become the first results.
    """

    name = "fused.call"
    result_count = None

    def buffers(self, kernel: kernel.Kernel) -> Sequence[SSAValue]:
        return (*self.operands, *self.results[len(self.operands) - kernel.inputs :])

    def check_against(self, kernel: kernel.Kernel) -> None:
        require(len(self.results) == len(kernel.outputs), f"needs {len(kernel.outputs)} results")
        require(len(self.operands) >= kernel.inputs, f"needs {kernel.inputs} operands")
        super().check_against(kernel)


FUSED = Dialect(
    "fused",
    [
        KernelOp,
        LoadOp,
        StoreOp,
        ReduceOp,
        ScanOp,
        RunReduceOp,
        MatmulOp,
        AttentionOp,
        ChainOp,
        CallOp,
    ],
)
