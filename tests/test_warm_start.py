"""A second compilation of the same graph comes from the cache, and any other does not."""

import os
import shutil
import subprocess
import sys
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import mlc
from mlc import autotuner, compilation, plugins
from mlc.errors import UnsupportedError
from mlc.importers.torch_hooks import aot, trace_cache
from mlc.runtime import caching
from mlc.runtime.host import Launches
from tests.scenarios import SCENARIOS
from tests.test_scenarios import test_scenario_agrees_with_eager as check_scenario

SOME_SCENARIOS = ["writes_through_views_reach_the_input", "batch_size_changes_while_training"]


@pytest.fixture(autouse=True)
def traces(monkeypatch, request):
    """Gets an item whenever AOTAutograd runs. The test shares kernels with others, and no graph."""
    calls, trace = [], aot.trace_aten
    monkeypatch.setenv("MLC_DEBUG", "0")
    monkeypatch.setattr(aot, "trace_aten", lambda *args: calls.append(1) or trace(*args))
    with torch.compiler.config.patch(cache_key_tag=request.node.nodeid):
        yield calls


@pytest.fixture
def no_launches(monkeypatch):
    monkeypatch.setattr(Launches, "__call__", lambda *arguments: None)


def fresh(function, **options):
    torch.compiler.reset()
    return mlc.compile(function, **options)


@pytest.mark.parametrize("name", SCENARIOS if "MLC_TEST_WARM" in os.environ else SOME_SCENARIOS)
def test_a_scenario_agrees_with_eager_when_cold_and_when_warm(name, device, traces):
    check_scenario(name, device, "cuda")
    cold = len(traces)
    torch.compiler.reset()
    check_scenario(name, device, "cuda")
    # Tracing adds guards of its own where written inputs overlap, and then nothing is stored.
    assert len(traces) == cold or "overlap" in name


def test_a_new_process_trains_without_tracing_or_passes(device, tmp_path):
    script = f"""
import sys, torch, mlc.backend
from mlc import pipeline
from torch._functorch import aot_autograd
if sys.argv[1] == "warm":
    pipeline.run_passes = aot_autograd.create_aot_state = None
def model(x, w):
    return (x * w + torch.tensor([1.0, 2.0, 3.0], device=x.device)).sin().sum(1)
run = mlc.compile(model, dynamic=True)
for rows in (4, 9):
    x, w = (torch.randn(n, 3, device={device!r}, requires_grad=True) for n in (rows, 1))
    results = [f(x, w) for f in (run, model)]
    torch.testing.assert_close(*[(y, torch.autograd.grad(y.sum(), (x, w))) for y in results])
"""
    for seed, state in enumerate(("cold", "warm")):
        environment = os.environ | {"MLC_DEBUG": "1", "PYTHONHASHSEED": str(seed)}
        command = [sys.executable, "-c", script, state]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        assert done.stderr.count("from the cache") == 2 * (state == "warm")


def test_guards_that_tracing_added_come_back(device, traces):
    def attend(q):
        return F.scaled_dot_product_attention(q, q, q)

    def run(sizes):
        compiled = fresh(attend, dynamic=True)
        for width in sizes:  # Only mlc's own tracing fixes the width of a head.
            q = randn(2, 3, 5, width, device=device)
            torch.testing.assert_close(compiled(q), attend(q))

    run([8])
    run([8])
    assert len(traces) == 1
    run([8, 4])
    assert len(traces) == 2


def test_a_float_that_tracing_fixes_is_fixed_again(device, traces):
    def model(x, slope):
        return F.leaky_relu(x, slope) * slope

    x, counts = randn(8, device=device), []
    for _ in range(2):
        run = fresh(model, dynamic=True)
        for slope in (0.5, 0.25, 0.75):
            torch.testing.assert_close(run(x, slope), model(x, slope))
        counts.append(len(traces))
    assert counts[0] == counts[1]


def test_a_stored_graph_notices_overlapping_inputs(device, traces):
    def bump(a, b):
        return a.add_(1) + b

    def check(run, split):
        ours, eager = (torch.arange(16.0, device=device) for _ in range(2))
        torch.testing.assert_close((run(*split(ours)), ours), (bump(*split(eager)), eager))

    def apart(x):
        return x[:8], x.clone()[4:12]

    def overlapping(x):
        return x[:8], x[4:12]

    check(fresh(bump), apart)
    check(run := fresh(bump), apart)
    assert len(traces) == 1
    check(run, overlapping)
    check(fresh(bump), overlapping)
    assert len(traces) == 2


def test_frozen_weights_are_those_of_the_new_model(device, traces):
    x = randn(4, 8, device=device)
    for _ in range(2):
        model = nn.BatchNorm1d(8).to(device).eval().requires_grad_(False)
        model.running_var.uniform_(1, 2)
        torch.testing.assert_close(fresh(model, freeze=True)(x), model(x))
    assert len(traces) == 1


# The key


