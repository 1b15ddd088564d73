"""Runs emitted Triton on CPU tensors, in Triton's interpreter.

The interpreter lacks libdevice, rounds bf16 and FP8 wrongly and reduces one element at a time.
Those parts are replaced while a kernel runs.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor

from mlc.dialects.scalar import FUNCTIONS
from mlc.errors import KernelError, MissingDependencyError
from mlc.runtime.forks import lock_that_forks_wait_for
from mlc.runtime.launches import Launch, TensorMap
from mlc.runtime.toolchain import CpuKernel

triton: Any = import_module("triton")
tl: Any = import_module("triton.language")
interpreter: Any = import_module("triton.runtime.interpreter")
_libdevice = import_module("triton.language.extra.libdevice")
_gdc = import_module("triton.language.extra.cuda.gdc")
_Descriptor: Any = import_module("triton.tools.tensor_descriptor").TensorDescriptor
_NARROW = {
    tl.bfloat16: (torch.bfloat16, torch.uint16),
    tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
}
"""The types that the interpreter holds as bits: PyTorch's name for each, and for its bits."""

_running = lock_that_forks_wait_for()
"""The interpreter patches Triton's modules."""


def load(name: str, function: Any, settings: dict[str, Any]) -> CpuKernel:
    kinds = list(settings["signature"].values())

    def run(launch: Launch[Tensor]) -> None:
        arguments = map(_argument, (*launch.inputs, *launch.outputs, *launch.extras), kinds)
        with _running, _repaired(), np.errstate(all="ignore"):
            try:
                interpreter.InterpretedFunction(function.fn)[(launch.blocks,)](*arguments)
            except interpreter.InterpreterError as error:
                if "0-dimensional arrays" in str(error):
                    what = "A NumPy that Triton's interpreter can use"
                    raise MissingDependencyError(what, "pip install 'numpy<2.4'") from error
                raise KernelError(f"{name}: {error}") from error

    return run


def _argument(value: Tensor | TensorMap[Tensor] | int, kind: str) -> Any:
    if isinstance(value, TensorMap):
        block = json.loads(re.findall(r"\[.*\]", kind)[0])
        memory = value.buffer[value.offset :]
        return _Descriptor(memory, value.shape[::-1], value.strides[::-1], block)
    if isinstance(value, Tensor) and value.dtype is torch.bool:
        return value.view(torch.int8)
    return value


def _widened(handle: Any) -> Any:
    if handle.dtype.scalar not in _NARROW:
        return handle
    values = torch.tensor(handle.data, device="cpu").view(_NARROW[handle.dtype.scalar][0])
    return interpreter.TensorHandle(values.float().numpy(), tl.float32)


def _tensor(data: np.ndarray, dtype: Any) -> Any:
    return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, list(data.shape)))


def _through_torch(name: str) -> Callable[..., Any]:
    def function(*operands: Any) -> Any:
        values = (torch.tensor(operand.handle.data, device="cpu") for operand in operands)
        return _tensor(getattr(torch, name)(*values).numpy(), operands[0].dtype)

    return function


def _reduce_by_halves(reduction: Any, operands: tuple[Any]) -> list[Any]:
    (value,) = operands
    while value.handle.data.shape[reduction.axis] > 1:
        halves = np.split(value.handle.data, 2, reduction.axis)
        value = reduction.combine_fn(*(_tensor(half, value.dtype) for half in halves))
    return [value]


def _scan_by_doubling(scan: Any, operands: tuple[Any]) -> list[Any]:
    (value,), axis = operands, scan.axis
    positions = np.indices(value.handle.data.shape)[axis]
    for step in range(int(positions.max()).bit_length()):
        data = value.handle.data
        totals = scan.combine_fn(_tensor(np.roll(data, 2**step, axis), value.dtype), value)
        value = _tensor(np.where(positions < 2**step, data, totals.handle.data), value.dtype)
    return [value]


@contextmanager
def _repaired() -> Iterator[None]:
    builder = interpreter.interpreter_builder
    cast, dot, binary = builder.cast_impl, builder.create_dot, builder.binary_op
    atomic = builder.create_atomic_rmw

    def exact_cast(source: Any, kind: Any) -> Any:
        if kind.scalar not in _NARROW:
            return cast(_widened(source), kind)
        dtype, bits = _NARROW[kind.scalar]
        values = torch.tensor(cast(source, tl.float32).data, device="cpu").to(dtype)
        return interpreter.TensorHandle(values.view(bits).numpy(), kind.scalar)

    def typed_binary(left: Any, right: Any, op: Any) -> Any:
        """The interpreter gives a comparison its operands' type, which a broadcast then takes."""
        result = binary(left, right, op)
        is_truth = result.data.dtype == np.bool_
        return interpreter.TensorHandle(result.data, tl.int1) if is_truth else result

    def dense_atomic(op: Any, *arguments: Any) -> Any:
        """The interpreter ignores the strides of a broadcast operand."""
        tiles = (interpreter.TensorHandle(x.data.copy(), x.dtype) for x in arguments[:3])
        return atomic(op, *tiles, *arguments[3:])

    def call_interpreted(function: Any, *args: Any, **kwargs: Any) -> Any:
        known = interpreter.InterpretedFunction.rewritten_fn.get(function.fn)
        return (known or interpreter.InterpretedFunction(function.fn).rewrite())(*args, **kwargs)

    options = dataclasses.replace(builder.options, debug=True, sanitize_overflow=False)
    replacements = [
        (builder, "options", options),
        (builder, "binary_op", typed_binary),
        (builder, "cast_impl", exact_cast),
        (builder, "create_fp_to_fp", lambda source, kind, rounding: exact_cast(source, kind)),
        (builder, "create_dot", lambda a, b, *rest: dot(_widened(a), _widened(b), *rest)),
        (builder, "create_atomic_rmw", dense_atomic),
        (builder, "create_assert", _assert),
        (interpreter.ReduceOps, "generic_reduce", _reduce_by_halves),
        (interpreter.ScanOps, "generic_scan", _scan_by_doubling),
        (triton.JITFunction, "__call__", call_interpreted),
        (_gdc, "gdc_wait", lambda: None),
        (_gdc, "gdc_launch_dependents", lambda: None),
        (_libdevice, "rint", _through_torch("round")),
    ]
    for name in FUNCTIONS:
        if hasattr(_libdevice, name):
            replacements.append((_libdevice, name, _through_torch(name)))
    with ExitStack() as stack:
        for owner, name, replacement in replacements:
            stack.enter_context(patch.object(owner, name, replacement))
        # Triton's own library functions, such as `tl.sum`, see the language through another module.
        stack.callback(interpreter._patch_lang(tl.standard.zeros.fn).restore)
        yield


def _assert(condition: Any, message: str) -> None:
    if not condition:
        raise IndexError(message)
