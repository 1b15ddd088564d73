"""The logic of launches, graphs and arenas, against a mock of the driver."""

import gc
import itertools
import sys
import threading
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest
import torch

from mlc.runtime import host
from mlc.runtime.launches import Launch, Temporary, TensorMap
from mlc.runtime.toolchain import Binary, LaunchShape
from tests.mock_driver import MockDriver


class Memory:
    def __init__(self, size, device, address):
        self.size, self.device, self.data_ptr = size, device, lambda: address


class Gpu(MockDriver):
    def __init__(self):
        super().__init__()
        self.local, self.arenas = threading.local(), weakref.WeakSet()
        self.free_bytes = 1 << 40

    def empty(self, size, dtype, device):
        if size > self.free_bytes:
            raise torch.OutOfMemoryError
        self.arenas.add(memory := Memory(size, device, next(self._handles) << 32))
        return memory

    def program(self):
        def load(device):
            binaries = {x: Binary(b"", x, LaunchShape(32, 0), x == "early") for x in names}
            return {name: (x, self.driver.load(x, device.index)) for name, x in binaries.items()}

        def describe(size, x, y):
            between = Temporary(0, size, torch.uint8)
            tiles = TensorMap(x, 0, (64, 2), (1, 64), (32, 2))
            first = Launch("early", 1, [x], [between], [tiles])
            return [first, *(Launch(name, 1, [between], [y], [size]) for name in names)]

        names = ("early", "late")
        kernels = SimpleNamespace(for_sizes=lambda _: SimpleNamespace(on=load))
        return host.Launches(kernels, describe)

    def call(self, program, tensors, size=256, device=0, stream=0):
        self.local.stream = stream
        program(torch.device("cuda", device), (size,), tensors)

    def check(self, program, tensors, size=256, device=0, stream=0):
        """Gives the address of the arena."""
        self.launched.clear()
        self.call(program, tensors, size, device, stream)
        (x, y), arena = map(torch.Tensor.data_ptr, tensors), self.launched[0][2][1]
        expected = [(x, arena, x), (arena, y, size), (arena, y, size)]
        assert self.launched == [(device, stream, addresses) for addresses in expected]
        if stream not in self.capturing:
            (memory,) = (m for m in self.arenas if m.data_ptr() == arena)
            assert memory.size >= size and memory.device.index == device
        return arena


@pytest.fixture
def gpu(monkeypatch):
    if torch.cuda.is_available():
        pytest.skip("the real driver is in use")
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", None, raising=False)
    driver, replay = host._gpu_modules()
    gpu = Gpu()
    gpu.driver = driver
    monkeypatch.setattr(driver, "cuda", gpu)
    monkeypatch.setattr(driver, "_add_edges", gpu.cuGraphAddDependencies)
    monkeypatch.setattr(driver, "current_stream", lambda _: gpu.local.stream)
    monkeypatch.setattr(replay, "torch", SimpleNamespace(**vars(torch) | {"empty": gpu.empty}))
    monkeypatch.setattr(replay.Arena, "_all", weakref.WeakValueDictionary())
    driver.load.cache_clear()
    yield gpu
    gc.collect()


def pair():
    return torch.empty(128), torch.empty(128)


def test_a_graph_is_a_line_whose_kernels_start_early_if_they_can(gpu):
    program, pairs = gpu.program(), [pair() for _ in range(4)]
    for tensors in pairs:
        gpu.check(program, tensors)
    assert gpu.edges == [(0, 1, 1, 1), (1, 2, 0, 0)] and len(gpu.executables) == 1


def test_parts_of_an_argument_move_with_it(gpu):
    def describe(size, x, y):
        tiles = TensorMap(x.part(256, 64), 4, (32, 2), (1, 32), (32, 2))
        return [Launch(name, 1, [x.part(16, 4)], [y], [tiles]) for name in ("early", "late")]

    program, pairs = host.Launches(gpu.program().kernels, describe), [pair() for _ in range(4)]
    for x, y in pairs:
        gpu.launched.clear()
        gpu.call(program, (x, y))
        addresses = x[4].data_ptr(), y.data_ptr(), x[68].data_ptr()
        assert gpu.launched == [(0, 0, addresses)] * 2


