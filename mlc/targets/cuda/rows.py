"""Pointwise and reduction kernels, whose threads hold vectors of a tile's rows or columns."""

import math
from collections import Counter, deque
from dataclasses import dataclass, replace
from itertools import product
from operator import floordiv

from mlc.dialects import core, expr, fused, tiled
from mlc.dialects.kernel import Access, Kernel
from mlc.dialects.op import Op
from mlc.dialects.work import bytes_moved
from mlc.targets import KernelSource, analysis
from mlc.targets.analysis import next_power_of_two
from mlc.targets.cuda.source import CudaSchedule, KernelFile
from mlc.targets.cuda.tile_code import WHOLE, Axis, Held, TileCode

_LOAD_REGISTERS = 32
_BLOCK_BYTES = 4096
"""Blocks start 1.2 ns apart, so each must move this much to keep memory busy."""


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

    def axis(self, name: str) -> Axis:
        width = self.vector if name == self.along else self.vector_across
        stride = width * (self.threads_m if name == "m" else self.threads_n)
        return Axis(name, self.tile[name] // stride, width, stride)

    def rules(self, kernel: Kernel) -> dict[str, bool]:
        threads = self.threads_m * self.threads_n
        fast = self.threads_m if self.along == "m" else self.threads_n
        elements, vectors = self.tile["m"] * self.tile["n"], {self.vector, self.vector_across}
        is_block, fills_warps = threads % 32 == 0 and threads <= 1024, 0 in (32 % fast, fast % 32)
        divides = all(self.tile[name] % self.axis(name).stride == 0 for name in "mn")
        return {
            'along must be "m" or "n"': self.along in ("m", "n"),
            "a vector has 1, 2, 4, 8 or 16 elements": vectors <= {1, 2, 4, 8, 16},
            "a block needs whole warps, and at most 1024 threads": is_block,
            "the threads along a vector must divide 32 or be a multiple of it": fills_warps,
            "threads times vector must divide the tile": divides,
            "a thread can hold at most 256 elements of a tile": elements <= 256 * threads,
        }


def schedules(kernel: fused.KernelOp, sizes: core.Sizes, multiprocessors: int) -> list[RowSchedule]:
    """The rules' choice, then the same with more or fewer threads for each row."""
    first = _by_rules(kernel, sizes, multiprocessors)
    found = [first]
    for threads_m, threads_n in product(
        {1, 2, 4, 8, first.threads_m}, (8, 16, 32, 64, 96, 128, 160, 256, 320, 512, 640)
    ):
        other = replace(first, threads_m=threads_m, threads_n=threads_n)
        step, columns = other.axis("n").stride, sizes.hint(kernel.extents["n"])
        repeats = -(-min(first.tile["n"], columns) // step)
        other = replace(other, tile={"m": other.axis("m").stride, "n": repeats * step})
        is_tight = other.tile["n"] <= 1.2 * first.tile["n"] and 1 <= repeats <= 9
        is_shaped = 64 <= threads_m * threads_n <= max(256, threads_n) and (
            kernel.anchor or threads_m == 1
        )
        if is_tight and is_shaped and other not in found and other.is_legal(kernel):
            found.append(other)
    return found


def _by_rules(kernel: fused.KernelOp, sizes: core.Sizes, multiprocessors: int) -> RowSchedule:
    _, rows, _ = analysis.hinted_extents(kernel, sizes)
    is_reduction = kernel.anchor is not None
    along = "m" if is_reduction and analysis.streams_along_rows(kernel, sizes) else "n"
    vector = min(16 // analysis.busiest_dtype(kernel, sizes).size, 8)
    if not is_reduction and rows > 1:
        return _block_schedule(kernel, sizes, vector, multiprocessors)
    while vector > 1 and analysis.contiguous_share(kernel, sizes, along, vector) < 0.3:
        vector //= 2
    if not is_reduction:
        return _flat_schedule(kernel, sizes, vector, multiprocessors)
    if along == "n":
        return _row_schedule(kernel, sizes, vector, multiprocessors)
    if _has_unrolled_windows(kernel):
        return _window_schedule(kernel, sizes, vector, multiprocessors)
    return _column_schedule(kernel, sizes, vector, multiprocessors)


def _flat_schedule(
    kernel: fused.KernelOp, sizes: core.Sizes, vector: int, multiprocessors: int
) -> RowSchedule:
    columns, is_large = sizes.hint(kernel.extents["n"]), _is_large(kernel)
    repeats = 2 if columns >= 4096 * vector * multiprocessors and not is_large else 1
    repeats *= 4 if vector == 1 and columns >= 1024 * multiprocessors and not is_large else 1
    return RowSchedule({"m": 1, "n": 128 * vector * repeats}, 1, 128, vector)


def _row_schedule(
    kernel: fused.KernelOp, sizes: core.Sizes, vector: int, multiprocessors: int
) -> RowSchedule:
    """Neighbouring threads share a row, unless it is very short."""
    _, rows, columns = analysis.hinted_extents(kernel, sizes)
    size, is_large = analysis.busiest_dtype(kernel, sizes).size, _is_large(kernel)
    vectors, are_many = -(-columns // vector), rows >= 16 * multiprocessors
    is_static = not expr.symbols(kernel.extents["n"])
    # The vectors for each thread: as many as suit one warp, several warps, and the registers.
    in_warp, in_block, held = (1, 1, 1) if is_large else (5, 4, 9) if are_many else (2, 2, 9)
    if in_warp == 5 and vector == 8 and columns % 256 == 128 and 128 < columns <= 1152:
        vector, vectors, in_warp = 4, columns // 4, 9  # Then no thread of a warp is idle.
    is_narrow, looped = vector * size <= 4 and not is_large, in_block
    if is_narrow and is_static:
        in_warp, in_block, held = (16, 16, 16) if are_many else (8, 8, 16)
    if columns * size <= 32 and vectors <= in_warp and rows >= 128 * multiprocessors and is_static:
        threads = 1
    elif vectors <= 32 * in_warp:
        threads = min(next_power_of_two(vectors), 32)
    else:
        limit = 1024 if is_large else 512
        fitting = (min(-(-vectors // (32 * r)) * 32, limit) for r in range(in_block, 0, -1))
        threads = min(fitting, key=lambda count: -vectors % count * 8 // vectors)
    repeats = -(-vectors // threads)
    if repeats > held or not is_static:
        # The row is walked in a loop. Where there are many, small blocks hide one another's waits.
        if rows >= 4 * multiprocessors:
            threads, looped = min(threads, 256), min(looped, 2)
        repeats = min(repeats, looped * (4 if is_narrow else 1))
    stacked = max(128 // threads, 1) if rows >= 4 * multiprocessors else max(32 // threads, 1)
    most_blocks = max(bytes_moved(kernel, sizes) // _BLOCK_BYTES, 10 * multiprocessors)
    deep = 1 if is_large else min(next_power_of_two(-(-rows // (stacked * most_blocks))), 4)
    tile = {"m": stacked * deep, "n": threads * repeats * vector}
    return RowSchedule(tile, stacked, threads, vector)


def _window_schedule(
    kernel: fused.KernelOp, sizes: core.Sizes, vector: int, multiprocessors: int
) -> RowSchedule:
    """One column at a time. With few rows, threads take narrow vectors and share the columns."""
    _, rows, columns = analysis.hinted_extents(kernel, sizes)
    threads_n = next_power_of_two(min(-(-1536 * multiprocessors // rows), columns, 16))
    threads_m, vector = max(128 // threads_n, 16), vector if threads_n == 1 else min(vector, 2)
    return RowSchedule({"m": threads_m * vector, "n": threads_n}, threads_m, threads_n, vector, "m")


def _is_large(kernel: fused.KernelOp) -> bool:
    return len(kernel.body.ops) > analysis.LARGE_BODY


def _has_unrolled_windows(kernel: fused.KernelOp) -> bool:
    """Such a kernel has enough loads in flight with one column at a time, and no room for more."""
    loads = (op for op in kernel.body.ops if isinstance(op, fused.LoadOp))
    stores = (op for op in kernel.body.ops if isinstance(op, fused.StoreOp))
    return all(
        max(Counter(op.buffer for op in ops).values(), default=0) > 1 for ops in (loads, stores)
    )


def _reads_twice(kernel: fused.KernelOp) -> bool:
    """Whether one reduction needs the result of another."""
    later: set[object] = set()
    for op in kernel.body.ops:
        if any(x.owner in later or isinstance(x.owner, fused.ReduceOp) for x in op.operands):
            later.add(op)
    return any(isinstance(op, fused.ReduceOp) for op in later)


def _block_schedule(
    kernel: fused.KernelOp, sizes: core.Sizes, vector: int, multiprocessors: int
) -> RowSchedule:
    """For a pointwise kernel with rows: each thread takes a small block."""
    _, rows, columns = analysis.hinted_extents(kernel, sizes)
    down, across = (
        vector if analysis.contiguous_share(kernel, sizes, name, vector) > 0.1 else 1
        for name in "mn"
    )
    deep = 4 if down == 1 else down
    if across > 1 and rows * columns <= 32768 * multiprocessors:  # More threads fill the GPU.
        down, deep = min(down, 2), 2
    threads_n = min(8 if across > 1 else 32, next_power_of_two(-(-columns // across)))
    tile = {"m": 128 // threads_n * deep, "n": threads_n * across}
    return RowSchedule(tile, 128 // threads_n, threads_n, across, vector_across=down)


def _column_schedule(
    kernel: fused.KernelOp, sizes: core.Sizes, vector: int, multiprocessors: int
) -> RowSchedule:
    """Neighbouring threads take neighbouring rows, and share a row only to fill the GPU."""
    _, rows, columns = analysis.hinted_extents(kernel, sizes)
    is_small = columns <= 16 if rows < 32 * multiprocessors else 9 < columns <= 48
    if is_small and rows < 512 * multiprocessors:
        return RowSchedule({"m": 64, "n": columns}, 64, 1, 1, "m")  # All loads start at once.
    is_held = _reads_twice(kernel) and columns <= 9 * 32  # Few rows in a block then spare a loop.
    while is_held and vector > 2 and columns > 64 and rows < 4 * vector * multiprocessors:
        vector //= 2  # Few blocks would each have much to do.
    vectors = -(-rows // vector)
    held = 16 if vector * analysis.busiest_dtype(kernel, sizes).size <= 4 else 9
    if columns <= 16 or (vectors >= 512 * multiprocessors and columns <= 64):
        threads_m, threads_n = 128, 1
    else:
        is_wide = vectors >= (32 if columns <= 64 else 128) * multiprocessors and not is_held
        threads_m = min(next_power_of_two(vectors), 32 if is_wide else 8)
        # A block that would loop takes fewer rows, while multiprocessors are idle.
        while threads_m > max(2, vectors // multiprocessors, 256 * held // columns):
            threads_m //= 2
        threads_n = max(min(256 // threads_m, next_power_of_two(columns)), 32 // threads_m)
    repeats = -(-columns // threads_n)
    if any(isinstance(op, fused.ScanOp) for op in kernel.body.ops):
        run = min(next_power_of_two(repeats), 8)  # A thread scans neighbours by itself.
        tile = {"m": threads_m * vector, "n": threads_n * run}
        return RowSchedule(tile, threads_m, threads_n, vector, "m", run)
    tile = {"m": threads_m * vector, "n": threads_n * (repeats if repeats <= held else 4)}
    return RowSchedule(tile, threads_m, threads_n, vector, "m")


def emit(file: KernelFile) -> KernelSource:
    kernel, schedule = file.kernel, RowSchedule.of(file.kernel)
    code = file.code(schedule.axis("m"), schedule.axis("n"))
    threads = {"m": schedule.threads_m, "n": schedule.threads_n}
    slow = "n" if schedule.along == "m" else "m"
    lanes = file.split("thread", {name: threads[name] for name in (slow, schedule.along)})
    corners = file.split("block", kernel.tile_counts)

    def start(axis: Axis) -> str:
        terms = (corners[axis.name], kernel.tile[axis.name]), (lanes[axis.name], axis.width)
        products = (
            f"{part} * {step}" if step != 1 else part for part, step in terms if part != "0"
        )
        return " + ".join(products) or "0"

    first_row, first_column = map(start, code.axes)
    block = "block_count() - 1 - " * schedule.backwards + "block_index()"
    code.lines += [
        f"const Index block = {block}, thread = thread_index();",
        f"const Index m0 = {first_row}, {'first_' * kernel.has_loops}n0 = {first_column};",
        "order.start();",
    ]
    if any(isinstance(op, Access) and op.checks for op in kernel.walk()):
        code.lines.append("LateCheck checked;")
    if schedule.threads_n > 1 and kernel.tile_counts["n"] == 1 and kernel.anchor:
        code.row_owner = f"{lanes['n']} == 0"
    scratch = _add(list(core.ops_of(kernel.body)), code, file, schedule, 0)
    count = schedule.threads_m * schedule.threads_n
    return file.render(code.lines, header="tiles.cuh", threads=count, shared_bytes=scratch)


def _add(
    ops: list[Op], code: TileCode, file: KernelFile, schedule: RowSchedule, scratch: int
) -> int:
    """Writes the ops, and gives the bytes of shared memory that are taken after them."""
    stride = schedule.threads_m if schedule.along == "m" else 1
    warps = schedule.threads_n // min(schedule.threads_n, max(32 // stride, 1))
    slots = 8 * schedule.tile["m"] * warps * (warps > 1)
    for op in _loads_first(ops, schedule):
        if isinstance(op, tiled.ReduceOp):
            code.reduce(op, stride, schedule.threads_n, scratch)
            scratch += slots
        elif isinstance(op, tiled.ScanOp):
            if slots and isinstance(op.parent_op(), tiled.LoopOp):
                code.lines.append("sync_block();")  # The last round has read its slots.
            code.scan(op, stride, schedule.threads_n, scratch)
            scratch += slots * schedule.axis("n").vectors
        elif isinstance(op, tiled.LoopOp):
            scratch = _loop(op, code, file, schedule, scratch)
        else:
            code.add([op])
    return scratch


def _loads_first(ops: list[Op], schedule: RowSchedule) -> list[Op]:
    """Starts loads as early as the registers allow, so that their latencies overlap."""

    def registers(load: tiled.LoadOp) -> int:
        threads = schedule.threads_m, schedule.threads_n
        counts = (max(count, 1) for count in map(floordiv, load.type.shape, threads))
        return -(-math.prod(counts) * load.type.dtype.size // 4)

    waiting = deque(op for op in ops if isinstance(op, tiled.LoadOp) and not op.checks)
    started: dict[Op, int] = {}
    ordered: list[Op] = []
    for op in ops:
        while waiting and (
            waiting[0] is op or sum(started.values()) + registers(waiting[0]) <= _LOAD_REGISTERS
        ):
            started[waiting[0]] = registers(waiting[0])
            ordered.append(waiting.popleft())
        if started.pop(op, None) is None:
            ordered.append(op)
    return ordered


def _loop(
    op: tiled.LoopOp, code: TileCode, file: KernelFile, schedule: RowSchedule, scratch: int
) -> int:
    for start, carried, result in zip(op.operands, op.body.args, op.results):
        name = code.define(carried, WHOLE, code.element(start, WHOLE))
        code.values[result] = Held(name, WHOLE)
    end, step = file.index(file.kernel.extents["n"]), file.kernel.tile["n"]
    *body, returned = core.ops_of(op.body)
    with code.block(f"for (Index start = 0; start < {end}; start += {step}) {{"):
        code.lines.append("const Index n0 = start + first_n0;")
        scratch = _add(body, code, file, schedule, scratch)
        for carried, value in zip(op.body.args, returned.operands):
            statement = f"{code.element(carried, WHOLE)} = {code.element(value, WHOLE)};"
            code.lines.append(code.each(WHOLE, statement))
    return scratch
