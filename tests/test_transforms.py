"""PyTorch's transforms and tracers, inside a compiled function and around one."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, randn
from torch._dynamo import compiled_autograd
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.testing._internal.two_tensor import TwoTensor

import mlc
from mlc.errors import ArgumentError, UnsupportedError


def attention(x):
    with sdpa_kernel(SDPBackend.MATH):  # The others have no forward derivatives.
        return F.scaled_dot_product_attention(x, x, x)


def tangent_of(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x.cos()))).tangent


gradient = func.grad(lambda x: attention(x).sin().sum())
TRANSFORMED = {
    "grad": lambda x: gradient(x),
    "grad of each": lambda x: func.vmap(gradient)(torch.stack([x, 2 * x])),
    "jvp": lambda x: func.jvp(attention, (x,), (x.cos(),))[1],
    "dual": lambda x: tangent_of(attention, x),
}


@pytest.mark.parametrize("name", TRANSFORMED)
def test_attention_is_transformed(name, device):
    model, x = TRANSFORMED[name], randn(1, 2, 5, 8, device=device)
    found = mlc.compile(model, fullgraph=True, strict=True)(x)
    torch.testing.assert_close(found, model(x), rtol=1e-4, atol=1e-4)


def test_a_compiled_function_keeps_the_tangent_of_its_input(device):
    def model(x):
        return x.sin() * 2

    run, x = mlc.compile(model), randn(4, 8, device=device)
    torch.testing.assert_close(run(x), model(x))
    torch.testing.assert_close(tangent_of(run, x), tangent_of(model, x))


def wave(x, w):
    return (x @ w).sin()


@pytest.mark.parametrize("interface", ["compile", "lower"])
def test_a_graph_of_the_gradients_is_refused(interface, device):
    """Only `x @ w` and `w` are saved, and neither leads autograd back to `x`."""
    x, w = randn(4, 4, device=device, requires_grad=True), randn(4, 4, device=device)
    lowered = mlc.lower(wave, (x, w), backward=True).build
    run = mlc.compile(wave) if interface == "compile" else lowered()
    with pytest.raises(UnsupportedError, match="create_graph"):
        torch.autograd.grad(run(x, w).sum(), x, create_graph=True)


def test_a_gradient_inside_the_compiled_function_has_a_gradient(device):
    def penalty(x, w):
        return func.grad(lambda x: wave(x, w).sum())(x).square().sum()

    x, w = (randn(4, 4, device=device, requires_grad=True) for _ in range(2))
    runs = mlc.compile(penalty, fullgraph=True, strict=True), penalty
    gradients = (torch.autograd.grad(run(x, w), (x, w)) for run in runs)
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_fake_tensors_reach_no_kernel():
    with FakeTensorMode():
        result = mlc.compile(wave)(randn(3, 4), randn(4, 5))
    assert isinstance(result, FakeTensor) and result.shape == (3, 5)


@pytest.fixture(scope="module", params=["built", "loaded"])
def sine(request, tmp_path_factory):
    if request.param == "built":
        return mlc.lower(torch.sin, (randn(4),)).build()
    folder = tmp_path_factory.mktemp("sine") / "export"
    mlc.export(torch.sin, (randn(4),), folder, check_mode=True)
    return mlc.load(folder)


@pytest.mark.parametrize(
    "transform",
    [
        lambda run, x: make_fx(lambda x: run(x))(x),
        lambda run, x: func.functionalize(run)(x),
        lambda run, x: tangent_of(run, x),
    ],
)
def test_a_program_refuses_to_be_transformed(sine, transform):
    with pytest.raises(UnsupportedError, match="cannot be traced"):
        transform(sine, randn(4))


def test_a_program_refuses_a_tensor_that_stands_for_others(sine):
    with pytest.raises(ArgumentError, match="not a TwoTensor"):
        sine(TwoTensor(randn(4), randn(4)))


def test_a_program_can_be_called_by_a_compiled_function(sine):
    x = randn(4)
    torch.testing.assert_close(mlc.compile(lambda x: sine(x * 2) + 1)(x), (x * 2).sin() + 1)


def test_compiled_autograd_takes_a_result_without_a_gradient(device):
    x = randn(4, device=device, requires_grad=True)
    _, result = mlc.compile(lambda x: (x > 0, x.sin()))(x)
    loss = result.square().sum()
    with compiled_autograd._enable(mlc.compile):
        loss.backward()
    torch.testing.assert_close(x.grad, (2 * x).sin())


def test_compiled_autograd_takes_a_number_that_eager_has_saved(device):
    def model(x):
        y = x * 2
        y[x > 0] = x[0, 0]
        return (y * 0.3).square().sum()

    x = randn(5, 3, device=device, dtype=torch.float64, requires_grad=True)
    [expected], loss = torch.autograd.grad(model(x), x), model(x)
    with compiled_autograd._enable(mlc.compile):
        loss.backward()
    torch.testing.assert_close(x.grad, expected)


def test_backward_takes_a_sparse_gradient(device):
    x, ids = randn(4, 3, device=device, requires_grad=True), torch.tensor([1, 1], device=device)
    F.embedding(ids, mlc.compile(torch.sin)(x), sparse=True).sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(x.sin()[ids].sum(), x)[0])


def test_backward_refuses_a_batch_of_gradients(device):
    x = randn(4, device=device)
    with pytest.raises(UnsupportedError, match="one gradient at a time"):
        torch.autograd.functional.jacobian(mlc.compile(torch.sin), x, vectorize=True)
