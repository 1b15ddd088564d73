"""Compiled programs among threads, streams, captures and processes."""

import gc
import multiprocessing
import os
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import mlc
from tests.support import check

gpu = pytest.mark.gpu


def model(x):
    """Several kernels, with temporaries between them."""
    return x.log_softmax(1).log_softmax(0)


def inputs(count, device, rows=64):
    return [torch.randn(rows, 256, device=device) for _ in range(count)]


def built(device, rows=64, dynamic=False, target="cuda"):
    shapes = [{0: torch.export.Dim("rows", min=2, max=2048)}] if dynamic else None
    args = inputs(1, device, rows)
    return mlc.lower(model, args, dynamic_shapes=shapes, strict=True, target=target).build()


def allocated():
    gc.collect()
    return torch.cuda.memory_allocated()


def test_threads_share_a_program(device):
    def work(x):
        for _ in range(200 if x.is_cuda else 3):
            assert_close(run(x), model(x))

    run = built(device)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, inputs(4, device)))


@gpu
def test_threads_with_their_own_streams_may_synchronise_the_device():
    def work(x):
        with torch.cuda.stream(torch.cuda.Stream()):
            for rows in range(2, 40):
                results = [run(x[:rows]) for _ in range(3)]  # The second call builds a graph.
                torch.cuda.synchronize()
                assert_close(results, [model(x[:rows])] * 3)

    run, tensors = built("cuda", dynamic=True), inputs(4, "cuda")
    torch.cuda.synchronize()
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, tensors))


@gpu
def test_a_side_stream_orders_the_kernels():
    run, (x, late) = mlc.compile(model), inputs(2, "cuda")
    run(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            torch.cuda._sleep(10_000_000)
            x.add_(late)
            assert_close(run(x), model(x))


@gpu
def test_a_users_graph_survives_other_calls_and_deleted_programs():
    run, doomed, (x, *others) = built("cuda"), built("cuda"), inputs(4, "cuda")
    for _ in range(3):
        run(x), doomed(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = run(run(x))
        del doomed
        gc.collect()
    del run
    for other in others:
        assert_close(mlc.compile(model)(other), model(other))
        x.copy_(other)
        graph.replay()
        assert_close(result, model(model(other)))


@gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    run = mlc.compile(model)
    for x in inputs(3, "cuda:1") + inputs(3, "cuda:0"):
        assert_close(run(x), model(x))
        assert torch.cuda.current_device() == 0


@gpu
def test_calls_go_on_after_memory_runs_out():
    small, large = built("cuda"), built("cuda", 1 << 18)
    (x,), (big,) = inputs(1, "cuda"), inputs(1, "cuda", 1 << 18)
    for _ in range(3):
        small(x)
    torch.cuda.empty_cache()
    room = torch.cuda.memory_reserved() + 1.5 * big.nbytes
    torch.cuda.set_per_process_memory_fraction(room / torch.cuda.mem_get_info()[1])
    try:
        with pytest.raises(torch.OutOfMemoryError):
            [large(big) for _ in range(8)]
        assert_close(small(x), model(x))
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    check(large, model, [big], "cuda")


@gpu
def test_memory_is_flat_over_100000_calls_and_1000_shapes():
    def used():
        torch.cuda.synchronize()
        with open("/proc/self/statm") as file:
            resident = int(file.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")
        return torch.tensor([allocated(), resident])

    run, (x,) = built("cuda", dynamic=True), inputs(1, "cuda", 1200)
    for rows in range(1200, 1, -1):
        if rows == 1001:
            before = used()
        run(x[:rows]), run(x[:rows])
    for _ in range(100_000):
        result = run(x)
    assert_close(result, model(x))
    assert (used() - before < 32 << 20).all(), used() - before


@gpu
def test_a_hundred_graphs_share_an_arena_and_free_it():
    (x,) = inputs(1, "cuda", 4096)
    program = mlc.lower(model, [x], until="host")
    before = allocated()
    runs = [program.build() for _ in range(100)]
    runs[0](x)
    with_one = allocated()
    for run in runs * 2:
        assert_close(run(x), model(x))
    assert allocated() <= with_one
    del runs, run
    assert allocated() <= before


@pytest.mark.parametrize("freeze", [False, True])
def test_deleting_a_model_frees_its_weights_and_what_was_folded_from_them(device, freeze):
    class Scales(torch.nn.Linear):
        def forward(self, x):
            return x * self.weight.softmax(1)

    def large_tensors():
        gc.collect()
        tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
        return sum(x.numel() == 37 * 41 for x in tensors)

    layer, x = Scales(37, 41, device=device), torch.randn(37, device=device)
    run, weight, before = (
        mlc.compile(layer, freeze=freeze),
        weakref.ref(layer.weight),
        large_tensors(),
    )
    with torch.no_grad():
        assert_close(run(x), layer(x))
    assert large_tensors() == before + freeze
    del layer, run
    assert large_tensors() == before and weight() is None


def _agrees(run, device):
    (x,) = inputs(1, device)
    assert_close((run or mlc.compile(model))(x), model(x))


def _exit_code(method, function, *args):
    child = multiprocessing.get_context(method).Process(target=function, args=args, daemon=True)
    child.start()
    child.join(120)
    child.kill()
    return child.exitcode


def test_a_spawned_process_compiles_for_itself():
    _agrees(None, "cpu")
    assert _exit_code("spawn", _agrees, None, "cpu") == 0


def test_a_fork_while_another_thread_compiles():
    def compile_slowly():
        with run._executable.kernels._lock:
            compiling.set()
            forked.wait()

    run, compiling, forked = built("cpu"), threading.Event(), threading.Event()
    threading.Thread(target=compile_slowly).start()
    compiling.wait()
    try:
        assert _exit_code("fork", _agrees, run, "cpu") == 0
    finally:
        forked.set()


@pytest.mark.parametrize("kind", ["cuda", "triton", "export"])
def test_a_fork_while_another_thread_emulates(kind, tmp_path):
    def work():
        while not forked.is_set():
            run(x)

    (x,), forked = inputs(1, "cpu"), threading.Event()
    if kind == "export":
        run = mlc.load(mlc.export(model, [x], tmp_path, check_mode=True))
    else:
        run = built("cpu", target=kind)
    run(x)
    (thread := threading.Thread(target=work)).start()
    try:
        for _ in range(3):
            time.sleep(0.05)
            assert _exit_code("fork", _agrees, run, "cpu") == 0
    finally:
        forked.set()
        thread.join()


def test_a_fork_after_emulating_on_several_threads(target):
    run = built("cpu", target=target)
    torch.set_num_threads(2)
    try:
        _agrees(run, "cpu")
        assert _exit_code("fork", _agrees, run, "cpu") == 0
        _agrees(run, "cpu")
    finally:
        torch.set_num_threads(1)


@gpu
def test_a_forked_child_may_drop_its_parents_programs():
    runs = [built("cuda")]
    for _ in range(3):
        _agrees(runs[0], "cuda")
    gc.collect()
    assert _exit_code("fork", lambda: (runs.clear(), gc.collect())) == 0
    _agrees(runs[0], "cuda")
