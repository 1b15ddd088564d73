"""Every schedule that the autotuner may pick gives the right result."""

import pytest
import torch
import torch.nn.functional as F

import mlc
from mlc import pipeline
from mlc.dialects.kernel import kernels_of
from mlc.targets import target_of
from tests.programs import PROGRAMS
from tests.support import check, half, on


def long_ragged_linear():
    shapes = ((530, 328), (328, 200), (200,), (530, 200))
    return lambda x, w, b, r: (x @ w + b).relu() + r, [torch.randn(s, dtype=half) for s in shapes]


def causal_attention():
    def run(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)

    return run, [torch.randn(1, 3, 410, 40, dtype=half) for _ in range(3)]


CASES = {
    "linear": long_ragged_linear,
    "gated": PROGRAMS["gated_pair"],
    "causal": causal_attention,
    "heads_of_72": PROGRAMS["attention_with_heads_of_72"],
    "softmax": lambda: (lambda x: x.softmax(1), [torch.randn(11, 1000)]),
}


def distinct_kinds(schedules):
    """The first and the last of those that differ only in the tile's width and what follows."""
    kinds = {}
    for schedule in schedules:
        kind = [schedule.get(key) for key in ("consumers", "pingpong", "cluster", "turns", "warps")]
        kinds.setdefault((schedule["tile"]["m"], *kind), []).append(schedule)
    return [group[i] for group in kinds.values() for i in {0, len(group) - 1}]


@pytest.mark.parametrize("name", CASES)
def test_schedules_agree_with_eager(name, device, target):
    model, args = CASES[name]()
    program = mlc.lower(model, on(device, args), "fused", target=target)
    # With so few multiprocessors, each persistent block takes several tiles.
    pipeline.configure(program.module, multiprocessors=2)
    (kernel,) = kernels_of(program.module).values()
    schedules = distinct_kinds(target_of(program.module).schedules(kernel))
    assert len(schedules) > 1
    for kernel.schedule in schedules:
        check(program.build(), model, args, device)
