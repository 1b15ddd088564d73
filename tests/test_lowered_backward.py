"""`mlc.lower(..., backward=True)`."""

import copy

import pytest
import torch
from torch import nn, randn
from torch.export import Dim

import mlc
from mlc.dialects.levels import LEVELS
from mlc.errors import UnsupportedError
from tests.support import assert_every_level_parses_back


class Net(nn.Module):
    """Has a frozen weight, buffers that it writes, and results of every kind."""

    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)
        self.first.bias.requires_grad_(False)

    def forward(self, x, scale):
        hidden = self.norm(self.first(x)).tanh()
        with torch.no_grad():
            shift = hidden.mean(0)
        out = self.last(hidden - shift) * scale * torch.tensor([1.0, 2, 3], device=x.device)
        return out.argmax(1), out, None, hidden[:, :2], shift


def observed(run, model, x):
    results = [result for result in run(x) if result is not None]
    loss = results[1].square().sum() + results[2].sin().sum()
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = torch.autograd.grad(loss, [x, *trained])
    return results, [result.requires_grad for result in results], gradients, [*model.buffers()]


def assert_trains_like(run, model, x):
    eager = copy.deepcopy(model)
    expected = observed(lambda x: eager(x, 0.5), eager, x)
    torch.testing.assert_close(observed(run, model, x), expected, rtol=1e-4, atol=1e-4)


def test_every_level_gives_eagers_gradients():
    model, x = Net(), randn(5, 6, requires_grad=True)
    program = mlc.lower(model, (x, 0.5), backward=True, strict=True)
    assert "mlc.func @forward(" in str(program) and "mlc.func @backward(" in str(program)
    assert_every_level_parses_back(program)
    for level in LEVELS:
        parsed = mlc.Program.parse(str(program.lower(level)), program.weights)
        assert_trains_like(parsed.evaluate, model, x)


def test_the_kernels_train_at_every_size(device, target):
    model, shapes = Net().to(device), ({0: Dim("batch")}, None)
    inputs = [randn(rows, 6, device=device, requires_grad=True) for rows in (5, 19)]
    options = {"dynamic_shapes": shapes, "target": target}
    built = mlc.lower(model, (inputs[0], 0.5), backward=True, **options).build()
    for x in inputs:
        assert_trains_like(lambda x: built(x, 0.5), model, x)


def test_a_function_and_the_weights_that_it_uses_get_gradients(tmp_path):
    layer, x = nn.Linear(4, 4), randn(3, 4, requires_grad=True)

    def loss(a, b):
        return (layer(a) * b).exp().sum()

    program, inputs = mlc.lower(loss, (x, x), backward=True), [x, *layer.parameters()]
    found = [torch.autograd.grad(run(x, x), inputs) for run in (program.evaluate, loss)]
    torch.testing.assert_close(*found)
    program.save(tmp_path / "loss.mlir")
    loaded = mlc.Program.load(tmp_path / "loss.mlir")
    torch.testing.assert_close(torch.autograd.grad(loaded.evaluate(x, x), x)[0], found[1][0])


def test_what_has_no_backward_function_is_an_error():
    with pytest.raises(UnsupportedError, match="no result depends on what requires a gradient"):
        mlc.lower(torch.sin, (randn(3),), backward=True)
    with pytest.raises(UnsupportedError, match="a write to an input"):
        mlc.lower(
            lambda x, w: x.mul_(w).sum(), (randn(3), randn(3).requires_grad_()), backward=True
        )
