"""The autotuner's choices, with made-up times, and the vendor calls that it may choose."""

import math

import pytest
import torch
import torch.nn.functional as F

import mlc
from mlc import autotuner, pipeline
from mlc.autotuner import VENDOR
from mlc.dialects.kernel import kernels_of
from mlc.targets import target_of
from mlc.transforms.vendor_kernels import vendor_can_run
from tests.support import check, half, on

attend = F.scaled_dot_product_attention


@pytest.fixture(autouse=True)
def _no_earlier_results(tmp_path, monkeypatch):
    entry = autotuner.caching.entry

    def apart(kind, name, make):
        return entry(kind, f"{tmp_path.name}-{name}" if kind == "tuning" else name, make)

    monkeypatch.setattr(autotuner.caching, "entry", apart)


def halves(*shapes):
    return [torch.randn(shape, dtype=half) / 4 for shape in shapes]


def tune(program, microseconds):
    """`microseconds(candidate, is_sustained)` takes a schedule's rank, or "vendor"."""
    spent = []

    def timers(kernel, candidates, device):
        def timer(name):
            def time(warm_up, timed):
                each = microseconds(name, warm_up > 1)
                spent.append((warm_up + timed) * each * (warm_up > 1))
                return each

            return time

        return [timer("vendor" if c == VENDOR else rank) for rank, c in enumerate(candidates)]

    autotuner.tune(program.module, torch.device("cpu"), timers)
    return spent


def chosen(bursts, sustained=None, others=1000):
    program = mlc.lower(torch.matmul, halves((300, 200), (200, 96)), "fused")
    (kernel,) = kernels_of(program.module).values()
    schedules = target_of(program.module).schedules(kernel)
    spent = tune(program, lambda name, long: (sustained if long else bursts).get(name, others))
    choice = "vendor" if program.report().vendor_calls else schedules.index(kernel.schedule)
    return choice, spent


@pytest.mark.parametrize(
    ("bursts", "expected"),
    [
        ({0: 20, 4: 19.9}, 0),
        ({0: 20, 4: 19}, 4),
        ({0: 20, "vendor": 12}, 0),
        ({0: 20, "vendor": 9}, "vendor"),
        ({0: 20, "vendor": math.inf}, 0),
    ],
    ids=str,
)
def test_a_short_kernel_is_chosen_in_bursts_and_by_a_margin(bursts, expected):
    assert chosen(bursts)[0] == expected


def test_a_long_kernel_is_chosen_under_load_within_a_second():
    choice, spent = chosen(
        {0: 104, 1: 100, 2: 101, 3: 102, 4: 103}, {0: 115, 1: 118, 2: 108, 3: 112, 4: 1}
    )
    assert choice == 2
    assert 0.5e6 < sum(spent) < 1.2e6


def test_the_cost_model_chooses_if_every_candidate_runs_out_of_memory():
    assert chosen({}, others=math.inf)[0] == 0


def test_the_choice_is_remembered():
    assert chosen({"vendor": 5})[0] == "vendor"
    assert chosen({0: 5}) == ("vendor", [])


def test_the_trials_go_where_the_time_goes():
    def model(x, w, small):
        return (x @ w).relu() @ w[:, :256], small @ small

    program = mlc.lower(model, halves((8192, 4096), (4096, 4096), (64, 64)), "fused")
    counts, sustained = [], set()

    def timers(kernel, candidates, device):
        counts.append(len(candidates))
        return [lambda warm_up, _: (warm_up > 1 and sustained.add(kernel)) or 100] * counts[-1]

    autotuner.tune(program.module, torch.device("cpu"), timers)
    assert counts == [autotuner.CANDIDATES + 1, 3] and len(sustained) == 1


def twice(x, w, b):
    return F.linear(F.linear(x, w, b).relu(), w, b).relu()


def into_a_cache(x, w, cache):
    cache[torch.arange(20, device=x.device) * 2] = x @ w
    return cache.sum()


