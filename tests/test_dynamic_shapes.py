"""One program for every batch size and length."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.export import Dim

import mlc
from mlc.errors import ArgumentError
from tests.support import assert_every_level_parses_back, check, half, on

BATCH, LENGTH = Dim("batch"), Dim("length", max=512)
SHAPES = ({0: BATCH, 1: LENGTH},)


class Transformer(nn.Module):
    """Has a fused attention and one that is spelled out."""

    def __init__(self, width=64):
        super().__init__()
        self.embed, self.position = nn.Embedding(50, width), nn.Embedding(512, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.q, self.k, self.v, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, ids):
        x = self.embed(ids) + self.position(torch.arange(ids.size(1), device=ids.device))
        h = self.norm1(x)
        q, k, v = (p(h).unflatten(-1, (2, 32)).transpose(1, 2) for p in (self.q, self.k, self.v))
        q = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        scores = (q @ k.mT / 8).masked_fill(ids[:, None, None] == 0, -1e4)
        x = x + self.out((scores.softmax(-1) @ v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


def tokens(batch, length):
    return (torch.randint(50, (batch, length)),)


def assert_gives_nothing(run, sizes, device):
    """Eager is no reference here: on a GPU, its attention returns None for an empty batch."""
    with torch.no_grad():
        result = run(*on(device, tokens(*sizes)))
    assert (result.shape, result.dtype) == ((*sizes, 64), half)


def test_torch_compile_compiles_once(device, target, tmp_path, monkeypatch):
    monkeypatch.setenv("MLC_DUMP_DIR", str(tmp_path))
    model = Transformer().to(device, half)
    run = mlc.compile(model, dynamic=True, fullgraph=True, strict=True, target=target)
    for sizes in ((3, 20), (2, 131), (5, 7)):
        check(run, model, tokens(*sizes), device)
    (folder,) = tmp_path.iterdir()
    static = mlc.lower(model, on(device, tokens(3, 20)), target=target).report()
    assert mlc.Program.load(folder / "host.mlir").report().launches == static.launches
    check(run, model, tokens(1, 9), device)  # Dynamo traces sizes 0 and 1 anew.
    assert_gives_nothing(run, (0, 9), device)


def test_a_lowered_program_takes_every_size(device, target):
    model, example = Transformer().to(device, half), on(device, tokens(3, 20))
    program = mlc.lower(model, example, dynamic_shapes=SHAPES, strict=True, target=target)
    assert_every_level_parses_back(program)
    built, static = program.build(), mlc.lower(model, example, target=target).report()
    assert (built.report.launches, built.report.vendor_calls) == (static.launches, ())
    assert all(cubin.startswith(b"\x7fELF") for cubin in built.cubins().values())
    for run in (built, program.evaluate):
        for sizes in ((3, 20), (2, 131), (1, 9), (4, 1), (1, 1)):
            check(run, model, tokens(*sizes), device)
        for sizes in ((0, 9), (3, 0)):
            assert_gives_nothing(run, sizes, device)
    with pytest.raises(ArgumentError, match="makes s1 513, but it must be from 0 to 512"):
        built(*on(device, tokens(1, 513)))


def test_sizes_that_share_a_symbol_must_agree():
    shapes = {"a": {0: BATCH}, "b": {0: 2 * BATCH}}
    program = mlc.lower(lambda a, b: a + b[::2], (randn(3), randn(6)), dynamic_shapes=shapes)
    check(program.evaluate, lambda a, b: a + b[::2], (randn(5), randn(10)))
    with pytest.raises(ArgumentError, match=r"argument 1 must be f32\[2\*s0\], here \[10\]"):
        program.evaluate(randn(5), randn(9))


@pytest.mark.parametrize(
    ("model", "smallest"),
    [(lambda x: x[1] * 2, 2), (lambda x: x[-1] * 2, 1), (lambda x: x.amax(0), 1)],
)
def test_a_size_that_would_read_outside_the_input_is_refused(model, smallest):
    built = mlc.lower(model, (randn(5, 4),), dynamic_shapes=({0: BATCH},)).build()
    check(built, model, (randn(smallest, 4),))
    with pytest.raises(ArgumentError, match=f"at least {smallest}"):
        built(randn(smallest - 1, 4))


@pytest.mark.parametrize(("example", "alike", "other"), [(7, 11, 9), (6, 12, 11)])
def test_a_branch_on_a_size_is_checked_at_each_call(example, alike, other):
    def model(x):
        return x + 1 if x.size(0) % 3 == 0 else x - 1

    program = mlc.lower(model, (randn(example),), dynamic_shapes=({0: Dim.AUTO},), strict=True)
    reparsed = mlc.Program.parse(str(program))
    for run in (reparsed.evaluate, reparsed.build()):
        check(run, model, (randn(alike),))
        with pytest.raises(RuntimeError, match="the program was traced for"):
            run(randn(other))


def test_empty_rows_reduce_to_the_identity(device, target):
    def model(x):
        return x.sum(1), x - x.mean(1, True), x.roll(1, 0), F.pad(x, (1, 1)), x.t().flatten() + 1

    example = (randn(3, 20, device=device),)
    shapes = ({0: Dim.AUTO, 1: Dim.AUTO},)
    built = mlc.lower(model, example, dynamic_shapes=shapes, target=target).build()
    for sizes in ((3, 0), (4, 1), (7, 3000)):
        check(built, model, (randn(sizes),), device)


def test_a_group_norm_trains_at_any_batch_with_no_fallback(device):
    def model(x):
        return torch.nn.functional.group_norm(x, 2).sin()

    run = mlc.compile(model, dynamic=True, strict=True)
    for batch in (3, 5):
        x = torch.randn(batch, 4, 7, device=device, requires_grad=True)
        torch.testing.assert_close(*(torch.autograd.grad(f(x).sum(), x) for f in (run, model)))


def from_the_end(x, y):
    n, written = y.size(0), x.clone()
    written[-n:] += y
    written[-n] = 7
    return x[-n:] * 2, x[-n:-1] * 2, x[-n::2] * 2, x[-n] * 2, x[n - 4] * 2, written


def test_a_dynamic_position_may_count_from_the_end(device, target):
    run = mlc.compile(from_the_end, dynamic=True, strict=True, target=target)
    for rows, count in ((9, 3), (11, 2), (8, 6), (5, 5)):
        check(run, from_the_end, (randn(rows, 8), randn(count, 8)), device)


@pytest.mark.parametrize(
    ("cut", "smallest"),
    [
        (lambda x, n: x[-n:], 1),
        (lambda x, n: x[:-n], 1),
        (lambda x, n: x[: 1 - n], 2),
        (lambda x, n: x.narrow(0, -n, 1), 1),
        (lambda x, n: x.tensor_split([-n])[0], 1),
        (lambda x, n: x[-n], 1),
    ],
)
def test_a_size_that_would_change_the_sign_of_a_position_is_right_or_refused(cut, smallest):
    def model(x, y):
        return cut(x, y.size(0)) * 2

    x, shapes = randn(9, 9), (None, {0: Dim.AUTO})
    program = mlc.lower(model, (x, randn(5)), dynamic_shapes=shapes, strict=True)
    for count in range(smallest):
        with pytest.raises(ArgumentError, match="but it must be"):
            program.evaluate(x, randn(count))
    for count in range(smallest, 7):
        check(program.evaluate, model, (x, randn(count)))


@pytest.mark.parametrize(
    "model",
    [
        lambda x: torch.squeeze_copy(x, 2),
        lambda x: x * x[0, 0, :2].size(0),
        lambda x: F.interpolate(x, (x.size(2), 3), mode="bicubic", align_corners=True),
        lambda x: F.grid_sample(x, x.new_ones(1, 2, 2, 2) * 1.3, "bilinear", "reflection", True),
    ],
    ids=["squeeze", "clamped slice", "aligned resize", "aligned reflection"],
)
def test_a_size_of_one_that_an_operator_treats_apart_is_refused(model):
    program = mlc.lower(model, (randn(1, 1, 5, 4),), dynamic_shapes=({2: Dim.AUTO},))
    check(program.evaluate, model, (randn(1, 1, 3, 4),))
    with pytest.raises(ArgumentError, match="at least 2"):
        program.evaluate(randn(1, 1, 1, 4))


def test_a_size_may_be_a_rounded_ratio(device, target):
    def model(x):
        n = x.size(2)
        resized = [F.interpolate(x[..., 3:], scale_factor=k, mode="bilinear") for k in (0.5, 1.5)]
        return *resized, x[:, :, : math.ceil(n / 3)] * math.floor(n / 4) + abs(n - 10)

    run = mlc.compile(model, dynamic=True, strict=True, target=target)
    for sizes in ((9, 14), (12, 9), (23, 8)):
        check(run, model, (randn(2, 3, *sizes),), device)
