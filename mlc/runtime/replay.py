"""Runs a list of launches on a GPU: plainly the first time, and from then on as a CUDA graph."""

import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from typing import Any, ClassVar

import torch

from mlc.runtime import driver
from mlc.runtime.addresses import moved
from mlc.runtime.launches import Buffer, Launch, arena_bytes
from mlc.runtime.toolchain import Binary

_MOST_VARIANTS = 4
_FEW_LAUNCHES = 8
"""Patching these takes no longer than finding a better replay."""


class Arena:
    """The temporaries of all programs on one stream. The stream orders their uses."""

    _all: ClassVar[MutableMapping[tuple[int, int], "Arena"]] = weakref.WeakValueDictionary()
    _creating = threading.Lock()

    def __init__(self, device: int) -> None:
        self.device = device
        self.lock = threading.Lock()
        """Held from the patching of addresses to the last launch."""
        self.size = self.address = 0
        self._memory: torch.Tensor | None = None

    @classmethod
    def of(cls, device: int, stream: int) -> "Arena":
        with cls._creating:
            return cls._all.setdefault((device, stream), Arena(device))

    def grow(self, size: int) -> None:
        self._memory, self.size = None, 0
        self._memory = torch.empty(
            size, dtype=torch.uint8, device=torch.device("cuda", self.device)
        )
        self.size, self.address = size, self._memory.data_ptr()


class Replays:
    """A few replays of one run, each left pointing at addresses that keep coming back.

    In a training or decoding loop, PyTorch's allocator tends to cycle through a few sets of
    addresses, and patching many launches at each step would keep the GPU waiting.
    """

    def __init__(self, make: Callable[[], "Replay"]) -> None:
        self._make = make
        self._replays = [make()]
        """The latest first. Threads may race on this, because any replay can run any addresses."""
        self._missed: deque[int] = deque(maxlen=2 * _MOST_VARIANTS)

    def run(self, addresses: list[int]) -> bool:
        replays = self._replays
        if replays[0].addresses != addresses:
            chosen = self._choose(addresses)
            self._replays = replays = [chosen, *(r for r in replays if r is not chosen)]
        return replays[0].run(addresses)

    def _choose(self, addresses: list[int]) -> "Replay":
        replays, stale = self._replays, dict[Replay, int]()
        for replay in replays:
            if replay.addresses == addresses:
                return replay
        for replay in replays:
            stale[replay] = replay.stale_launches(addresses)
            if stale[replay] <= _FEW_LAUNCHES:
                return replay
        if len(replays) < _MOST_VARIANTS:
            if (key := hash(tuple(addresses))) in self._missed:
                return self._make()
            self._missed.append(key)
        return min(stale, key=stale.__getitem__)


class Replay:
    """The launches of one run, for one tuple of sizes, on one stream."""

    _has_run = False

    def __init__(
        self,
        launches: Sequence[Launch[Buffer]],
        kernels: Mapping[str, tuple[Binary, Any]],
        arena: Arena,
        stream: int,
    ) -> None:
        self.arena, self.stream = arena, stream
        self._arena_bytes = arena_bytes(launches)
        self._on_device = driver.OnDevice(arena.device)
        self._launches = [
            driver.BoundLaunch(launch, *kernels[launch.kernel]) for launch in launches
        ]
        self._users: dict[int, list[driver.BoundLaunch]] = {}
        for launch in self._launches:
            for position in launch.uses:
                self._users.setdefault(position, []).append(launch)
        self._graph: driver.Graph | None = None
        self.addresses: list[int] = []
        self._arena_address = -1

    def __del__(self) -> None:
        # The next run then replaces the arena. The collector may call this while it is locked.
        if self._has_run and self.arena.size == self._arena_bytes:
            self.arena.size = -1

    def run(self, addresses: list[int]) -> bool:
        """Launches nothing, and returns false, if an address is not a multiple of 16."""
        arena = self.arena
        with arena.lock, self._on_device:
            if arena.size < self._arena_bytes:
                arena.grow(self._arena_bytes)
            is_current = addresses == self.addresses and arena.address == self._arena_address
            if not is_current and not self._patch(addresses):
                return False
            if self._graph is None and self._has_run and len(self._launches) > 1:
                self._graph = driver.Graph(self._launches)
            for step in self._launches if self._graph is None else (self._graph,):
                step.launch(self.stream)
            self._has_run = True
        return True

    def stale_launches(self, addresses: list[int]) -> int:
        """About how many would need patching."""
        return sum(len(self._users.get(n, ())) for n in moved(self.addresses, addresses))

    def _patch(self, addresses: list[int]) -> bool:
        before = self.addresses or [-1] * len(addresses)
        changes = [(position, addresses[position]) for position in moved(before, addresses)]
        if any(address % 16 for _, address in changes):
            return False
        if self.arena.address != self._arena_address:
            changes.append((driver.ARENA, self.arena.address))
        # If this is interrupted, the next call patches everything.
        self.addresses, self._arena_address = [], -1
        changed: dict[driver.BoundLaunch, None] = {}
        for position, address in changes:
            for launch in self._users.get(position, ()):
                launch.point(position, address)
                changed[launch] = None
        for launch in changed if self._graph else ():
            self._graph.update(launch)  # pyright: ignore[reportOptionalMemberAccess]
        self.addresses, self._arena_address = addresses, self.arena.address
        return True
