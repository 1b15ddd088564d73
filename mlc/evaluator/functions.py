"""Evaluates a function: graph ops, calls to kernels, and host buffers."""

from collections.abc import Callable, Mapping, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mlc.dialects import core, expr, fused, graph, host, indexing, kernel
from mlc.dialects.expr import Expr
from mlc.dialects.functions import INIT, init_operands
from mlc.dialects.indexing import Bound
from mlc.dialects.op import Op
from mlc.dialects.types import SizeType, TensorType, type_of
from mlc.errors import UnsupportedError
from mlc.evaluator import arithmetic
from mlc.evaluator.kernels import run_kernel
from mlc.evaluator.values import (
    Values,
    check_indices,
    concrete,
    grid,
    holds,
    integer,
    run_region,
    strided,
    torch_dtype,
)

Watch = Callable[[Op, Sequence[Any]], None]
"""Sees each op of a function, with its operands, just before it runs."""
_POISON = 255
"""Each byte of memory that nothing has written. A float made of these is a NaN."""


def evaluate(
    module: ModuleOp,
    arguments: Sequence[Any],
    sizes: Mapping[str, int],
    name: str = "main",
    watch: Watch | None = None,
) -> list[Any]:
    """Runs a function on CPU tensors that have its argument types, strides included.

    If the arguments leave out the results of `@init`, that runs first.
    """
    function = next(function for function in core.functions(module) if function.symbol == name)
    if len(arguments) < len(function.body.args):
        weights = [arguments[position] for position in init_operands(function) or ()]
        arguments = [*arguments, *evaluate(module, weights, sizes, INIT, watch)]
    evaluator = _FunctionEvaluator(module, function, sizes)
    last_use = {operand: op for op in function.body.ops for operand in op.operands}

    def step(op: Op) -> Any:
        if watch:
            watch(op, [evaluator.values[operand] for operand in op.operands])
        results = evaluator.step(op)
        for operand in {x for x in op.operands if last_use[x] is op}:
            del evaluator.values[operand]
        return results

    with torch.device("cpu"):
        results = run_region(function.body, arguments, evaluator.values, step)
    for target, value in evaluator.assignments:
        target.copy_(value)
    return results


def _operator(name: str) -> Callable[..., Any]:
    try:
        return attrgetter(name)(torch.ops)
    except AttributeError:
        raise UnsupportedError(f"PyTorch has no operator {name}; import what defines it") from None


