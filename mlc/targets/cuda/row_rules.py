"""Chooses schedules for pointwise and reduction kernels, by rules on their sizes."""

from collections import Counter
from dataclasses import replace
from itertools import product

from mlc.dialects import fused
from mlc.dialects.work import bytes_moved, instructions
from mlc.targets.cuda.rows import RowSchedule
from mlc.targets.integers import ceil_div, next_power_of_two, round_up
from mlc.targets.problem import Problem

_BLOCK_BYTES = 4096
"""Blocks start 1.2 ns apart, so each must move this much to keep memory busy."""
_BRIEF = 192
"""Instructions for one thread that take little time beside a launch."""
_THREADS_FOR_A_ROW = (8, 16, 32, 64, 96, 128, 160, 256, 320, 512, 640)


def schedules(problem: Problem) -> list[RowSchedule]:
    """The rules' choice, then the same with more or fewer threads for each row."""
    kernel, first = problem.kernel, _by_rules(problem)
    columns = min(first.tile["n"], problem.sizes.hint(kernel.extents["n"]))
    is_reduction = kernel.anchor is not None
    found = [first]
    for threads_m, threads_n in product({1, 2, 4, 8, first.threads_m}, _THREADS_FOR_A_ROW):
        other = replace(first, threads_m=threads_m, threads_n=threads_n)
        step = other.axis("n").stride
        repeats = ceil_div(columns, step)
        other = replace(other, tile={"m": other.axis("m").stride, "n": repeats * step})
        is_tight = other.tile["n"] <= 1.2 * first.tile["n"] and 1 <= repeats <= 9
        is_shaped = 64 <= other.threads <= max(256, threads_n) and (is_reduction or threads_m == 1)
        if is_tight and is_shaped and other not in found and other.is_legal(kernel):
            found.append(other)
    return found


def _by_rules(problem: Problem) -> RowSchedule:
    if problem.kernel.anchor is None:
        return _block_schedule(problem) if problem.rows > 1 else _flat_schedule(problem)
    if not problem.streams_along_rows():
        return _row_schedule(problem)
    if _shares_windows(problem.kernel):
        return _window_schedule(problem)
    return _column_schedule(problem)


def _vector(problem: Problem, along: str) -> int:
    """The widest that a fair part of the traffic can use."""
    vector = problem.widest_vector
    while vector > 1 and problem.contiguous_share(along, vector) < 0.3:
        vector //= 2
    return vector


def _flat_schedule(problem: Problem) -> RowSchedule:
    """For a pointwise kernel of one row: each thread takes a vector, or a few if there are many."""
    vector, repeats = _vector(problem, "n"), 1
    if problem.has_static_columns:  # While multiprocessors are idle, more threads share long work.
        cost, threads = instructions(problem.kernel.body.ops), 128 * problem.multiprocessors
        while vector > 1 and vector * cost > _BRIEF and problem.columns <= threads * vector // 2:
            vector //= 2
    if not problem.has_large_body:
        if problem.columns >= 4096 * vector * problem.multiprocessors:
            repeats *= 2
        if vector == 1 and problem.columns >= 1024 * problem.multiprocessors:
            repeats *= 4
    return RowSchedule({"m": 1, "n": 128 * vector * repeats}, 1, 128, vector)


def _block_schedule(problem: Problem) -> RowSchedule:
    """For a pointwise kernel with rows: each thread takes a small block."""
    vector = problem.widest_vector
    down, across = (vector if problem.contiguous_share(name, vector) > 0.1 else 1 for name in "mn")
    deep = 4 if down == 1 else down
    if across > 1 and problem.rows * problem.columns <= 32768 * problem.multiprocessors:
        down, deep = min(down, 2), 2  # More threads fill the GPU.
    threads_n = min(8 if across > 1 else 32, next_power_of_two(ceil_div(problem.columns, across)))
    threads_m = 128 // threads_n
    tile = {"m": threads_m * deep, "n": threads_n * across}
    return RowSchedule(tile, threads_m, threads_n, across, vector_across=down)


