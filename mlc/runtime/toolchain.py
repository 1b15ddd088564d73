"""What a target provides to turn its source into something that runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, NamedTuple

from torch import Tensor

from mlc.runtime.launches import Launch
from mlc.targets import load_target

CpuKernel = Callable[[Launch[Tensor]], None]
"""Runs a launch whose buffers are flat CPU tensors."""


class LaunchShape(NamedTuple):
    threads: int
    shared_bytes: int
    cluster: int = 1


@dataclass(frozen=True)
class Binary:
    cubin: bytes
    symbol: str
    shape: LaunchShape
    starts_early: bool = False
    """Whether it waits by itself for the previous kernel, and so may be launched before its end."""
    adapt: Callable[[list[Any]], list[Any]] = list
    """Gives the machine code's parameters from the source's, if the compiler changes them."""


class Toolchain(ABC):
    @abstractmethod
    def compile(self, source: Path, arch: int) -> Binary:
        """Needs no GPU and no driver. It is called from several threads."""

    def jobs(self, sources: Sequence[Path], arch: int) -> list[Callable[[], Binary]]:
        """For files of one folder. Reading them here saves the jobs from waiting for the GIL."""
        return [partial(self.compile, source, arch) for source in sources]

    @abstractmethod
    def load_for_cpu(self, source: Path) -> CpuKernel: ...


def toolchain_of(target: str) -> Toolchain:
    return resolve_name(load_target(target).toolchain)()
