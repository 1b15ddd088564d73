"""Places intermediate buffers in one arena, and those saved for backward in a few blocks."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, graph, host
from mlc.dialects.builder import Builder, move_before, replace, users
from mlc.dialects.expr import Size
from mlc.dialects.functions import BACKWARD, is_held, repeated_functions
from mlc.dialects.kernel import Access, Kernel, Matmul, kernels_of
from mlc.dialects.types import TensorType
from mlc.transforms.blocks import join_saved, remove_block_copies
from mlc.transforms.overlap_launches import stretches
from mlc.transforms.packing import Buffer, pack

_FEWEST_BYTES_FREED = 128 << 20
_MOST_RUNS = 16
"""Each run is a CUDA graph of its own, and addresses that are reused tend to need patching."""


@dataclass(frozen=True)
class PlanMemory(ModulePass):
    """Gives an arena offset to each buffer that only the launches of one run use.

    The arena is shared by all programs, so nothing may stay in it while other code runs. It never
    shrinks, so `@init` does not use it. Externs end a run. So do points in `@backward` where
    enough saved tensors are done with that the gradients should take their place.

    Saved buffers become parts of a few blocks. Launches write and read them there, in place of the
    vendor's `cat` and `slice_copy`.
    """

    name = "plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizes, kernels = core.Sizes(op), kernels_of(op)
        for function in repeated_functions(op):
            if not any(isinstance(inner, host.TemporaryOp) for inner in function.body.ops):
                _plan(function, kernels, sizes)


def _plan(function: core.FuncOp, kernels: Mapping[str, Kernel], sizes: core.Sizes) -> None:
    remove_block_copies(function, kernels)
    if function.symbol == BACKWARD:
        saved = _overwrite_saved(function, kernels, sizes)
        _keep_largest(function, saved, sizes)
    runs = _runs(function, sizes)
    for alloc, offset in _offsets(_lifetimes(runs, kernels)).items():
        temporary = host.TemporaryOp((), alloc.type, offset=offset)
        replace(alloc, Builder(alloc).add(temporary).result)
    if function.symbol == BACKWARD:
        _allocate_first(function, runs)
    if function.saves:
        join_saved(function, runs, sizes)


def _owned(function: core.FuncOp) -> list[BlockArgument]:
    return [x for x, weight in zip(function.body.args, function.weights) if not is_held(weight)]


def _overwrite_saved(
    function: core.FuncOp, kernels: Mapping[str, Kernel], sizes: core.Sizes
) -> list[SSAValue]:
    """Lets a kernel that maps a large tensor, as logits are to their gradient, work in place.

    Gives the last value in each buffer that the function owns.
    """
    heirs: dict[SSAValue, SSAValue] = {x: x for x in _owned(function)}
    for old in _owned(function):
        match users(old):
            case [host.LaunchOp() as launch] if old.has_one_use():
                definition = kernels[launch.callee]
            case _:
                continue
        if _bytes(old, sizes) <= host.BLOCK_BYTES:
            continue
        source = definition.body.args[launch.operands.index(old)]
        for buffer, new in zip(definition.outputs, launch.operands[definition.inputs :]):
            is_inner = all(isinstance(op, host.LaunchOp) for op in users(new))
            is_free = type(new.owner) is host.AllocOp and is_inner and buffer.type == source.type
            if is_free and _replaces_each_element(definition, source, buffer):
                assert isinstance(new.owner, host.AllocOp)
                heirs[old] = Builder(new.owner).add(host.ReuseOp([old], new.type)).result
                replace(new.owner, heirs[old])
                break
    return list(heirs.values())


def _keep_largest(function: core.FuncOp, saved: list[SSAValue], sizes: core.Sizes) -> None:
    """Holds one that stands out to the end, if the others make room for all the gradients.

    Once PyTorch has cut a gradient out of its memory, the next step has to reserve as much again.
    """
    *others, largest = sorted([0, *(_bytes(x, sizes) for x in saved)])
    gradients = [_bytes(x, sizes) for x in function.returned.operands]
    if largest > max(_FEWEST_BYTES_FREED, *others, *gradients, 0) and sum(others) >= sum(gradients):
        Builder(function.returned).add(host.KeepOp([max(saved, key=lambda x: _bytes(x, sizes))]))


def _bytes(value: SSAValue, sizes: core.Sizes) -> int:
    return sizes.hint(host.arena_bytes(value.type)) if isinstance(value.type, TensorType) else 0


def _replaces_each_element(definition: Kernel, source: SSAValue, result: SSAValue) -> bool:
    """Whether each element is only read where, and before, the result's is written."""
    ops = (op for op in definition.walk() if isinstance(op, Access))
    *loads, store = (op for op in ops if op.buffer in (source, result))
    varying = {name for name, extent in definition.extents.items() if extent != 1}
    return (
        not isinstance(definition.anchor, Matmul | graph.KeyLoop)
        and store.buffer is result
        and varying <= expr.symbols(store.offset)
        and all(op.buffer is source and op.address == store.address for op in loads)
        and not store.checks
    )


