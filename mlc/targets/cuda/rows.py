"""Pointwise and reduction kernels, whose threads hold vectors of a tile's rows or columns."""

from collections import deque
from dataclasses import dataclass

from mlc.dialects import core, tiled
from mlc.dialects.kernel import Access, Kernel
from mlc.dialects.op import Op
from mlc.targets import KernelSource
from mlc.targets.cuda.source import CudaSchedule, KernelFile
from mlc.targets.cuda.tile_code import WHOLE, Axis, Held
from mlc.targets.integers import ceil_div

_LOAD_REGISTERS = 32


@dataclass(frozen=True)
class RowSchedule(CudaSchedule):
    threads_m: int
    threads_n: int
    vector: int
    """Elements in one access."""
    along: str = "n"
    """The index along which vectors, and the threads of a warp, run."""
    vector_across: int = 1
    """Elements in one access along the other index, for a transpose."""

    @property
    def threads(self) -> int:
        return self.threads_m * self.threads_n

    def axis(self, name: str) -> Axis:
        width = self.vector if name == self.along else self.vector_across
        stride = width * (self.threads_m if name == "m" else self.threads_n)
        return Axis(name, self.tile[name] // stride, width, stride)

    def rules(self, kernel: Kernel) -> dict[str, bool]:
        fast = self.threads_m if self.along == "m" else self.threads_n
        elements, vectors = self.tile["m"] * self.tile["n"], {self.vector, self.vector_across}
        is_block = self.threads % 32 == 0 and self.threads <= 1024
        fills_warps = 32 % fast == 0 or fast % 32 == 0
        divides = all(self.tile[name] % self.axis(name).stride == 0 for name in "mn")
        return {
            'along must be "m" or "n"': self.along in ("m", "n"),
            "a vector has 1, 2, 4, 8 or 16 elements": vectors <= {1, 2, 4, 8, 16},
            "a block needs whole warps, and at most 1024 threads": is_block,
            "the threads along a vector must divide 32 or be a multiple of it": fills_warps,
            "threads times vector must divide the tile": divides,
            "a thread can hold at most 256 elements of a tile": elements <= 256 * self.threads,
        }


def emit(file: KernelFile) -> KernelSource:
    schedule = RowSchedule.of(file.kernel)
    writer = _RowWriter(file, schedule)
    writer.start()
    writer.add(list(core.ops_of(file.kernel.body)))
    return file.render(
        writer.code.lines, header="tiles.cuh", threads=schedule.threads, shared_bytes=writer.scratch
    )


class _RowWriter:
    def __init__(self, file: KernelFile, schedule: RowSchedule) -> None:
        self.file, self.kernel, self.schedule = file, file.kernel, schedule
        self.code = file.code(schedule.axis("m"), schedule.axis("n"))
        self.scratch = 0
        """The bytes of shared memory that are taken so far."""

    def start(self) -> None:
        """Finds the thread's first row and column."""
        kernel, schedule, code = self.kernel, self.schedule, self.code
        threads = {"m": schedule.threads_m, "n": schedule.threads_n}
        slow = "n" if schedule.along == "m" else "m"
        lanes = self.file.split("thread", {name: threads[name] for name in (slow, schedule.along)})
        corners = self.file.split("block", kernel.tile_counts)

        def first(axis: Axis) -> str:
            terms = (corners[axis.name], kernel.tile[axis.name]), (lanes[axis.name], axis.width)
            products = (
                f"{part} * {step}" if step != 1 else part for part, step in terms if part != "0"
            )
            return " + ".join(products) or "0"

        first_row, first_column = map(first, code.axes)
        block = "block_count() - 1 - block_index()" if schedule.backwards else "block_index()"
        n0 = "first_n0" if kernel.has_loops else "n0"
        code.lines += [
            f"const Index block = {block}, thread = thread_index();",
            f"const Index m0 = {first_row}, {n0} = {first_column};",
            "order.start();",
        ]
        if any(isinstance(op, Access) and op.checks for op in kernel.walk()):
            code.lines.append("LateCheck checked;")
        if schedule.threads_n > 1 and kernel.tile_counts["n"] == 1 and kernel.anchor:
            code.row_owner = f"{lanes['n']} == 0"

    def add(self, ops: list[Op]) -> None:
        schedule, code, threads = self.schedule, self.code, self.schedule.threads_n
        # The threads of a row lie `stride` apart. Those of several warps meet in shared memory.
        stride = schedule.threads_m if schedule.along == "m" else 1
        warps = threads // min(threads, max(32 // stride, 1))
        slots = 8 * schedule.tile["m"] * warps if warps > 1 else 0
        for op in self._loads_first(ops):
            match op:
                case tiled.ReduceOp():
                    code.reduce(op, stride, threads, self.scratch)
                    self.scratch += slots
                case tiled.ScanOp():
                    if slots and isinstance(op.parent_op(), tiled.LoopOp):
                        code.lines.append("sync_block();")  # The last round has read its slots.
                    code.scan(op, stride, threads, self.scratch)
                    self.scratch += slots * schedule.axis("n").vectors
                case tiled.LoopOp():
                    self._loop(op)
                case _:
                    code.add([op])

    def _loop(self, op: tiled.LoopOp) -> None:
        code = self.code
        for start, carried, result in zip(op.operands, op.body.args, op.results):
            name = code.define(carried, WHOLE, code.element(start, WHOLE))
            code.values[result] = Held(name, WHOLE)
        end, step = code.index(self.kernel.extents["n"]), self.kernel.tile["n"]
        *body, returned = core.ops_of(op.body)
        with code.block(f"for (Index start = 0; start < {end}; start += {step}) {{"):
            code.lines.append("const Index n0 = start + first_n0;")
            self.add(body)
            for carried, value in zip(op.body.args, returned.operands):
                statement = f"{code.element(carried, WHOLE)} = {code.element(value, WHOLE)};"
                code.lines.append(code.each(WHOLE, statement))

    def _loads_first(self, ops: list[Op]) -> list[Op]:
        """Starts loads as early as the registers allow, so that their latencies overlap."""
        waiting = deque(op for op in ops if isinstance(op, tiled.LoadOp) and not op.checks)
        started: dict[Op, int] = {}
        ordered: list[Op] = []
        for op in ops:
            while waiting:
                registers = self._registers(waiting[0])
                if waiting[0] is not op and sum(started.values()) + registers > _LOAD_REGISTERS:
                    break
                started[waiting[0]] = registers
                ordered.append(waiting.popleft())
            if op in started:
                del started[op]
            else:
                ordered.append(op)
        return ordered

    def _registers(self, load: tiled.LoadOp) -> int:
        rows, columns = load.type.shape
        assert isinstance(rows, int) and isinstance(columns, int)
        down = max(rows // self.schedule.threads_m, 1)
        across = max(columns // self.schedule.threads_n, 1)
        return ceil_div(down * across * load.type.dtype.size, 4)
