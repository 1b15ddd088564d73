"""A write to a result has eager's effect on gradients, or raises where eager does."""

import pytest
import torch
from torch import randn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing._internal.two_tensor import TwoTensor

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


def doubled(tensor):
    return TwoTensor(tensor.detach(), tensor.detach().clone()).requires_grad_()


def backward_of(*results):
    torch.autograd.backward(results, [torch.ones_like(x) for x in results], retain_graph=True)


@pytest.mark.parametrize("view", ["whole", "reshaped", "row"])
@pytest.mark.parametrize("written", ["subclass", "plain", "input"])
def test_a_write_is_noticed_in_a_graph_with_tensor_subclasses(written, view, device):
    def model(x, w, a, b):
        y, z = x @ w, a @ b
        return VIEWS[view](y), VIEWS[view](z), (y @ w).sum(), (z @ b).sum()

    args = [*map(doubled, inputs(device)), *inputs(device)]
    results = mlc.compile(model, strict=True)(*args)
    backward_of(*results)
    with torch.no_grad():
        {"subclass": results[0], "plain": results[1], "input": args[1]}[written].mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        backward_of(*results)


def test_a_subclass_that_backward_does_not_need_may_be_written(device):
    def model(x, w):
        return x.cumsum(0) @ w

    args, found = [*map(doubled, inputs(device))], []
    for run in (mlc.compile(model, strict=True), model):
        found.append([x.a for x in torch.autograd.grad(run(*args).relu_().sum(), args)])
    torch.testing.assert_close(*found)


def test_backward_frees_a_subclass_that_it_needed(device):
    x, w = map(doubled, inputs(device))
    loss = mlc.compile(lambda x, w: (x @ w).sum(), strict=True)(x := x * 2, w)
    memory = StorageWeakRef(x.a.untyped_storage())
    del x
    assert not memory.expired()
    loss.backward()
    assert memory.expired()


def test_a_weight_may_be_written_through_a_view_without_gradients(device):
    def halve(w):
        with torch.no_grad():
            w.view(2, 8).mul_(0.5)
        return w.sin()

    w = randn(4, 4, device=device, requires_grad=True)
    expected = w.detach() * 0.5
    result = mlc.compile(halve)(w)
    torch.testing.assert_close(torch.autograd.grad(result.sum(), w)[0], expected.cos())
