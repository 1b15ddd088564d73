"""Random size and index expressions, against plain integer arithmetic."""

import itertools
import math
import operator
import random

import numpy as np
import pytest
from xdsl.parser import Parser

from mlc.dialects import expr, indexing
from mlc.dialects.literals import parse_size
from mlc.dialects.text import make_context

S, T = expr.symbol("s0"), expr.symbol("s1")
EXTENTS = {"i": 6, "j": 4, "k": S}
LEAVES = [S, T, *(expr.index(name, extent) for name, extent in EXTENTS.items())]
POINTS = [
    {"s0": s, "s1": t, "i": i, "j": j, "k": k}
    for s, t, i, j in itertools.product((1, 2, 5, 8), (0, 1, 7), range(6), range(4))
    for k in range(s)
]
NAMES = {name: np.array([point[name] for point in POINTS]) for name in POINTS[0]}
OPERATORS = [
    *((f, f) for f in (operator.add, operator.add, operator.sub, operator.mul)),
    (expr.maximum, np.maximum),
    (expr.minimum, np.minimum),
]


def values_of(size):
    return np.broadcast_to(expr.evaluate(size, NAMES, np.maximum), len(POINTS))


def random_expression(rng, depth):
    """A size, and its value at each point worked out without any simplification."""
    if depth == 0:
        leaf = rng.choice(LEAVES) * rng.choice((1, 1, 2, 4, 6, S))
        leaf = leaf if rng.random() < 0.8 else rng.randint(-5, 12)
        return leaf, values_of(leaf)
    a, a_values = random_expression(rng, depth - 1)
    if rng.random() < 0.5:
        divisor = rng.choice((2, 3, 4, 6, 12, S, 2 * S, T + 1, S * (T + 1)))
        divide = rng.choice((operator.floordiv, operator.mod))
        return divide(a, divisor), divide(a_values, values_of(divisor))
    b, b_values = random_expression(rng, rng.randrange(depth))
    symbolic, plain = rng.choice(OPERATORS)
    return symbolic(a, b), plain(a_values, b_values)


@pytest.mark.parametrize("seed", range(4))
def test_simplification_and_proofs_agree_with_integers(seed):
    rng, context = random.Random(seed), make_context()
    for _ in range(500):
        size, values = random_expression(rng, rng.randint(1, 4))
        assert (values_of(size) == values).all(), size
        low, high = map(values_of, expr.limits(size))
        assert (low <= values).all() and (values <= high).all(), size
        assert not expr.non_negative(size) or values.min() >= 0, size
        stored = expr.plain(size)
        assert (values_of(stored) == values).all(), size
        assert parse_size(Parser(context, str(stored))) == stored


def test_substitution_agrees_with_integers():
    rng = random.Random(0)
    for _ in range(500):
        size, _ = random_expression(rng, 3)
        inner, values = random_expression(rng, 1)
        expected = expr.evaluate(size, NAMES | {"i": values % 6}, np.maximum)
        assert (values_of(expr.substitute(size, {"i": inner % 6})) == expected).all(), size


def test_digits_join_up_again():
    position = expr.index("p", 24 * S)
    assert indexing.flatten(indexing.unflatten(position, (S, 6, 4)), (S, 6, 4)) == position


@pytest.mark.parametrize("sizes", [(1, 2, 3, 4, 6), (2, 3, S, T + 1)])
def test_every_transposition_is_inverted(sizes):
    rng, known = random.Random(0), {"s0": 5, "s1": 2}
    for _ in range(200):
        shape = tuple(rng.choices(sizes, k=rng.randint(1, 4)))
        count, order = math.prod(shape), tuple(rng.sample(range(len(shape)), len(shape)))
        index = indexing.unflatten(expr.index("p", count), shape, order)
        shuffle = indexing.flatten(index, shape)
        inverse = indexing.invert(shuffle, "p", count)
        if inverse is None:  # Giving up costs only a fusion.
            assert expr.symbols(count), (shape, order)
            continue
        positions = np.arange(expr.evaluate(count, known))
        moved = expr.evaluate(shuffle, known | {"p": positions})
        assert (expr.evaluate(inverse, known | {"p": moved}) == positions).all(), (shape, order)


def test_only_permutations_are_inverted():
    rng, position, inverted = random.Random(0), expr.index("p", 24), 0
    for _ in range(2000):
        steps = (rng.choices((1, 2, 3, 4, 6, 12, 24), k=3) for _ in range(rng.randint(1, 3)))
        shuffle = sum(position // place % base * weight for place, base, weight in steps)
        if (inverse := indexing.invert(shuffle, "p", 24)) is not None:
            inverted += 1
            moved = [expr.evaluate(shuffle, {"p": p}) for p in range(24)]
            assert [expr.evaluate(inverse, {"p": p}) for p in moved] == list(range(24)), shuffle
    assert inverted
