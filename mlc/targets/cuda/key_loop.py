"""What the kernels that walk over keys share: attention, in halves and in fp32, and chains."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from mlc.dialects import graph
from mlc.dialects.expr import Size
from mlc.dialects.kernel import Kernel, main_loop
from mlc.dialects.types import type_of
from mlc.targets import KernelSource
from mlc.targets.cuda.source import SHARED_BYTES, CudaSchedule, KernelFile
from mlc.targets.cuda.tensor_cores import TensorCoreCode
from mlc.targets.cuda.tile_code import Axis
from mlc.targets.tensor_maps import is_column_major

_RESERVED_BYTES = 1024
"""The shared memory that the driver takes for each block."""


@dataclass(frozen=True)
class KeyLoopSchedule(CudaSchedule, ABC):
    """Each consumer has 64 rows of a tile."""

    stages: int
    """Slots in the ring that keys and values share."""
    blocks: int
    turns: bool = False

    @property
    def consumers(self) -> int:
        return self.tile["m"] // 64

    @abstractmethod
    def shared_bytes(self, kernel: Kernel) -> int: ...

    def common_rules(self, kernel: Kernel, resident: int = 1) -> dict[str, bool]:
        """`resident` blocks share a multiprocessor."""
        is_transposed = any(map(is_column_major, main_loop(kernel, graph.KeyLoop).operands))
        taken = resident * (self.shared_bytes(kernel) + _RESERVED_BYTES)
        return {
            "the operands must be contiguous along the head": not is_transposed,
            "the stages must fit in shared memory": taken <= SHARED_BYTES + _RESERVED_BYTES,
            "turns need more than one consumer": self.consumers > 1 or not self.turns,
        }


class KeyLoopCode(TensorCoreCode):
    def __init__(
        self, file: KernelFile, schedule: KeyLoopSchedule, columns: int, box_rows: Sequence[int]
    ) -> None:
        """Starts with the operands, whose boxes have `box_rows` rows."""
        super().__init__(file, columns)
        self.schedule, self.op = schedule, main_loop(file.kernel, graph.KeyLoop)
        self.maps = self.operands(self.op.operands, box_rows)
        self.scores = file.code(Axis("m", 2, 1, 8), Axis("k", schedule.tile["k"] // 8, 2, 8))
        """For the op's region, on a thread's two rows and its pairs of keys."""

    def render(
        self, loop: str, arguments: Sequence[str], constants: Mapping[str, Size], **settings: Any
    ) -> KernelSource:
        """Ends with the call of `loop`, which the header of that name defines."""
        lengths = (self.file.index(type_of(x).shape[-2]) for x in self.op.operands[:2])
        listed = ", ".join(["order", self.batch_count, *lengths, *arguments])
        return self.file.render(
            [*self.lines, f"{loop}<Schedule>({listed});"],
            self.maps,
            header=f"{loop}.cuh",
            constants=constants,
            shared_bytes=self.schedule.shared_bytes(self.file.kernel),
            **settings,
        )
