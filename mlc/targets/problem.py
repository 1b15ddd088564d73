"""What a schedule is chosen for: a kernel, at its hinted sizes, on a GPU."""

import math
from collections import Counter
from functools import cached_property

from mlc.dialects import core, expr, fused
from mlc.dialects.kernel import Access, Load
from mlc.dialects.types import DType, type_of
from mlc.targets.analysis import Pattern, pattern
from mlc.targets.integers import ceil_div

_LARGE_BODY = 100


class Problem:
    def __init__(self, kernel: fused.KernelOp, sizes: core.Sizes, multiprocessors: int) -> None:
        self.kernel, self.sizes, self.multiprocessors = kernel, sizes, multiprocessors
        *batch, self.rows, self.columns = (max(sizes.hint(x), 1) for x in kernel.extents.values())
        self.batches = math.prod(batch)
        self.has_static_columns = not expr.symbols(kernel.extents["n"])
        self.has_large_body = len(kernel.body.ops) > _LARGE_BODY
        """If so, one vector for each thread already fills the registers."""

    def waves(self, tile_rows: int, tile_columns: int) -> int:
        """How many such tiles the busiest multiprocessor gets."""
        tiles = ceil_div(self.rows, tile_rows) * ceil_div(self.columns, tile_columns)
        return ceil_div(self.batches * tiles, self.multiprocessors)

    @cached_property
    def traffic(self) -> dict[Access, int]:
        """Roughly how many bytes each access moves to or from memory."""
        points = self.sizes.hint(expr.product(self.kernel.extents.values()))
        moved = {}
        for op in self.kernel.body.ops:
            if isinstance(op, Access):
                buffer = type_of(op.buffer)
                moved[op] = min(points, self.sizes.hint(buffer.shape[0])) * buffer.dtype.size
        return moved

    @cached_property
    def element_bytes(self) -> int:
        """Of the dtype that has the most traffic."""
        moved: Counter[DType] = Counter()
        for op, count in self.traffic.items():
            moved[type_of(op.buffer).dtype] += count
        return max(moved, key=moved.__getitem__).size

    @property
    def widest_vector(self) -> int:
        """The most elements to move in one access."""
        return min(16 // self.element_bytes, 8)

    def contiguous_share(self, axis: str, width: int) -> float:
        """The share of the traffic that runs of `width` along `axis` can move in one piece."""
        loaded, stored = Counter[Pattern](), Counter[Pattern]()
        for op, count in self.traffic.items():
            moved = loaded if isinstance(op, Load) else stored
            moved[pattern(op.offset, axis, width)] += count
        runs = loaded[Pattern.CONTIGUOUS] + stored[Pattern.CONTIGUOUS]
        # A load can take an unaligned run in words, but a store coalesces only element by element.
        if not stored[Pattern.UNALIGNED]:
            runs += loaded[Pattern.UNALIGNED]
        return runs / max(loaded.total() + stored.total(), 1)

    def streams_along_rows(self) -> bool:
        """Whether memory is contiguous along `m` rather than `n`, as in a sum over a batch."""
        contiguous: Counter[str] = Counter()
        for op, count in self.traffic.items():
            origin = dict.fromkeys(expr.symbols(op.offset), 0) | self.sizes.hints
            start = expr.evaluate(op.offset, origin)
            for axis in ("m", "n"):
                if abs(expr.evaluate(op.offset, origin | {axis: 1}) - start) == 1:
                    contiguous[axis] += count
        return contiguous["m"] > contiguous["n"]
