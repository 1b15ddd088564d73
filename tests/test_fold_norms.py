"""Norms that are folded into matmuls keep the accuracy contract, also on hard inputs."""

import pytest
import torch
from torch import nn

import mlc
from benchmarks.workloads import StdNorm
from mlc.dialects.kernel import kernels_of
from tests.support import assert_every_level_parses_back, bfloat, check, half, on

WIDTH = 160


class CastNorm(nn.Module):
    """An RMS norm that rounds before its gain, as Llama's does."""

    def __init__(self, width):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        return self.weight * (wide * torch.rsqrt(wide.pow(2).mean(-1, True) + 1e-6)).to(x.dtype)


NORMS = {
    "layer": nn.LayerNorm,
    "plain": lambda width: nn.LayerNorm(width, 1e-12, elementwise_affine=False),
    "rms": lambda width: nn.RMSNorm(width, 1e-5),
    "spelled_out": StdNorm,
    "cast": CastNorm,
}


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.first, self.norm = nn.Linear(48, WIDTH), NORMS[norm](WIDTH)
        self.gate, self.up = nn.Linear(WIDTH, 72), nn.Linear(WIDTH, 72, bias=False)
        for parameter in self.norm.parameters():
            parameter.data.add_(0.3 * torch.randn(WIDTH))

    def forward(self, a, residual):
        x = residual + self.first(a)
        normed = self.norm(x)
        return x, self.gate(normed), self.up(normed)


def example(norm, dtype=half):
    args = torch.randn(3, 50, 48, dtype=dtype), torch.randn(3, 50, WIDTH, dtype=dtype)
    return Block(norm).to(dtype), args


def folded(model, args, device, target="cuda", **options):
    program = mlc.lower(model.to(device), on(device, args), target=target, freeze=True, **options)
    return program.apply("simplify,fold-norms{fewest=0}").lower("fused")


def is_folded(program):
    return any(kernel.reduces_runs for kernel in kernels_of(program.module).values())


@pytest.mark.parametrize(("norm", "dtype"), [*((name, half) for name in NORMS), ("layer", bfloat)])
def test_each_kind_of_norm_folds(norm, dtype, device, target):
    model, args = example(norm, dtype)
    program = folded(model, args, device, target)
    assert is_folded(program)
    check(program.build(), model, args, device)


def test_every_level_evaluates_and_parses_back(target):
    model, args = example("layer")
    program = folded(model, args, "cpu", target)
    check(program.evaluate, model, args)
    check(program.lower("tiled").evaluate, model, args)
    assert mlc.Program.parse(str(program)).emit() == program.emit()
    assert_every_level_parses_back(
        mlc.lower(model, args, freeze=True).apply("simplify,fold-norms{fewest=0}")
    )


def large_mean(model, a, residual):
    residual.add_(1000)


def tiny_weights_and_outlying_gains(model, a, residual):
    model.up.weight.data.mul_(0.01)
    model.norm.weight.data.mul_(1e-3)[7] = 1.0
    model.norm.bias.data.zero_()
    residual[..., 7] = 0
    model.first.weight.data[7] = 0


def special_values(model, a, residual):
    residual[0, 3, 5], residual[1, 4, 100] = torch.inf, torch.nan


def constant_rows(model, a, residual):
    model.first.bias.data.fill_(0.25)
    model.norm.eps = 1e-12
    a[1], residual[1] = 0, 3


@pytest.mark.parametrize(
    "spoil", [large_mean, tiny_weights_and_outlying_gains, special_values, constant_rows]
)
def test_hard_inputs_keep_the_contract(spoil, device):
    model, args = example("layer")
    spoil(model, *args)
    program = folded(model, args, device)
    assert is_folded(program)
    check(program.build(), model, args, device)


def test_a_norm_stays_if_its_result_is_needed_or_weights_may_change():
    class Kept(Block):
        def forward(self, a, residual):
            normed = self.norm(residual + self.first(a))
            return normed, self.up(normed)

    model, args = example("layer")
    assert not is_folded(folded(Kept("layer").half(), args, "cpu"))
    assert not is_folded(
        mlc.lower(model, args).apply("simplify,fold-norms{fewest=0}").lower("fused")
    )


def test_frozen_projections_that_are_cut_into_heads_become_one_matmul(device, target):
    class Heads(nn.Module):
        def __init__(self):
            super().__init__()
            self.q, self.k, self.v = nn.Linear(48, 64), nn.Linear(48, 32), nn.Linear(48, 32)

        def forward(self, x):
            q, k, v = (p(x).unflatten(-1, (-1, 16)).transpose(1, 2) for p in self.children())
            return nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    model, args = Heads().to(device, half), (torch.randn(2, 20, 48, dtype=half),)
    program = mlc.lower(model, on(device, args), target=target, freeze=True)
    assert program.report().launches == 2
    check(program.build(), model, args, device)
