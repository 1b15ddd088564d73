"""Runs emitted CUDA C++ on CPU tensors, checking bounds, alignment, races and deadlock."""

import ctypes
import os
import struct
from collections.abc import Sequence
from ctypes import c_uint32, c_void_p
from functools import cache
from pathlib import Path

from torch import Tensor

from mlc.errors import KernelError
from mlc.runtime import caching
from mlc.runtime.forks import lock_that_forks_wait_for
from mlc.runtime.host_compiler import run_compiler
from mlc.runtime.launches import Launch, TensorMap
from mlc.runtime.toolchain import CpuKernel, LaunchShape

_HERE = Path(__file__).parent
FLAGS = ["-std=c++20", "-w", "-ffp-contract=off", "-fno-strict-aliasing"]
_building = lock_that_forks_wait_for()
_running = lock_that_forks_wait_for()
"""The emulator is one machine, with global state."""


class _Launch(ctypes.Structure):
    _fields_ = (
        ("entry", c_void_p),
        ("parameters", c_void_p),
        ("ranges", c_void_p),
        ("count", c_uint32),
        ("blocks", c_uint32),
        ("threads", c_uint32),
        ("shared", c_uint32),
        ("cluster", c_uint32),
        ("bad_index", c_void_p),
    )


def _build(name: str, arguments: Sequence[str], text: str, includes: Path) -> Path:
    """A shared library, built from `text` and `arguments` unless the cache has it."""

    def make(output: Path) -> None:
        flags = [*FLAGS, "-shared", "-fPIC", f"-I{_HERE}", f"-I{includes}"]
        run_compiler(name, [*flags, "-o", str(output), *arguments], text=text)

    headers = (header.read_text() for header in sorted(includes.glob("*.cuh")))
    key = caching.digest(*FLAGS, *arguments, text, *support_files().values(), *headers)
    return caching.entry("cpu", f"{key}.so", make)


@cache
def _emulator(types_header: str) -> ctypes.CDLL:
    includes = caching.directory_of({"types.cuh": types_header})
    sources = [str(_HERE / name) for name in ("emulator.cpp", "hopper.cpp")]
    path = _build("the emulator", ["-O3", "-fno-semantic-interposition", *sources], "", includes)
    library = ctypes.CDLL(str(path), os.RTLD_GLOBAL)
    library.mlc_launch.restype = ctypes.c_char_p
    return library


def load(path: Path, symbol: str, shape: LaunchShape) -> CpuKernel:
    entry = f'extern "C" void mlc_entry(void** p) {{ mlc::emulator::call(mlc::{symbol}, p); }}\n'
    arguments = ["-O1", "-DMLC_CHECK_MODE", "-x", "c++", "-"]
    built = _build(path.name, arguments, path.read_text() + entry, path.parent)
    with _building:
        emulator = _emulator((path.parent / "types.cuh").read_text())
    address = ctypes.cast(ctypes.CDLL(str(built)).mlc_entry, c_void_p)

    def run(launch: Launch[Tensor]) -> None:
        buffers = [*launch.inputs, *launch.outputs]
        values = [*(buffer.data_ptr() for buffer in buffers), *launch.extras]
        held = [ctypes.create_string_buffer(_encode(value), 128) for value in values]
        parameters = (c_void_p * len(held))(*map(ctypes.addressof, held))
        extents = [
            number
            for position, buffer in enumerate(buffers)
            for number in (buffer.data_ptr(), buffer.nbytes, position >= len(launch.inputs))
        ]
        ranges = (ctypes.c_uint64 * len(extents))(*extents)
        pointers = map(ctypes.addressof, (parameters, ranges))
        request = _Launch(address, *pointers, len(buffers), launch.blocks, *shape)
        with _running:
            failure = emulator.mlc_launch(ctypes.byref(request))
        if failure:
            raise KernelError(f"{path.name}: {failure.decode()}")

    return run


def support_files() -> dict[str, str]:
    """The emulator's sources, and the device that lets an exported model use it."""
    return {path.name: path.read_text() for path in sorted(_HERE.glob("*.[ch]*"))}


def _encode(value: int | TensorMap[Tensor]) -> bytes:
    if isinstance(value, int):
        return struct.pack("q", value)
    size = value.buffer.element_size()
    address = value.buffer.data_ptr() + value.offset * size
    strides = [stride * size for stride in value.strides]
    if any(n % 16 for n in (address, *strides[1:])) or max(value.box) > 256 or 0 in value.shape:
        raise KernelError(f"the copy engine cannot use {value._replace(buffer=hex(address))}")  # pyright: ignore
    # Each of the three has room for five dimensions.
    fields = (n for part in (strides, value.shape, value.box) for n in (*part, 0, 0, 0)[:5])
    corners = [n for pair in value.corners for n in pair] or [0] * 6
    return struct.pack("6Q12I6i", address, *fields, len(value.shape), size, *corners)
