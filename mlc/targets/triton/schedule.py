"""The schedule that every Triton kernel has."""

from dataclasses import dataclass

from mlc.dialects import graph
from mlc.dialects.kernel import Kernel, Matmul
from mlc.targets.integers import next_power_of_two
from mlc.targets.schedules import TileSchedule


@dataclass(frozen=True)
class TritonSchedule(TileSchedule):
    warps: int
    stages: int = 1
    blocks: int = 0
    """Persistent blocks, which take a matmul's tiles in turn. With 0, each tile has its own."""

    def rules(self, kernel: Kernel) -> dict[str, bool]:
        is_matmul = isinstance(kernel.anchor, Matmul)
        is_key_loop = isinstance(kernel.anchor, graph.KeyLoop)
        has_dot = is_matmul or is_key_loop
        sizes = [self.warps, *(size for name, size in self.tile.items() if name != "n")]
        if not is_key_loop:  # That cuts its columns into powers of two itself.
            sizes.append(self.tile["n"])
        are_powers = all(size == next_power_of_two(size) for size in sizes)
        return {
            "warps and tile sizes must be powers of two": are_powers,
            "a block has at most 32 warps": self.warps <= 32,
            "a tile holds at most 2**20 elements": self.tile["m"] * self.tile["n"] <= 2**20,
            "tile sizes must be at least 16": not has_dot or min(self.tile.values()) >= 16,
            "only a matmul takes blocks": is_matmul or not self.blocks,
        }
