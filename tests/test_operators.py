"""Hard inputs for the operators that are built from scatters, reductions and comparisons."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import mlc
from mlc.compilation import Report
from mlc.dialects import host, kernel
from mlc.dialects.types import type_of
from tests.support import bfloat, check, check_compiled, half, on

aten = torch.ops.aten


def awkward(*shape, dtype=torch.float32):
    """Many ties, and every kind of special value."""
    values = torch.tensor(
        [0.0, -0.0, 1, 1, -2, -2, 3, 0.5, math.inf, -math.inf, math.nan, -math.nan]
    )
    x = values[torch.randint(12, shape)]
    x[::2].nan_to_num_(4, math.inf, -math.inf)
    return x.to(dtype)


def without_negative_nans(x):
    """PyTorch's GPU sort puts those first. Its CPU sort, like mlc, puts every NaN last."""
    return x.masked_fill(x.isnan(), math.nan)


def positions(size, *shape):
    return torch.randint(size, shape)


def sums(x, rows, values, at):
    return (
        x.index_add(0, rows, values, alpha=2),
        x.index_put((rows - 5,), values, accumulate=True),
        x.scatter_add(0, at, values),
        x.scatter_add(0, rows[:1, None].expand(37, 8), torch.ones_like(values)),
        x.scatter_reduce(0, at, values, "mean", include_self=False),
    )


def extremes(x, values, at):
    names = ("amax", "amin")
    return [
        x.scatter_reduce(0, at, values, n, include_self=own) for n in names for own in (True, False)
    ]


def scans(x):
    return x.cumsum(1), x.cumsum(0), (x / 9 + 1).cumprod(1), x.logcumsumexp(1)


def with_positions(x):
    return x.max(1), x.min(0), x.argmax(), x.argmin(1, True), x.cummax(1), x.cummin(0)


def orders(x):
    return (
        x.sort(stable=True),
        x.sort(dim=0, descending=True, stable=True),
        x.topk(3).values,
        x.topk(1, largest=False).values,
        x.kthvalue(4).values,
        x.median(1).values,
    )


def pools(x):
    return (
        F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True),
        F.max_pool2d(torch.full_like(x, -math.inf), 2, 1, 1, 2, return_indices=True),
        F.adaptive_max_pool2d(x, (3, 4), return_indices=True),
    )


def shifts(a, b):
    return a << b, a >> b, a << 3, a >> 100


def cached(cache, new, at):
    """Reads of the old and of the new contents, around writes through views."""
    before = cache[0].sum(0)
    cache[0].index_copy_(0, at, new)
    first = cache[0].sum(0)
    cache[1, 2:4] = new * first
    cache[1, 3:5] += cache[1, 2:4] * 2
    cache.transpose(0, 1)[at, 0] = new + 1
    return before, first, cache[1].amax(0)


def swapped(x, at):
    old = x * 1
    x[at] = x[at.flip(0)]
    return old + x


def masked_rows(x, chosen, row):
    x[chosen] = row
    x[:, chosen[0]] = row[None, None, :1]
    return x.index_put((chosen,), row[None], accumulate=True)