def _runs(function: core.FuncOp, sizes: core.Sizes) -> dict[Operation, int]:
    """The number of each op's run. In `@backward`, one ends once enough memory can be reused."""
    ops = list(function.body.ops)
    heirs = {op.operands[0]: op.result for op in ops if isinstance(op, host.ReuseOp)}
    last_use = {core.memory_of(x)[0]: op for op in ops for x in op.operands}
    freed = Counter[Operation]()
    if function.symbol == BACKWARD:
        for argument in _owned(function):
            last = last_use.get(heirs.get(argument, argument), ops[-1])
            freed[last] += _bytes(argument, sizes)
    enough = max(_FEWEST_BYTES_FREED, freed.total() // _MOST_RUNS)
    runs, run, unused, follows_launch = {}, 0, 0, False
    for op in ops:
        is_due = follows_launch and unused >= enough and isinstance(op, host.AllocOp)
        if is_due or isinstance(op, core.ExternOp):
            run, unused = run + 1, 0
        runs[op] = run
        unused += freed[op]
        follows_launch = isinstance(op, host.LaunchOp)
    return runs


def _allocate_first(function: core.FuncOp, runs: dict[Operation, int]) -> None:
    """Leaves a `host.alloc` after a launch only where a run is to start."""
    first_launches: dict[int, Operation] = {}
    for op in function.body.ops:
        if isinstance(op, host.LaunchOp):
            first_launches.setdefault(runs[op], op)
        elif isinstance(op, host.AllocOp) and runs[op] in first_launches:
            move_before([op], first_launches[runs[op]])


def _lifetimes(
    runs: dict[Operation, int], kernels: Mapping[str, Kernel]
) -> dict[host.AllocOp, range]:
    """For each buffer that can live in the arena, the positions of the ops that it spans."""
    positions = {op: position for position, op in enumerate(runs)}
    for _, run in groupby(runs, runs.get):
        for together in stretches(run, kernels):  # Sharing memory would make them wait.
            positions.update(dict.fromkeys(together, positions[together[-1]]))
    lifetimes: dict[host.AllocOp, range] = {}
    for op in (op for op in positions if type(op) is host.AllocOp):
        assert isinstance(op, host.AllocOp)
        launches = users(op.result)
        if launches and all(isinstance(x, host.LaunchOp) and runs[x] == runs[op] for x in launches):
            lifetimes[op] = range(positions[op], max(positions[x] for x in launches) + 1)
    return lifetimes


def _offsets(lifetimes: dict[host.AllocOp, range]) -> dict[host.AllocOp, Size]:
    """Static buffers are packed. Symbolic ones follow, in reused slots."""
    sizes = {op: host.arena_bytes(op.type) for op in lifetimes}
    static = [Buffer(op, n, lifetimes[op]) for op, n in sizes.items() if isinstance(n, int)]
    top, packed = pack(static)
    offsets: dict[Any, Size] = {buffer.op: offset for buffer, offset in packed.items()}
    free_from: dict[Size, dict[Size, int]] = defaultdict(dict)
    for op, size in sizes.items():
        if not isinstance(size, int):
            slots = free_from[size]
            offset = next((o for o, free in slots.items() if free <= lifetimes[op].start), top)
            if offset == top:
                top += size
            offsets[op], slots[offset] = offset, lifetimes[op].stop
    return offsets
