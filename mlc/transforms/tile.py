"""From the fused level to the tiled level."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import VerifyException

from mlc.dialects import core, expr, fused, graph, indexing, kernel, scalar, tiled
from mlc.dialects.builder import Builder, block_like, erase
from mlc.dialects.indexing import Bound, Shape
from mlc.dialects.op import Op
from mlc.dialects.types import DType, tensor, type_of
from mlc.errors import InvalidIRError

Values = dict[SSAValue, SSAValue]


@dataclass(frozen=True)
class Tile(ModulePass):
    """Widens each kernel's body to tiles, guards ragged edges, and loops over long rows."""

    name = "tile"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for old in list(op.ops):
            if isinstance(old, fused.KernelOp):
                try:
                    tiled.check_tile(old)
                except VerifyException as error:
                    raise InvalidIRError(
                        f"@{old.symbol} {error}; run schedule before tile"
                    ) from None
                new = tiled.KernelOp(body=_Tiler(old).body(), **old.literals)
                Builder(old).add(new)
                erase(old)


class _Tiler:
    def __init__(self, source: fused.KernelOp) -> None:
        assert source.schedule is not None
        self.source = source
        self.tile = source.schedule["tile"]
        extents = source.extents
        if isinstance(anchor := source.anchor, graph.KeyLoop):
            extents["k"] = anchor.keys
        self.is_reduction = isinstance(anchor, graph.Reduction)
        steps = {**self.tile, "m": self.tile["m"] * tiled.cluster_size(source)}
        self.edges = {
            name: Bound(expr.symbol(name), extents[name])
            for name in ("m", "n", "k")
            if name in extents and extents[name] % steps[name] != 0
        }

    def body(self) -> Block:
        block, values = block_like(self.source.body.args)
        ops = list(core.ops_of(self.source.body))
        if self.is_reduction and not expr.non_negative(self.tile["n"] - self.source.extents["n"]):
            self.add_passes(ops, Builder(block), values)
        else:
            for op in ops:
                self.widen(op, Builder(block), values)
        return block

    def add_passes(self, ops: list[Op], build: Builder, values: Values) -> None:
        """One loop for each set of reductions that do not depend on one another."""
        stages: dict[object, int] = {}
        by_column: set[object] = set()
        for op in ops:
            # What uses a reduction's result has to wait until that one's loop has ended.
            owners = [x.owner for x in op.operands]
            waits = (stages.get(owner, 0) + isinstance(owner, fused.ReduceOp) for owner in owners)
            stages[op] = max(waits, default=0)
            varies = isinstance(op, fused.ScanOp) or not by_column.isdisjoint(owners)
            if not isinstance(op, fused.ReduceOp) and ("n" in op.symbols_used or varies):
                by_column.add(op)
        for stage in range(max(stages.values()) + 1):
            wanted: list[Op] = []
            for op in (op for op in ops if stages[op] == stage):
                if isinstance(op, fused.ReduceOp) or (op in by_column and not op.results):
                    wanted.append(op)
                elif op not in by_column:
                    self.widen(op, build, values)
            needed = set[object](wanted)
            for op in reversed(ops):
                if op in needed:
                    needed.update(x.owner for x in op.operands if x.owner in by_column)
            if wanted:
                self.add_loop([op for op in ops if op in needed], build, values)

    def add_loop(self, ops: list[Op], build: Builder, values: Values) -> None:
        reductions = [op for op in ops if isinstance(op, fused.ReduceOp)]
        scans = [op for op in ops if isinstance(op, fused.ScanOp)]
        build.location = (reductions or ops)[-1].location
        starts = [self.start(op, build) for op in (*reductions, *scans)]
        block = Block(arg_types=[start.type for start in starts])
        inner, inside = Builder(block), dict(values)
        carried = dict[Op, SSAValue](zip(scans, block.args[len(reductions) :]))
        for op in ops:
            if isinstance(op, fused.ScanOp):
                carried[op] = self.scan(op, carried[op], inner, inside)
            elif op not in reductions:
                self.widen(op, inner, inside)
        totals = [
            inner.map(scalar.REDUCTIONS[op.kind], total, self.terms(op, inner, inside))
            for op, total in zip(reductions, block.args)
        ]
        inner.add(core.ReturnOp([*totals, *carried.values()]))
        loop = build.add(tiled.LoopOp(starts, block.arg_types, block))
        for op, total in zip(reductions, loop.results):
            values[op.result] = self.reduce(op, total, build)

    def start(self, op: graph.Reduction, build: Builder) -> SSAValue:
        """What a loop carries into its first round."""
        shape = (self.tile["m"], 1 if isinstance(op, fused.ScanOp) else self.tile["n"])
        return build.constant(_identity(op), op.type.dtype.widened, shape)

    def scan(self, op: fused.ScanOp, before: SSAValue, build: Builder, values: Values) -> SSAValue:
        """Gives the totals after this tile. What lies past the row's end reaches nothing in it."""
        build.location = op.location
        terms = _spread(values[op.operands[0]], self.tile["n"], build, self.tile["m"])
        types = [tensor(op.type.dtype, type_of(terms).shape), before.type]
        new = build.add(tiled.ScanOp([terms, before], types, kind=op.kind))
        values[op.result] = new.result
        return new.results[1]

    def terms(self, op: fused.ReduceOp, build: Builder, values: Values) -> SSAValue:
        """What a reduction combines: a tile of full width, neutral past the end of the row."""
        value = values[op.operands[0]]
        dtype = type_of(value).dtype
        if "n" in self.edges:
            row = tensor(DType.i1, (1, self.tile["n"]))
            inside = build.add(core.WithinOp((), row, bounds=[self.edges["n"]])).result
            neutral = build.constant(_identity(op), dtype, (1, 1))
            return build.map("where", inside, value, neutral, dtype=dtype)
        return _spread(value, self.tile["n"], build)

    def reduce(self, op: fused.ReduceOp, terms: SSAValue, build: Builder) -> SSAValue:
        result = tensor(op.type.dtype, (type_of(terms).shape[0], 1))
        return build.add(tiled.ReduceOp([terms], result, kind=op.kind)).result

    def widen(self, op: Op, build: Builder, values: Values, columns: str = "n") -> None:
        build.location = op.location
        operands = [values[operand] for operand in op.operands]
        whole = tensor(DType.f32, (self.tile["m"], self.tile["n"]))
        if isinstance(op, fused.ReduceOp):
            values[op.result] = self.reduce(op, self.terms(op, build, values), build)
            return
        if isinstance(op, fused.ScanOp):
            self.scan(op, self.start(op, build), build, values)
            return
        if isinstance(op, fused.RunReduceOp):
            terms = _spread(operands[0], self.tile["n"], build)
            result = tensor(op.type.dtype, type_of(terms).shape)
            new = tiled.RunReduceOp([terms], result, kind=op.kind)
        elif isinstance(op, fused.MatmulOp):
            new = tiled.MatmulOp(operands, [whole] * len(op.results), **op.literals)
        elif isinstance(op, graph.KeyLoop):
            scores, rows = (tensor(DType.f32, (self.tile["m"], n)) for n in (self.tile["k"], 1))
            block = Block(arg_types=[scores] * op.scores)
            values.update(zip(op.body.args, block.args))
            for inner in core.ops_of(op.body):
                self.widen(inner, Builder(block), values, "k")
            kind = tiled.ChainOp if isinstance(op, graph.Chain) else tiled.AttentionOp
            types = [whole if op.is_whole(result) else rows for result in op.results]
            new = kind(operands, types, block, **op.literals)
        elif isinstance(op, core.StridedOp | core.ReturnOp):
            new = type(op)(operands, op.result_types, **op.literals)
        else:
            new = self.elementwise(op, operands, columns)
        values.update(zip(op.results, build.add(new).results))

    def elementwise(self, op: Op, operands: list[SSAValue], columns: str) -> Op:
        names = op.symbols_used
        if isinstance(op, fused.StoreOp):
            names |= {"m"} if self.is_reduction else {"m", "n"}
        axes = ("m", columns)
        own: Shape = tuple(self.tile[axis] if axis in names else 1 for axis in axes)
        tiles = operands[1:] if isinstance(op, kernel.Access) else operands
        shape = indexing.broadcast_shapes([own, *(type_of(x).shape for x in tiles)])
        assert shape is not None
        types = [tensor(type_of(result).dtype, shape) for result in op.results]
        if not isinstance(op, kernel.Access):
            return type(op)(operands, types, **op.literals)
        spanned = [axis for axis, size in zip(axes, shape) if size != 1]
        edges = [self.edges[axis] for axis in spanned if axis in self.edges]
        new = tiled.LoadOp if op.results else tiled.StoreOp
        access = new(operands, types, **op.literals)
        access.guards = (*op.guards, *edges)
        return access


def _spread(value: SSAValue, columns: int, build: Builder, rows: int | None = None) -> SSAValue:
    wide = tensor(type_of(value).dtype, (rows or type_of(value).shape[0], columns))
    is_wide = type_of(value).shape == wide.shape
    return value if is_wide else build.add(core.MapOp([value], wide, function="cast")).result


def _identity(op: graph.Reduction) -> float:
    return scalar.reduction_identity(op.kind, op.type.dtype)
