"""The arithmetic that all levels share, on whole tensors."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Block, SSAValue

from mlc.dialects import core, expr, graph, kernel, scalar
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.op import Op
from mlc.dialects.types import DType
from mlc.errors import UnsupportedError

Values = dict[SSAValue, Any]
Names = Mapping[str, Any]
"""Sizes, as integers, and indices, as tensors that broadcast against one another."""
_NOT_IN_TORCH = {
    # In fp32, the CPU's vector code loses the negative tail.
    "gelu": lambda x: torch.nn.functional.gelu(x.double()).to(x.dtype),
    "philox": scalar.philox,
}


def torch_dtype(dtype: DType) -> torch.dtype:
    return getattr(torch, dtype.torch_name)


def integer(value: Size, names: Names) -> Tensor:
    def larger(a: Any, b: Any) -> Tensor:
        return torch.maximum(torch.as_tensor(a), torch.as_tensor(b))

    return torch.as_tensor(expr.evaluate(value, names, larger))


def holds(bounds: Sequence[Bound], names: Names) -> Tensor:
    result = torch.tensor(True)
    for value, extent in bounds:
        position = integer(value, names)
        result = result & (position >= 0) & (position < integer(extent, names))
    return result


def grid(names: Sequence[str], extents: Sequence[int]) -> dict[str, Tensor]:
    """Each name's index, along its own dimension."""
    return {
        name: torch.arange(extent).reshape(extent, *[1] * (len(names) - 1 - dim))
        for dim, (name, extent) in enumerate(zip(names, extents))
    }


def check_indices(index: Tensor, size: Tensor | int, wanted: Tensor | bool = True) -> None:
    if (((index < 0) | (index >= size)) & wanted).any():
        raise IndexError("index out of range")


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
        (x,), floats = operands, {torch.int32: torch.float32, torch.int64: torch.float64}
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
    function = getattr(torch, f"a{op.kind}" if op.kind in ("max", "min") else op.kind)
    for dim in dims:
        if terms.size(dim) == 0:
            terms = torch.full_like(
                terms.sum(dim, True), scalar.reduction_identity(op.kind, dtype), dtype=terms.dtype
            )
        terms = function(terms, dim, keepdim=True)
    return terms.to(torch_dtype(dtype))


def scan(op: graph.Reduction, terms: Tensor, dim: int) -> Tensor:
    """The running totals, unrounded."""
    dtype = op.type.dtype.widened
    terms = terms.to(torch_dtype(DType.f64 if dtype.is_float else dtype))
    totals = getattr(torch, "logcumsumexp" if op.kind == "logsumexp" else f"cum{op.kind}")(
        terms, dim
    )
    return (totals if isinstance(totals, Tensor) else totals.values).to(torch_dtype(dtype))


def widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor


def summed(function: Callable[..., Tensor], a: Tensor, b: Tensor, *options: Any) -> Tensor:
    """A product of fp32 sums in fp64, because PyTorch's own order can be worse than a kernel's."""
    wide = (x.double() if x.dtype is torch.float32 else widened(x) for x in (a, b))
    return function(*wide, *options).to(a.dtype if a.element_size() >= 4 else torch.float32)


_matmul = partial(summed, torch.matmul)

Weigh = Callable[[list[Tensor]], list[Tensor]]
"""Runs the region of a `KeyLoop` on all of its scores."""


def key_loop(op: graph.KeyLoop, matrices: Sequence[Tensor], weigh: Weigh) -> list[Tensor]:
    def spread(scores: list[Tensor]) -> list[Tensor]:
        return [x.to(scores[0].dtype).expand_as(scores[0]) for x in weigh(scores)]

    wide = [widened(matrix) for matrix in matrices]
    if isinstance(op, graph.Attention):
        return _attention(op, wide, spread)[: len(op.results)]
    assert isinstance(op, graph.Chain)
    weights = spread([_matmul(wide[0], wide[1].mT), _matmul(wide[2], wide[3].mT)])
    if op.triangle:
        weights = [x.tril() if op.triangle == "lower" else x.triu() for x in weights]
    return [_matmul(x.to(b.dtype), b) for x, b in zip(weights, matrices[1::2])]


def _attention(op: graph.Attention, matrices: list[Tensor], modify: Weigh) -> list[Tensor]:
    q, k, v = (x.repeat_interleave(matrices[0].size(-3) // (x.size(-3) or 1), -3) for x in matrices)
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


def run_region(
    block: Block, arguments: Sequence[Any], values: Values, step: Callable[[Op], Any]
) -> list[Any]:
    """Evaluates each op with `step`, which returns its result or a list of its results."""
    values.update(zip(block.args, arguments))
    for op in core.ops_of(block):
        if isinstance(op, core.ReturnOp):
            return [values[operand] for operand in op.operands]
        results = step(op)
        values.update(zip(op.results, results if isinstance(results, list) else [results]))
    return []


def strided(op: core.StridedOp, source: Tensor, names: Names) -> Tensor:
    shape, strides = (concrete(sizes, names) for sizes in (op.type.shape, op.type.strides))
    return source.as_strided(
        shape, strides, source.storage_offset() + expr.evaluate(op.offset, names)
    )


def concrete(sizes: Sequence[Size], names: Names) -> list[int]:
    return [expr.evaluate(size, names) for size in sizes]


def product(op: graph.Product, a: Tensor, b: Tensor) -> Tensor:
    if (patches := op.convolution) is None:
        return _matmul(a, b)
    filters = b.unflatten(0, patches.filter).permute(3, 2, 0, 1)
    image = summed(torch.conv2d, a.permute(0, 3, 1, 2), filters, None, *patches[1:])
    return image.permute(0, 2, 3, 1).flatten(0, 2)
