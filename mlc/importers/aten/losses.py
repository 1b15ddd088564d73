"""The negative log-likelihood, which with a log-softmax is the cross-entropy.

Neither direction needs a tensor of the scores' size in memory: `simplify` moves the forward's
gather in front of the log-softmax, and the backward compares positions with the target.
"""

from xdsl.ir import SSAValue

from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType
from mlc.importers.aten.call import Call, aten, lowers, replaced, shape_of
from mlc.importers.aten.lookups import FIRST, gather_op, taken
from mlc.importers.aten.reductions import dims_of

_NONE, _MEAN = 0, 1


def _targets(
    call: Call, scores: Shape, target: SSAValue, weight: SSAValue | None, ignored: Size
) -> tuple[int, SSAValue, SSAValue, SSAValue]:
    """The dimension of the classes, and each sample's class, whether it counts, and its weight."""
    dim = min(len(scores) - 1, 1)
    shape = replaced(scores, dim, 1)
    target = call.reshape(call.cast(target, DType.i64), shape)
    counts = call.map("ne", target, call.operand(ignored, DType.i64))
    target = call.where(counts, target, 0)
    if weight is None:
        return dim, target, counts, call.cast(counts, call.dtype.widened)
    weights = gather_op(call, weight, (FIRST,), [target], shape)
    return dim, target, counts, call.where(counts, weights, 0)


@lowers(aten.nll_loss_forward.default, aten.nll_loss2d_forward.default)
def nll_loss(
    call: Call,
    x: SSAValue,
    target: SSAValue,
    weight: SSAValue | None,
    reduction: int,
    ignored: Size,
) -> list[SSAValue]:
    dim, target, counts, weights = _targets(call, shape_of(x), target, weight, ignored)
    losses = call.map("mul", call.map("neg", taken(call, x, dim, target)), weights)
    losses = call.where(counts, losses, 0)
    if reduction == _NONE and call.shape:
        return [call.reshape(losses, call.shape), call.constant(0, call.dtype)]
    loss, total = (
        call.reshape(call.reduce("sum", terms, dims_of(x, None)), ()) for terms in (losses, weights)
    )
    return [call.map("div", loss, total) if reduction == _MEAN else loss, total]


@lowers(aten.nll_loss_backward.default, aten.nll_loss2d_backward.default)
def nll_loss_backward(
    call: Call,
    grad: SSAValue,
    _: SSAValue,
    target: SSAValue,
    weight: SSAValue | None,
    reduction: int,
    ignored: Size,
    total: SSAValue,
) -> SSAValue:
    dim, target, counts, weights = _targets(call, call.shape, target, weight, ignored)
    grad = call.reshape(grad, shape_of(target) if reduction == _NONE else ())
    grad = call.map("div", grad, total) if reduction == _MEAN else grad
    at_target = call.where(counts, call.map("mul", call.map("neg", grad), weights), 0)
    classes, target = (call.cast(i, DType.i32) for i in (call.positions(call.shape, dim), target))
    return call.where(call.map("eq", classes, target), at_target, 0)
