"""`precision="fp8"`."""

import pytest
import torch
from torch import nn

import mlc
from benchmarks.accuracy import relative_error
from mlc.dialects.kernel import kernels_of
from tests.support import half


def feed_forward(device):
    layers = nn.LayerNorm(256), nn.Linear(256, 528), nn.GELU(), nn.Linear(528, 256)
    return nn.Sequential(*layers).to(device, half)


@pytest.mark.parametrize("scale", [1e-2, 1e2])
def test_the_error_is_that_of_three_bits_at_any_scale(scale, device, target):
    model, x = feed_forward(device), torch.randn(2, 130, 256, dtype=half, device=device)
    with torch.no_grad():
        model[0].weight.mul_(scale)
        model[1].bias.mul_(scale)
        model[3].bias.zero_()
        program = mlc.lower(model, (x,), target=target, precision="fp8")
        for run in (program.evaluate, program.lower("host").evaluate, program.build()):
            assert relative_error(run(x), model(x)) < 0.07
        assert relative_error(program.build()(x), model(x)) > 0.01
    assert all(program.build().cubins().values())


def test_activations_are_quantised_where_they_are_made():
    x = torch.randn(300, 256, dtype=half)
    program = mlc.lower(feed_forward("cpu"), (x,), "fused", precision="fp8")
    buffers = [arg.type for k in kernels_of(program.module).values() for arg in k.outputs]
    large = [buffer.dtype.name for buffer in buffers if buffer.numel >= x.numel()]
    assert sorted(large) == ["f16", "f8", "f8", "f8", "f8"]  # The result, two weights, two inputs.


def test_a_row_of_zeros_and_a_nan_stay_in_their_rows(device):
    x, w = (torch.randn(256, 256, dtype=half, device=device) for _ in range(2))
    x[0], x[1, 7] = 0, torch.nan
    result = mlc.compile(torch.matmul, precision="fp8")(x, w)
    assert result[0].eq(0).all() and result[1].isnan().all() and result[2:].isfinite().all()
