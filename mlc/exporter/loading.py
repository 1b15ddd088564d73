"""`mlc.load`: an exported library, called through its C interface."""

import ctypes
import hashlib
import json
import os
import shutil
import weakref
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from ctypes import byref, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from mlc.dialects.types import DType
from mlc.errors import ArgumentError, KernelError, UnsupportedError
from mlc.exporter import manifest
from mlc.exporter.building import LIBRARY
from mlc.exporter.lowering import MAX_RANK
from mlc.exporter.writing import WEIGHTS
from mlc.runtime import caching, forks, timing
from mlc.runtime.tensors import (
    has_memory,
    has_strides,
    is_lazy,
    loses_elements,
    resolved,
    restrided,
)
from mlc.runtime.untraced import untraced

_DTYPES = [getattr(torch, dtype.torch_name) for dtype in DType if dtype is not DType.f8]
_ERRORS = {1: ArgumentError, 3: UnsupportedError}
"""By `mlc_status`. The others are a `KernelError`."""
_emulating = forks.lock_that_forks_wait_for()
"""Held for calls in check mode, since a library has locks of its own."""


class _Tensor(ctypes.Structure):
    """`mlc_tensor` in `model.h`."""

    _fields_ = (
        ("name", c_char_p),
        ("data", c_void_p),
        ("dtype", c_int32),
        ("rank", c_int32),
        ("shape", c_int64 * MAX_RANK),
        ("strides", c_int64 * MAX_RANK),
        ("bytes", c_size_t),
    )

    @classmethod
    def of(cls, dtype: torch.dtype, shape: Sequence[int], **others: Any) -> "_Tensor":
        number = _DTYPES.index(dtype) if dtype in _DTYPES else -1
        return cls(dtype=number, rank=len(shape), shape=tuple(shape[:MAX_RANK]), **others)


class LoadedModel:
    """A model with one context. Calls run on PyTorch's current stream."""

    def __init__(self, folder: Path, device: torch.device | None) -> None:
        self.manifest, self._calling = manifest.read(folder)
        self._is_gpu = not self.manifest["check_mode"]
        if not self._is_gpu:
            self.device = torch.device("cpu")
            forks.end_openmp_threads_at_forks()
        elif not torch.cuda.is_available() or (device and device.type != "cuda"):
            raise UnsupportedError(f"{folder} needs a GPU; export with check_mode for the CPU")
        else:
            self.device = device if device and device.index is not None else timing.default_device()
        self._library, self._model, self._context = _open(folder / LIBRARY), c_void_p(), c_void_p()
        self._call = partial(_call, self._library, nullcontext() if self._is_gpu else _emulating)
        self._call("model_create", 1, self.device.index or 0, None, byref(self._model))
        weakref.finalize(self, _destroy, self._library, self._model, self._context).atexit = False
        self._layouts = lru_cache(64)(partial(_layouts, self._call, self._model, self.manifest))
        self.load_weights(folder / WEIGHTS)
        self.reset()

    @untraced
    def __call__(self, *args: Any) -> Any:
        stream = torch.cuda.current_stream(self.device).cuda_stream if self._is_gpu else 0
        return self._calling.results(self._run("context_run", args, c_void_p(stream)))

    def profile(self, *args: Any, runs: int = 5) -> list[dict[str, Any]]:
        """The median time of each launch, with L2 flushed. Each run updates what a call does."""
        self._run("context_profile", args, runs, byref(text := c_char_p()))
        return json.loads(text.value or "")

    def load_weights(self, path: str | Path) -> None:
        self._call("weights_load", self._model, os.fsencode(path))
        self._call("weights_commit", self._model)

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        """Replaces some constants, from the CPU or the GPU. Calls see all the changes or none."""
        tensors = {name: resolved(_as_tensor(x, name)).contiguous() for name, x in weights.items()}
        held = [
            _Tensor.of(x.dtype, x.shape, name=name.encode(), data=x.data_ptr())
            for name, x in tensors.items()
        ]
        self._finish_stream()
        self._call("weights_set", self._model, (_Tensor * len(held))(*held), c_size_t(len(held)))
        self._call("weights_commit", self._model)

    def reset(self) -> None:
        """Gives the buffers that the model updates their first values. No call may be under way."""
        self._call("context_create", self._model, None, c_size_t(), byref(made := c_void_p()))
        if self._context:
            self._call("context_destroy", self._context)
        self._context.value = made.value

    def _run(self, function: str, args: Sequence[Any], *rest: Any) -> list[Tensor]:
        listed = self.manifest["inputs"]
        leaves = self._calling.arguments(args, len(listed))
        given = [_as_tensor(x, entry["name"]) for x, entry in zip(leaves, listed)]
        template, layouts = self._layouts(tuple((x.dtype, x.shape) for x in given))
        fitted = [self._fit(*each) for each in zip(given, listed, layouts)]
        outputs = [
            torch.empty_strided(shape, strides, dtype=dtype, device=self.device)
            for dtype, shape, strides in layouts[len(given) :]
        ]
        tensors = type(template).from_buffer_copy(template)
        for held, tensor in zip(tensors, (*fitted, *outputs)):
            held.data = tensor.data_ptr()
        if function == "context_profile":
            self._finish_stream()
        self._call(function, self._context, tensors, byref(tensors[len(given)]), *rest)
        for tensor, copy, entry in zip(given, fitted, listed):
            if entry["written"]:
                if copy is not tensor:
                    tensor.copy_(copy)
                # Autograd must notice if it has saved the old values.
                torch.autograd.graph.increment_version(tensor)
        is_captured = self._is_gpu and torch.cuda.is_current_stream_capturing()
        if self.manifest["checks_indices"] and not is_captured:
            self._call("context_wait", self._context)
        return outputs

    def _finish_stream(self) -> None:
        """For the functions that use a stream of their own."""
        if self._is_gpu:
            torch.cuda.current_stream(self.device).synchronize()

    def _fit(self, tensor: Tensor, entry: Mapping[str, Any], layout: Any) -> Tensor:
        name, (_, _, strides) = entry["name"], layout
        if tensor.device != self.device:
            raise ArgumentError(f"'{name}' is on {tensor.device}, and the model on {self.device}")
        if has_strides(tensor, strides) and tensor.data_ptr() % 16 == 0 and not is_lazy(tensor):
            return tensor
        if loses_elements(tensor, strides):
            raise ArgumentError(f"'{name}' was broadcast when it was exported, and now is not")
        return restrided(tensor, strides)


