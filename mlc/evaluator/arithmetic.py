"""The arithmetic that all levels share, on whole tensors."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from mlc.dialects import core, graph, kernel, scalar
from mlc.dialects.op import Op
from mlc.dialects.types import DType
from mlc.errors import UnsupportedError
from mlc.evaluator.values import Names, Values, holds, integer, torch_dtype

_NOT_IN_TORCH = {
    # In fp32, the CPU's vector code loses the negative tail.
    "gelu": lambda x: torch.nn.functional.gelu(x.double()).to(x.dtype),
    "philox": scalar.philox,
}
_REDUCTIONS = {
    "sum": torch.sum,
    "prod": torch.prod,
    "max": torch.amax,
    "min": torch.amin,
    "logsumexp": torch.logsumexp,
}
_SCANS = {
    "sum": torch.cumsum,
    "prod": torch.cumprod,
    "max": lambda terms, dim: terms.cummax(dim).values,
    "min": lambda terms, dim: terms.cummin(dim).values,
    "logsumexp": torch.logcumsumexp,
}


def elementwise(op: Op, values: Values, names: Names) -> Tensor:
    match op:
        case core.ConstantOp():
            return torch.tensor(op.exact, dtype=torch_dtype(op.type.dtype))
        case core.IndexOp():
            return integer(op.value, names)
        case core.WithinOp():
            return holds(op.bounds, names)
        case core.MapOp():
            operands = [values[operand] for operand in op.operands]
            return _mapped(op, operands).to(torch_dtype(op.type.dtype))
    raise UnsupportedError(f"the evaluator does not know {op.name}; lower it first")


def _mapped(op: core.MapOp, operands: list[Tensor]) -> Tensor:
    """The result, before it is rounded to its type."""
    name, dtype = op.function, op.type.dtype
    if name == "cast":
        return operands[0].clamp(-448, 448) if dtype is DType.f8 else operands[0]
    if name == "bitcast":
        # The integer gives the width, so this also holds in the float64 reference.
        x, floats = operands[0], {torch.int32: torch.float32, torch.int64: torch.float64}
        if dtype.is_float:
            return x.view(floats[x.dtype])
        return x.to(floats[torch_dtype(dtype)]).view(torch_dtype(dtype))
    first = 1 if name == "where" else 0  # A condition keeps its type.
    operands[first:] = [operand.to(torch_dtype(op.compute_type)) for operand in operands[first:]]
    if name in ("floor_divide", "remainder", "fmod") and not op.compute_type.is_float:
        # A tile's elements past the end hold 0, so dividing by it must not raise.
        operands[1] = torch.where(operands[1] == 0, 1, operands[1]).to(operands[0].dtype)
    if name == "fma":
        a, b, c = (operand.double() for operand in operands)
        return (a * b + c).to(operands[0].dtype)
    function = _NOT_IN_TORCH.get(name) or getattr(torch, name.removeprefix("flushed_"))
    return function(*operands)


def store(flat: Tensor, addresses: Tensor, values: Tensor, combine: str | None) -> None:
    if combine is None:
        flat[addresses] = values
    else:
        kind = combine if combine == "sum" else f"a{combine}"
        flat.scatter_reduce_(0, addresses.flatten(), values.flatten(), kind)


def reduce(op: graph.Reduction | kernel.RunReduce, terms: Tensor, dims: Sequence[int]) -> Tensor:
    dtype = op.type.dtype
    terms = terms.to(torch_dtype(DType.f64 if dtype is DType.f32 else dtype.widened))
    for dim in dims:
        if terms.size(dim) == 0:
            neutral = scalar.reduction_identity(op.kind, dtype)
            terms = torch.full_like(terms.sum(dim, True), neutral, dtype=terms.dtype)
        terms = _REDUCTIONS[op.kind](terms, dim, keepdim=True)
    return terms.to(torch_dtype(dtype))


def scan(op: graph.Reduction, terms: Tensor, dim: int) -> Tensor:
    """The running totals, unrounded."""
    dtype = op.type.dtype.widened
    terms = terms.to(torch_dtype(DType.f64 if dtype.is_float else dtype))
    return _SCANS[op.kind](terms, dim).to(torch_dtype(dtype))


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def summed(function: Callable[..., Tensor], a: Tensor, b: Tensor, *options: Any) -> Tensor:
    """A product of fp32 sums in fp64, because PyTorch's own order can be worse than a kernel's."""
    wide = (x.double() if x.dtype is torch.float32 else _widened(x) for x in (a, b))
    return function(*wide, *options).to(a.dtype if a.element_size() >= 4 else torch.float32)


_matmul = partial(summed, torch.matmul)


def product(op: graph.Product, a: Tensor, b: Tensor) -> Tensor:
    if (patches := op.convolution) is None:
        return _matmul(a, b)
    filters = b.unflatten(0, patches.filter).permute(3, 2, 0, 1)
    image = summed(torch.conv2d, a.permute(0, 3, 1, 2), filters, None, *patches[1:])
    return image.permute(0, 2, 3, 1).flatten(0, 2)


Weigh = Callable[[list[Tensor]], list[Tensor]]
"""Runs the region of a `KeyLoop` on all of its scores."""


def key_loop(op: graph.KeyLoop, matrices: Sequence[Tensor], weigh: Weigh) -> list[Tensor]:
    def spread(scores: list[Tensor]) -> list[Tensor]:
        return [x.to(scores[0].dtype).expand_as(scores[0]) for x in weigh(scores)]

    wide = [_widened(matrix) for matrix in matrices]
    if isinstance(op, graph.Attention):
        return _attention(op, wide, spread)[: len(op.results)]
    assert isinstance(op, graph.Chain)
    weights = spread([_matmul(wide[0], wide[1].mT), _matmul(wide[2], wide[3].mT)])
    if op.triangle:
        weights = [x.tril() if op.triangle == "lower" else x.triu() for x in weights]
    return [_matmul(x.to(b.dtype), b) for x, b in zip(weights, matrices[1::2])]


def _attention(op: graph.Attention, matrices: list[Tensor], modify: Weigh) -> list[Tensor]:
    q, k, v = matrices
    sharing = q.size(-3) // (k.size(-3) or 1)
    k, v = k.repeat_interleave(sharing, -3), v.repeat_interleave(sharing, -3)
    scores, *factors = modify([_matmul(q, k.mT) * op.scale])
    if op.skips:
        *factors, front, back = factors
        keys = torch.arange(scores.size(-1))
        scores = scores.where((keys >= front) & (keys.flip(0) >= back), -math.inf)
    if op.causal:
        scores = scores.where(torch.ones(scores.shape[-2:], dtype=torch.bool).tril(), -math.inf)
    weights = scores.softmax(-1)
    if op.zero_masked_rows:
        weights = weights.masked_fill((scores == -math.inf).all(-1, keepdim=True), 0)
    top = torch.nn.functional.pad(scores, (0, 1), value=-math.inf).amax(-1, keepdim=True)
    shift = top.where(top != -math.inf, 0)
    result = _matmul(math.prod(factors, start=weights), v)
    return [result, shift, (scores - shift).exp().sum(-1, True)]