CASES = {
    "sums": lambda: (
        sums,
        torch.randn(5, 8),
        positions(5, 37),
        torch.randn(37, 8),
        positions(5, 37, 8),
    ),
    "sums of halves": lambda: (
        sums,
        torch.randn(5, 8).to(bfloat),
        positions(5, 37),
        torch.randn(37, 8).to(bfloat),
        positions(5, 37, 8),
    ),
    "sums of bytes": lambda: (
        sums,
        positions(9, 5, 8).char(),
        positions(5, 37),
        positions(5, 37, 8).char(),
        positions(5, 37, 8),
    ),
    "scattered extremes": lambda: (extremes, awkward(9, 7), awkward(6, 7), positions(9, 6, 7)),
    "scattered extremes of doubles": lambda: (
        extremes,
        awkward(9, 7).double(),
        awkward(6, 7).double(),
        positions(9, 6, 7),
    ),
    "scans": lambda: (scans, torch.randn(3, 37)),
    "long scans": lambda: (lambda x: x.cumsum(0), positions(99, 3001) - 40),
    "positions": lambda: (with_positions, awkward(6, 19, dtype=half)),
    "orders": lambda: (orders, without_negative_nans(awkward(6, 19))),
    "orders of integers": lambda: (orders, positions(5, 6, 19) << 61),
    "long sort": lambda: (lambda x: x.sort(stable=True), awkward(2, 5000)),
    "pools": lambda: (pools, awkward(2, 2, 7, 6)),
    "shifts": lambda: (shifts, positions(256, 99).char(), positions(14, 99).char() - 3),
    "unsigned shifts": lambda: (shifts, positions(256, 99).byte(), positions(14, 99).byte()),
    "cache": lambda: (cached, torch.randn(2, 9, 8), torch.randn(2, 8), torch.tensor([7, 1])),
    "masked rows": lambda: (masked_rows, torch.randn(3, 7, 8), awkward(3, 7) > 0, torch.randn(8)),
    "swap": lambda: (swapped, torch.randn(300), torch.randperm(300)[:200]),
}


@pytest.mark.parametrize("name", CASES)
def test_like_eager(name, device, target):
    function, *args = CASES[name]()
    check_compiled(function, args, device, target)


def test_nans_of_either_sign_sort_last(target):
    check_compiled(orders, [awkward(6, 19)], "cpu", target)


def stored_elements(program):
    """How many elements each store of the program writes, at most."""
    stores = [op for op in program.module.walk() if isinstance(op, kernel.Store)]
    sizes = [math.prod(kernel.kernel_of(op).extents.values()) for op in stores]
    return [min(size, type_of(op.buffer).numel) for op, size in zip(stores, sizes)]


def test_a_cache_is_never_copied():
    args = torch.zeros(2, 99, 8), torch.zeros(2, 8), torch.tensor([7, 1])
    assert max(stored_elements(mlc.lower(cached, args, until="fused"))) <= 16


def test_scatters_into_zeros_fill_them_once():
    def spread(values, at):
        return values.new_zeros(999).index_add(0, at, values).index_add(0, at + 1, values)

    program = mlc.lower(spread, (torch.ones(5), torch.arange(5)), until="host")
    assert sorted(stored_elements(program)) == [5, 5, 999]
    assert sum(isinstance(op, host.AllocOp) for op in program.module.walk()) == 1


def test_cross_entropy_stores_no_probabilities():
    def loss(scores, target):
        return F.cross_entropy(scores.float().flatten(0, 1), target)

    args = torch.randn(2, 8, 500).to(bfloat), positions(500, 16)
    program = mlc.lower(loss, args, until="fused")
    assert max(stored_elements(program)) <= 16
    check(program.evaluate, loss, args)


@pytest.mark.parametrize("is_deterministic", [False, True])
@pytest.mark.parametrize("bad", [-1, 8])
def test_an_index_out_of_range_raises(bad, is_deterministic, target):
    at = torch.tensor([[0, 1], [bad, 2]])
    torch.use_deterministic_algorithms(is_deterministic)
    try:
        run = mlc.compile(lambda x, at: x.scatter_add(1, at, x), target=target, strict=True)
        with pytest.raises(Exception, match=r"out of (range|bounds)"):
            run(torch.ones(3, 8), at)
    finally:
        torch.use_deterministic_algorithms(False)


def test_deterministic_sums_use_no_atomics(device):
    function, *args = CASES["sums"]()
    torch.use_deterministic_algorithms(True)
    try:
        program = mlc.lower(function, on(device, args), until="fused")
        check(program.build(), function, args, device)
    finally:
        torch.use_deterministic_algorithms(False)
    stores = [op for op in program.module.walk() if isinstance(op, kernel.Store) and op.combine]
    assert not any(type_of(op.buffer).dtype.is_float for op in stores)
    assert not Report.of(program.module).fallbacks


