"""The CUDA C++ target."""

from importlib.resources import files
from types import ModuleType

from mlc.dialects import fused, tiled
from mlc.dialects.kernel import Kernel
from mlc.dialects.literals import Record
from mlc.dialects.types import DType, type_of
from mlc.targets import KernelSource
from mlc.targets.cuda import attention, attention_f32, chain, matmul, matmul_costs, rows
from mlc.targets.cuda.source import KernelFile
from mlc.targets.hopper import HopperTarget, by_anchor


class CudaTarget(HopperTarget):
    name = "cuda"
    toolchain = "mlc.runtime.cuda_toolchain:CudaToolchain"
    runs_backwards = rounds_operands = True

    def schedules(self, kernel: fused.KernelOp) -> list[Record]:
        family = by_anchor(kernel, rows, matmul_costs, _attention(kernel), chain)
        return [
            s.record() for s in family.schedules(kernel, self.sizes, self.config.multiprocessors)
        ]

    def emit(self, kernel: tiled.KernelOp) -> KernelSource:
        family = by_anchor(kernel, rows, matmul, _attention(kernel), chain)
        return family.emit(KernelFile(kernel, self.sizes))

    def support_files(self) -> dict[str, str]:
        headers = sorted((files(__name__) / "include").iterdir(), key=lambda header: header.name)
        return {header.name: header.read_text() for header in headers}


def _attention(kernel: Kernel) -> ModuleType:
    is_f32 = kernel.anchor and type_of(kernel.anchor.operands[0]).dtype is DType.f32
    return attention_f32 if is_f32 else attention
