"""Running totals."""

from functools import partial
from typing import Any

from xdsl.ir import SSAValue

from mlc.importers.aten.call import Call, aten, lowers, shape_of, wrap_dim
from mlc.importers.aten.reductions import accumulated, position_type


def running(kind: str, call: Call, x: SSAValue, dim: int) -> SSAValue:
    return call.scan(kind, x, wrap_dim(dim, x)) if shape_of(x) else x


def cumulative(kind: str, call: Call, x: SSAValue, dim: int, dtype: Any = None) -> SSAValue:
    return running(kind, call, accumulated(kind, call, x), dim)


def cumulative_extreme(kind: str, call: Call, x: SSAValue, dim: int) -> list[SSAValue]:
    """The position is that of the last tie, or of the last NaN."""
    best, shape = running(kind, call, x, dim), call.shape or (1,)
    is_best = call.map("bitwise_or", call.map("eq", x, best), call.map("ne", x, x))
    positions = call.cast(call.positions(shape, wrap_dim(dim, x)), position_type(shape[dim]))
    last = running("max", call, call.where(is_best, positions, 0), dim)
    return [best, call.reshape(last, call.shape)]


lowers(aten.cumsum.default)(partial(cumulative, "sum"))
lowers(aten.cumprod.default)(partial(cumulative, "prod"))
lowers(aten.cummax.default)(partial(cumulative_extreme, "max"))
lowers(aten.cummin.default)(partial(cumulative_extreme, "min"))
lowers(aten.logcumsumexp.default)(partial(cumulative, "logsumexp"))
