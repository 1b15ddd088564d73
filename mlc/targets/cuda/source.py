"""What every kind of CUDA kernel shares: its parameters, its indices and its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from mlc.dialects import core, tiled
from mlc.dialects.expr import Size
from mlc.dialects.kernel import buffer_names
from mlc.dialects.literals import format_literal
from mlc.dialects.types import type_of
from mlc.targets import KernelSource
from mlc.targets.analysis import fits_32_bits, grid_indices
from mlc.targets.cuda.spelling import IndexSpeller
from mlc.targets.cuda.tile_code import Axis, TileCode
from mlc.targets.schedules import TileSchedule
from mlc.targets.templates import render
from mlc.targets.tensor_maps import TensorMap

SHARED_BYTES = 227 * 1024
"""The most that one block can have on an H100."""


@dataclass(frozen=True)
class CudaSchedule(TileSchedule):
    backwards: bool = field(default=False, kw_only=True)

    def constants(self, *names: str) -> dict[str, int]:
        """These entries, by their names in the C++ struct `Schedule`."""
        return {name.upper(): getattr(self, name) for name in names}


class Product(NamedTuple):
    """A shape of the WGMMA instruction."""

    dtype: str
    width: int
    a_transposed: bool = False
    b_transposed: bool = False
    from_registers: bool = False


class KernelFile:
    def __init__(self, kernel: tiled.KernelOp, sizes: core.Sizes) -> None:
        self.kernel = kernel
        self.index = IndexSpeller(fits_32_bits(kernel, sizes))
        self.buffers = buffer_names(kernel)

    def code(self, rows: Axis, columns: Axis) -> TileCode:
        return TileCode((rows, columns), self.index, self.buffers)

    def split(self, position: str, extents: Mapping[str, Size]) -> dict[str, str]:
        """The indices of the grid point number `position`, as operands."""
        return {name: self.index.operand(x) for name, x in grid_indices(position, extents).items()}

    def render(
        self,
        body: list[str],
        tensor_maps: Sequence[TensorMap] = (),
        *,
        header: str,
        threads: int,
        shared_bytes: int,
        cluster: int = 1,
        resident_blocks: int = 1,
        products: Sequence[Product] = (),
        constants: Mapping[str, Size] | None = None,
    ) -> KernelSource:
        """A main loop from `header` needs its `products`, and `constants` for its `Schedule`."""
        kernel, symbols = self.kernel, self.kernel.size_symbols()
        pointers = [f"{type_of(buffer).dtype.name}* {x}" for buffer, x in self.buffers.items()]
        inputs, outputs = pointers[: kernel.inputs], pointers[kernel.inputs :]
        maps = [f"const __grid_constant__ TensorMap map{n}" for n in range(len(tensor_maps))]
        sizes = [f"i64 size{name[1:]}" for name in symbols]
        anchor = kernel.anchor
        text = render(
            "mlc.targets.cuda",
            "kernel.cu.j2",
            name=kernel.symbol,
            domain=f"over {format_literal(kernel.domain)}",
            index_type=self.index.type,
            parameters=[*(f"const {x}" for x in inputs), *outputs, *maps, *sizes, "Order order"],
            body=[*(f"const Index {name} = size{name[1:]};" for name in symbols), *body],
            header=header,
            threads=threads,
            shared_bytes=shared_bytes,
            cluster=cluster,
            resident_blocks=resident_blocks,
            products=products,
            schedule=constants,
            dtype=anchor and type_of(anchor.operands[0]).dtype.name,
        )
        return KernelSource(f"{kernel.symbol}.cu", text, tuple(tensor_maps), takes_order=True)
