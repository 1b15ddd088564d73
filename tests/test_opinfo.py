"""PyTorch's OpInfo samples against eager, with gradients, in several dtypes.

A fixed slice runs by default. `MLC_OPINFO_EVERY=1` runs every operator, which takes an hour.
"""

import math
import os
import random
import warnings
import zlib
from itertools import islice
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import mlc
from benchmarks.accuracy import relative_error
from mlc.tools import operator_list

EVERY = int(os.environ.get("MLC_OPINFO_EVERY", 80))
DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.int8]

# Parts of the names of operators that are random, or whose results are not initialised.
UNREPEATABLE = (
    *("dropout", "rand", "empty", "resize", "bernoulli", "cauchy", "exponential", "geometric"),
    *("normal", "uniform", "multinomial", "rrelu", "fractional", "lowrank", "attention"),
    "jiterator",  # It compiles CUDA source of its own.
)
# Which of several equal elements these pick is open.
PICKING = ("topk", "kthvalue", "median", "sort", "argsort")


@pytest.fixture(scope="module")
def operators():
    with patch.object(torch.backends, "disable_global_flags"), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from torch.testing._internal.common_methods_invocations import op_db
    return [
        op
        for op in op_db
        if not getattr(op, "has_nondeterministic_output", False)
        and not any(part in op.name.replace("normalize", "") for part in UNREPEATABLE)
    ]


def observe(function, sample, floats=None):
    """The results on a copy of the sample, the inputs afterwards, and their gradients."""

    def copy(x):
        if x.layout != torch.strided or x.is_conj() or x.is_neg():
            return x.detach().clone()
        twin = x.new_empty(0).set_(
            x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride()
        )
        twin = twin.to(floats) if floats and x.is_floating_point() else twin
        return twin.requires_grad_(x.requires_grad)

    args, kwargs = tree_map_only(torch.Tensor, copy, ((sample.input, *sample.args), sample.kwargs))
    results = tree_leaves(function(*args, **kwargs))
    inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
    outputs = [
        y for y in results if getattr(y, "requires_grad", False) and y.layout == torch.strided
    ]
    leaves = [x for x in inputs if x.requires_grad]
    if not outputs or not leaves:
        return results + inputs
    source = torch.Generator().manual_seed(0)
    seeds = [torch.randn(y.shape, generator=source).bfloat16().to(y) for y in outputs]
    return [*results, *inputs, *torch.autograd.grad(outputs, leaves, seeds, materialize_grads=True)]


def assert_agrees(ours, eager, exact):
    """A float may differ from eager's if it is about as near to a float64 run."""
    for number, (mine, theirs) in enumerate(zip(ours, eager, strict=True)):
        is_half = getattr(theirs, "dtype", None) in (torch.float16, torch.bfloat16)
        is_inexact = is_half or getattr(theirs, "dtype", None) in (torch.float32, torch.complex64)
        tolerance = 4 * torch.finfo(theirs.dtype).eps if is_half else 1e-4 if is_inexact else None
        try:
            torch.testing.assert_close(mine, theirs, rtol=tolerance, atol=tolerance, equal_nan=True)
        except AssertionError:
            if not is_inexact or (mine.dtype, mine.shape) != (theirs.dtype, theirs.shape):
                raise
            truth = exact()[number].detach()
            error, reference = (relative_error(x.detach(), truth) for x in (mine, theirs))
            # Eager's halves can overflow on the way to a finite result.
            if not error <= (2 * reference if math.isfinite(reference) else tolerance):
                raise


def check(op, dtype, device, target):
    trains = op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    torch.manual_seed(0)
    samples = list(
        islice(
            op.sample_inputs(device, dtype, requires_grad=trains and dtype.is_floating_point), 50
        )
    )
    if not samples:
        return False
    sample = random.Random(op.full_name).choice(samples)
    if op.name in PICKING and sample.input.unique().numel() < sample.input.numel():
        return False

    def call(*args, **kwargs):
        return op.get_op()(*args, **kwargs)

    try:
        eager = observe(call, sample)
    except (RuntimeError, NotImplementedError):
        return False
    torch.compiler.reset()
    ours = observe(mlc.compile(call, target=target), sample)
    assert_agrees(ours, eager, lambda: observe(call, sample, torch.float64))
    return True


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_samples_agree_with_eager(operators, dtype, device, target):
    failures, count = [], 0
    for op in operators:
        is_chosen = zlib.crc32(f"{op.full_name} {dtype} {target}".encode()) // 256 % EVERY == 0
        if is_chosen and op.supports_dtype(dtype, device):
            try:
                count += check(op, dtype, device, target)
            except Exception as error:
                failures.append(f"{op.full_name}: {' '.join(str(error).split())[:300]}")
    assert not failures, "\n".join(failures)
    assert count


def test_the_page_of_operators_is_current():
    written = (Path(__file__).parents[1] / "docs/operators.md").read_text()
    if f"PyTorch {torch.__version__.rpartition('.')[0]}." not in written:
        pytest.skip("the page lists another version's decompositions")
    assert written == operator_list.page(), (
        "run python -m mlc.tools.operator_list > docs/operators.md"
    )
