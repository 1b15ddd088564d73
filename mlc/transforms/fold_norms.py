"""Moves a norm that stands between two matmuls into their epilogues."""

from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, graph, indexing
from mlc.dialects.builder import Builder, users
from mlc.dialects.kernel import RUN
from mlc.dialects.op import Op
from mlc.dialects.types import DType, type_of
from mlc.targets import target_of
from mlc.transforms.freeze import frozen_values
from mlc.transforms.projections import Projection, projections
from mlc.transforms.rewriting import clean_up, finite_size, map_operands, reshaped_from

_LARGEST_WEIGHT = 2.0**14


@dataclass(frozen=True)
class FoldNorms(ModulePass):
    """Rewrites `((x - mean)*scale*gain + bias) @ w` to multiply `x` itself, if weights are frozen.

    With `v = gain*w`, that is `scale*(x @ v) - scale*mean*sum(v) + bias @ w`. The matmul that makes
    `x` gives statistics for each run of its columns, and a small kernel combines them.
    """

    name = "fold-norms"

    fewest: int = 1 << 22
    """Elements. A smaller norm takes little longer than the kernel that combines statistics."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        frozen, sizes, target = frozen_values(op), core.Sizes(op), target_of(op)
        for left, readers in projections(op, frozen).items():
            is_large = sizes.hint(type_of(left).numel) >= self.fewest
            is_only_projected = len(users(left)) == len(readers)
            if is_large and is_only_projected and target.has_kernel(readers[0].matmul):
                norm = _norm_of(left, frozen)
                if norm and _can_fold(norm, left):
                    _fold(norm, readers)
        if frozen:
            clean_up(op)


@dataclass(frozen=True)
class _Norm:
    """`(x - mean) * product(scales) * product(gains) + bias`."""

    x: SSAValue
    mean: SSAValue | None = None
    scales: tuple[tuple[str, SSAValue], ...] = ()
    """Values of a row, each with `mul` or `div`."""
    gains: tuple[SSAValue, ...] = ()
    bias: SSAValue | None = None


def _norm_of(value: SSAValue, frozen: set[SSAValue]) -> _Norm | None:
    """The longest chain of a norm's steps that ends in `value`, and that nothing else uses."""
    source = reshaped_from(value)
    op, shape = source.owner, type_of(source).shape
    if not isinstance(op, core.MapOp) or not op.type.dtype.is_float:
        return None
    whole = [x for x in op.operands if type_of(x).shape == shape]
    if len(whole) != 1 or (op.function in ("sub", "div") and whole[0] is not op.operands[0]):
        return None
    (inner,), other = whole, next((x for x in op.operands if x is not whole[0]), None)
    own = type_of(other).shape if other else ()
    is_row = own == (*shape[:-1], 1)
    if op.function == "sub" and is_row:
        return _Norm(inner, other)
    norm = _norm_of(inner, frozen)
    if norm and norm.scales and not (inner.has_one_use() and source.has_one_use()):
        return None
    if op.function in ("mul", "div") and is_row and other and not (norm and norm.bias):
        norm = norm or _Norm(inner)
        return replace(norm, scales=(*norm.scales, (op.function, other)))
    is_frozen_row = other in frozen and all(size == 1 for size in own[:-1])
    if norm is None or norm.bias or (other and not is_frozen_row):
        return None
    if op.function == "mul" and other:
        return replace(norm, gains=(*norm.gains, other))
    return replace(norm, bias=other) if op.function in ("add", "cast") else None


def _can_fold(norm: _Norm, left: SSAValue) -> bool:
    x = type_of(norm.x)
    fits = x.dtype.is_half and x.dtype is type_of(left).dtype and x.shape[-1] % RUN == 0
    sums = _row_sums(norm)
    return fits and bool(norm.scales and sums) and _follows_matmul(norm.x)


def _follows_matmul(x: SSAValue, steps: int = 8) -> bool:
    op = reshaped_from(x).owner
    if not isinstance(op, core.MapOp) or not steps:
        return isinstance(op, graph.MatmulOp)
    whole = (operand for operand in op.operands if type_of(operand).shape == op.type.shape)
    return any(_follows_matmul(operand, steps - 1) for operand in whole)


def _row_sums(norm: _Norm) -> dict[graph.ReduceOp, list[SSAValue]] | None:
    """The sums behind the norm's statistics, with the row's value that each is centred on."""
    x, found = norm.x, {}
    pending = [value for value in (norm.mean, *(scale for _, scale in norm.scales)) if value]
    for value in pending:
        op = value.owner
        if isinstance(op, core.MapOp | core.ConstantOp):
            pending += [operand for operand in op.operands if operand not in pending]
            continue
        if not (isinstance(op, graph.ReduceOp) and op.kind == "sum" and op.is_along_rows):
            return None
        match map_operands(op.operands[0], "mul"):
            case [a, b] if a is b and map_operands(a, "sub")[:1] == [x]:
                found[op] = map_operands(a, "sub")[1:]
                pending += found[op]
            case factors if op.operands[0] is x or factors == [x, x]:
                found[op] = []
            case _:
                return None
    return found


