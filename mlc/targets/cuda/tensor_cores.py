"""What matmul and attention kernels share: operands for the copy engine, and generated hooks."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from xdsl.ir import SSAValue

from mlc.dialects import expr
from mlc.dialects.kernel import Attention, Kernel, Load, Matmul, Store, epilogue_of, needed_ops
from mlc.dialects.op import Op
from mlc.dialects.types import type_of
from mlc.targets.analysis import Pattern, pattern
from mlc.targets.cuda.source import KernelFile
from mlc.targets.cuda.tile_code import WHOLE, Axis, Grain, Held, TileCode
from mlc.targets.tensor_maps import TensorMap, batch_coordinates, moving_batch_dims, tensor_map

STAGING_BYTES = 8192
"""For each consumer, to rearrange its accumulators."""
BARRIER_BYTES = 16
"""For each stage of a ring."""


@dataclass(frozen=True)
class _SlabAxis(Axis):
    """After each `per_slab` rows, a thread's next ones are 64 further on."""

    per_slab: int

    def position(self, counter: str, grain: Grain) -> str:
        if grain is Grain.ONE or self.vectors == self.per_slab:
            return super().position(counter, grain)
        row, slab = f"{counter} % {self.per_slab}", f"{counter} / {self.per_slab}"
        return f"m0 + {row} * {self.stride} + {slab} * 64"


