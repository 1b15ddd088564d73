"""Targets turn tiled kernels into source. One registers under the entry point `mlc.targets`."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache
from importlib.metadata import EntryPoint, entry_points
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import core, fused, graph, tiled
from mlc.dialects.literals import Record
from mlc.errors import OptionError, unknown_name
from mlc.targets.tensor_maps import TensorMap

SECONDS_PER_VENDOR_CALL = 10e-6
"""What one costs on the host, because it splits the CUDA graph."""


@dataclass(frozen=True)
class KernelSource:
    """A kernel that takes its buffers, then `tensor_maps`, then its sizes as 64-bit integers."""

    file_name: str
    text: str
    tensor_maps: tuple[TensorMap, ...] = ()


class Target(ABC):
    name: ClassVar[str]
    toolchain: ClassVar[str]
    """The `module:class` that compiles and runs the source. It is imported only to run."""
    runs_backwards: ClassVar[bool] = False
    """Whether its schedules take the entry `backwards`, which reverses the order of the tiles."""

    def __init__(self, module: ModuleOp) -> None:
        self.config = core.config_of(module)
        self.sizes = core.Sizes(module)

    @abstractmethod
    def has_kernel(self, op: graph.MatmulOp | graph.ConvolutionOp | graph.KeyLoop) -> bool:
        """Whether the op can be a kernel's anchor. If not, a vendor library runs it."""

    @abstractmethod
    def schedules(self, kernel: fused.KernelOp) -> list[Record]:
        """The ones worth trying, the most promising first. Each has at least `tile`."""

    @abstractmethod
    def emit(self, kernel: tiled.KernelOp) -> KernelSource: ...

    def support_files(self) -> dict[str, str]:
        """Files that the kernels' sources include."""
        return {}


@cache
def _registered() -> dict[str, EntryPoint]:
    return {entry.name: entry for entry in entry_points(group="mlc.targets")}


def target_names() -> list[str]:
    return sorted(_registered())


def load_target(name: str) -> type[Target]:
    if not isinstance(name, str) or name not in _registered():
        raise OptionError(unknown_name("target", name, target_names()))
    return _registered()[name].load()


def target_of(module: ModuleOp) -> Target:
    return load_target(core.config_of(module).target)(module)
