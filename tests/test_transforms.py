"""`torch.func` and forward derivatives, inside a compiled function and around one."""

import pytest
import torch
import torch.nn.functional as F
from torch import func, randn
from torch.autograd import forward_ad
from torch.nn.attention import SDPBackend, sdpa_kernel

import mlc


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
