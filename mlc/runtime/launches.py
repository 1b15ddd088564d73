"""How a host program describes its launches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from mlc.targets.tensor_maps import TensorMap


class Argument(NamedTuple):
    """The tensor at `position` among those that a run is given, or a part of it."""

    position: int
    dtype: torch.dtype
    offset: int = 0
    """In bytes."""
    length: int | None = None

    def part(self, offset: int, length: int) -> "Argument":
        return Argument(self.position, self.dtype, offset, length)


class Temporary(NamedTuple):
    """`count` elements at `offset` bytes into the arena."""

    offset: int
    count: int  # pyright: ignore[reportIncompatibleMethodOverride]
    dtype: torch.dtype

    @property
    def end(self) -> int:
        return self.offset + self.count * self.dtype.itemsize


Buffer = Argument | Temporary


class Launch[B](NamedTuple):
    kernel: str
    blocks: int
    inputs: Sequence[B]
    outputs: Sequence[B]
    extras: Sequence[TensorMap[B] | int] = ()

    def with_buffers[C](self, find: Callable[[B], C]) -> "Launch[C]":
        extras = [
            x if isinstance(x, int) else TensorMap(find(x.buffer), *x[1:]) for x in self.extras
        ]
        return Launch(
            self.kernel, self.blocks, [*map(find, self.inputs)], [*map(find, self.outputs)], extras
        )


def arena_bytes(launches: Sequence[Launch[Buffer]]) -> int:
    buffers = (buffer for launch in launches for buffer in (*launch.inputs, *launch.outputs))
    return max((buffer.end for buffer in buffers if isinstance(buffer, Temporary)), default=0)
