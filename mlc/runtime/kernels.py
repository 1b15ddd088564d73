"""A program's kernels, compiled side by side for the device that they run on."""

import copy
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

import torch

from mlc import debug
from mlc.collector import collector_paused
from mlc.runtime.toolchain import Binary, toolchain_of

T = TypeVar("T")


def arch_of(device: torch.device) -> int:
    major, minor = torch.cuda.get_device_capability(device)
    return 10 * major + minor


@cache
def _say_that_the_cpu_only_checks() -> None:
    logging.getLogger("mlc").warning(
        "mlc: the tensors are on the CPU, so the GPU kernels are emulated. "
        "That is for checking results, not for speed."
    )


class Kernels:
    """The source files `names`, which lie beside the host program `host_file`."""

    def __init__(self, host_file: str, target: str, names: Sequence[str]) -> None:
        self.directory = Path(host_file).parent
        self.sources = [self.directory / name for name in names]
        self.toolchain = toolchain_of(target)
        self._loaded: dict[torch.device, dict[str, Any]] = {}
        self._lock = threading.Lock()
        self._names = [source.stem for source in self.sources]
        self._wide: tuple[Callable[..., bool], Kernels] | None = None

    def widened(self, files: Mapping[str, str]) -> Callable[[Callable[..., bool]], None]:
        """Decorates the test for sizes that need other files for some kernels."""

        def register(test: Callable[..., bool]) -> None:
            wide = copy.copy(self)
            wide.sources = [self.directory / files.get(s.stem, s.name) for s in self.sources]
            wide._loaded = {}
            self._wide = test, wide

        return register

    def for_sizes(self, sizes: Sequence[int]) -> "Kernels":
        if self._wide is None:
            return self
        test, wide = self._wide
        try:
            return wide if test(*sizes) else self
        except ZeroDivisionError:  # The wide kernels are right for any sizes.
            return wide

    def binaries(self, arch: int) -> dict[str, Binary]:
        """Each kernel's cubin. This needs no GPU."""
        return self._for_each(lambda source: self.toolchain.compile(source, arch))

    def on(self, device: torch.device) -> dict[str, Any]:
        """For each kernel, a `CpuKernel`, or a binary and its function in the driver."""
        with self._lock:
            if device not in self._loaded:
                self._loaded[device] = self._load(device)
            return self._loaded[device]

    def _load(self, device: torch.device) -> dict[str, Any]:
        if device.type == "cpu":
            _say_that_the_cpu_only_checks()
            return self._for_each(self.toolchain.load_for_cpu)
        from mlc.runtime import driver

        binaries = self.binaries(arch_of(device)).items()
        return {name: (binary, driver.load(binary, device.index)) for name, binary in binaries}

    def _for_each(self, build: Callable[[Path], T]) -> dict[str, T]:
        def timed(source: Path) -> T:
            start = time.perf_counter()
            result = build(source)
            debug.log(debug.TIMES, f"{source.name}: {time.perf_counter() - start:.3f} s")
            return result

        # A collection in the middle of `ast.parse`, which Triton calls, breaks it in other threads.
        with collector_paused(), ThreadPoolExecutor(min(os.cpu_count() or 1, 32)) as pool:
            return dict(zip(self._names, pool.map(timed, self.sources)))
