"""`torch.compile(backend="mlc")`: how it is found, its options, fallbacks and environment."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch._dynamo.exc import BackendCompilerFailed

import mlc
from mlc import compilation
from mlc.dialects.levels import LEVELS
from mlc.errors import KernelError, OptionError, UnsupportedError
from mlc.options import MODES
from tests.support import check, check_compiled, half


@torch.library.custom_op("mlc_tests::scaled_pair", mutates_args=())
def scaled_pair(x: torch.Tensor, factor: float, label: str) -> tuple[torch.Tensor, torch.Tensor]:
    return x * factor, x + len(label)


scaled_pair.register_fake(lambda x, factor, label: (torch.empty_like(x), torch.empty_like(x)))


@torch.library.custom_op("mlc_tests::increment", mutates_args=["x"])
def increment(x: torch.Tensor) -> None:
    x += 1


def votes(x):
    values, positions = (x * 2).round().mode(1)
    return values.exp(), positions + 1


VOTING_LINE = rf"test_backend.py:{inspect.getsourcelines(votes)[1] + 1}: aten.mode"


@pytest.fixture
def dumps(tmp_path, monkeypatch):
    """Gives the folder of each graph that has been compiled."""
    monkeypatch.setenv("MLC_DUMP_DIR", str(tmp_path / "dumps"))
    return lambda: sorted((tmp_path / "dumps").iterdir())


def report_of(folder):
    return mlc.Program.load(folder / "host.mlir").report()


def test_a_fresh_process_needs_no_import():
    script = """
