"""Runs large half-precision matmuls in FP8, if the module allows it."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, graph, indexing
from mlc.dialects.builder import Builder
from mlc.dialects.op import Op
from mlc.dialects.types import DType, type_of
from mlc.targets import target_of
from mlc.transforms.rewriting import finite_size, map_operands, rewrite, through_views

_LARGEST = 448.0
_SMALLEST_LIMIT = 1e-30
_FEWEST = 256
"""Rows, columns and depth. With fewer, quantising costs more than it saves."""
_BOUNDED_BY_SUM = ("cast", "neg", "abs", "gelu", "tanh", "add", "sub", "maximum", "minimum")
"""The functions whose size is at most the sum of their operands' sizes."""


@dataclass(frozen=True)
class Quantize(ModulePass):
    """Scales each row of the left operand, and each column of the right one, into e4m3's range.

    A scale usually comes from the row's largest value, which a norm finds in its own kernel. A
    matmul's epilogue never sees a whole row, so for its result the scale comes from an upper bound.
    That is some tens of times too large, which the format's exponent absorbs.
    """

    name = "quantize"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        if core.config_of(op).precision != "fp8":
            return
        target, sizes, quantizer = target_of(op), core.Sizes(op), _Quantizer()

        def quantized(op: Op, build: Builder) -> SSAValue | None:
            if not isinstance(op, graph.MatmulOp) or op.patches or len(op.type.shape) != 2:
                return None
            left = type_of(op.operands[0])
            is_large = min(map(sizes.hint, (*left.shape, *op.type.shape))) >= _FEWEST
            if not (is_large and left.dtype.is_half and target.has_kernel(op)):
                return None
            return quantizer.matmul(op, build)

        rewrite(op, quantized)


class _Quantizer:
    def __init__(self) -> None:
        self.factors: dict[SSAValue, tuple[SSAValue, SSAValue]] = {}
        """The operands of each product whose rows were measured, both with their depth last."""

    def matmul(self, op: graph.MatmulOp, build: Builder) -> SSAValue:
        a, b = op.operands[0], build.transpose(op.operands[1])
        bound = self.bound(a, a, build) if self.follows_product(a) else self.mixed_bound(a, build)
        rows = a if bound is None else self.coarse(a, build)
        a8, a_scale = _scaled(rows, bound or _largest(a, [1], build), build)
        b8, b_scale = _scaled(b, _largest(b, [1], build), build)
        product = build.matmul(a8, build.transpose(b8), DType.f32)
        product = build.map("mul", build.map("mul", product, a_scale), build.transpose(b_scale))
        result = build.cast(product, op.type.dtype)
        if bound is None:
            self.factors[result] = a, b
        return result

    def follows_product(self, value: SSAValue) -> bool:
        while value not in self.factors and isinstance(value.owner, core.MapOp | graph.ViewOp):
            value = value.owner.operands[0]
        return value in self.factors

    def mixed_bound(self, value: SSAValue, build: Builder) -> SSAValue | None:
        """An attention's result averages its values, so their largest bound holds for every row."""
        attention = through_views(value)[0].owner
        if not isinstance(attention, graph.AttentionOp) or len(attention.returned) > 1:
            return None
        values = through_views(attention.operands[2])[0]
        rows = self.bound(values, values, build) if self.follows_product(values) else None
        return rows and build.reduce("max", finite_size(rows, build), [0])

    def coarse(self, value: SSAValue, build: Builder) -> SSAValue:
        """An epilogue in fewer instructions, since FP8 follows and the main loop is short."""
        op = value.owner
        is_step = isinstance(op, core.MapOp | graph.ViewOp) and value.has_one_use()
        if value in self.factors or not is_step or len(type_of(value).shape) < 2:
            return value
        assert isinstance(op, core.MapOp | graph.ViewOp)
        first, *others = (self.coarse(x, build) for x in op.operands)
        if isinstance(op, graph.ViewOp):
            return build.view(first, op.index, op.type.shape)
        if op.function == "add" and (factors := map_operands(first, "mul")):
            return build.map("fma", *factors, *others)
        if op.function == "gelu":
            return _coarse_gelu(first, build)
        return build.map(op.function, first, *others)

    def bound(self, value: SSAValue, matrix: SSAValue, build: Builder) -> SSAValue | None:
        """For each row of `matrix`, a number that no element of `value` in that row exceeds."""
        (source, index), shape = through_views(value), type_of(value).shape
        op, own = source.owner, type_of(source).shape
        if len(own) <= 1:  # A bias or a constant.
            return build.reshape(_largest(source, range(len(own)), build), (1, 1))
        whole = type_of(matrix)
        has_same_rows = type_of(source).numel == whole.numel and own[-1] == whole.shape[-1]
        if not (has_same_rows and indexing.keeps_order(index, own, shape)):
            return None
        if source in self.factors:  # The Cauchy-Schwarz inequality.
            a, b = (_lengths(x, build) for x in self.factors[source])
            return build.map("mul", a, build.reduce("max", b, [0]))
        if not isinstance(op, core.MapOp):
            return None
        operands = list(op.operands)
        if op.function == "mul":  # A gate between 0 and 1 only shrinks the other factor.
            operands = [x for x in operands if not map_operands(x, "sigmoid")]
        if op.function not in _BOUNDED_BY_SUM and not (op.function == "mul" and len(operands) == 1):
            return None
        total, *others = (self.bound(x, matrix, build) for x in operands)
        for other in others:
            total = total and other and build.map("add", total, other)
        return total


def _coarse_gelu(x: SSAValue, build: Builder) -> SSAValue:
    """To an absolute 2e-4. The polynomial is log2 of the normal distribution's tail."""
    size = build.map("abs", x)
    exponent = build.map("fma", size, -0.0279, -0.4875)
    for coefficient in (-1.1414, -1.0):
        exponent = build.map("fma", exponent, size, coefficient)
    tail = build.map("flushed_exp2", exponent)
    return build.map("fma", build.map("neg", size), tail, build.map("maximum", x, 0))


def _largest(value: SSAValue, dims: range | list[int], build: Builder) -> SSAValue:
    return build.reduce("max", build.map("abs", build.cast(value, DType.f32)), dims)


def _lengths(rows: SSAValue, build: Builder) -> SSAValue:
    return build.map("sqrt", build.reduce("sum", build.map("mul", rows, rows), [1]))


def _scaled(rows: SSAValue, limits: SSAValue, build: Builder) -> tuple[SSAValue, SSAValue]:
    """The rows in FP8, and the factor that restores each."""
    limits = build.map("maximum", limits, _SMALLEST_LIMIT)
    scaled = build.map("mul", rows, build.map("div", _LARGEST, limits))
    return build.cast(scaled, DType.f8), build.map("mul", limits, 1 / _LARGEST)