class TensorCoreCode:
    def __init__(self, file: KernelFile, columns: int) -> None:
        """The main loop gives `columns` columns of sums."""
        self.file = file
        self.batch = {n: size for n, size in file.kernel.extents.items() if n not in ("m", "n")}
        self.batch_count = file.index(expr.product(self.batch.values()))
        self.lines: list[str] = []
        self.vector = store_vector(file.kernel, has_whole_chunks=columns % 32 == 0)

    def operands(self, windows: Sequence[SSAValue], box_rows: Sequence[int]) -> list[TensorMap]:
        """Adds the function `operand`, which gives the matrices of one batch."""
        dims = moving_batch_dims(self.file.kernel)
        maps = [tensor_map(window, dims, rows) for window, rows in zip(windows, box_rows)]
        matrices = []
        for number, held in enumerate(maps):
            places = map(self.file.index, batch_coordinates(self.file.kernel, held))
            batch = ", ".join(f"int({place})" for place in places)
            matrices.append(f"Matrix<{len(held.shape)}>{{&map{number}, {{{batch}}}}}")
        body = [*self._batch_indices(), *_return_which(matrices)]
        self.add_function("operand", "int which, Index batch", body)
        return maps

    def elements(self, maps: Sequence[TensorMap]) -> None:
        """Adds the function `element`, which reads what the copy engine would."""
        index, loads = self.file.index, []
        for held in maps:
            places = [f"u32(c.at[{dim}])" for dim in range(len(held.shape))]
            steps = (f"{x} * i64({index(stride)})" for x, stride in zip(places, held.strides))
            inside = (f"{x} < {index.operand(size)}" for x, size in zip(places, held.shape))
            address = " + ".join([f"in{held.buffer}", index.operand(held.offset), *steps])
            loads.append(f"load_or_zero({address}, {' && '.join(inside)})")
        self.add_function("element", "int which, Coordinates c", _return_which(loads))

    def add_function(self, name: str, parameters: str, body: Sequence[str]) -> None:
        self.lines += [_opening(name, parameters), *(f"  {line}" for line in body), "};", ""]

    def epilogue(self, anchor: Op, slabs: int = 1) -> None:
        """Adds `fetch` and `finish`, for a thread's share of 32 columns of each slab."""
        rows, stride, width = (16, 1, 1) if self.vector == 1 else (2, 8, 8)
        code = self.file.code(
            _SlabAxis("m", slabs * rows, 1, stride, rows),
            Axis("n", width // self.vector, self.vector, 16),
        )
        ops, more = epilogue_of(self.file.kernel), ""
        for number, result in enumerate(anchor.results):
            code.values[result] = Held(f"values[{number}]", WHOLE)
        if isinstance(anchor, Matmul):
            by_row = [] if self.vector == 1 else row_loads(ops)
            self._fetch(code, by_row, "fetch_rows", "Index batch, Index m0", "by_row")
            ops, more = [op for op in ops if op not in by_row], ", auto& by_row"
        elif isinstance(anchor, Attention):
            more = ", auto& statistics"
            for number, result in enumerate(anchor.results[1:]):
                code.values[result] = Held(f"statistics[{number}]", (Grain.PER_ELEMENT, Grain.ONE))
        self.hooks(code, ops, "fetch", {"finish": {}}, more)

    def hooks(
        self,
        code: TileCode,
        ops: list[Op],
        fetch: str,
        functions: dict[str, dict[str, SSAValue]],
        more: str = "",
    ) -> None:
        """Adds a function that starts the loads of `ops`, and `functions` that do the rest.

        Each of those does its stores, and assigns values to the places that it names.
        """
        early, corner = early_loads(ops), f"Index batch, Index m0, Index {code.axes[1].name}0"
        self._fetch(code, early, fetch, corner, "fetched")
        for name, results in functions.items():
            with self._function(code, name, f"{corner}, auto& fetched, auto& values{more}"):
                code.add(op for op in needed_ops(ops, results.values()) if op not in early)
                if results:
                    code.lines.append(code.each(WHOLE, _assignment(code, results)))
        self.lines += [*code.lines, ""]

    def row_values(self, name: str, ops: list[Op], results: Sequence[SSAValue]) -> None:
        """Adds a function that gives `results` for one row."""
        code = self.file.code(Axis("m", 1, 1, 1), Axis("k", 1, 1, 1))
        with self._function(code, name, "Index batch, Index m0, auto& values"):
            code.add(ops)
            code.lines += [
                f"values[{n}] = {code.element(x, WHOLE)};" for n, x in enumerate(results)
            ]
        self.lines += [*code.lines, ""]

    def _fetch(
        self, code: TileCode, loads: list[Load], name: str, parameters: str, holder: str
    ) -> None:
        with self._function(code, name, parameters):
            fields = "".join(f" {code.declare_load(op, holder + '.')};" for op in loads)
            code.lines.append(f"struct {{{fields} }} {holder};")
            for op in loads:
                code.load(op)
            code.lines.append(f"return {holder};")

    @contextmanager
    def _function(self, code: TileCode, name: str, parameters: str) -> Iterator[None]:
        with code.block(_opening(name, parameters), "};"):
            code.lines += self._batch_indices()
            yield

    def _batch_indices(self) -> list[str]:
        parts = self.file.split("batch", self.batch)
        assignments = ", ".join(f"{name} = {value}" for name, value in parts.items())
        return [f"const Index {assignments};"] if parts else []


def _opening(name: str, parameters: str) -> str:
    return f"auto {name} = [&]({parameters}) INLINE {{"


def _return_which(values: Sequence[str]) -> list[str]:
    *others, last = values
    tests = [f"if (which == {number}) return {value};" for number, value in enumerate(others)]
    return [*tests, f"return {last};"]


def _assignment(code: TileCode, results: dict[str, SSAValue]) -> str:
    """All are read before any is written, because a value may be one of the places."""
    values = ", ".join(f"float({code.element(x, WHOLE)})" for x in results.values())
    writes = " ".join(f"{place}[i][j] = found[{n}];" for n, place in enumerate(results))
    return f"{{ float found[] = {{{values}}}; {writes} }}"


def early_loads(ops: Sequence[Op]) -> list[Load]:
    """The loads whose addresses depend on no other op, so that they can start at any time."""
    return [op for op in ops if isinstance(op, Load) and not op.checks]


def row_loads(ops: Sequence[Op]) -> list[Load]:
    """The loads that give the same for every column."""

    def varies(op: Load) -> bool:
        sizes = [op.offset, *(guard.value for guard in op.guards)]
        return any("n" in expr.symbols(size) for size in sizes)

    return [op for op in early_loads(ops) if not varies(op)]


def store_vector(kernel: Kernel, has_whole_chunks: bool = True) -> int:
    """How many consecutive columns a thread of the epilogue should have."""
    n = expr.symbol("n")
    stores = [op for op in kernel.body.ops if isinstance(op, Store)]
    dense = [op for op in stores if "n" not in expr.symbols(op.offset - n)]
    sizes = [type_of(op.buffer).dtype.size for op in dense]
    vector = 4 if has_whole_chunks and max(sizes, default=0) >= 4 else 8
    is_aligned = all(pattern(op.offset, "n", vector) is Pattern.CONTIGUOUS for op in dense)
    return vector if is_aligned else 1


def threads_and_registers(consumers: int, live_values: int, assistants: int = 0) -> tuple[int, int]:
    """The threads of a block, and the registers that consumers take from the producer's warpgroup.

    `assistants` is the registers that its other warps need, if they have work. If not, consumers
    that need few registers leave it a single warp, so two blocks fit on a multiprocessor and the
    next kernel can start early.
    """
    if consumers == 1 and assistants:
        return 256, 0
    if consumers == 1 or (consumers == 2 and live_values <= 96 and not assistants):
        return 128 * consumers + 32, 0
    kept = assistants or (24 if live_values > 200 else 40)
    registers = 160 if consumers == 3 else (504 - kept) // 2
    return 128 * consumers + 128, registers


def soft_maximum(*times: float) -> float:
    """The time of things that overlap, but not perfectly."""
    return sum(time**4 for time in times) ** 0.25
