"""The CUDA C++ target."""

from importlib.resources import files

from mlc.dialects import tiled
from mlc.dialects.kernel import Attention, Chain, Kernel, Matmul
from mlc.dialects.types import DType, type_of
from mlc.targets import KernelSource
from mlc.targets.cuda import attention, attention_f32, chain, matmul, matmul_costs, row_rules, rows
from mlc.targets.cuda.source import KernelFile
from mlc.targets.hopper import Family, HopperTarget


class CudaTarget(HopperTarget):
    name = "cuda"
    toolchain = "mlc.runtime.cuda_toolchain:CudaToolchain"
    runs_backwards = rounds_operands = True

    def family(self, kernel: Kernel) -> Family:
        match kernel.anchor:
            case Matmul():
                return Family(matmul_costs.schedules, matmul.emit)
            case Attention() as op if type_of(op.operands[0]).dtype is DType.f32:
                return Family(attention_f32.schedules, attention_f32.emit)
            case Attention():
                return Family(attention.schedules, attention.emit)
            case Chain():
                return Family(chain.schedules, chain.emit)
        return Family(row_rules.schedules, rows.emit)

    def emit(self, kernel: tiled.KernelOp) -> KernelSource:
        return self.family(kernel).emit(KernelFile(kernel, self.sizes))

    def support_files(self) -> dict[str, str]:
        headers = sorted((files(__name__) / "include").iterdir(), key=lambda header: header.name)
        return {header.name: header.read_text() for header in headers}
