"""Indices have 32 bits while the sizes allow it, and 64 beyond."""

import pytest
import torch
from filelock import FileLock
from torch.export import Dim

import mlc
from mlc.runtime.kernels import Kernels
from tests.support import check, half

WIDE_TYPE = {"cuda": "Index = u64", "triton": "tl.int64"}


def model(x, w):
    return (x.t() + 1).contiguous(), (x @ w).softmax(1)


def lowered(target, device="cpu", **limits):
    args = tuple(torch.randn(shape, dtype=half, device=device) for shape in ((40, 64), (64, 16)))
    shapes = ({0: Dim("rows", **limits)}, None)
    return mlc.lower(model, args, dynamic_shapes=shapes, target=target)


def test_only_sizes_without_a_limit_need_wide_twins(target):
    bounded, files = lowered(target, max=1000).emit(), lowered(target).emit()
    twins = [name for name in files if "_wide." in name]
    assert twins and files.keys() - twins == bounded.keys()
    for name in twins:
        narrow = name.replace("_wide", "")
        assert WIDE_TYPE[target] in files[name] and WIDE_TYPE[target] not in files[narrow]


def test_the_sizes_choose_between_the_twins(device, target, monkeypatch):
    built = lowered(target, device).build()
    kernels, choose = built._executable.kernels, Kernels.for_sizes
    assert choose(kernels, (2**24,)) is kernels is not choose(kernels, (2**25,))
    monkeypatch.setattr(Kernels, "for_sizes", lambda self, sizes: choose(self, (2**25,)))
    check(built, model, (torch.randn(77, 64, dtype=half), torch.randn(64, 16, dtype=half)), device)


@pytest.fixture
def much_memory(tmp_path_factory):
    """One worker at a time takes 20 GB, and gives them back."""
    with FileLock(tmp_path_factory.getbasetemp().parent / "gpu-memory.lock"):
        yield
        torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.usefixtures("much_memory")
@pytest.mark.parametrize("dynamic", [False, True])
def test_tensors_past_two_to_the_31_elements(target, dynamic):
    def summarise(x, w, rows):
        return x.t().contiguous(), x.amax(1), x.amax(0), x @ w, x[rows] * 2

    run = mlc.compile(summarise, dynamic=dynamic, strict=True, target=target)
    w = torch.randint(-2, 3, (64, 16), dtype=half, device="cuda")
    for count in (2**25 + 1000,) if not dynamic else (300, 2**25 + 1000):
        x = torch.randint(-9, 9, (count, 64), dtype=half, device="cuda")
        x[-1, -1], rows = 50, torch.tensor([count - 1, 0, count - 7], device="cuda")
        for ours, eager in zip(run(x, w, rows), summarise(x, w, rows)):
            assert torch.equal(ours, eager)