import sys, torch
assert "mlc" not in sys.modules
x = torch.randn(4, 8)
torch.testing.assert_close(torch.compile(lambda x: x.sin() + 1, backend="mlc")(x), x.sin() + 1)
"""
    environment = os.environ | {"MLC_DEBUG": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "1 kernels in 1 launches" in done.stderr
    assert done.stderr.count("emulated") == 1
    assert "Warning" not in done.stderr


# Options


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"targte": "cuda"}, "unknown option 'targte'; did you mean 'target'"),
        ({"target": "trition"}, "unknown target 'trition'; did you mean 'triton'"),
        ({"precision": "fp9"}, "did you mean 'fp8'"),
        ({"strict": "yes"}, "'strict' must be True or False"),
    ],
)
def test_a_wrong_option_names_the_nearest_valid_one(options, message):
    with pytest.raises(OptionError, match=message):
        mlc.compile(torch.sin, **options)
    with pytest.raises(OptionError, match=message):
        mlc.lower(torch.sin, (randn(3),), **options)
    with pytest.raises(BackendCompilerFailed, match=message):
        torch.compile(lambda x: x.sin(), backend="mlc", options=options)(randn(3))


def test_a_wrong_mode_names_the_nearest_valid_one():
    with pytest.raises(OptionError, match="did you mean 'max-autotune'"):
        mlc.compile(torch.sin, mode="max_autotune")


@pytest.mark.parametrize("mode", MODES)
def test_stock_modes_are_accepted(mode, dumps):
    check(torch.compile(lambda x: x.sin(), backend="mlc", mode=mode), torch.sin, (randn(3),))
    (folder,) = dumps()
    assert ("autotune" in (folder / "graph.mlir").read_text()) == mode.startswith("max-autotune")


@pytest.mark.parametrize("options", [{"freeze": True}, {"precision": "fp8"}])
def test_options_that_only_permit_something_keep_the_result(options):
    check_compiled(lambda x: x.sin(), (randn(3),), "cpu", "cuda", **options)


# Fallbacks


def test_strict_names_the_operator_and_the_users_line():
    with pytest.raises(BackendCompilerFailed, match=VOTING_LINE):
        mlc.compile(votes, strict=True)(randn(3, 9))
    with pytest.raises(UnsupportedError, match=VOTING_LINE):
        mlc.lower(votes, (randn(3, 9),), strict=True)


def test_a_fallback_runs_between_kernels_of_one_program(device, target, dumps):
    check_compiled(votes, (randn(9, 3).t(),), device, target, strict=False)
    (report,) = map(report_of, dumps())
    assert [name.split(".")[1] for name in report.fallbacks] == ["mode"]
    assert report.launches >= 2


def test_a_custom_operator_is_a_fallback(device, target, dumps):
    def run(x):
        a, b = scaled_pair(x.t() + 1, 0.5, 'it\'s "quoted"\n')
        return a * b

    check_compiled(run, (randn(5, 8),), device, target, strict=False)
    assert [report_of(folder).fallbacks for folder in dumps()] == [
        ("mlc_tests.scaled_pair.default",)
    ]


def test_random_fallbacks_keep_their_order(device, target):
    def draw(x):
        first, second = torch.poisson(x), torch.poisson(x)
        third = torch.multinomial(x, 8)
        return third + x, second * 2, first - x

    x, results = randn(4, 8, device=device).exp(), []
    for run in (draw, mlc.compile(draw, target=target)):
        torch.manual_seed(1)
        results.append([run(x), run(x)])
    torch.testing.assert_close(*results)


def increments(x):
    y = x * 2
    increment(y)
    return y + 1


def branches(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,))


def uses_complex_numbers(x):
    return torch.fft.fft(x).abs()


@pytest.mark.parametrize("model", [increments, branches, uses_complex_numbers])
def test_a_graph_that_cannot_be_described_runs_in_pytorch_and_says_so(model, caplog):
    x = randn(8)
    torch.testing.assert_close(mlc.compile(model)(x), model(x))
    assert "PyTorch runs" in caplog.text
    with pytest.raises(BackendCompilerFailed, match="UnsupportedError"):
        mlc.compile(model, strict=True)(x)


def test_strict_refuses_an_overlap_that_was_not_compiled_for(device):
    run = mlc.compile(lambda a, b: a.add_(1) + b, strict=True)
    line = randn(16, device=device)
    run(line[:8], line[8:])
    before = line.clone()
    with pytest.raises(UnsupportedError, match="overlaps"):
        run(line[:8], line[4:12])
    assert torch.equal(line, before)


def test_an_overlap_that_stays_the_same_stays_compiled(device, caplog):
    def bump(a, b):
        return a.add_(1) + b

    run = mlc.compile(bump)
    for _ in range(2):
        ours = randn(16, device=device)
        eager = ours.clone()
        results = run(ours[:8], ours[4:12]), bump(eager[:8], eager[4:12])
        torch.testing.assert_close((results[0], ours), (results[1], eager))
    assert "whole graph" not in caplog.text


# Inputs


def test_misaligned_inputs_are_read_and_written(device, target):
    def step(x, w, total):
        total += F.linear(x, w)
        return x.softmax(1)

    run = mlc.compile(step, target=target, strict=True)
    memory = randn(3, 1100, device=device, dtype=half) / 4
    for offset in (0, 1, 4, 0):
        ours, eager = memory.clone(), memory.clone()
        results = [
            call(*rows[:, offset : offset + 1024].unflatten(1, (32, 32)))
            for call, rows in ((run, ours), (step, eager))
        ]
        torch.testing.assert_close((results[0], ours), (results[1], eager), atol=2e-3, rtol=2e-3)


def test_an_index_past_the_end_raises(target):
    """On the CPU only, because a GPU's context does not survive this."""
    table = randn(12, 8)[:10]
    embed = mlc.compile(lambda ids: F.embedding(ids, table).mean(0), target=target)
    embed(torch.tensor([0, 9, 4]))
    with pytest.raises(KernelError, match="index out of range"):
        embed(torch.tensor([0, 10, 4]))


def test_a_changing_float_needs_no_fallback_and_no_new_graph(device, target, dumps):
    run = mlc.compile(lambda x, rate: x * rate + 1, target=target, strict=True)
    x = randn(5, 8, device=device)
    for rate in (0.5, 1.5, 2.25, -4.0):
        torch.testing.assert_close(run(x, rate), x * rate + 1)
    assert [report_of(folder).fallbacks for folder in dumps()] == [(), ()]


