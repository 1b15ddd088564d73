"""Tensors whose memory lacks their values: lazily negated ones, and zeros without memory."""

import pytest
import torch
from torch import randn

import mlc

LAZY = {
    "negated": lambda x: x._neg_view(),
    "zero": lambda x: torch._efficientzerotensor(x.shape, device=x.device),
}
pytestmark = pytest.mark.parametrize("kind", LAZY)


def model(x, y):
    return x.sin() * y + 1


def compiled(interface, *args):
    if interface == "compile":
        return mlc.compile(model)
    return mlc.lower(model, args, backward=args[0].requires_grad).build()


@pytest.mark.parametrize("interface", ["compile", "lower"])
def test_an_input(kind, interface, device):
    x, y = randn(2, 4, 4, device=device).clone().unbind()
    run = compiled(interface, x, y)
    for given in (y, LAZY[kind](y)):
        torch.testing.assert_close(run(x, given), model(x, given))


@pytest.mark.parametrize("interface", ["compile", "lower"])
def test_a_gradient(kind, interface, device):
    """The gradient of `sgn` is such a zero."""
    x, y = randn(4, 4, device=device, requires_grad=True), randn(4, 4, device=device)
    runs = compiled(interface, x, y), model
    found, expected = (torch.autograd.grad(run(x, y), x, LAZY[kind](y))[0] + 1 for run in runs)
    torch.testing.assert_close(found, expected)


@torch.library.custom_op("mlc_tests::lazy", mutates_args=())
def lazy(x: torch.Tensor, kind: str) -> torch.Tensor:
    return LAZY[kind](x.clone())


lazy.register_fake(lambda x, kind: torch.empty_like(x))


def test_the_result_of_a_custom_operator(kind, device):
    def shifted(x):
        return lazy(x, kind) + x.sin()

    x = randn(4, 4, device=device)
    torch.testing.assert_close(mlc.compile(shifted)(x), shifted(x))
