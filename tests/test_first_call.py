"""The short cuts that a first call takes, and the cases that must go the long way."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.autograd import forward_ad

import mlc
from mlc import backend
from mlc.importers.linear import LINEAR
from mlc.importers.torch_hooks import dynamo
from tests.support import check, check_compiled, half, on


@pytest.fixture
def operators(monkeypatch):
    """Those that reach the importer."""
    found, stock = [], backend.import_graph

    def import_graph(module, *args, **kwargs):
        found.extend(node.target for node in module.graph.nodes)
        return stock(module, *args, **kwargs)

    torch.compiler.reset()
    monkeypatch.setattr(backend, "import_graph", import_graph)
    monkeypatch.setattr(backend.compilation, "is_watched", lambda: True)  # No warm start.
    return found


def linear(x, w, b):
    y = F.linear(x, w, bias=b)
    return y, y[..., :2]


@pytest.mark.parametrize(
    ("x", "bias", "is_whole"),
    [
        (randn(2, 5, 16), randn(8), True),
        (randn(1, 1, 16), None, True),
        (randn(5, 16), randn(8), True),
        (randn(5, 2, 16).transpose(0, 1), randn(8), False),
        (randn(5, 16), randn(5, 8), False),
        (randn(16), randn(8), False),
        (randn(0, 16), randn(8), False),
    ],
)
def test_only_a_plain_linear_is_traced_whole(x, bias, is_whole, operators, device):
    args = x.to(half), randn(8, 16, dtype=half), None if bias is None else bias.to(half)
    check_compiled(linear, args, device, "cuda")
    assert (LINEAR in operators) == is_whole


def tangent(x, w):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(F.linear(forward_ad.make_dual(x, x * 2), w)).tangent


def narrow(x, w):
    with torch.autocast(x.device.type, torch.bfloat16):
        return F.linear(x, w)


def batched(x, w):
    return torch.vmap(lambda rows: F.linear(rows, w))(x)


def gradient(x, w):
    return torch.func.grad(lambda x: F.linear(x, w).sum())(x)


@pytest.mark.parametrize("model", [tangent, narrow, batched, gradient])
def test_a_linear_is_still_transformed_inside_an_inference_graph(model, operators, device):
    args = on(device, (randn(2, 5, 16), randn(8, 16)))
    with torch.no_grad():
        torch.testing.assert_close(mlc.compile(model, fullgraph=True)(*args), model(*args))
    assert LINEAR not in operators


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.native_channel_shuffle(x, 2),
        lambda x: torch.ops.aten.upsample_nearest1d(x[0], [9]),
        lambda x: torch.ops.aten._upsample_nearest_exact2d(x, [9, 4]),
        lambda x: F.interpolate(x[None], scale_factor=2),
    ],
)
def test_composite_operators_with_kernels_of_their_own_are_decomposed(model, device):
    check(mlc.compile(model, strict=True), model, (randn(2, 4, 3, 5),), device)


def test_a_context_surrounds_only_its_own_backends_compilations():
    events = []

    @contextmanager
    def context():
        events.append("start")
        try:
            yield
        finally:
            events.append("end")

    def ours(module, _):
        events.append("backend")
        return module.forward

    dynamo.around_compilations(ours, context)
    try:
        torch.compile(lambda x: x + 1, backend="eager")(randn(2))
        torch.compile(lambda x: x + 2, backend=ours)(randn(2))
    finally:
        torch.compiler.reset()
    assert events == ["start", "backend", "end"]
