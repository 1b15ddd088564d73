"""The `graph` dialect: operations on whole tensors, as values.

In an index map, `d0, d1, ...` are the position of an element in the result (for a scatter, in the
values written), and `i0, i1, ...` are what the index operands hold at that position.
"""

from collections.abc import Sequence
from typing import ClassVar

from xdsl.ir import BlockArgument, Dialect, SSAValue

from mlc.dialects import expr, indexing, scalar
from mlc.dialects.core import MapOp, ReturnOp, ops_of, require_broadcast, require_castable
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.literals import Record
from mlc.dialects.op import Op, Property, require
from mlc.dialects.patches import Patches, window_count
from mlc.dialects.types import DType, TensorType, tensor, type_of
from mlc.errors import unknown_name


class IndexedOp(Op):
    """An op that addresses its first operand through an index map."""

    index = Property[tuple[Size, ...]]()

    @property
    def source(self) -> SSAValue:
        return self.operands[0]

    def check(self) -> None:
        source = type_of(self.source)
        require(len(self.index) == len(source.shape), f"needs {len(source.shape)} indices")
        require(source.dtype is self.type.dtype, "cannot change the dtype")

    def check_lookups(self, lookups: Sequence[SSAValue], shape: Shape) -> None:
        require_broadcast(lookups, shape)
        for number, lookup in enumerate(lookups):
            require(type_of(lookup).dtype is DType.i64, "indices must be i64")
            uses = [i for i in self.index if f"i{number}" in expr.symbols(i)]
            require(uses == [expr.symbol(f"i{number}")], f"i{number} must index one dimension")

    def check_range(self, shape: Shape) -> None:
        if 0 in shape:
            return
        reached = indexing.compose(self.index, indexing.identity(shape))
        for position, size in zip(reached, type_of(self.source).shape):
            # Limits are exact only for a static, linear index.
            if isinstance(size, int) and indexing.as_strides(position, shape):
                low, high = expr.limits(position)
                if isinstance(low, int) and isinstance(high, int):
                    is_inside = low >= 0 and high < size
                    require(is_inside, f"the index {position} leaves a dimension of size {size}")


class ViewOp(IndexedOp):
    """Any permutation, reshape, slice, broadcast, flip or repetition."""

    name = "graph.view"
    syntax = "%$index"

    def check(self) -> None:
        super().check()
        self.check_range(self.type.shape)


class PadOp(IndexedOp):
    """A view whose index may leave the source, where it gives `fill`."""

    name = "graph.pad"
    syntax = "%$index fill $fill"
    fill = Property[bool | int | float]()

    def check(self) -> None:
        super().check()
        require_castable(self.fill, self.type.dtype)


class GatherOp(IndexedOp):
    """A view whose index depends on data. An index out of range is an error."""

    name = "graph.gather"
    syntax = "%$index%?"

    def check(self) -> None:
        super().check()
        self.check_lookups(self.operands[1:], self.type.shape)
        self.check_range(self.type.shape)


class ScatterOp(IndexedOp):
    """The first operand, with the second one's elements written at the index.

    With `combine`, they are reduced into what is there, in any order.
    """

    name = "graph.scatter"
    syntax = "%$index = %%?"
    combine = Property[str | None](None)

    def check(self) -> None:
        super().check()
        check_atomic(self.combine, self.type.dtype)
        values = type_of(self.operands[1])
        require(values.dtype is self.type.dtype, "the values need the destination's dtype")
        require(type_of(self.source).shape == self.type.shape, "cannot change the shape")
        self.check_lookups(self.operands[2:], values.shape)
        self.check_range(values.shape)


def check_atomic(combine: str | None, dtype: DType) -> None:
    if combine is not None:
        kinds = ["sum"] if dtype.is_float else ["sum", "max", "min"]
        require(dtype.size >= 4, f"cannot combine {dtype.name}; widen it")
        require(combine in kinds, f"can combine {dtype.name} only by {' or '.join(kinds)}")


class ConcatOp(Op):
    name = "graph.concat"
    syntax = "%* along $dim"
    dim = Property[int]()

    def check(self) -> None:
        shape, dim = self.type.shape, self.dim
        require(0 <= dim < len(shape), f"has no dimension {dim}")
        for part in map(type_of, self.operands):
            others = (part.shape[:dim], part.shape[dim + 1 :])
            fits = len(part.shape) == len(shape) and others == (shape[:dim], shape[dim + 1 :])
            require(fits and part.dtype is self.type.dtype, f"{part} does not fit")
        total = sum(type_of(part).shape[dim] for part in self.operands)
        require(self.operands and total == shape[dim], f"the parts add up to {total}")