def convolution(x, w, b):
    x, w = (t.permute(0, 3, 1, 2) for t in (x, w))
    return F.conv2d(x, w, b, (2, 1), (1, 0), (1, 2)).relu().contiguous()


def masked(q, k, v, bias):
    return attend(q, k, v, bias).transpose(1, 2).flatten(2) * 2


CASES = {
    "bias": (F.linear, [(70, 40), (24, 40), (24,)], 1, 0),
    "repeated": (twice, [(70, 40), (40, 40), (40,)], 2, 2),
    "batched": (lambda a, b: (a @ b.mT).mT.contiguous(), [(3, 20, 16), (3, 24, 16)], 1, 1),
    "gated": (lambda x, a, b: (x @ a.T).relu() * (x @ b.T), [(70, 40), (64, 40), (64, 40)], 2, 1),
    "in_place": (into_a_cache, [(20, 16), (16, 24), (40, 24)], 1, 2),
    "convolution": (convolution, [(2, 9, 8, 32), (24, 3, 2, 32), (24,)], 1, 1),
    "causal": (
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2),
        [(2, 4, 20, 16), (2, 2, 20, 16), (2, 2, 20, 16)],
        1,
        0,
    ),
    "masked": (masked, [(2, 2, 20, 16), (2, 2, 24, 16), (2, 2, 24, 16), (2, 1, 20, 24)], 1, 1),
}


@pytest.mark.parametrize("dtype", [half, torch.float32], ids=str)
@pytest.mark.parametrize("name", CASES)
def test_the_vendor_and_the_rest_agree_with_eager(name, dtype, device):
    model, shapes, vendor_calls, launches = CASES[name]
    args = [x.to(dtype) for x in halves(*shapes)]
    program = mlc.lower(model, on(device, args), "fused", strict=True)
    anchored = [k for k in kernels_of(program.module).values() if vendor_can_run(k)]
    for kernel in anchored:
        pipeline.lower_to(autotuner._trial(kernel, VENDOR, 2), "host")
    tune(program, lambda candidate, _: 1 if candidate == "vendor" else 20)
    report = program.report()
    assert (len(report.vendor_calls), report.launches) == (vendor_calls, launches)
    assert mlc.Program.parse(str(program)).emit() == program.emit()
    check(program.build(), model, args, device)


def test_the_vendor_takes_symbolic_sizes_and_boolean_masks(device):
    def model(x, w, visible):
        y = (x @ w).relu()
        return attend(y, x, x, visible) + 1

    def example(length):
        return [*halves((2, 2, length, 16), (16, 16)), torch.rand(length, length) > 0.2]

    length = torch.export.Dim("length", min=4)
    shapes = [{2: length}, None, {0: length, 1: length}]
    program = mlc.lower(model, on(device, example(20)), "fused", dynamic_shapes=shapes)
    tune(program, lambda candidate, _: 1 if candidate == "vendor" else 20)
    assert len(program.report().vendor_calls) == 2
    check(program.build(), model, example(33), device)


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.addmm(x[0, 0], x[0], x[1], alpha=3),
        lambda x: (x @ x.mT).tanh().softmax(-1) @ x,
    ],
    ids=["unrounded_sums", "score_modifier"],
)
def test_the_vendor_is_no_candidate_for_what_it_cannot_compute(model):
    (kernel,) = kernels_of(mlc.lower(model, halves((2, 32, 32)), "fused").module).values()
    assert not vendor_can_run(kernel)


@pytest.mark.gpu
def test_a_long_kernel_and_the_vendor_are_timed(capsys, target):
    args = halves((4096, 4096), (4096, 4096), (4096,))
    check(mlc.compile(twice, target=target, autotune=True), twice, args, "cuda")
    printed = capsys.readouterr().err
    assert "us sustained" in printed and "{vendor = true}" in printed