def test_a_scatter_does_not_write_into_what_freezing_has_folded(device):
    class Tally(torch.nn.Embedding):
        def forward(self, at, x):
            return (self.weight * 2).index_add(0, at, x), torch.zeros_like(x).index_add(0, at, x)

    model, args = Tally(5, 8).to(device), (positions(5, 5), torch.randn(5, 8))
    run = mlc.compile(model, freeze=True, strict=True)
    for _ in range(2):
        check(run, model, args, device)


def test_two_matmuls_share_one_padded_copy_of_an_operand():
    def products(x, a, b):
        y = x.sin()
        return y @ a, y.t() @ b

    args = [torch.ones(shape, dtype=half) for shape in ((64, 99), (99, 64), (64, 64))]
    assert stored_elements(mlc.lower(products, args, until="fused")).count(64 * 99) == 2


def test_a_pool_finds_its_maxima_and_their_positions_in_one_kernel():
    x = torch.ones(2, 16, 9, 9).to(memory_format=torch.channels_last)
    program = mlc.lower(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), [x], until="fused")
    assert Report.of(program.module).launches == 1


class Layers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        nn = torch.nn
        self.layers = nn.Sequential(
            nn.utils.parametrizations.weight_norm(
                nn.Conv2d(3, 4, 3, 2, 2, 2, padding_mode="reflect")
            ),
            nn.MaxPool2d(3, 2, 1),
            nn.ConvTranspose2d(4, 4, 3, (2, 1), 1, 1, groups=2, dilation=(1, 2)),
            nn.AvgPool2d(3, 2, 1, ceil_mode=True, count_include_pad=False),
            nn.AdaptiveAvgPool2d((2, 5)),
            nn.LayerNorm(5),
        )

    def forward(self, x, target):
        return F.cross_entropy(self.layers(x), target, ignore_index=1)


def test_gradients_at_two_image_sizes(device):
    model = Layers().to(device, torch.float64)
    run = mlc.compile(model, dynamic=True, strict=True)
    for size in ((2, 3, 19, 26), (5, 3, 30, 21)):
        x = torch.randn(size, dtype=torch.float64, device=device, requires_grad=True)
        args, leaves = (x, positions(4, len(x), 2, 5).to(device)), (x, *model.parameters())
        ours, eager = ((y, torch.autograd.grad(y, leaves)) for y in (run(*args), model(*args)))
        torch.testing.assert_close(ours, eager)


def test_scattered_sums_go_into_the_tensor_that_they_are_added_to(device, target):
    def tied(a, b, values, at):
        first, second = (a.new_zeros(64, 32).index_add(0, i, values) for i in (at, at + 1))
        return a @ b + first + second

    args = torch.randn(64, 16), torch.randn(16, 32), torch.randn(5, 32), positions(63, 5)
    program = mlc.lower(tied, on(device, args), until="fused", target=target)
    assert sorted(stored_elements(program)) == [5 * 32, 5 * 32, 64 * 32]
    check(program.build(), tied, args, device)


def test_antialiasing_and_bags_with_gradients(device):
    def run(image, table, ids, offsets):
        resize = partial(F.interpolate, image, antialias=True)
        return [
            resize(scale_factor=(1.7, 0.4), mode="bilinear"),
            resize((3, 5), mode="bicubic", align_corners=True),
            *(F.embedding_bag(ids, table, offsets, mode=m, padding_idx=2) for m in ("mean", "max")),
        ]

    leaves = [torch.randn(s, dtype=torch.float64, device=device) for s in ((2, 3, 9, 11), (9, 4))]
    ids, offsets = torch.tensor([1, 2, 1, 8, 2, 0]), torch.tensor([0, 0, 4, 5])
    args = [*(x.requires_grad_() for x in leaves), ids.to(device), offsets.to(device)]
    ours, eager = (
        (results, torch.autograd.grad(sum(y.sin().sum() for y in results), leaves))
        for results in (mlc.compile(run, strict=True)(*args), run(*args))
    )
    torch.testing.assert_close(ours, eager)