def _run_sums(terms: SSAValue, build: Builder) -> SSAValue:
    """`[..., runs]`, with the rows innermost in memory, which is how an epilogue holds them."""
    shape = type_of(terms).shape[:-1]
    sums = build.reshape(build.reduce("sum", terms, [len(shape)]), shape)
    order = (len(shape) - 1, *range(len(shape) - 1))
    return build.materialize(sums, indexing.dense_strides(shape, order))


class _Statistics:
    """Sums over the rows of `x`, from sums over their runs."""

    def __init__(self, x: SSAValue) -> None:
        assert isinstance(x.owner, Op) and x.owner.next_op is not None
        self.x, self.early = x, Builder(x.owner.next_op)
        *rows, width = type_of(x).shape
        self.runs = self.early.reshape(x, (*rows, width // RUN, RUN))
        # Squares are taken about each run's own mean, so that a large mean cancels nothing.
        last = [len(rows) + 1]
        mean = self.early.map("mul", self.early.reduce("sum", self.runs, last), 1 / RUN)
        centred = self.early.map("sub", self.runs, mean)
        self.totals = _run_sums(self.runs, self.early)
        self.spreads = _run_sums(self.early.map("mul", centred, centred), self.early)

    def squares(self, centre: SSAValue, build: Builder) -> SSAValue:
        """For each run, the sum of `(x - centre)**2`."""
        offset = build.map("sub", build.map("mul", self.totals, 1 / RUN), centre)
        return build.map("fma", build.map("mul", offset, offset), RUN, self.spreads)

    def replace(self, op: graph.ReduceOp, centre: list[SSAValue]) -> None:
        if centre:
            terms = self.squares(centre[0], Builder(op))
        elif op.operands[0] is self.x:
            terms = self.totals
        else:
            terms = _run_sums(self.early.map("mul", self.runs, self.runs), self.early)
        op.operands[0] = terms


def _fold(norm: _Norm, readers: list[Projection]) -> None:
    matmuls = [reader.matmul for reader in readers]
    build, statistics = Builder(matmuls[0]), _Statistics(norm.x)
    for op, centre in (_row_sums(norm) or {}).items():
        statistics.replace(op, centre)
    left, last = type_of(matmuls[0].operands[0]), [len(type_of(norm.x).shape) - 1]
    for reader in readers:
        reader.prepare_before(matmuls[0])

    def vector(value: SSAValue) -> SSAValue:
        return build.reshape(value, (1, type_of(value).numel))

    weights = [build.cast(build.transpose(op.operands[1]), DType.f32) for op in matmuls]
    gained = weights
    for gain in norm.gains:
        gained = [build.map("mul", w, vector(gain)) for w in gained]
    unit = _unit(gained, build) if left.dtype is DType.f16 else build.constant(1, DType.f32)

    scale = build.reshape(unit, ())
    for function, value in norm.scales:
        scale = build.map(function, scale, value)
    shift = None
    if norm.mean:
        # A constant row must give exactly the bias, and its scale may be huge.
        spread = build.reduce("sum", statistics.squares(norm.mean, build), last)
        scale = build.map("mul", scale, build.cast(build.map("ne", spread, 0), DType.f32))
        shift = build.reshape(build.map("mul", scale, norm.mean), (left.shape[0], 1))
    scale, x = build.reshape(scale, (left.shape[0], 1)), build.reshape(norm.x, left.shape)

    for (_, bias, result), weight, product in zip(readers, weights, gained):
        folded = build.materialize(build.map("div", product, unit, dtype=left.dtype))
        rest = build.cast(vector(bias), DType.f32) if bias else build.constant(0, DType.f32)
        if norm.bias:
            moved = build.reduce("sum", build.map("mul", weight, vector(norm.bias)), [1])
            rest = build.map("add", rest, vector(moved))
        if shift:
            sums = vector(build.reduce("sum", build.map("neg", folded), [1]))
            rest = build.map("fma", shift, sums, rest)
        raw = build.matmul(x, build.transpose(folded), DType.f32)
        scaled = build.map("fma", raw, scale, rest, dtype=type_of(result).dtype)
        result.replace_all_uses_with(scaled)


def _unit(weights: list[SSAValue], build: Builder) -> SSAValue:
    """What to divide the weights by, so that fp16 neither overflows nor drops their last bits."""
    largest = build.constant(1e-30, DType.f32)
    for weight in weights:
        own = build.reduce("max", finite_size(weight, build), [0, 1])
        largest = build.map("maximum", largest, own)
    return build.map("mul", largest, 1 / _LARGEST_WEIGHT)
