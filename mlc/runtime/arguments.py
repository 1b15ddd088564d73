"""Checks a call's arguments against a function's signature."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue

from mlc.dialects import core, expr
from mlc.dialects.builder import users
from mlc.dialects.functions import (
    entry_function,
    init_function,
    init_operands,
    own_arguments,
    written_in_place,
)
from mlc.dialects.signature import size_sources
from mlc.dialects.types import SizeType, TensorType
from mlc.errors import ArgumentError
from mlc.runtime.addresses import Overlaps
from mlc.runtime.tensors import has_memory, has_strides, is_lazy, loses_elements, restrided


class Signature:
    def __init__(self, module: ModuleOp, function: core.FuncOp | None = None) -> None:
        function = function or entry_function(module)
        arguments, written = own_arguments(function), written_in_place(function)
        self.types: list[Any] = [argument.type for argument in arguments]
        self.weights = function.weights[: len(arguments)]
        self._sources = size_sources(function)
        self._symbols = core.Sizes(module).symbols
        positions = iter(range(len(self.types)))
        self._names = [
            f"the weight {w!r}" if w else f"argument {next(positions)}" for w in self.weights
        ]
        self.written = [argument.index for argument in arguments if argument in written]
        self._anywhere = _only_for_externs(function)
        if init := init_function(module):
            for_externs, positions = _only_for_externs(init), init_operands(function) or ()
            self._anywhere -= {p for n, p in enumerate(positions) if n not in for_externs}
        self._overlaps: Overlaps | None = None
        self._expected = lru_cache(maxsize=64)(self._expected_for)

    def call(self, run: Callable[..., Any], arguments: Sequence[Any]) -> Any:
        """Calls `run(device, *arguments)`. A tensor with other strides goes through a copy."""
        for name, kind, given in zip(self._names, self.types, arguments):
            if not isinstance(given, int if isinstance(kind, SizeType) else Tensor):
                raise ArgumentError(f"{name} must be {kind}, not a {type(given).__name__}")
            if isinstance(kind, TensorType) and not _is_plain(given, len(kind.shape)):
                raise ArgumentError(f"{name} must be {kind}, not {_describe(given)}")
        devices = (x.device for x in arguments if isinstance(x, Tensor) and not x.is_cpu)
        device = next(devices, torch.device("cpu"))
        if device.type not in ("cpu", "cuda"):
            raise ArgumentError(f"an argument is on {device}, and not on the CPU or a CUDA GPU")
        fitted, sizes = list(arguments), self.sizes(arguments)
        for number, (given, wanted) in enumerate(zip(arguments, self._expected(sizes))):
            found = (
                (given.dtype, given.shape, given.stride()) if isinstance(given, Tensor) else given
            )
            if found != wanted or (isinstance(given, Tensor) and is_lazy(given)):
                fitted[number] = self._fit(number, given, wanted)
            if getattr(given, "device", device) != device and number not in self._anywhere:
                raise ArgumentError(
                    f"{self._names[number]} is on {given.device}, and others on {device}"
                )
        if self.written:
            self._check_overlap(arguments, fitted, sizes)
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            results = run(device, *fitted)
            for number in self.written:
                if fitted[number] is not arguments[number]:
                    arguments[number].copy_(fitted[number])
                # Autograd must notice if it has saved the old values.
                torch.autograd.graph.increment_version(arguments[number])
        return results

    def _check_overlap(
        self, arguments: Sequence[Any], fitted: Sequence[Any], sizes: tuple[tuple[str, int], ...]
    ) -> None:
        self._overlaps = self._overlaps or Overlaps(arguments, self.written)
        strides = [x.stride() for x, copy in zip(arguments, fitted) if x is not copy]
        for written, other, _ in self._overlaps.find(arguments, [sizes, strides]):
            raise ArgumentError(
                f"the program writes {self._names[written]}, which overlaps {self._names[other]}"
            )

    def sizes(self, arguments: Sequence[Any]) -> tuple[tuple[str, int], ...]:
        values: dict[str, int] = {}
        for symbol, number, part, dim, formula in self._sources:
            given = arguments[number] if part == "value" else getattr(arguments[number], part)(dim)
            values[symbol] = value = expr.evaluate(formula, values | {"given": given})
            lowest, highest = self._symbols[symbol].lowest, self._symbols[symbol].highest
            if value < lowest or (highest is not None and value > highest):
                limits = f"at least {lowest}" if highest is None else f"from {lowest} to {highest}"
                raise ArgumentError(
                    f"{self._names[number]} makes {symbol} {value}, but it must be {limits}"
                )
        return tuple(values.items())

    def _expected_for(self, sizes: tuple[tuple[str, int], ...]) -> list[Any]:
        def concrete(values: Sequence[expr.Size]) -> tuple[int, ...]:
            return tuple(expr.evaluate(value, dict(sizes)) for value in values)

        return [
            (getattr(torch, kind.dtype.torch_name), concrete(kind.shape), concrete(kind.strides))
            if isinstance(kind, TensorType)
            else concrete([kind.data])[0]
            for kind in self.types
        ]

    def _fit(self, number: int, given: Any, wanted: Any) -> Tensor:
        name, kind = self._names[number], self.types[number]
        if not isinstance(given, Tensor) or (given.dtype, given.shape) != wanted[:2]:
            here = (
                f", here {list(wanted[1])}" if isinstance(given, Tensor) and self._sources else ""
            )
            raise ArgumentError(f"{name} must be {kind}{here}, not {_describe(given)}")
        if has_strides(given, wanted[2]) and not is_lazy(given):
            return given
        if loses_elements(given, wanted[2]):
            raise ArgumentError(
                f"{name} was broadcast when the program was made ({kind}), and now is not"
            )
        return restrided(given.detach(), wanted[2])


def _is_plain(tensor: Any, rank: int) -> bool:
    return has_memory(tensor) and tensor.dim() == rank


def _only_for_externs(function: core.FuncOp) -> set[int]:
    """The arguments that no kernel touches. PyTorch decides which devices they may be on."""

    def is_extern_only(value: SSAValue) -> bool:
        return all(
            isinstance(op, core.ExternOp | core.ReturnOp)
            or (isinstance(op, core.StridedOp) and is_extern_only(op.result))
            for op in users(value)
        )

    return {argument.index for argument in function.body.args if is_extern_only(argument)}


def _describe(value: object) -> str:
    if has_memory(value):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, Tensor):
        return "a sparse or nested tensor" if type(value) is Tensor else f"a {type(value).__name__}"
    return repr(value)
