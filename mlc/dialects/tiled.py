"""The `tiled` dialect: kernels whose bodies compute a whole tile.

The schedule's `tile` says how many consecutive values of `m`, `n` and `k` a tile holds. Every
value is `[rows, columns]`, with size 1 along an index that it does not depend on. Columns are `n`,
or `k` inside an attention's region. A tile may reach past the domain; guards say so.
"""

from xdsl.ir import Dialect

from mlc.dialects import expr, graph, kernel
from mlc.dialects.core import ReturnOp, StridedOp
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.literals import Record
from mlc.dialects.op import Op, require
from mlc.dialects.types import tensor, type_of


class KernelOp(kernel.Kernel):
    """Runs its body for each tile of the domain. With loops, the body itself walks over `n`."""

    name = "tiled.kernel"

    @property
    def tile(self) -> Record:
        assert self.schedule is not None
        return self.schedule["tile"]

    @property
    def has_loops(self) -> bool:
        return any(isinstance(op, LoopOp) for op in self.body.ops)

    @property
    def tile_counts(self) -> dict[str, Size]:
        """How many tiles the grid has along each index, outermost first."""
        counts = self.extents
        cluster = cluster_size(self)
        counts["m"] = expr.ceil_div(counts["m"], self.tile["m"] * cluster) * cluster
        is_reduction = isinstance(self.anchor, graph.Reduction) or self.has_loops
        counts["n"] = 1 if is_reduction else expr.ceil_div(counts["n"], self.tile["n"])
        return counts

    @property
    def blocks(self) -> Size:
        """`split` for each tile, unless the schedule's `blocks` has them take several in turn."""
        tiles = expr.product(self.tile_counts.values())
        assert self.schedule is not None
        at_once = expr.minimum(tiles, self.schedule.get("blocks", tiles))
        return at_once * self.schedule.get("split", 1)

    def check(self) -> None:
        super().check()
        check_tile(self)
        for op in self.body.walk():
            columns = self.tile["k" if isinstance(op.parent_op(), graph.KeyLoop) else "n"]
            shapes = [(m, n) for m in (1, self.tile["m"]) for n in (1, columns)]
            fits = all(type_of(result).shape in shapes for result in op.results)
            require(fits or isinstance(op, StridedOp), f"{op.name} does not give a tile")


class LoopOp(Op):
    """Runs its region for each tile of `n`, passing what it returns on to the next round."""

    name = "tiled.loop"
    syntax = "carrying(%*)"
    result_count = None
    region_count = 1

    def check(self) -> None:
        require(isinstance(self.parent_op(), KernelOp), "must be directly inside a tiled.kernel")
        last = self.body.last_op
        require(isinstance(last, ReturnOp), "must end with mlc.return")
        assert last is not None
        lists = (self.operand_types, self.body.arg_types, last.operand_types, self.result_types)
        require(len({tuple(types) for types in lists}) == 1, "the carried types differ")


class LoadOp(kernel.Load):
    name = "tiled.load"


class StoreOp(kernel.Store):
    name = "tiled.store"


class ReduceOp(graph.Reduction):
    """Reduces each row of a tile."""

    name = "tiled.reduce"
    syntax = "#kind %"

    def check(self) -> None:
        super().check()
        require(self.type.shape == (_operand_tile(self)[0], 1), "gives one value for each row")
        _full_tile(self)


class ScanOp(graph.Reduction):
    """Scans each row of a tile, going on from the total of the tiles before.

    It gives the running totals, and the total that the next tile goes on from.
    """

    name = "tiled.scan"
    syntax = "#kind % after %"
    result_count = 2

    def check(self) -> None:
        super().check()
        rows, _ = shape = _full_tile(self)
        require(self.type.shape == shape, "cannot change the shape")
        total = tensor(self.type.dtype.widened, (rows, 1))
        require(self.operands[1].type == self.results[1].type == total, f"totals must be {total}")


class RunReduceOp(kernel.RunReduce):
    name = "tiled.reduce_runs"

    def check(self) -> None:
        super().check()
        shape = _operand_tile(self)
        require(self.type.shape == shape and shape[1] != 1, "takes and gives a tile of full width")


class MatmulOp(kernel.Matmul):
    name = "tiled.matmul"


class AttentionOp(kernel.Attention):
    name = "tiled.attention"


class ChainOp(kernel.Chain):
    name = "tiled.chain"


def _operand_tile(op: Op) -> Shape:
    """The kernel checks the shapes of its values too, but only after its ops."""
    operand = type_of(op.operands[0])
    require(len(operand.shape) == 2, f"takes a tile, not {operand}")
    return operand.shape


def _full_tile(op: Op) -> Shape:
    shape, tile = _operand_tile(op), (kernel.kernel_of(op).schedule or {}).get("tile", {})
    require(shape[1] == tile.get("n"), "takes a tile of full width")
    return shape


def cluster_size(op: kernel.Kernel) -> int:
    """How many blocks, on consecutive tiles along `m`, are launched together."""
    return (op.schedule or {}).get("cluster", 1)


def check_tile(op: kernel.Kernel) -> None:
    names = "mnk" if isinstance(op.anchor, kernel.Matmul | graph.KeyLoop) else "mn"
    match op.schedule:
        case {"tile": {**tile}} if sorted(tile, key=str) == sorted(names):
            others = (op.schedule.get(name, 1) for name in ("cluster", "blocks", "split"))
            counts = (*tile.values(), *others)
            require(all(type(n) is int and n > 0 for n in counts), "needs positive tile sizes")
            has_whole_runs = tile["n"] % kernel.RUN == 0 or not op.reduces_runs
            require(has_whole_runs, f"needs a tile.n that is a multiple of {kernel.RUN}")
        case _:
            sizes = ", ".join(f"{name} = ..." for name in names)
            require(False, f"needs a schedule with tile = {{{sizes}}}")


TILED = Dialect(
    "tiled",
    [
        KernelOp,
        LoopOp,
        LoadOp,
        StoreOp,
        ReduceOp,
        ScanOp,
        RunReduceOp,
        MatmulOp,
        AttentionOp,
        ChainOp,
    ],
)
