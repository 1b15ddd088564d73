"""The CPU emulator refuses CUDA kernels that would go wrong on a GPU only now and then."""

import re

import pytest
import torch
from torch import randn

import mlc
from mlc import pipeline
from mlc.errors import KernelError
from mlc.runtime.executable import Executable
from tests.support import half


def long_rows():
    return lambda x: x.softmax(1), (randn(3, 8192),)


def linear():
    """On two multiprocessors, each block reuses its ring's slots and its staging memory."""
    return torch.matmul, (randn(256, 1024, dtype=half), randn(1024, 256, dtype=half))


def ragged_pointwise():
    return lambda x: x + 1, (randn(1000),)


FAULTS = {
    "no barrier between warps": (long_rows, r"tiles\.cuh", r"sync_block\(\);", "", "race"),
    "no barrier after staging": (
        linear,
        r"epilogue\.cuh",
        r"(write\(staging.*\s*)sync_warp\(\);",
        r"\1",
        "race",
    ),
    "no barrier before restaging": (
        linear,
        r"epilogue\.cuh",
        r"(read\(staging.*\s*)sync_warp\(\);",
        r"\1",
        "race",
    ),
    "no wait for a full slot": (
        linear,
        r"pipeline\.cuh",
        r"barrier_wait\(full\(\), parity\);",
        "",
        "race",
    ),
    "no wait for an empty slot": (
        linear,
        r"pipeline\.cuh",
        r"barrier_wait\(empty\(\), parity \^ 1\);",
        "",
        "race",
    ),
    "a slot is never released": (
        linear,
        r"pipeline\.cuh",
        r"barrier_arrive(_at)?\(empty\(\)[^;]*;",
        ";",
        "deadlock",
    ),
    "a store past the end": (ragged_pointwise, r".*\.cu", r"\(out0 \+", "(out0 + 4 +", "outside"),
    "a misaligned load": (ragged_pointwise, r".*\.cu", r"\(in0 \+", "(in0 + 1 +", "misaligned"),
}


def emit(model, args):
    program = mlc.lower(model, args)
    pipeline.configure(program.module, multiprocessors=2)
    return program.emit()


def run(files, args):
    (result,) = Executable(files).main(torch.device("cpu"), *args)
    return result


@pytest.mark.parametrize("make", [long_rows, linear, ragged_pointwise])
def test_the_unedited_kernels_pass(make):
    model, args = make()
    torch.testing.assert_close(run(emit(model, args), args), model(*args), rtol=2e-3, atol=2e-3)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(fault):
    make, file_name, pattern, replacement, message = FAULTS[fault]
    model, args = make()
    files = emit(model, args)
    (name,) = (name for name in files if re.fullmatch(file_name, name))
    files[name], count = re.subn(pattern, replacement, files[name])
    assert count, f"{name} has no {pattern}"
    with pytest.raises(KernelError, match=message) as caught:
        run(files, args)
    assert "does not compile" not in str(caught.value)
