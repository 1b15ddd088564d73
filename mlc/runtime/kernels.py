"""A program's kernels, compiled side by side for the device that they run on."""

import copy
import logging
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import torch

from mlc import debug
from mlc.runtime import caching, forks
from mlc.runtime.toolchain import Binary, toolchain_of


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
        self.files: dict[str, str] = {}
        """The folder's contents, if it lies in the cache and so may be removed at any time."""
        self.toolchain = toolchain_of(target)
        self._loaded: dict[torch.device, dict[str, Any]] = {}
        self._binaries: dict[int, dict[str, Binary]] = {}
        self._locks: dict[int, Any] = {}
        self._names = [source.stem for source in self.sources]
        self._wide: tuple[Callable[..., bool], Kernels] | None = None

    @property
    def _lock(self) -> Any:
        """One for each process, since a fork may come while another thread is compiling."""
        return self._locks.setdefault(os.getpid(), threading.RLock())

    def widened(self, files: Mapping[str, str]) -> Callable[[Callable[..., bool]], None]:
        """Decorates the test for sizes that need other files for some kernels."""

        def register(test: Callable[..., bool]) -> None:
            wide = copy.copy(self)
            wide.sources = [self.directory / files.get(s.stem, s.name) for s in self.sources]
            wide._loaded, wide._binaries = {}, {}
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

    def binaries(self, arch: int, started: Callable[[], None] = lambda: None) -> dict[str, Binary]:
        """Each kernel's cubin. This needs no GPU. `started` is called once they are compiling."""
        with self._lock:
            if arch not in self._binaries:
                self._binaries[arch] = self._run(self.toolchain.jobs(self._paths(), arch), started)
            return self._binaries[arch]

    def prepare(self, device: torch.device) -> None:
        """Starts to compile in the background."""
        started = threading.Event()

        def compile_quietly(arch: int) -> None:
            with suppress(Exception):  # The first launch tries again, and reports it.
                self.binaries(arch, started.set)
            started.set()

        if device.type == "cuda":
            threading.Thread(target=compile_quietly, args=(arch_of(device),)).start()
            # While this thread is busy, another waits 5 ms for the GIL after each system call.
            started.wait()

    def on(self, device: torch.device) -> dict[str, Any]:
        """For each kernel, a `CpuKernel`, or a binary and its function in the driver."""
        with self._lock:
            if device not in self._loaded:
                self._loaded[device] = self._load(device)
            return self._loaded[device]

    def _load(self, device: torch.device) -> dict[str, Any]:
        if device.type == "cpu":
            _say_that_the_cpu_only_checks()
            forks.end_openmp_threads_at_forks()
            return self._run([partial(self.toolchain.load_for_cpu, x) for x in self._paths()])
        from mlc.runtime import driver

        binaries = self.binaries(arch_of(device)).items()
        return {name: (binary, driver.load(binary, device.index)) for name, binary in binaries}

    def _paths(self) -> list[Path]:
        directory = caching.directory_of(self.files) if self.files else self.directory
        return [directory / source.name for source in self.sources]

    def _run[T](
        self, jobs: Sequence[Callable[[], T]], started: Callable[[], None] = lambda: None
    ) -> dict[str, T]:
        def timed(source: Path, job: Callable[[], T]) -> T:
            start = time.perf_counter()
            result = job()
            debug.log(debug.TIMES, f"{source.name}: {time.perf_counter() - start:.3f} s")
            return result

        threads = min(2 * (os.cpu_count() or 1), 32)  # So that a slow kernel seldom starts late.
        with ThreadPoolExecutor(threads) as pool:
            results = pool.map(timed, self.sources, jobs)
            started()
            return dict(zip(self._names, results))