@contextmanager
def setting(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


def attribute(owner, name, value):
    return setting(lambda: getattr(owner, name), lambda x: setattr(owner, name, x), value)


def bounded(highest):
    torch._dynamo.mark_dynamic(x := randn(4, 8), 0, min=2, max=highest)
    return x


def marked_static():
    torch._dynamo.mark_static_address(x := randn(4, 8), guard=False)
    return x


matmul = torch.backends.cuda.matmul
CHANGES = {
    "target": {"options": {"target": "triton"}},
    "autotune": {"options": {"autotune": True}},
    "freeze": {"options": {"freeze": True}},
    "strict": {"options": {"strict": True}},
    "precision": {"options": {"precision": "fp8"}},
    "pipeline": {"options": {"pipeline": "remove alternate"}},
    "constant": {"factor": 3.0},
    "type of a constant": {"factor": 2},
    "dtype": {"x": lambda: randn(4, 8).double()},
    "shape": {"x": lambda: randn(5, 8)},
    "strides": {"x": lambda: randn(8, 4).t()},
    "offset": {"x": lambda: randn(5, 8)[1:]},
    "gradient": {"x": lambda: randn(4, 8, requires_grad=True)},
    "weight": {"x": marked_static},
    "bounds": {"first": lambda: bounded(100), "x": lambda: bounded(2**40)},
    "grad mode": {"state": torch.no_grad},
    "autocast": {"state": lambda: torch.autocast("cpu")},
    "default dtype": {
        "state": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.float64),
        "x": lambda: randn(4, 8, dtype=torch.float32),
    },
    "deterministic": {
        "state": lambda: setting(lambda: False, torch.use_deterministic_algorithms, True)
    },
    "tf32": {"state": lambda: attribute(matmul, "allow_tf32", True)},
    "tf32 convolutions": {"state": lambda: attribute(torch.backends.cudnn, "allow_tf32", True)},
    "cudnn": {"state": lambda: attribute(torch.backends.cudnn, "enabled", False)},
    "fp16 sums": {"state": lambda: attribute(matmul, "allow_fp16_accumulation", True)},
    "attention": {"state": lambda: sdpa_kernel(SDPBackend.MATH)},
    "memory budget": {"state": lambda: torch._functorch.config.patch(activation_memory_budget=0.5)},
    "tag": {"state": lambda: torch.compiler.config.patch(cache_key_tag="other")},
    "torch": {"state": lambda: patch.object(torch.version, "git_version", "other")},
    "mlc": {"state": lambda: patch.object(compilation, "fingerprint", str)},
    "plugins": {"state": lambda: patch.object(plugins, "fingerprint", str)},
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_compiles_again(name, traces, no_launches):
    def run(x=lambda: randn(4, 8), factor=2.0, options=None, state=nullcontext, first=None):
        with state():
            fresh(lambda x: x * factor, **options or {})(x())

    change = CHANGES[name]
    for _ in range(2):
        run(**({"x": change["first"]} if "first" in change else {}))
    assert len(traces) == 1
    for _ in range(2):
        run(**change)
    assert len(traces) == 2


def test_the_key_names_the_gpu(monkeypatch):
    graph = torch.fx.Graph()
    with torch._subclasses.FakeTensorMode():
        graph.placeholder("x").meta["example_value"] = torch.empty(2, device="cuda:0")
    graph.output(None)
    module, found = torch.fx.GraphModule({}, graph), set()
    h100 = {"name": "H100", "major": 9, "minor": 0, "multi_processor_count": 132}
    for change in ({}, *({name: 1} for name in h100)):
        gpu = SimpleNamespace(**h100 | change)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _, gpu=gpu: gpu)
        found.add(repr(trace_cache._graphs(module)))
    assert len(found) == 5


def test_the_fingerprint_covers_every_kind_of_file_and_the_tools(tmp_path, monkeypatch):
    shutil.copytree(Path(mlc.__file__).parent, tmp_path / "mlc")
    monkeypatch.setattr(compilation, "__file__", str(tmp_path / "mlc/compilation.py"))
    fingerprint = compilation.fingerprint.__wrapped__
    found = {fingerprint(), compilation.fingerprint()}
    for pattern in ("resampling.py", "*.cuh", "*.j2"):
        with next(tmp_path.rglob(pattern)).open("a") as file:
            file.write("\n")
        found.add(fingerprint())
    monkeypatch.setattr(compilation, "distributions", lambda name: [SimpleNamespace(version="0")])
    assert len({*found, fingerprint()}) == 5


# What cannot be keyed


def test_a_custom_operator_is_traced_again(no_launches, traces):
    operator = torch.library.custom_op(
        "mlc_tests::warm", torch.clone, mutates_args=(), schema="(Tensor x) -> Tensor"
    )
    operator.register_fake(torch.empty_like)
    for _ in range(2):
        fresh(lambda x: operator(x) + 1)(randn(4))
    assert len(traces) == 2


def test_a_function_that_dynamo_does_not_look_into_is_traced_again():
    @torch.compiler.allow_in_graph
    def scale(x):
        return x * factors[-1]

    factors = []
    for factor in (2.0, 3.0):
        factors.append(factor)
        assert fresh(lambda x: scale(x))(torch.ones(4)).tolist() == [factor] * 4