def test_each_device_and_stream_has_one_arena_for_a_hundred_graphs(gpu):
    programs, tensors = [gpu.program() for _ in range(100)], pair()
    for _, device, stream in itertools.product(range(3), (0, 1), (0, 7)):
        for number, program in enumerate(programs, 1):
            gpu.check(program, tensors, 256 * number, device, stream)
    assert [memory.size for memory in gpu.arenas] == [25600] * 4
    assert not gpu.contexts


def test_a_users_capture_gets_plain_launches_and_its_own_arena(gpu):
    program, tensors = gpu.program(), pair()
    shared = gpu.check(program, tensors, stream=7)
    gpu.capturing.add(7)
    assert shared not in {gpu.check(program, tensors, stream=7) for _ in range(3)}
    assert not gpu.graphs and len(gpu.arenas) == 1


def test_threads_on_one_stream_do_not_mix_their_addresses(gpu):
    program, pairs = gpu.program(), [pair() for _ in range(4)]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(4) as pool:
            list(pool.map(lambda x: [gpu.call(program, x) for _ in range(500)], pairs))
    finally:
        sys.setswitchinterval(interval)
    given = [addresses for *_, addresses in gpu.launched]
    runs = [(a[0], a[2], b[1], c[1]) for a, b, c in zip(given[::3], given[1::3], given[2::3])]
    for x, y in (map(torch.Tensor.data_ptr, tensors) for tensors in pairs):
        assert runs.count((x, x, y, y)) == 500


@pytest.mark.parametrize("earlier_calls", range(3))
def test_a_call_is_right_after_ctrl_c_at_any_line(gpu, earlier_calls):
    def interrupt(frame, event, _):
        # Python delivers no signal between the end of a `with` block and the release of a lock.
        is_safe = event != "line" or (frame, frame.f_lineno) in seen
        seen.add((frame, frame.f_lineno))
        if not is_safe and next(lines) == stop:
            raise KeyboardInterrupt
        is_traced = "mlc/runtime" in frame.f_code.co_filename
        return interrupt if is_traced and frame.f_code.co_name not in finalizers else None

    old, new, finalizers = pair(), pair(), ("__del__", "_destroy")
    for stop in itertools.count():
        program, lines, seen = gpu.program(), itertools.count(), set()
        for _ in range(earlier_calls):
            gpu.check(program, old)
        with suppress(KeyboardInterrupt):
            sys.settrace(interrupt)
            gpu.call(program, new)
        sys.settrace(None)
        for tensors in (old, new) if stop % 2 else (new, old):
            gpu.check(program, tensors)
        if next(lines) <= stop:
            break
    assert stop > 40


def test_running_out_of_memory_is_pytorchs_error_and_does_no_harm(gpu):
    program, tensors = gpu.program(), pair()
    for function in ("load", "instantiate"):
        gpu.full[function] = 2
        with pytest.raises(torch.OutOfMemoryError):
            gpu.call(program, tensors)
        gpu.full[function] = 1  # Emptying PyTorch's cache helps.
        gpu.check(program, tensors)
    gpu.free_bytes = 1024
    with pytest.raises(torch.OutOfMemoryError):
        gpu.call(program, tensors, 2048)
    gpu.check(program, tensors)
    gc.collect()
    assert len(gpu.graphs) == 1 and not gpu.contexts


def test_memory_is_flat_over_many_calls_and_shapes(gpu):
    program, pairs = gpu.program(), [pair() for _ in range(3)]

    def held_after(sizes):
        for number, size in enumerate(sizes):
            gpu.call(program, pairs[number % 3], size)
            gpu.launched.clear()
        gpu.edges.clear()
        gc.collect()
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        before = held_after(size // 2 for size in range(2, 202))
        assert held_after(size // 2 for size in range(202, 2002)) < before + 200_000
        assert held_after([1000] * 10_000) < before + 200_000
    finally:
        tracemalloc.stop()
    assert len(gpu.graphs) == len(gpu.executables) == 64 and len(gpu.arenas) == 1


def test_deleting_a_program_frees_its_graphs_and_its_part_of_the_arena(gpu):
    small, large, tensors = gpu.program(), gpu.program(), pair()
    for _ in range(2):
        gpu.check(small, tensors)
        gpu.check(large, tensors, 1 << 30)
    del large
    gpu.check(small, tensors)
    assert [memory.size for memory in gpu.arenas] == [256] and len(gpu.graphs) == 1
    del small
    assert not (gpu.arenas or gpu.graphs or gpu.executables)
