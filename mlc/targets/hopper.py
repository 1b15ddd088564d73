"""What the two built-in targets have in common: their main loops need Hopper's copy engine."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from mlc.dialects import fused, graph
from mlc.dialects.kernel import Kernel
from mlc.dialects.literals import Record
from mlc.dialects.types import DType, type_of
from mlc.targets import KernelSource, Target
from mlc.targets.problem import Problem
from mlc.targets.schedules import TileSchedule

_HOPPER = 90
_MOST_BATCH_DIMS = 3
_WIDEST_HEAD = {DType.f16: 256, DType.bf16: 256, DType.f32: 128}


class Family(NamedTuple):
    """How a target handles the kernels that have one kind of anchor."""

    schedules: Callable[[Problem], Sequence[TileSchedule]]
    emit: Callable[[Any], KernelSource]


class HopperTarget(Target):
    @abstractmethod
    def family(self, kernel: Kernel) -> Family: ...

    def schedules(self, kernel: fused.KernelOp) -> list[Record]:
        problem = Problem(kernel, self.sizes, self.config.multiprocessors)
        return [schedule.record() for schedule in self.family(kernel).schedules(problem)]

    def has_kernel(self, op: graph.MatmulOp | graph.ConvolutionOp | graph.KeyLoop) -> bool:
        operands = [type_of(operand) for operand in op.operands[:3]]
        dtype = operands[0].dtype
        if self.config.arch != _HOPPER:
            return False
        if isinstance(op, graph.ConvolutionOp):
            # It may become a plain matmul, which must not then run in TF32 against cuDNN's switch.
            is_exact = not (self.config.allow_tf32_convolutions or self.config.allow_tf32)
            return dtype.is_half or (dtype is DType.f32 and is_exact)
        if sum(size != 1 for size in op.type.shape[:-2]) > _MOST_BATCH_DIMS:
            return False
        if isinstance(op, graph.KeyLoop):
            widest, heads = _WIDEST_HEAD.get(dtype, 0), [x.shape[-1] for x in operands]
            if isinstance(op, graph.Chain):  # Its results share the registers.
                widest = widest // len(op.results) if dtype.is_half else 0
            return all(isinstance(width, int) and 1 < width <= widest for width in heads)
        if dtype is DType.f32:  # The vendor has the kernels for TF32.
            return not self.config.allow_tf32
        return dtype.is_half or dtype is DType.f8
