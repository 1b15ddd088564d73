"""Random numbers: Philox itself, the distributions, and the seeds."""

import math

import pytest
import torch
import torch.nn.functional as F

import mlc
from mlc.compilation import Report
from mlc.importers.random import RANDOM

# From the Random123 distribution's `kat_vectors`, for philox2x32 with 7 rounds.
KNOWN_ANSWERS = [
    ((0, 0), 0, (0x257A3673, 0xCD26BE2A)),
    ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0xAB302C4D, 0x3DC9D239)),
    ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xBEDBBE6B, 0xE4C770B3)),
]


def reference_philox(first, second, key):
    for _ in range(7):
        high, low = divmod(first * 0xD256D193, 2**32)
        first, second, key = high ^ key ^ second, low, (key + 0x9E3779B9) % 2**32
    return first, second


def test_philox_gives_the_published_answers(device, target):
    def words(pairs):
        return torch.tensor(pairs, dtype=torch.uint32).view(torch.int64).flatten()

    assert all(reference_philox(*counter, key) == bits for counter, key, bits in KNOWN_ANSWERS)
    counters, _, seeds = zip(*KNOWN_ANSWERS)
    answers = [reference_philox(a ^ c, b ^ d, 0) for (a, b), (c, d) in zip(counters, seeds)]
    program = mlc.Program.parse(f"""
        mlc.config target "{target}"
        mlc.func @main(%seed: i64[3], %counter: i64[3]) {{
          %bits = mlc.map philox(%seed, %counter) : i64[3]
          mlc.return %bits
        }}""")
    args = words(seeds), words(counters)
    assert torch.equal(program.evaluate(*args), words(answers))
    assert torch.equal(program.build()(*(x.to(device) for x in args)).cpu(), words(answers))


def test_kernels_and_pytorch_make_the_same_bits_of_a_seed(device, target):
    def draw(seed):
        sizes = [([], 63), ([3, 7], 16), ([5, 16], 16), ([2, 3, 5], 24), ([9], 53), ([0, 3], 16)]
        return [RANDOM(seed, size, bits) for size, bits in sizes]

    seed = torch.tensor([0x123456789ABCDEF, 0], device=device)
    ours = mlc.compile(draw, target=target, strict=True)(seed)
    torch.testing.assert_close(ours, draw(seed), rtol=0, atol=0)


def test_dropout_follows_the_seed_and_differs_between_calls_and_sites(device, target):
    def twice(x):
        return torch.stack([F.dropout(x, 0.25), F.dropout(x, 0.25)])

    run, x = mlc.compile(twice, target=target, strict=True), torch.ones(64, 100, device=device)
    torch.manual_seed(1)
    results = [run(x) for _ in range(4)]
    torch.manual_seed(1)
    assert torch.equal(run(x), results[0])
    kept = torch.cat(results).flatten(1) != 0
    assert torch.equal(results[0].unique().cpu(), torch.tensor([0, 1 / 0.75]))
    assert (kept.float().mean(1) - 0.75).abs().max() < 0.03
    neighbours = [kept[:1].roll(shift) for shift in (1, 2, 3, 4, 100)]
    correlations = torch.cat([kept, *neighbours]).float().corrcoef().fill_diagonal_(0)
    assert correlations.abs().max() < 0.06


def test_dropout_has_the_gradient_of_its_own_mask_and_keeps_strides(device, target):
    x = torch.rand(2, 8, 5, 5, device=device).add(1).to(memory_format=torch.channels_last)
    y = mlc.compile(lambda x: F.dropout(x, 0.5), target=target, strict=True)(x.requires_grad_())
    y.sum().backward()
    assert y.stride() == x.stride()
    assert torch.equal(x.grad, (y != 0) * 2.0)


def test_distributions(device):
    def draw(x):
        n, here = x.numel(), {"device": x.device}
        return [
            (torch.rand(n, **here), 0.5, 1 / 12),
            (torch.rand_like(x, dtype=torch.float64), 0.5, 1 / 12),
            (torch.rand_like(x, dtype=torch.bfloat16), 0.5, 1 / 12),
            (torch.empty_like(x).uniform_(-1, 3), 1, 16 / 12),
            (torch.randn(n, **here), 0, 1),
            (torch.randn_like(x, dtype=torch.float16), 0, 1),
            (torch.empty_like(x).normal_(2, 3), 2, 9),
            (torch.normal(x, 2.0), 0.25, 4),
            (torch.normal(1.0, 2.0, (n,), **here), 1, 4),
            (torch.bernoulli(x), 0.25, 3 / 16),
            (torch.empty_like(x).bernoulli_(0.125), 0.125, 7 / 64),
            (torch.empty_like(x).bernoulli_(x), 0.25, 3 / 16),
            (torch.randint(-2, 3, (n,), **here), 0, 2),
            (torch.randint_like(x, 2), 0.5, 0.25),
            (torch.empty_like(x).exponential_(2), 0.5, 0.25),
        ]

    x = torch.full((20000,), 0.25, device=device)
    results = mlc.compile(draw, strict=True, fullgraph=True)(x)
    for (ours, mean, variance), (theirs, *_) in zip(results, draw(x), strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        assert abs(ours.double().mean() - mean) < 5 * math.sqrt(variance / x.numel())
        assert abs(ours.double().var() / variance - 1) < 0.1
    assert all(unit.min() >= 0 and unit.max() < 1 for unit, *_ in results[:3])


def test_permutations_and_the_ends_of_the_range(device):
    def draw(x):
        return torch.randperm(50, device=x.device), F.dropout(x, 1.0), torch.bernoulli(x, 1.0)

    order, none, every = mlc.compile(draw, strict=True)(torch.ones(999, device=device))
    assert order.sort().values.tolist() == list(range(50)) != order.tolist()
    assert not none.any() and every.all()


def test_layers_share_a_kernel_and_one_run_of_launches():
    def layers(x, w):
        for _ in range(3):
            x = F.dropout(x @ w, 0.1)
        return x

    program = mlc.lower(layers, [torch.ones(64, 64).half()] * 2, until="host")
    report, text = Report.of(program.module), str(program)
    assert (report.kernels, report.launches, report.fallbacks) == (1, 3, ())
    assert text.rindex("mlc.extern") < text.index("host.launch")


@pytest.mark.gpu
def test_a_users_cuda_graph_draws_new_seeds():
    run, x = mlc.compile(lambda x: F.dropout(x, 0.5)), torch.ones(4096, device="cuda")
    run(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = run(x)
    graph.replay()
    first = y.clone()
    graph.replay()
    assert 0.4 < (first != y).float().mean() < 0.6


def test_bad_arguments_raise_as_in_eager():
    x = torch.ones(3, dtype=torch.uint8)
    with pytest.raises(RuntimeError, match="out of bounds"):
        mlc.compile(lambda x: torch.randint_like(x, 300))(x)
    with pytest.raises(RuntimeError, match="Byte"):
        mlc.compile(lambda x: torch.rand_like(x))(x)
