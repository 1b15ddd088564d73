"""Evaluates a fused or a tiled kernel at all of its points at once.

A tiled kernel runs over whole tiles, past the end of its domain, so a missing guard shows.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from mlc.dialects import core, expr, fused, graph, kernel, tiled
from mlc.dialects.op import Op
from mlc.errors import KernelError
from mlc.evaluator import arithmetic
from mlc.evaluator.values import (
    Names,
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


def run_kernel(definition: kernel.Kernel, buffers: Sequence[Tensor], sizes: Names) -> None:
    """Reads and writes `buffers`, which are flat."""
    evaluator = _KernelEvaluator(definition, sizes)
    run_region(definition.body, buffers, evaluator.values, evaluator.step)


def _padded(tensor: Tensor, rows: int, columns: int) -> Tensor:
    margins = (0, columns - tensor.size(-1), 0, rows - tensor.size(-2))
    return torch.nn.functional.pad(tensor, margins)


class _KernelEvaluator:
    def __init__(self, definition: kernel.Kernel, sizes: Names) -> None:
        self.kernel = definition
        self.values: Values = {}
        self.tile = definition.tile if isinstance(definition, tiled.KernelOp) else {}
        self.extents = {
            name: expr.evaluate(size, sizes) for name, size in definition.extents.items()
        }
        self.shape = list(self.extents.values())
        if isinstance(definition, tiled.KernelOp):
            counts = concrete(list(definition.tile_counts.values()), sizes)
            self.shape[-2:] = counts[-2] * self.tile["m"], counts[-1] * self.tile["n"]
        # A reduction over no columns still has a result for each row.
        self.runs = 0 not in (self.shape if definition.anchor is None else self.shape[:-1])
        self.names: dict[str, Any] = {**sizes, **grid(list(self.extents), self.shape)}

    def step(self, op: Op) -> Any:
        operands = [self.values[operand] for operand in op.operands]
        match op:
            case core.StridedOp():
                return strided(op, operands[0], self.names)
            case kernel.Load():
                return self.load(op, operands[0])
            case kernel.Store():
                self.store(op, operands[0], operands[1])
                return []
            case fused.ScanOp():
                totals = arithmetic.scan(op, operands[0].expand(self.shape), -1)
                return totals.to(torch_dtype(op.type.dtype))
            case tiled.ScanOp():
                terms, before = operands[0].expand(self.shape), operands[1].expand(self.shape[0], 1)
                totals = arithmetic.scan(op, torch.cat([before, terms], -1), -1)[:, 1:]
                return [totals.to(torch_dtype(op.type.dtype)), totals[:, -1:]]
            case graph.Reduction():
                return arithmetic.reduce(op, operands[0].expand(self.shape), [-1])
            case kernel.RunReduce():
                runs = operands[0].expand(self.shape).unflatten(-1, (-1, kernel.RUN))
                return arithmetic.reduce(op, runs, [-1]).expand_as(runs).flatten(-2)
            case kernel.Matmul():
                a, rights = operands[0], [self.values[b].to(operands[0].dtype) for b in op.rights]
                for copy, b in zip(op.copies, rights):
                    self.values[copy].copy_(b)
                return [_padded(arithmetic.product(op, a, b), *self.shape[-2:]) for b in rights]
            case graph.KeyLoop():
                found = arithmetic.key_loop(op, operands, lambda scores: self.weigh(op, scores))
                columns = [self.shape[-1] if op.is_whole(x) else 1 for x in op.results]
                return [_padded(x, self.shape[-2], width) for x, width in zip(found, columns)]
            case tiled.LoopOp():
                return self.loop(op, operands)
        return arithmetic.elementwise(op, self.values, self.names)

    def load(self, op: kernel.Load, buffer: Tensor) -> Tensor:
        address, wanted = self.address(op)
        zeros = buffer.new_zeros(address.shape)
        return torch.where(wanted, buffer[address * wanted], zeros) if wanted.any() else zeros

    def store(self, op: kernel.Store, buffer: Tensor, value: Tensor) -> None:
        parts = torch.broadcast_tensors(*self.address(op), value)
        if op.combine:  # Every point counts, even if it does what its neighbour does.
            parts = [part.expand(self.shape) for part in parts]
        address, wanted, value = parts
        arithmetic.store(buffer, address[wanted], value[wanted], op.combine)

    def address(self, op: kernel.Access) -> tuple[Tensor, ...]:
        """Where the op goes at each point, and whether it does."""
        wanted = holds(op.guards, self.names)
        lookups = {f"i{number}": self.values[lookup] for number, lookup in enumerate(op.lookups)}
        for lookup, size in zip(lookups.values(), op.checks):
            check_indices(lookup, integer(size, self.names), wanted)
        address = integer(op.offset, self.names | lookups)
        is_outside = (address < 0) | (address >= self.values[op.buffer].numel())
        if (is_outside & wanted).any() and 0 not in self.shape:
            raise KernelError(f"@{self.kernel.symbol}: the address {op.offset} leaves its buffer")
        return torch.broadcast_tensors(address, wanted & ~is_outside & self.runs)

    def weigh(self, op: graph.KeyLoop, scores: list[Tensor]) -> list[Tensor]:
        (rows, keys), step = scores[0].shape[-2:], self.tile.get("k", 1)
        tiles = [_padded(x, self.shape[-2], math.ceil(keys / step) * step) for x in scores]
        self.names["k"] = torch.arange(tiles[0].size(-1))
        weights = run_region(op.body, tiles, self.values, self.step)
        return [x.expand_as(tiles[0])[..., :rows, :keys] for x in weights]

    def loop(self, op: tiled.LoopOp, carried: list[Tensor]) -> list[Tensor]:
        first = self.names["n"]
        for start in range(0, self.extents["n"], self.tile["n"]):
            self.names["n"] = first + start
            carried = run_region(op.body, carried, self.values, self.step)
        self.names["n"] = first
        return carried
