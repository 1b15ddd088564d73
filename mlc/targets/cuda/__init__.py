"""The CUDA C++ target."""

from importlib.resources import files

from mlc.dialects import fused, tiled
from mlc.dialects.literals import Record
from mlc.targets import KernelSource
from mlc.targets.cuda import attention, matmul, matmul_costs, rows
from mlc.targets.cuda.source import KernelFile
from mlc.targets.hopper import HopperTarget, by_anchor


class CudaTarget(HopperTarget):
    name = "cuda"
    toolchain = "mlc.runtime.cuda_toolchain:CudaToolchain"
    runs_backwards = True

    def schedules(self, kernel: fused.KernelOp) -> list[Record]:
        family = by_anchor(kernel, rows, matmul_costs, attention)
        return [
            s.record() for s in family.schedules(kernel, self.sizes, self.config.multiprocessors)
        ]

    def emit(self, kernel: tiled.KernelOp) -> KernelSource:
        return by_anchor(kernel, rows, matmul, attention).emit(KernelFile(kernel, self.sizes))

    def support_files(self) -> dict[str, str]:
        headers = sorted((files(__name__) / "include").iterdir(), key=lambda header: header.name)
        return {header.name: header.read_text() for header in headers}
