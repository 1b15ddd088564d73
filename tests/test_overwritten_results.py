"""A write to a result has eager's effect on gradients, or raises where eager does."""

import pytest
import torch
from torch import randn

import mlc

VIEWS = {
    "whole": lambda y: y,
    "reshaped": lambda y: y.view(2, 3, 4),
    "row": lambda y: y[1],
    "detached": lambda y: y.detach(),
    "piece": lambda y: y.split(2)[0],
    "bits": lambda y: y.detach().view(torch.int32),
}


def inputs(device, dtype=torch.float32):
    shapes = (6, 4), (4, 4)
    return [randn(shape, dtype=dtype, device=device, requires_grad=True) for shape in shapes]


def assert_noticed(written, loss):
    with torch.no_grad():
        written.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("view", VIEWS)
def test_a_write_to_a_view_of_a_saved_tensor_is_noticed(view, device):
    def model(x, w):
        y = x.cumsum(0) @ w
        return VIEWS[view](y), (y @ w).sum()

    assert_noticed(*mlc.compile(model)(*inputs(device)))


@pytest.mark.parametrize("view", ["whole", "reshaped", "bits"])
def test_a_lowered_programs_result_shares_no_memory_with_what_it_saves(view, device):
    def model(x, w):
        y = x.cumsum(0) @ w
        return VIEWS[view](y), (y @ w).sum()

    args = inputs(device)
    result, total = mlc.lower(model, args, backward=True).build()(*args)
    result.mul_(2)
    found, expected = (torch.autograd.grad(loss, args) for loss in (total, model(*args)[1]))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("kept", ["whole", "piece"])
@pytest.mark.parametrize("written", ["reshaped", "piece", "bits"])
def test_a_write_through_another_result_is_noticed(written, kept, device):
    def model(x, w):
        y = x @ w
        return VIEWS[written](y), VIEWS[kept](y)

    first, second = mlc.compile(model)(*inputs(device))
    assert_noticed(first, second.square().sum())


def test_a_write_through_another_result_without_gradients_is_noticed(device):
    def model(x):
        y = x + 1
        return y, y[0]

    whole, row = mlc.compile(model, strict=True)(randn(6, 4, device=device))
    assert_noticed(whole, (row * randn(4, device=device, requires_grad=True)).sum())


@pytest.mark.parametrize("view", ["whole", "row"])
def test_a_write_is_noticed_where_pytorch_runs_the_graph(view, device):
    def model(x, w):
        y = x.view(2, 3, 4) @ w
        return VIEWS[view](y), (y @ w).sum()

    result, total = mlc.compile(model)(*inputs(device, torch.complex64))
    assert_noticed(result, total.real)


@pytest.mark.parametrize("view", ["reshaped", "row"])
def test_a_view_that_backward_does_not_need_may_be_written(view, device):
    def model(x, w):
        return VIEWS[view](x.cumsum(0) @ w)

    args = inputs(device)
    found, expected = (
        torch.autograd.grad(run(*args).relu_().sum(), args) for run in (mlc.compile(model), model)
    )
    torch.testing.assert_close(found, expected)
