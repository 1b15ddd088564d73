"""What `Overlaps` remembers from earlier calls never changes its answer."""

import random

import pytest
import torch

from mlc.runtime.addresses import Overlaps


@pytest.mark.parametrize("seed", range(20))
def test_overlaps_are_those_of_the_bytes(seed):
    choices, memory = random.Random(seed), torch.empty(64, dtype=torch.int32)
    lengths = [choices.choice([0, 1, 2, 5]) for _ in range(6)]
    starts, written = [*range(0, 60, 10)], sorted(choices.sample(range(1, 7), 2))

    def arguments():
        return [7, *(memory[start : start + length] for start, length in zip(starts, lengths))]

    overlaps, answers = Overlaps(arguments(), written), set()
    for _ in range(400):
        starts[choices.randrange(6)] = choices.randrange(56)
        if choices.random() < 0.05:
            lengths[choices.randrange(6)] = choices.choice([0, 1, 2, 5])
        cells = [set(), *({*range(start, start + n)} for start, n in zip(starts, lengths))]
        expected = [
            (a, b, 4 * (starts[b - 1] - starts[a - 1]))
            for a in written
            for b in range(7)
            if a != b and cells[a] & cells[b]
        ]
        assert overlaps.find(arguments(), [*lengths]) == expected
        answers.add(bool(expected))
    assert answers == {False, True}
