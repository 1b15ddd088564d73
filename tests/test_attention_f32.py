"""fp32 attention is one kernel, at fp32's accuracy."""

import math

import pytest
import torch
import torch.nn.functional as F

import mlc
from mlc import pipeline
from tests.support import check, on, spilled_bytes

attend = F.scaled_dot_product_attention


def heads(queries, keys, width, value_width=None, shared=2):
    """As a projection leaves them, with the heads inside the sequence."""
    shapes = ((queries, 2, width), (keys, shared, width), (keys, shared, value_width or width))
    return [torch.randn(1, *shape).transpose(1, 2) for shape in shapes]


def spelled_out(q, k, v, bias):
    scores = torch.tanh(q @ k.mT / 50) * 5 + bias
    return (scores.softmax(-1) @ v).transpose(1, 2).flatten(2).relu()


def masked_rows():
    visible = torch.rand(70, 90) > 0.5
    visible[3], visible[5, :64] = False, False
    return attend, [*heads(70, 90, 32), visible]


def scaled(q=1.0, v=1.0):
    args = heads(70, 130, 64)
    return attend, [args[0] * q, args[1] / q, args[2] * v]


def not_finite():
    q, k, v = heads(20, 100, 16)
    q[0, 0, 1, 2], v[0, 0, 70, 3], v[0, 0, 4, 5], v[0, 0, 9, 6] = (
        math.nan,
        math.inf,
        -math.inf,
        math.nan,
    )
    # A query either cannot see this key, or gives NaN.
    k[0, 1, 80, 0] = math.inf
    return lambda q, k, v: (q @ k.mT).softmax(-1) @ v, [q, k, v]


CASES = {
    "wide": lambda: (attend, heads(130, 140, 128)),
    "ragged": lambda: (attend, heads(3, 67, 72)),
    "unequal_widths": lambda: (attend, heads(65, 5, 10, 101)),
    "causal_grouped": lambda: (
        lambda q, k, v: attend(q, k, v, is_causal=True, enable_gqa=True),
        heads(150, 135, 64, shared=1),
    ),
    "spelled_out": lambda: (spelled_out, [*heads(66, 70, 64), torch.randn(1, 1, 1, 70)]),
    "masked_rows": masked_rows,
    "sharp": lambda: (lambda q, k, v: attend(q, k, v, scale=3.0), heads(70, 200, 64)),
    "tiny_values": lambda: scaled(v=1e-20),
    "tiny_queries": lambda: scaled(q=1e-20),
    "not_finite": not_finite,
}


@pytest.mark.parametrize("name", CASES)
def test_it_agrees_with_eager(name, device, target):
    model, args = CASES[name]()
    program = mlc.lower(model, on(device, args), target=target, strict=True)
    if name in ("wide", "causal_grouped"):  # These then take the schedules for long sequences.
        pipeline.configure(program.module, multiprocessors=1)
    built = program.build()
    assert built.report.vendor_calls == ()
    assert str(program.lower("fused")).count("fused.attention") == 1
    check(built, model, args, device)


@pytest.mark.parametrize("width", [64, 128])
@pytest.mark.parametrize("length", [128, 4096])
def test_it_does_not_spill(length, width, target, tmp_path):
    args = [torch.empty(2, 12, length, width) for _ in range(3)]
    (cubin,) = mlc.lower(attend, args, target=target).build().cubins().values()
    assert spilled_bytes(cubin, tmp_path) == 0
