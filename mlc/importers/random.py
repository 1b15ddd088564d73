"""Random operators, traced as a seed and a pure function of that seed.

A backward graph can then save the seed, and compute a dropout mask again.
"""

import math
from collections.abc import Callable, Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor

from mlc.dialects.scalar import philox
from mlc.importers.nodes import aten
from mlc.importers.stand_ins import define

_sites = count()

SEED_WORDS = 2
"""Only the first is used. With two, every row of a tensor of seeds is aligned to 16 bytes."""


def per_word(bits: int) -> int:
    """How many neighbours in a row share the 64 bits that one call of Philox gives."""
    return 4 if bits <= 16 else 2 if bits <= 32 else 1


def _seed(site: int, *, device: torch.device) -> Tensor:
    return torch.randint(2**63 - 1, (SEED_WORDS,), device=device)


def _random(seed: Tensor, size: Sequence[int], bits: int) -> Tensor:
    *rows, columns = size or (1,)
    share = per_word(bits)
    words_per_row = (columns + share - 1) // share
    counters = torch.arange(math.prod(rows) * words_per_row, device=seed.device)
    shifts = torch.arange(0, 64, 64 // share, device=seed.device)
    parts = (philox(seed[0], counters)[:, None] >> shifts) & (2**bits - 1)
    return parts.view(*rows, words_per_row * share)[..., :columns].reshape(size).contiguous()


SEED = define(
    "seed",
    "(int site, *, Device device) -> Tensor",
    _seed,
    _seed,
    [torch.Tag.nondeterministic_seeded],
)
"""`site` keeps one seed from being merged with another as a common subexpression."""
RANDOM = define(
    "random",
    "(Tensor seed, SymInt[] size, int bits) -> Tensor",
    _random,
    lambda seed, size, _: seed.new_empty(size),
    [torch.Tag.pointwise],
)
"""Integers below `2**bits`."""


def new_seed(device: torch.device) -> Tensor:
    return SEED(next(_sites), device=device)


def _integers(like: Tensor, bits: int) -> Tensor:
    """Numbered in the order of `like`'s memory, so that what a thread holds shares a word."""
    dims = range(like.dim())
    order = list(dims) if like.is_contiguous() else sorted(dims, key=lambda d: -like.stride(d))
    values = RANDOM(new_seed(like.device), [like.size(dim) for dim in order], bits)
    return values if order == list(dims) else values.permute([order.index(dim) for dim in dims])


def _unit(like: Tensor) -> Tensor:
    """Uniform in [0, 1), in fp32 or wider."""
    dtype, bits = (torch.float64, 53) if like.dtype is torch.float64 else (torch.float32, 24)
    return _integers(like, bits).to(dtype) * 2.0**-bits


def _uniform(like: Tensor, low: float = 0, high: float = 1) -> Tensor:
    torch._check(low <= high, lambda: f"uniform_ needs from <= to, but found {low} > {high}")
    values = (_unit(like) * (high - low) + low).to(like.dtype)
    return torch.where(values == high, low, values)


def _normal(like: Tensor, mean: Tensor | float = 0, deviation: float = 1) -> Tensor:
    torch._check(deviation >= 0, lambda: f"normal expects std >= 0.0, but found {deviation}")
    radius = (torch.log1p(-_unit(like)) * -2).sqrt()
    return radius * (_unit(like) * math.tau).cos() * deviation + mean


def _bernoulli(like: Tensor, chance: float = 0.5) -> Tensor:
    torch._check(0 <= chance <= 1, lambda: f"bernoulli_ expects p in [0, 1], but got {chance}")
    bits = 16 if 0.01 <= chance <= 0.99 else 32
    return _integers(like, bits) < round(chance * 2**bits)


def _between(like: Tensor, *limits: int) -> Any:
    low, high = (0, *limits)[-2:]
    limit = 2 if like.dtype is torch.bool else 2 ** (8 * like.itemsize - like.dtype.is_signed)
    lowest = -limit if like.dtype.is_signed else 0
    if not (lowest <= low < high <= limit and high - low < 2**56):
        return NotImplemented  # An error, or a range so wide that a remainder would be biased.
    return _integers(like, 63) % (high - low) + low


def _filling(values: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator whose result has the type of its first operand, or that of `options`."""

    def decomposed(x: Tensor, *args: Any, generator: object = None, **options: Any) -> Any:
        result = torch.empty_like(x, **options)
        is_fit = result.is_floating_point() or values not in (_uniform, _normal)
        if generator is not None or not is_fit:
            return NotImplemented
        found = values(result, *args)
        return found if found is NotImplemented else aten.copy(result, found)

    return decomposed


def _creating(values: Callable[..., Any]) -> Callable[..., Any]:
    """For an operator whose last positional argument is a size."""

    def decomposed(*args: Any, generator: object = None, dtype: Any = None, **options: Any) -> Any:
        dtype = dtype or (torch.int64 if values is _between else None)
        like = torch.empty(args[-1], dtype=dtype, **options)
        return _filling(values)(like, *args[:-1], generator=generator)

    return decomposed


def _dropout(x: Tensor, rate: float, train: bool | None) -> Any:
    if train is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    kept = _bernoulli(x, 1 - rate)
    return x * kept * (1 / (1 - rate) if rate < 1 else 0), kept


def _around(mean: Tensor, deviation: float = 1, **options: Any) -> Any:
    return _filling(_normal)(mean.contiguous(), mean, deviation, **options)


def _permutation(size: int, dtype: Any = None, **options: Any) -> Tensor:
    return _integers(torch.empty(size, **options), 63).argsort().to(dtype or torch.int64)


DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten.native_dropout.default: _dropout,
    aten.rand.default: _creating(_uniform),
    aten.rand_like.default: _filling(_uniform),
    aten.uniform.default: _filling(_uniform),
    aten.randn.default: _creating(_normal),
    aten.randn_like.default: _filling(_normal),
    aten.normal_functional.default: _filling(_normal),
    aten.normal.float_float: _creating(_normal),
    aten.normal.Tensor_float: _around,
    aten.bernoulli.p: _filling(_bernoulli),
    aten.bernoulli.Tensor: _filling(lambda like, chances: _unit(like) < chances),
    aten.randint.default: _creating(_between),
    aten.randint.low: _creating(_between),
    aten.randint_like.default: _filling(_between),
    aten.randint_like.low_dtype: _filling(_between),
    aten.randperm.default: _permutation,
}
