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


def test_attention_writes_fp8_and_a_nan_stays_in_its_sequence(device, target):
    def model(x, w, out):
        q, k, v = (x @ w).unflatten(-1, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        mixed = nn.functional.scaled_dot_product_attention(q, k, v)
        return mixed.transpose(1, 2).flatten(2) @ out

    shapes = {(4, 70, 256): 1, (256, 768): 0.03, (256, 256): 0.06}
    args = [size * torch.randn(shape, dtype=half, device=device) for shape, size in shapes.items()]
    args[0][3, 5, 9] = torch.nan
    program = mlc.lower(model, args, "fused", target=target, precision="fp8")
    (attention,) = (k for name, k in kernels_of(program.module).items() if "attention" in name)
    assert [buffer.type.dtype.name for buffer in attention.outputs] == ["f8"]
    result = program.build()(*args)
    assert relative_error(result[:3], model(*args)[:3]) < 0.07 and result[3].isnan().all()
