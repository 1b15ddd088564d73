"""The Triton target. It writes Triton's source, and does not import Triton."""

from mlc.dialects import fused, tiled
from mlc.dialects.literals import Record
from mlc.targets import KernelSource
from mlc.targets.hopper import HopperTarget, by_anchor
from mlc.targets.triton import attention, chain, matmul, rows
from mlc.targets.triton.tile_code import TileCode


class TritonTarget(HopperTarget):
    name = "triton"
    toolchain = "mlc.runtime.triton_toolchain:TritonToolchain"

    def schedules(self, kernel: fused.KernelOp) -> list[Record]:
        family = by_anchor(kernel, rows, matmul, attention, chain)
        return [
            s.record() for s in family.schedules(kernel, self.sizes, self.config.multiprocessors)
        ]

    def emit(self, kernel: tiled.KernelOp) -> KernelSource:
        code = TileCode(kernel, self.sizes, self.config.arch)
        return by_anchor(kernel, rows, matmul, attention, chain).emit(code)
