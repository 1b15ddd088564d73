"""Judges whether a module still gives the right results at some stage of its compilation.

A module goes through stages: stage `n` is the evaluator after `n` passes, and the last stage is the
emitted kernels. Each is judged against the module as given, evaluated in float64.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from xdsl.dialects.builtin import ModuleOp

from mlc import compilation, evaluator, pipeline, plugins
from mlc.dialects.functions import entry_function
from mlc.dialects.levels import level_of
from mlc.dialects.types import TensorType
from mlc.dialects.verifier import verify
from mlc.errors import MissingDependencyError
from mlc.evaluator.float64 import in_float64
from mlc.evaluator.values import torch_dtype
from mlc.runtime.arguments import Signature
from mlc.runtime.tensors import flat
from mlc.tools import results

_SLACK = 4
"""The accuracy contract allows twice eager's error, and the evaluator only resembles eager."""


class Fault(NamedTuple):
    description: str
    error: float = math.inf
    exception: type | None = None


class _SeedsFromTheCpu(TorchFunctionMode):
    """Gives kernels on a GPU the random numbers that the evaluator gets."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.aten.randint.default and "device" in (kwargs or {}):
            return func(*args, **kwargs | {"device": "cpu"}).to(kwargs["device"])
        return func(*args, **kwargs or {})


class Case:
    """A module with arguments, and the error that each of its results may have."""

    def __init__(
        self, module: ModuleOp, arguments: Sequence[Any], device: torch.device, tolerance: float
    ) -> None:
        self.module, self.arguments, self.device = module, arguments, device
        self.signature = Signature(module)
        self.sizes = dict(self.signature.sizes(arguments))
        plain = [*map(_widened, self.evaluate(module))]
        self.exact = [*map(_reference, plain, self.evaluate(in_float64(module)))]
        types = {x.type for op in module.walk() for x in op.operands}
        dtypes = {t.dtype for t in types if isinstance(t, TensorType) and t.dtype.is_float}
        ulp = max((torch.finfo(torch_dtype(dtype)).eps for dtype in dtypes), default=0)
        self.allowed = [max(_SLACK * x.error, 2 * ulp, tolerance) for x in self._compared(plain)]

    def evaluate(self, module: ModuleOp, watch: evaluator.Watch | None = None) -> list[Any]:
        def run(_: torch.device, *arguments: Any) -> list[Any]:
            name = entry_function(module).symbol
            return evaluator.evaluate(module, arguments, self.sizes, name, watch)

        return self._results(module, run, torch.device("cpu"))

    def _results(
        self, module: ModuleOp, run: Callable[..., Any], device: torch.device
    ) -> list[Any]:
        """What it returns, and then the arguments that it writes."""
        signature = Signature(module)
        copies = [
            copied(x, device=device, dtype=torch_dtype(kind.dtype)) if isinstance(x, Tensor) else x
            for x, kind in zip(self.arguments, signature.types)
        ]
        torch.manual_seed(0)
        with _SeedsFromTheCpu():
            return [*signature.call(run, copies), *(copies[n] for n in self.signature.written)]

    def _compared(self, found: Sequence[Any]) -> list[results.Difference]:
        return [results.compare(_widened(x), y) for x, y in zip(found, self.exact, strict=True)]

    def fault(self, steps: Sequence[pipeline.Step], stage: int) -> Fault | None:
        try:
            module = lowered(self.module, steps, stage)
            if stage <= len(steps):
                found = self.evaluate(module)
            else:
                main = compilation.build(module).main
                found = self._results(module, main, self.device)
                if self.device.type == "cuda":  # The second call is a CUDA graph.
                    found = self._results(module, main, self.device)
            differences = self._compared(found)
        except MissingDependencyError:
            raise
        except Exception as error:
            return Fault(f"{type(error).__name__}: {error}", exception=type(error))
        for number, (difference, allowed) in enumerate(zip(differences, self.allowed)):
            if (error := difference.error) > allowed:
                amount = f"relative error {error:.1e} (at most {allowed:.1e})"
                text = difference.description if error == math.inf else amount
                return Fault(f"result {number}: {text}", error)
        return None


def lowered(module: ModuleOp, steps: Sequence[pipeline.Step], stage: int) -> ModuleOp:
    """A copy after `stage` passes, or more if the evaluator would meet a plugin's ops."""
    module = module.clone()
    for number, (level, transform) in enumerate(steps):
        dialects = (op.dialect_name() for op in module.walk())
        if number >= stage and set(plugins.dialects).isdisjoint(dialects):
            break
        if level == "tiled" and level_of(module) == "fused":
            compilation.fuse_and_tune(module)
        pipeline.run_passes(module, [transform])
    verify(module)
    return module


def copied(tensor: Tensor, **changes: Any) -> Tensor:
    return flat(tensor).to(**changes, copy=True).as_strided(tensor.shape, tensor.stride())


def _reference(plain: Any, exact: Any) -> Any:
    """Integers and overflows are meant to be as the module's own roundings make them."""
    if isinstance(plain, Tensor) and plain.is_floating_point():
        return exact.where(plain.isfinite() & exact.isfinite(), plain)
    return plain


def _widened(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.to("cpu", torch.float64 if value.is_floating_point() else value.dtype)