INLINABLE = (MapOp, PadOp, GatherOp, ConcatOp)
"""The ops, besides views, whose elements a user can compute in place of loading them."""


class Reduction(Op):
    """A reduction or a scan at any level. Halves accumulate in fp32, and are rounded once."""

    kind = Property[str]()

    def check(self) -> None:
        check_reduction(self.kind, self)


def check_reduction(kind: str, op: Op) -> None:
    if kind not in scalar.REDUCTIONS:
        require(False, unknown_name("reduction", kind, scalar.REDUCTIONS))
    source = type_of(op.operands[0]).dtype
    require(source.is_float or kind != "logsumexp", "logsumexp needs floats")
    require(source.widened is op.type.dtype.widened, f"cannot accumulate {source.name} so")


class RowOp(Reduction):
    """An op that combines the elements along `dims`, which become the rows of its kernel."""

    syntax = "#kind % over $dims"
    dims = Property[tuple[int, ...]]()

    @property
    def is_along_rows(self) -> bool:
        """Whether it combines the last dimension, and no other."""
        return self.dims == (len(self.type.shape) - 1,)

    def check(self) -> None:
        super().check()
        rank = len(type_of(self.operands[0]).shape)
        in_order = list(self.dims) == sorted(set(self.dims) & set(range(rank)))
        require(in_order, "dimensions must be distinct, in range and ascending")


class ReduceOp(RowOp):
    """Reduces `dims`, which stay in the result with size 1."""

    name = "graph.reduce"

    def check(self) -> None:
        super().check()
        shape = type_of(self.operands[0]).shape
        kept = tuple(1 if dim in self.dims else size for dim, size in enumerate(shape))
        require(self.type.shape == kept, f"the result must have the shape {list(kept)}")


class ScanOp(RowOp):
    """For each element, the reduction of it and those before it along one dimension."""

    name = "graph.scan"

    def check(self) -> None:
        super().check()
        require(len(self.dims) == 1, "runs along one dimension")
        require(self.type.shape == type_of(self.operands[0]).shape, "cannot change the shape")


class Product(Op):
    """A matmul at any level. With `patches`, it is a convolution: see `Patches`."""

    patches = Property[Record | None](None)

    @property
    def convolution(self) -> Patches | None:
        return None if self.patches is None else Patches.of(self.patches)

    def product_shape(self, a: TensorType, b: TensorType) -> Shape:
        if (patches := self.convolution) is None:
            return matmul_shape(a, b)
        require(a.dtype is b.dtype and a.dtype.is_float, "the operands need one float type")
        fits = len(a.shape) == 4 and b.shape[:-1] == (patches.taps, a.shape[3])
        require(fits, "patches need [N, H, W, C] and [taps, C, columns]")
        return patches.rows(a.shape), b.shape[2]


class MatmulOp(Product):
    """`[..., M, K]` times `[..., K, N]`, summed in fp32 or wider and rounded once."""

    name = "graph.matmul"
    syntax = "%, %"

    def check(self) -> None:
        a, b = map(type_of, self.operands)
        shape = self.product_shape(a, b)
        require(self.type.shape == shape, f"the result must have the shape {list(shape)}")
        require(self.type.dtype in (a.dtype, a.dtype.widened), "the result has the wrong dtype")


class ConvolutionOp(Op):
    """`[N, C, ...]` convolved with `[O, C / groups, ...]`, as in PyTorch and without a bias."""

    name = "graph.convolution"
    syntax = "%, % stride $stride padding $padding dilation $dilation"
    stride = Property[tuple[int, ...]]()
    padding = Property[tuple[int, ...]]()
    dilation = Property[tuple[int, ...]]()
    groups = Property[int](1)

    def check(self) -> None:
        image, weight = map(type_of, self.operands)
        ranks = {len(t.shape) - 2 for t in (image, weight, self.type)}
        ranks |= {len(self.stride), len(self.padding), len(self.dilation)}
        require(len(ranks) == 1 and self.stride, "the spatial ranks differ")
        require(min(*self.stride, *self.dilation, self.groups) > 0, "steps must be positive")
        require(image.dtype is weight.dtype is self.type.dtype, "the dtypes differ")
        require(image.shape[1] == weight.shape[1] * self.groups, "the channels differ")
        left_over = weight.shape[0] % self.groups
        require(left_over == 0 or expr.symbols(left_over), "the groups must divide the filters")
        steps = (self.stride, self.padding, self.dilation)
        spatial = map(window_count, image.shape[2:], weight.shape[2:], *steps)
        shape = [image.shape[0], weight.shape[0], *spatial]
        for given, wanted in zip(self.type.shape, shape):
            require(given == wanted or expr.symbols(wanted), f"the result's shape must be {shape}")