def _as_tensor(value: Any, name: str) -> Tensor:
    if not (has_memory(value) if isinstance(value, Tensor) else hasattr(value, "__dlpack__")):
        raise ArgumentError(f"'{name}' must be a dense tensor, not a {type(value).__name__}")
    return value.detach() if isinstance(value, Tensor) else torch.from_dlpack(value)


def _layouts(call: Any, model: c_void_p, facts: Mapping[str, Any], inputs: Any) -> tuple[Any, Any]:
    """The inputs and then the outputs: as an array for the library, and as PyTorch has them."""
    count = len(inputs) + len(facts["outputs"])
    tensors = (_Tensor * (count + 1))(*(_Tensor.of(*x) for x in inputs))
    call("model_shapes", model, tensors, byref(tensors[len(inputs)]))
    return tensors, [
        (_DTYPES[x.dtype], x.shape[: x.rank], x.strides[: x.rank]) for x in tensors[:count]
    ]


def _open(path: Path) -> ctypes.CDLL:
    """Opens a copy that is named by its contents, since the loader remembers a path for ever."""
    try:
        name = f"{hashlib.sha256(path.read_bytes()).hexdigest()[:32]}.so"
        library = ctypes.CDLL(str(caching.entry("exports", name, partial(shutil.copy, path))))
    except OSError as error:
        raise ArgumentError(f"{path} cannot be loaded: {error}") from None
    library.mlc_last_error.restype = c_char_p
    return library


def _call(library: ctypes.CDLL, lock: Any, function: str, *arguments: Any) -> None:
    with lock:
        status = getattr(library, f"mlc_{function}")(*arguments)
    if status:
        raise _ERRORS.get(status, KernelError)(library.mlc_last_error().decode(errors="replace"))


def _destroy(library: ctypes.CDLL, model: c_void_p, context: c_void_p) -> None:
    library.mlc_context_destroy(context)
    library.mlc_model_destroy(model)


def load(folder: str | Path, device: str | torch.device | None = None) -> LoadedModel:
    """Loads what `mlc.export` wrote. That runs the folder's native code, so it must be trusted."""
    return LoadedModel(Path(folder), None if device is None else torch.device(device))
