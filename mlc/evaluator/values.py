"""The IR's types, sizes, indices and regions, in terms of PyTorch's tensors."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from xdsl.ir import Block, SSAValue

from mlc.dialects import core, expr
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.op import Op
from mlc.dialects.types import DType

Values = dict[SSAValue, Any]
Names = Mapping[str, Any]
"""Sizes, as integers, and indices, as tensors that broadcast against one another."""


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
    start = source.storage_offset() + expr.evaluate(op.offset, names)
    return source.as_strided(shape, strides, start)


def concrete(sizes: Sequence[Size], names: Names) -> list[int]:
    return [expr.evaluate(size, names) for size in sizes]
