"""What mlc's types cannot describe runs in PyTorch, and the rest of its graph in kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mlc
from tests.test_backend import increment


def spectrum(x):
    return torch.fft.irfft(torch.fft.rfft(x.tanh()) * 2j).exp().sum(0)


def selects(x):
    hidden = x.sin() * 2
    return (hidden[hidden > 0].sum() * x).cos()


def counts(x):
    return (x.exp() + (x > 0).sum().item()).sqrt()


def branches(x):
    return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x.exp(),)) * x


def writes_in_a_custom_operator(x):
    y = x.detach() * 2
    increment(y)
    return y.t().softmax(1).t() * x


def has_an_unknown_type(x):
    return (x.detach() * 2).to(torch.float8_e5m2).float().exp() * x


@pytest.mark.parametrize(
    "model", [spectrum, selects, counts, branches, writes_in_a_custom_operator, has_an_unknown_type]
)
def test_the_rest_is_compiled_for_any_size(model, device, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("MLC_DUMP_DIR", str(tmp_path))
    run = mlc.compile(model, fullgraph=True, dynamic=True)
    for rows in (5, 9):
        x = randn(rows, 8, device=device, requires_grad=True)
        found = [(y := f(x), torch.autograd.grad(y.sum(), x)) for f in (run, model)]
        torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)
    assert "PyTorch runs" in caplog.text and "whole graph" not in caplog.text
    assert len(list(tmp_path.glob("*/host.mlir"))) >= 3


def test_writes_and_views_survive_the_cuts(device):
    def model(x, state):
        old = state.t()[1:] * 2
        state.add_(torch.fft.fft(x.exp()).real)
        return old + state.t()[1:], state[0]

    x, ours = randn(4, 4, device=device), randn(4, 4, device=device)
    eager = ours.clone()
    found = mlc.compile(model, fullgraph=True)(x, ours)
    torch.testing.assert_close((found, ours), (model(x, eager), eager))
    assert found[1].data_ptr() == ours.data_ptr()


def test_sparse_tensors_and_gradients_still_work(device):
    def model(matrix, table, ids):
        return torch.sparse.mm(matrix, F.embedding(ids, table, sparse=True).tanh()).exp().sum()

    matrix, ids = randn(3, 4).relu().to_sparse().to(device), torch.tensor([1, 0, 1, 5]).to(device)
    table = randn(6, 2, device=device, requires_grad=True)
    losses = [run(matrix, table, ids) for run in (mlc.compile(model), model)]
    gradients = [torch.autograd.grad(loss, table)[0] for loss in losses]
    assert all(gradient.is_sparse for gradient in gradients)
    torch.testing.assert_close(*((a, b.to_dense()) for a, b in zip(losses, gradients)))


def test_a_grouped_matmul_is_a_vendor_call(device):
    def model(x, experts, ends):
        return torch._grouped_mm(x.relu(), experts, ends).float().tanh()

    x, experts = (
        randn(s).to(device, torch.bfloat16).requires_grad_() for s in ((16, 8), (2, 8, 8))
    )
    ends = torch.tensor([8, 16], dtype=torch.int32, device=device)
    results = [run(x, experts, ends) for run in (mlc.compile(model, strict=True), model)]
    found = [(y, torch.autograd.grad(y.sum(), [x, experts])) for y in results]
    torch.testing.assert_close(*found, rtol=2e-2, atol=2e-2)