def _row_schedule(problem: Problem) -> RowSchedule:
    """For a reduction along memory: neighbouring threads share a row, unless it is very short."""
    rows, columns, multiprocessors = problem.rows, problem.columns, problem.multiprocessors
    is_large, is_static = problem.has_large_body, problem.has_static_columns
    vector, are_many = _vector(problem, "n"), rows >= 16 * multiprocessors
    # The vectors for each thread: as many as suit one warp, several warps, and the registers.
    if is_large:
        in_warp, in_block, held = 1, 1, 1
    elif are_many:
        in_warp, in_block, held = 5, 4, 9
        if vector == 8 and columns % 256 == 128 and 128 < columns <= 1152:
            vector, in_warp = 4, 9  # Then no thread of a warp is idle.
    else:
        in_warp, in_block, held = 2, 2, 9
    in_loop, is_narrow = in_block, vector * problem.element_bytes <= 4 and not is_large
    if is_narrow and is_static:
        in_warp, in_block, held = (16, 16, 16) if are_many else (8, 8, 16)

    vectors = ceil_div(columns, vector)
    is_short = is_static and columns * problem.element_bytes <= 32 and vectors <= in_warp
    if is_short and rows >= 128 * multiprocessors:
        threads = 1
    elif vectors <= 32 * in_warp:
        threads = min(next_power_of_two(vectors), 32)
    else:
        threads = _whole_warps(vectors, in_block, most_threads=1024 if is_large else 512)

    repeats, fills_gpu = ceil_div(vectors, threads), rows >= 4 * multiprocessors
    if repeats > held or not is_static:  # The row is walked in a loop.
        if fills_gpu:  # Small blocks hide one another's waits.
            threads, in_loop = min(threads, 256), min(in_loop, 2)
        repeats = min(repeats, 4 * in_loop if is_narrow else in_loop)

    stacked = max((128 if fills_gpu else 32) // threads, 1)
    moved = bytes_moved(problem.kernel, problem.sizes)
    most_blocks = max(moved // _BLOCK_BYTES, 10 * multiprocessors)
    deep = 1 if is_large else min(next_power_of_two(ceil_div(rows, stacked * most_blocks)), 4)
    tile = {"m": stacked * deep, "n": threads * repeats * vector}
    return RowSchedule(tile, stacked, threads, vector)


def _whole_warps(vectors: int, most_each: int, most_threads: int) -> int:
    """The fewest threads that share the vectors with about the least waste."""

    def wasted_eighths(threads: int) -> int:
        return 8 * (round_up(vectors, threads) - vectors) // vectors

    counts = (round_up(ceil_div(vectors, each), 32) for each in range(most_each, 0, -1))
    return min((min(count, most_threads) for count in counts), key=wasted_eighths)


def _column_schedule(problem: Problem) -> RowSchedule:
    """Neighbouring threads take neighbouring rows, and share a row only to fill the GPU."""
    rows, columns, multiprocessors = problem.rows, problem.columns, problem.multiprocessors
    is_small = columns <= 16 if rows < 32 * multiprocessors else 9 < columns <= 48
    if is_small and rows < 512 * multiprocessors:
        return RowSchedule({"m": 64, "n": columns}, 64, 1, 1, "m")  # All loads start at once.
    vector = _vector(problem, "m")
    # Few rows in a block then spare a loop.
    is_held = _reads_twice(problem.kernel) and columns <= 9 * 32
    while is_held and vector > 2 and columns > 64 and rows < 4 * vector * multiprocessors:
        vector //= 2  # Few blocks would each have much to do.
    vectors = ceil_div(rows, vector)
    held = 16 if vector * problem.element_bytes <= 4 else 9
    if columns <= 16 or (vectors >= 512 * multiprocessors and columns <= 64):
        threads_m, threads_n = 128, 1
    else:
        is_wide = vectors >= (32 if columns <= 64 else 128) * multiprocessors and not is_held
        threads_m = min(next_power_of_two(vectors), 32 if is_wide else 8)
        # A block that would loop takes fewer rows, while multiprocessors are idle.
        while threads_m > max(2, vectors // multiprocessors, 256 * held // columns):
            threads_m //= 2
        threads_n = max(min(256 // threads_m, next_power_of_two(columns)), 32 // threads_m)
    repeats = ceil_div(columns, threads_n)
    if any(isinstance(op, fused.ScanOp) for op in problem.kernel.body.ops):
        run = min(next_power_of_two(repeats), 8)  # A thread scans neighbours by itself.
        tile = {"m": threads_m * vector, "n": threads_n * run}
        return RowSchedule(tile, threads_m, threads_n, vector, "m", run)
    tile = {"m": threads_m * vector, "n": threads_n * (repeats if repeats <= held else 4)}
    return RowSchedule(tile, threads_m, threads_n, vector, "m")


def _window_schedule(problem: Problem) -> RowSchedule:
    """One column at a time has enough loads in flight, and leaves no room for more.

    With few rows, threads take narrow vectors and share the columns.
    """
    wanted = ceil_div(1536 * problem.multiprocessors, problem.rows)
    threads_n = next_power_of_two(min(wanted, problem.columns, 16))
    threads_m, vector = max(128 // threads_n, 16), _vector(problem, "m")
    if threads_n > 1:
        vector = min(vector, 2)
    return RowSchedule({"m": threads_m * vector, "n": threads_n}, threads_m, threads_n, vector, "m")


def _shares_windows(kernel: fused.KernelOp) -> bool:
    """The pass `share-windows` leaves several loads of one buffer, and several stores to one."""

    def repeats(kind: type[fused.LoadOp | fused.StoreOp]) -> bool:
        counts = Counter(op.buffer for op in kernel.body.ops if isinstance(op, kind))
        return any(count > 1 for count in counts.values())

    return repeats(fused.LoadOp) and repeats(fused.StoreOp)


def _reads_twice(kernel: fused.KernelOp) -> bool:
    """Whether one reduction needs the result of another."""
    later: set[object] = set()
    for op in kernel.body.ops:
        if any(x.owner in later or isinstance(x.owner, fused.ReduceOp) for x in op.operands):
            later.add(op)
    return any(isinstance(op, fused.ReduceOp) for op in later)
