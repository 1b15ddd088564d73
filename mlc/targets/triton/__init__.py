"""The Triton target. It writes Triton's source, and does not import Triton."""

from mlc.dialects import tiled
from mlc.dialects.kernel import Attention, Chain, Kernel, Matmul
from mlc.targets import KernelSource
from mlc.targets.hopper import Family, HopperTarget
from mlc.targets.triton import attention, chain, matmul, rows
from mlc.targets.triton.tile_code import TileCode


class TritonTarget(HopperTarget):
    name = "triton"
    toolchain = "mlc.runtime.triton_toolchain:TritonToolchain"

    def family(self, kernel: Kernel) -> Family:
        match kernel.anchor:
            case Matmul():
                return Family(matmul.schedules, matmul.emit)
            case Attention():
                return Family(attention.schedules, attention.emit)
            case Chain():
                return Family(chain.schedules, chain.emit)
        return Family(rows.schedules, rows.emit)

    def emit(self, kernel: tiled.KernelOp) -> KernelSource:
        return self.family(kernel).emit(TileCode(kernel, self.sizes, self.config.arch))