QUERY_GROUP = 64


class KeyLoop(Op):
    """An op at any level that walks over keys for each row. Its region weighs one key for one row.

    The first `matrices` operands are multiplied, and the region's first `scores` arguments are
    their products. At the graph level, it also takes an element of each further operand.
    """

    region_count = 1
    matrices: ClassVar[int]
    scores: ClassVar[int]

    @property
    def keys(self) -> Size:
        return type_of(self.operands[1]).shape[-2]

    @property
    def score_shape(self) -> Shape:
        return (*type_of(self.operands[0]).shape[:-1], self.keys)

    @property
    def extras(self) -> Sequence[SSAValue]:
        return self.operands[self.matrices :]

    @property
    def steps(self) -> list[Op]:
        """The region's ops, without its end."""
        return list(ops_of(self.body))[:-1]

    @property
    def returned(self) -> Sequence[SSAValue]:
        assert self.body.last_op is not None
        return self.body.last_op.operands

    def is_whole(self, result: SSAValue) -> bool:
        """Whether the result has columns, and is not a statistic of each row."""
        return isinstance(self, Chain) or result is self.result

    def check(self) -> None:
        first, *others = map(type_of, self.operands[: self.matrices])
        is_alike = all((x.dtype, len(x.shape)) == (first.dtype, len(first.shape)) for x in others)
        require(is_alike and first.dtype.is_float, "the matrices need one float type and one rank")
        require(len(first.shape) >= 3, "the matrices need a batch")
        require(isinstance(self.body.last_op, ReturnOp), "must end with mlc.return")
        floats = [*self.body.args[: self.scores], *self.returned]
        require(len(self.body.args) >= self.scores, f"the region must take {self.scores} scores")
        require(all(type_of(x).dtype.is_float for x in floats), "scores and weights are floats")
        require_broadcast(self.extras, self.score_shape)
        given = [(t.dtype, t.shape) for t in map(type_of, self.body.args[self.scores :])]
        wanted = [(type_of(extra).dtype, ()) for extra in self.extras]
        require(given == wanted, "the region takes one element of each further operand")


class Attention(KeyLoop):
    """`softmax(modify(scale * q @ k.T)) @ v` at any level. The region is `modify`.

    Keys and values may have fewer heads (the last batch dimension) than queries. With `causal`,
    query `m` sees keys `0..m`. A row whose scores are all `-inf` gives NaN, as a softmax does,
    or 0 with `zero_masked_rows`, as PyTorch's fused attention does.

    If the region returns a second value, that multiplies the weight after the softmax, as dropout
    does. Two further results give, for each row, a finite `shift` near its largest score and the
    sum of `exp(score - shift)`.

    With `skips`, the region returns two i32 counts last. They promise that the score is `-inf`
    for so many keys at the front and at the back, throughout the row's aligned group of 64 rows.
    """

    matrices, scores = 3, 1
    result_count = None
    scale = Property[float](1.0)
    causal = Property[bool](False)
    zero_masked_rows = Property[bool](False)
    skips = Property[bool](False)

    @property
    def returned(self) -> Sequence[SSAValue]:
        return super().returned[: -2 if self.skips else None]

    @property
    def skipped(self) -> Sequence[SSAValue]:
        return super().returned[len(self.returned) :]

    @property
    def has_modifier(self) -> bool:
        return self.returned[0] is not self.body.args[0]

    def check(self) -> None:
        super().check()
        q, k, v = map(type_of, self.operands[:3])
        require(q.shape[:-3] == k.shape[:-3] and q.shape[-1] == k.shape[-1], "q and k do not match")
        require(k.shape[:-1] == v.shape[:-1], "k and v do not match")
        left_over = q.shape[-3] if k.shape[-3] == 0 else q.shape[-3] % k.shape[-3]
        require(left_over == 0, "the key heads must divide the query heads")
        require(len(self.returned) in (1, 2), "must return a score, or a score and a factor")
        require(all(type_of(x).dtype is DType.i32 for x in self.skipped), "counts of keys are i32")
        sources = [*self.returned[1:], *self.skipped]
        score = self.body.args[0]
        for value in sources:
            require(value is not score, "a factor or a count cannot depend on the score")
            sources += value.owner.operands if isinstance(value.owner, Op) else ()
        require(len(self.results) in (1, 3), "gives a result, or that and two statistics")


