"""What matmul and attention kernels share: operands for the copy engine, and generated hooks."""

from collections.abc import Sequence
from typing import NamedTuple

from xdsl.ir import SSAValue

from mlc.dialects import expr, tiled
from mlc.dialects.kernel import Kernel, Store, epilogue_of
from mlc.dialects.op import Op
from mlc.dialects.types import type_of
from mlc.targets.analysis import Pattern, pattern
from mlc.targets.cuda.source import KernelFile
from mlc.targets.cuda.tile_code import WHOLE, Axis, Held, TileCode
from mlc.targets.tensor_maps import TensorMap, batch_coordinates, moving_batch_dims, tensor_map

STAGING_BYTES = 8192
"""For each consumer, to rearrange its accumulators."""
BARRIER_BYTES = 16
"""For each stage of a ring."""


class Product(NamedTuple):
    """A shape of the WGMMA instruction."""

    dtype: str
    width: int
    a_transposed: bool = False
    b_transposed: bool = False
    from_registers: bool = False


class TensorCoreCode:
    def __init__(self, file: KernelFile) -> None:
        self.file = file
        self.batch = {n: size for n, size in file.kernel.extents.items() if n not in ("m", "n")}
        self.batch_count = file.index(expr.product(self.batch.values()))
        self.lines: list[str] = []
        self.by_lanes = goes_by_lanes(file.kernel)

    def operands(self, windows: Sequence[SSAValue], box_rows: Sequence[int]) -> list[TensorMap]:
        """Adds the function `operand`, which gives the matrices of one batch."""
        dims = moving_batch_dims(self.file.kernel)
        maps = [tensor_map(window, dims, rows) for window, rows in zip(windows, box_rows)]
        self.lines += [
            "auto operand = [&](int which, Index batch) INLINE {",
            *self._batch_indices(),
        ]
        for number, held in enumerate(maps):
            places = map(self.file.index, batch_coordinates(self.file.kernel, held))
            batch = ", ".join(f"int({place})" for place in places)
            matrix = f"Matrix<{len(held.shape)}>{{&map{number}, {{{batch}}}}}"
            test = f"if (which == {number}) " if number + 1 < len(maps) else ""
            self.lines.append(f"  {test}return {matrix};")
        self.lines += ["};", ""]
        return maps

    def epilogue(self, anchor: Op) -> None:
        """Adds `fetch` and `finish`, for a thread's share of 16 rows and 32 columns."""
        rows, width = (Axis("m", 16, 1, 1), 1) if self.by_lanes else (Axis("m", 2, 1, 8), 8)
        code = self.file.code(rows, Axis("n", 1, width, 32))
        for group, result in enumerate(anchor.results):
            code.values[result] = Held(f"values[{group}]", WHOLE)
        self.hooks(code, epilogue_of(self.file.kernel), "fetch", "finish")

    def hooks(
        self, code: TileCode, ops: list[Op], first: str, second: str, result: SSAValue | None = None
    ) -> None:
        """Adds two functions: one that starts the loads of `ops`, and one that does the rest."""
        early = [op for op in ops if isinstance(op, tiled.LoadOp) and not op.checks]
        corner = f"Index batch, Index m0, Index {code.axes[1].name}0"
        indices = [line.strip() for line in self._batch_indices()]
        with code.block(f"auto {first} = [&]({corner}) INLINE {{", "};"):
            fields = "".join(f" {code.declare_load(op, 'fetched.')};" for op in early)
            code.lines += [*indices, f"struct {{{fields} }} fetched;"]
            for op in early:
                code.load(op)
            code.lines.append("return fetched;")
        with code.block(
            f"auto {second} = [&]({corner}, auto& fetched, auto& values) INLINE {{", "};"
        ):
            code.lines += indices
            code.add(op for op in ops if op not in early)
            if result is not None:
                code.lines.append(
                    code.each(WHOLE, f"values[i][j] = {code.element(result, WHOLE)};")
                )
        self.lines += [*code.lines, ""]

    def _batch_indices(self) -> list[str]:
        parts = self.file.split("batch", self.batch, list(self.batch))
        assignments = ", ".join(f"{name} = {value}" for name, value in parts.items())
        return [f"  const Index {assignments};"] if parts else []


def goes_by_lanes(kernel: Kernel) -> bool:
    """Whether rows are stored densely but unaligned, so that only neighbouring threads coalesce."""
    stores = [op.offset for op in kernel.body.ops if isinstance(op, Store)]
    dense = [address for address in stores if "n" not in expr.symbols(address - expr.symbol("n"))]
    return any(pattern(address, "n", 8) is not Pattern.CONTIGUOUS for address in dense)


def launch_shape(consumers: int, live_values: int, has_assistants: bool = False) -> dict[str, int]:
    """The threads of a block, and the registers that consumers take from the producer's warpgroup.

    Consumers that need few registers leave the producer a single warp, so two blocks fit on a
    multiprocessor and the next kernel can start early.
    """
    if consumers == 1 and has_assistants:
        return {"threads": 256, "registers": 0}
    if consumers == 1 or (consumers == 2 and live_values <= 64):
        return {"threads": 128 * consumers + 32, "registers": 0}
    return {
        "threads": 128 * consumers + 128,
        "registers": 232 - 8 * has_assistants if consumers == 2 else 160,
    }


def element_type(window: SSAValue) -> str:
    return type_of(window).dtype.name


def soft_maximum(*times: float) -> float:
    """The time of things that overlap, but not perfectly."""
    return sum(time**4 for time in times) ** 0.25