def test_a_users_decomposition_is_traced_again(no_launches, traces, monkeypatch):
    fresh(lambda x: x + 1)(randn(4))
    monkeypatch.setitem(torch._decomp.decomposition_table, torch.ops.aten.mish.default, lambda x: x)
    fresh(lambda x: x + 1)(randn(4))
    assert len(traces) == 2


@pytest.mark.parametrize("has_policy", [False, True])
def test_a_checkpoint_is_stored_unless_the_user_gives_a_policy(has_policy, no_launches, traces):
    policy = {"context_fn": lambda: create_selective_checkpoint_contexts([])} if has_policy else {}
    for _ in range(2):
        run = fresh(lambda x: checkpoint(torch.sin, x, use_reentrant=False, **policy))
        run(randn(4, requires_grad=True))
    assert len(traces) == 1 + has_policy


def test_a_fallback_warns_every_time(caplog):
    x = randn(8)
    for count in (1, 2):
        torch.testing.assert_close(
            fresh(lambda x: torch.fft.fft(x).abs())(x), torch.fft.fft(x).abs()
        )
        assert caplog.text.count("PyTorch runs") == count


def test_a_dump_is_made_every_time(no_launches, tmp_path, monkeypatch):
    fresh(lambda x: x + 1)(randn(4))
    monkeypatch.setenv("MLC_DUMP_DIR", str(tmp_path))
    fresh(lambda x: x + 1)(randn(4))
    assert len([*tmp_path.glob("*/graph.mlir")]) == 1


def test_pytorchs_switch_turns_it_off(no_launches, traces):
    fresh(lambda x: x + 1)(randn(4))
    with torch.compiler.config.patch(force_disable_caches=True):
        fresh(lambda x: x + 1)(randn(4))
    assert len(traces) == 2


def test_a_damaged_graph_is_traced_again(no_launches, traces, tmp_path, monkeypatch):
    monkeypatch.setenv("MLC_CACHE_DIR", str(tmp_path))
    fresh(lambda x: x + 1)(randn(4))
    (folder,) = (tmp_path / "graphs").iterdir()
    (folder / folder.name).write_bytes(b"junk")
    for _ in range(2):
        fresh(lambda x: x + 1)(randn(4))
    assert len(traces) == 2 and caching.find("graphs", folder.name)


def test_strict_refuses_a_backward_graph_only_when_it_runs():
    result = fresh(lambda x: x.cumprod(0).lgamma(), strict=True)(randn(4, requires_grad=True))
    with pytest.raises(UnsupportedError, match="would fall back"):
        result.sum().backward()


def test_autograd_notices_a_write_to_a_view_of_a_saved_tensor_after_a_warm_start(device):
    for _ in range(2):
        x = randn(6, 4, device=device, requires_grad=True)
        result = fresh(lambda x: x.cumsum(0).softmax(1).view(-1))(x)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.mul_(2).sum().backward()


# The host path


@pytest.mark.parametrize("is_warm", [False, True])
def test_autograd_learns_of_a_write_by_a_graph_without_wrappers(is_warm, device, monkeypatch):
    made, unwrapped = [], aot.unwrapped
    for module in (aot, trace_cache):
        monkeypatch.setattr(module, "unwrapped", lambda *a: made.append(1) or unwrapped(*a))
    x, w = randn(4, device=device), randn(4, device=device, requires_grad=True)
    for _ in range(1 + is_warm):
        loss = (x * w).sum()
        fresh(lambda x: x.add_(1) * 2)(x)
    assert len(made) == 1 + is_warm
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_fallback_records_no_gradient_in_a_graph_that_has_none(device):
    x = randn(4, 4, device=device, requires_grad=True)
    for _ in range(2):
        assert not fresh(lambda x: x.detach().mode(1).values)(x).requires_grad


def test_equal_results_stay_separate_tensors_in_training(device):
    x = randn(4, 8, device=device, requires_grad=True)
    first, second = fresh(lambda x: (x.max(1).values, x.max(1).values))(x)
    assert first.data_ptr() != second.data_ptr()
    (first + 2 * second).sum().backward()
    assert x.grad.sum(1).tolist() == [3] * 4


def test_the_tuner_compiles_every_candidate_once_and_before_it_times_any(monkeypatch, tmp_path):
    events = []

    def compile(*_):
        events.append("compile")
        return b""

    def timer(run, calls):
        events.append("time")
        return lambda warm_up, timed: 1.0

    monkeypatch.setenv("MLC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("mlc.runtime.cuda_toolchain._compile", compile)
    monkeypatch.setattr(autotuner, "arch_of", lambda device: 90)
    monkeypatch.setattr(autotuner, "_timer", timer)
    counts, shapes = [], [(300, 200), (200, 96), (96, 64)]
    for _ in range(2):
        args = [randn(shape, dtype=torch.float16) for shape in shapes]
        program = mlc.lower(lambda a, b, c: (a @ b).sin() @ c, args, "fused")
        autotuner.tune(program.module, torch.device("cpu"))
        counts.append(len(events))
    assert events == sorted(events) and len(set(events)) == 2 and counts[0] == counts[1]
