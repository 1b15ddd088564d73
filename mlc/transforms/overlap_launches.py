"""Lets launches that do not depend on one another run side by side."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, host
from mlc.dialects.expr import Size
from mlc.dialects.functions import repeated_functions, runs_of
from mlc.dialects.kernel import Kernel, kernels_of
from mlc.dialects.types import type_of

_MOST_TOGETHER = 4
"""All that they use must be in memory at once."""


@dataclass(frozen=True)
class OverlapLaunches(ModulePass):
    """Marks each stretch of launches in which none touches memory that another writes.

    The first one `leads`: it waits for all before it. The others `follow`, and do not wait.
    """

    name = "overlap-launches"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        kernels = kernels_of(op)
        for function in repeated_functions(op):
            for run in runs_of(function):
                for leader, *followers in stretches(run, kernels):
                    leader.order = "leads" if followers else "alone"
                    for launch in followers:
                        launch.order = "follows"


class _Bytes(NamedTuple):
    """In the memory of `root`, or else in the arena."""

    root: SSAValue | None
    start: Size
    end: Size

    def meets(self, other: "_Bytes") -> bool:
        gaps = (self.start - other.end, other.start - self.end)
        return not any(map(expr.non_negative, gaps))


def stretches(
    ops: Iterable[Operation], kernels: Mapping[str, Kernel]
) -> Iterator[list[host.LaunchOp]]:
    """The launches among `ops`, in order, cut wherever one has to wait."""
    together: list[host.LaunchOp] = []
    used: dict[SSAValue | None, list[tuple[_Bytes, bool]]] = {}
    for op in (op for op in ops if isinstance(op, host.LaunchOp)):
        inputs = kernels[op.callee].inputs
        own = [(_bytes_of(x), number >= inputs) for number, x in enumerate(op.operands)]
        # A launch without blocks is left out, and then nothing would wait in its place.
        is_open = 0 < len(together) < _MOST_TOGETHER and expr.non_negative(together[0].blocks - 1)
        if not is_open or any(
            (writes or wrote) and place.meets(other)
            for place, writes in own
            for other, wrote in used.get(place.root, ())
        ):
            if together:
                yield together
            together, used = [], {}
        together.append(op)
        for place, writes in own:
            used.setdefault(place.root, []).append((place, writes))
    if together:
        yield together


def _bytes_of(buffer: SSAValue) -> _Bytes:
    size, root, start = type_of(buffer).dtype.size, buffer, 0
    while isinstance(view := root.owner, core.StridedOp | host.ReuseOp):
        root = view.operands[0]
        if isinstance(view, core.StridedOp):
            start += view.offset * size
    if isinstance(temporary := root.owner, host.TemporaryOp):
        root, start = None, start + temporary.offset
    return _Bytes(root, start, start + type_of(buffer).span * size)