@pytest.mark.gpu
def test_a_cpu_scalar_does_not_wait_for_the_gpu(target):
    run = mlc.compile(lambda x, rate: x * rate.exp(), target=target, strict=True)
    x, rate = randn(5, 8, device="cuda"), torch.tensor(0.5)
    run(x, rate)
    torch.cuda.set_sync_debug_mode("error")
    try:
        result = run(x, rate + 1)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    torch.testing.assert_close(result, x * (rate + 1).exp())


# The environment


def test_the_dump_has_every_level_and_the_sources(target, dumps):
    mlc.compile(nn.LayerNorm(8).requires_grad_(False), target=target)(randn(4, 8))
    (folder,) = dumps()
    for level in LEVELS:
        program = mlc.Program.load(folder / f"{level}.mlir")
        assert program.level == level
        for name, source in program.emit().items():
            assert (folder / name).read_text() == source


def test_a_second_build_compiles_nothing(target, tmp_path, monkeypatch):
    monkeypatch.setenv("MLC_CACHE_DIR", str(tmp_path))
    program = mlc.lower(lambda x: x.softmax(1), (randn(4, 8),), target=target)
    cubins = program.build().cubins()
    assert any((tmp_path / "cubins").iterdir())
    monkeypatch.setattr(f"mlc.runtime.{target}_toolchain._compile", pytest.fail)
    assert program.build().cubins() == cubins


@pytest.mark.parametrize("level", range(5))
def test_each_debug_level_adds_to_the_output(level, monkeypatch, capsys):
    monkeypatch.setenv("MLC_DEBUG", str(level))
    mlc.lower(torch.sin, (randn(3),)).build()
    output = capsys.readouterr().err
    shown = [text in output for text in ("1 launches", "fuse: ", "__global__")]
    assert shown == [level >= 1, level >= 2, level >= 4]


def test_the_debug_level_must_be_a_number(monkeypatch):
    monkeypatch.setenv("MLC_DEBUG", "loud")
    with pytest.raises(OptionError, match="MLC_DEBUG must be a number"):
        mlc.lower(torch.sin, (randn(3),), "fused")


def test_a_write_through_unfold_spares_what_the_windows_miss(device):
    def double_windows(x):
        y = x + 1
        y.unfold(0, 2, 3).mul_(2)
        return y

    x = torch.arange(10.0, device=device)
    assert mlc.compile(double_windows)(x).tolist() == [2, 4, 3, 8, 10, 6, 14, 16, 9, 10]
    with pytest.raises(mlc.MlcError, match="unfold"):
        mlc.lower(double_windows, (x,))


def test_the_gradient_of_unfold_still_compiles(device):
    x = torch.arange(10.0, device=device, requires_grad=True)
    mlc.compile(lambda x: x.unfold(0, 3, 2).sum())(x).backward()
    assert x.grad.tolist() == [1, 1, 2, 1, 2, 1, 2, 1, 1, 0]


def test_the_autotuner_gets_real_tensors(monkeypatch):
    made, lower_to = [], compilation.lower_to

    def spy(module, until):
        made.append(type(torch.ones(1)))
        lower_to(module, until)

    monkeypatch.setattr(compilation, "lower_to", spy)
    mlc.compile(torch.sin)(torch.randn(4))
    assert set(made) == {torch.Tensor}


@pytest.mark.gpu
def test_autotune_shows_progress_and_remembers(target, capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("MLC_CACHE_DIR", str(tmp_path))
    args = [torch.randn(300, 200, dtype=torch.float16), torch.randn(200, 96, dtype=torch.float16)]
    for is_first in (True, False):
        torch.compiler.reset()
        check(mlc.compile(torch.matmul, target=target, autotune=True), torch.matmul, args, "cuda")
        assert ("tuning kernel 1 of 1" in capsys.readouterr().err) == is_first
