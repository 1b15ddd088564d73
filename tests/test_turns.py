"""The benchmarks' processes take turns."""

import os
from functools import partial

import pytest

from benchmarks.turns import Failure, in_turns


def square(number, alone):
    if number == 2:
        os._exit(1)
    with alone():
        return 36 // (number - 1) ** 2


def state_of_the_other(folder, name, other, alone):
    (folder / f"{name}.new").write_text(f"/proc/{os.getpid()}/stat")
    (folder / f"{name}.new").rename(folder / name)
    while not (folder / other).exists():
        pass
    if name == "watched":
        while not (folder / "seen").exists():
            pass
        return "ran on"
    with alone(), open((folder / other).read_text(), buffering=1) as stat:
        while (state := stat.read().split()[2]) != "T":
            stat.seek(0)
    (folder / "seen").touch()
    return state


@pytest.mark.parametrize("jobs_each", [1, 4])
def test_a_job_that_fails_or_dies_spoils_no_other(jobs_each):
    found = list(in_turns([partial(square, number) for number in range(5)], 2, jobs_each))
    assert [found[0], *found[3:]] == [36, 9, 4]
    assert isinstance(found[1], Failure) and "ZeroDivisionError" in found[1]
    assert isinstance(found[2], Failure) and "died" in found[2]


def test_the_others_are_paused_while_one_is_alone(tmp_path):
    pairs = [("watcher", "watched"), ("watched", "watcher")]
    jobs = [partial(state_of_the_other, tmp_path, *pair) for pair in pairs]
    assert list(in_turns(jobs, 2)) == ["T", "ran on"]