class _FunctionEvaluator:
    def __init__(self, module: ModuleOp, function: core.FuncOp, sizes: Mapping[str, int]) -> None:
        self.sizes = dict(sizes)
        self.kernels = kernel.kernels_of(module)
        self.values: Values = {}
        self.assignments: list[tuple[Tensor, Tensor]] = []
        temporaries = [op for op in function.body.ops if isinstance(op, host.TemporaryOp)]
        ends = concrete([op.offset + host.arena_bytes(op.type) for op in temporaries], sizes)
        self.arena = torch.full((max(ends, default=0),), _POISON, dtype=torch.uint8, device="cpu")

    def step(self, op: Op) -> Any:
        operands = [self.values[operand] for operand in op.operands]
        match op:
            case core.SizeOp() if isinstance(op.result.type, SizeType):
                return expr.evaluate(op.result.type.data, self.sizes)
            case core.StridedOp():
                return strided(op, operands[0], self.sizes)
            case core.ExternOp():
                return self.extern(op, operands)
            case graph.MaterializeOp():
                return self.in_layout(op.result, operands[0])
            case graph.AssignOp():
                self.assignments.append((operands[0], operands[1].clone()))
                return []
            case graph.KeyLoop() if all(type_of(x).numel == 0 for x in op.results):
                return list(map(self.allocate, op.results))  # The scores may still be huge.
            case graph.KeyLoop():
                return self.key_loop(op, operands)
            case host.KeepOp():
                return []
            case host.AllocOp():
                return self.allocate(op.result)
            case host.TemporaryOp():
                start, count = concrete([op.offset, op.type.span * op.type.dtype.size], self.sizes)
                return self.typed(self.arena[start : start + count], op.type)
            case fused.CallOp():
                updated = operands[self.kernels[op.callee].inputs :]
                new = [self.allocate(result) for result in op.results[len(updated) :]]
                self.launch(op, operands + new)
                return updated + new
            case host.LaunchOp():
                self.launch(op, operands)
                return []
        shape = concrete(op.type.shape, self.sizes)
        return self.graph_op(op, operands, shape).to(torch_dtype(op.type.dtype)).expand(shape)

    def graph_op(self, op: Op, operands: list[Tensor], shape: list[int]) -> Tensor:
        match op:
            case graph.ScatterOp():
                result, values = operands[0].contiguous().clone(), operands[1]
                index = self.positions(op, values.shape, operands[2:])
                addresses = torch.arange(result.numel()).view(shape)[index].expand(values.shape)
                arithmetic.store(result.view(-1), addresses, values, op.combine)
                return result
            case graph.PadOp():
                return self.pad(op, operands[0], shape)
            case graph.ViewOp() if (window := self.window(op, operands[0], shape)) is not None:
                is_returned = any(isinstance(x.operation, core.ReturnOp) for x in op.result.uses)
                return window.clone() if is_returned else window
            case graph.IndexedOp():
                return operands[0][self.positions(op, shape, operands[1:])]
            case graph.ConcatOp():
                return torch.cat(operands, op.dim)
            case graph.ReduceOp():
                return arithmetic.reduce(op, operands[0], op.dims)
            case graph.ScanOp():
                return arithmetic.scan(op, operands[0], *op.dims).to(torch_dtype(op.type.dtype))
            case graph.MatmulOp():
                return arithmetic.product(op, *operands)
            case graph.ConvolutionOp():
                steps = (op.stride, op.padding, op.dilation, False, [0] * len(op.stride), op.groups)
                return arithmetic.summed(torch.convolution, operands[0], operands[1], None, *steps)
        return arithmetic.elementwise(op, self.values, self.names(shape))

    def pad(self, op: graph.PadOp, source: Tensor, shape: list[int]) -> Tensor:
        fill = torch.tensor(op.type.dtype.convert(op.fill), dtype=source.dtype)
        if source.numel() == 0:
            return fill
        names = self.names(shape)
        inside = holds(list(map(Bound, op.index, source.shape)), names)
        index = tuple(integer(i, names).expand(shape) * inside for i in op.index)
        return torch.where(inside, source[index], fill)

    def window(self, op: graph.ViewOp, source: Tensor, shape: list[int]) -> Tensor | None:
        """The view without a gather, if strides can express it."""
        index = tuple(expr.substitute(i, self.sizes) for i in op.index)
        index = indexing.compose(index, indexing.identity(tuple(shape)))
        found = indexing.as_strides(indexing.offset(index, source.stride()), tuple(shape))
        if found is None or 0 in shape or not all(map(expr.within, index, source.shape)):
            return None
        *strides, start = concrete([*found[0], found[1]], {})
        return source.as_strided(shape, strides, source.storage_offset() + start)

    def key_loop(self, op: graph.KeyLoop, operands: list[Tensor]) -> list[Tensor]:
        def step(inner: Op) -> Tensor:
            return arithmetic.elementwise(inner, self.values, self.sizes)

        def weigh(scores: list[Tensor]) -> list[Tensor]:
            return run_region(op.body, [*scores, *operands[op.matrices :]], self.values, step)

        found = arithmetic.key_loop(op, operands[: op.matrices], weigh)
        return [x.to(torch_dtype(type_of(result).dtype)) for x, result in zip(found, op.results)]

    def names(self, shape: Sequence[int]) -> dict[str, Any]:
        return self.sizes | grid(indexing.dim_names(len(shape)), shape)

    def positions(
        self, op: graph.IndexedOp, shape: Sequence[int], lookups: list[Tensor]
    ) -> tuple[Tensor, ...]:
        names = self.names(shape) | {f"i{number}": value for number, value in enumerate(lookups)}
        index = tuple(integer(value, names).expand(shape) for value in op.index)
        for position, size in zip(index, self.values[op.source].shape):
            check_indices(position, size)
        return index

    def allocate(self, value: SSAValue) -> Tensor:
        kind = type_of(value)
        count = expr.evaluate(kind.span * kind.dtype.size, self.sizes)
        return self.typed(torch.full((count,), _POISON, dtype=torch.uint8), kind)

    def typed(self, memory: Tensor, kind: TensorType) -> Tensor:
        shape, strides = (concrete(sizes, self.sizes) for sizes in (kind.shape, kind.strides))
        return memory.view(torch_dtype(kind.dtype)).as_strided(shape, strides)

    def in_layout(self, result: SSAValue, value: Tensor) -> Tensor:
        tensor = self.allocate(result)
        first = tuple(slice(None if stride else 1) for stride in tensor.stride())
        tensor[first] = value[first]
        return tensor

    def launch(self, op: kernel.Invocation, tensors: list[Tensor]) -> None:
        definition = self.kernels[op.callee]
        counts = concrete([type_of(buffer).shape[0] for buffer in definition.body.args], self.sizes)
        buffers = [
            t.as_strided((count if t.numel() else 0,), (1,)) for t, count in zip(tensors, counts)
        ]
        run_kernel(definition, buffers, self.sizes)

    def extern(self, op: core.ExternOp, operands: list[Tensor]) -> list[Tensor]:
        def argument(value: Any) -> Any:
            match value:
                case {"operand": number}:
                    return operands[number]
                case {"torch": name}:
                    return getattr(torch, name)
                case {"device": _}:
                    return torch.device("cpu")
                case tuple():
                    return list(map(argument, value))
            return expr.evaluate(value, self.sizes) if isinstance(value, Expr) else value

        keywords = {key: argument(value) for key, value in (op.kwargs or {}).items()}
        returned = _operator(op.operator)(*argument(op.args), **keywords)
        self.arena.fill_(_POISON)  # Other programs may have used it meanwhile.
        tensors = [tensor for tensor in tree_leaves(returned) if tensor is not None]
        return [self.as_declared(result, tensor) for result, tensor in zip(op.results, tensors)]

    def as_declared(self, result: SSAValue, tensor: Tensor) -> Tensor:
        """The tensor, copied if it has another type or other strides than the IR says."""
        kind = type_of(result)
        has_strides = list(tensor.stride()) == concrete(kind.strides, self.sizes)
        fits = has_strides and tensor.dtype is torch_dtype(kind.dtype)
        return tensor if fits else self.in_layout(result, tensor)