class AttentionOp(Attention):
    name = "graph.attention"
    syntax = "%, %, %%?"

    def check(self) -> None:
        super().check()
        q, _, v = map(type_of, self.operands[:3])
        require(self.type.shape == (*q.shape[:-1], v.shape[-1]), "the result has the wrong shape")
        require(self.type.dtype in (q.dtype, q.dtype.widened), "the result has the wrong dtype")
        rows = tensor(q.dtype.widened, (*q.shape[:-1], 1))
        require(all(x.type == rows for x in self.results[1:]), f"the statistics must be {rows}")


class Chain(KeyLoop):
    """Two matmuls in a row at any level, as the gradients of attention are.

    The region turns `a0 @ b0.T` and `a1 @ b1.T` into one or two weights. The first result is the
    first weights times `b0`, and the second is the second weights times `b1`. With a `triangle`,
    row `m` has weights only for the keys up to `m` (`"lower"`) or from `m` on (`"upper"`).
    """

    matrices, scores = 4, 2
    result_count = None
    triangle = Property[str | None](None)

    def check(self) -> None:
        super().check()
        a0, b0, a1, b1 = (type_of(x).shape for x in self.operands[:4])
        fits = (a0[:-1], b0[:-1], a0[:-2]) == (a1[:-1], b1[:-1], b0[:-2])
        require(fits and (a0[-1], a1[-1]) == (b0[-1], b1[-1]), "the matrices do not match")
        require(len(self.results) == len(self.returned) in (1, 2), "gives a result for each weight")
        require(len(self.results) == 1 or a0 == a1, "two results need one width")
        require(self.triangle in (None, "lower", "upper"), 'a triangle is "lower" or "upper"')


class ChainOp(Chain):
    """Its weights are rounded to the matrices' type, and its results are not."""

    name = "graph.chain"
    syntax = "%, %, %, %%?"

    def check(self) -> None:
        super().check()
        first = type_of(self.operands[0])
        sums = tensor(first.dtype.widened, first.shape)
        require(all(x.type == sums for x in self.results), f"the results must be {sums}")


class MaterializeOp(Op):
    """A new tensor in memory, with the result type's strides."""

    name = "graph.materialize"
    syntax = "%"

    def check(self) -> None:
        require_same_elements(self.operands[0], self.result)


class AssignOp(Op):
    """Overwrites an argument when the function ends. Every other op sees its old value."""

    name = "graph.assign"
    syntax = "% = %"
    result_count = 0

    def check(self) -> None:
        require(isinstance(self.operands[0], BlockArgument), "only an argument can be assigned")
        require_same_elements(*self.operands)


def require_same_elements(a: SSAValue, b: SSAValue) -> None:
    first, second = type_of(a), type_of(b)
    require((first.dtype, first.shape) == (second.dtype, second.shape), f"{first} is not {second}")


def matmul_shape(a: TensorType, b: TensorType) -> Index:
    require(a.dtype is b.dtype and a.dtype.is_float, "the operands need one float type")
    require(len(a.shape) == len(b.shape) >= 2, "the operands need one rank, at least 2")
    require(a.shape[:-2] == b.shape[:-2], "the batch dimensions differ")
    require(a.shape[-1] == b.shape[-2], f"cannot multiply {a} by {b}")
    return (*a.shape[:-1], b.shape[-1])


GRAPH = Dialect(
    "graph",
    [
        ViewOp,
        PadOp,
        GatherOp,
        ScatterOp,
        ConcatOp,
        ReduceOp,
        ScanOp,
        MatmulOp,
        ConvolutionOp,
        AttentionOp,
        ChainOp,
        MaterializeOp,
        AssignOp,
    ],
)
