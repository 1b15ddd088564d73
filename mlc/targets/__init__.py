"""Targets turn tiled kernels into source. Each is a plugin, the built-in ones too."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from xdsl.dialects.builtin import ModuleOp

from mlc import plugins
from mlc.dialects import core, fused, graph, host, tiled
from mlc.dialects.expr import Size, symbol
from mlc.dialects.literals import Record
from mlc.targets.tensor_maps import TensorMap

SECONDS_PER_VENDOR_CALL = 10e-6
"""What one costs on the host, because it splits the CUDA graph."""


@dataclass(frozen=True)
class KernelSource:
    """A kernel that takes its buffers, then `tensor_maps`, then its sizes as 64-bit integers."""

    file_name: str
    text: str
    tensor_maps: tuple[TensorMap, ...] = ()
    takes_order: bool = False
    """Whether a last integer gives the position of the launch's `order` in `host.ORDERS`."""

    def extras(self, launch: host.LaunchOp, size_symbols: Sequence[str]) -> list[TensorMap | Size]:
        """The parameters that follow the buffers."""
        order = [host.ORDERS.index(launch.order)] if self.takes_order else []
        return [*self.tensor_maps, *map(symbol, size_symbols), *order]


class Target(ABC):
    name: ClassVar[str]
    toolchain: ClassVar[str]
    """The `module:class` that compiles and runs the source. It is imported only to run."""
    runs_backwards: ClassVar[bool] = False
    """Whether its schedules take the entry `backwards`, which reverses the order of the tiles."""
    rounds_operands: ClassVar[bool] = False
    """Whether its matmuls are the faster for rounding fp32 right operands themselves."""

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


def target_names() -> list[str]:
    return list(plugins.targets)


def load_target(name: str) -> type[Target]:
    return plugins.targets[name]


def target_of(module: ModuleOp) -> Target:
    return load_target(core.config_of(module).target)(module)
