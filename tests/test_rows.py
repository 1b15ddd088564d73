"""Scans, searches and other row kernels: their results, and the shape of their kernels."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

import mlc
from mlc.dialects import core, fused, kernel
from mlc.dialects.levels import LEVELS
from mlc.dialects.work import bytes_moved
from tests.support import (
    assert_every_level_parses_back,
    bfloat,
    check,
    check_compiled,
    cuobjdump,
    half,
    on,
    spilled_bytes,
)
from tests.test_images import count, kernels
from tests.test_operators import awkward


def running(x, dim):
    return x.cumsum(dim), x.cummax(dim), x.cummin(dim).values


def with_infinities(x):
    x[0, :3], x[1, 5:7], x[2, 9] = -math.inf, math.inf, math.nan
    return x


SCANS = {
    "rows": lambda: (lambda x: running(x, 1), randn(3, 1000)),
    "ragged rows": lambda: (lambda x: running(x, 1), awkward(5, 333, dtype=half)),
    "rows in a loop": lambda: (lambda x: running(x, 1), randn(2, 20_001).to(bfloat)),
    "columns": lambda: (lambda x: running(x, 1), randn(2, 70, 12)),
    "columns in a loop": lambda: (lambda x: running(x, 0), randn(700, 20).double()),
    "in pieces": lambda: (lambda x: running(x, 0), torch.randint(-9, 9, [150_001])),
    "columns in pieces": lambda: (lambda x: x.cumsum(0), randn(40_000, 3, dtype=half)),
    "bytes": lambda: (lambda x: x.cumsum(1, dtype=x.dtype), torch.randint(99, (2, 300)).char()),
    "booleans": lambda: (lambda x: running(x, 1), randn(4, 200) > 1.5),
    "products": lambda: (lambda x: x.cumprod(1), randn(4, 300, dtype=half) / 50 + 1),
    "logarithms": lambda: (lambda x: x.logcumsumexp(1), with_infinities(randn(4, 500) * 50)),
    "one element": lambda: (lambda x: running(x, 1), randn(5, 1)),
    "nothing": lambda: (lambda x: (x.cumsum(0), x.cumsum(1)), randn(0, 5)),
    "a broadcast": lambda: (lambda x: (x.expand(4, 99).cumsum(1), x.cumsum(0)), randn(4, 1)),
    "of a product": lambda: (lambda x: (x @ x.T).cumsum(1), randn(32, 64, dtype=half)),
}


@pytest.mark.parametrize("name", SCANS)
def test_scans_are_like_eager(name, device, target):
    function, *args = SCANS[name]()
    check_compiled(function, args, device, target)


def nucleus(x):
    totals = x.softmax(1).cumsum(1)
    return (totals - totals.mean(1, True)).cumsum(1) * x


@pytest.mark.parametrize("length", [300, 20_000])
def test_scans_and_reductions_share_a_kernel(length, device, target):
    args = [randn(2, length)]
    options = {"target": target, "pipeline": "remove split-reductions"}
    program = mlc.lower(nucleus, on(device, args), **options)
    assert [count(fused.ScanOp, k) for k in kernels(nucleus, args, **options)] == [2]
    assert_every_level_parses_back(program)
    for level in LEVELS:
        check(program.lower(level).evaluate, nucleus, args)
    check(program.build(), nucleus, args, device)


@pytest.mark.parametrize(("dim", "hint"), [(0, 50), (1, 50), (1, 200_000)])
def test_a_scan_takes_any_length(dim, hint, device, target):
    def model(x):
        return x.cumsum(dim)

    def argument(length):
        return torch.randint(9, (2, length)).movedim(1, dim).contiguous()

    example, shapes = on(device, [argument(hint)]), [{dim: Dim("length")}]
    run = mlc.lower(model, example, dynamic_shapes=shapes, target=target).build()
    for length in (0, 1, 7, 9000):
        check(run, model, [argument(length)], device)


@pytest.mark.parametrize(
    ("shape", "dim", "dtype"),
    [((4, 20_001), 1, torch.float32), ((700, 64), 0, half), ((2, 40_000), None, torch.int64)],
)
def test_a_long_search_reads_its_input_once(shape, dim, dtype, device, target):
    def model(x):
        return x.argmin() if dim is None else x.max(dim)

    x = awkward(*shape).nan_to_num(0, 9, -9) if dim is None else awkward(*shape)
    x.movedim(dim or 0, -1)[0] = 9 if dim is None else -math.inf
    args = [x.to(dtype)]
    assert [count(fused.ReduceOp, k) for k in kernels(model, args)] == [2, 2]
    check_compiled(model, args, device, target)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
@pytest.mark.parametrize("factor", [2, 0.5, 4, 1.5])
def test_resizing_by_a_power_of_two_looks_nothing_up(mode, factor, device, target):
    def model(x):
        return F.interpolate(x, scale_factor=factor, mode=mode)

    args = [randn(2, 3, 6, 10)]
    (only,) = kernels(model, args)
    lookups = any(op.checks for op in only.body.ops if isinstance(op, kernel.Load))
    assert lookups == (factor == 1.5)
    check_compiled(model, args, device, target)


def test_a_causal_convolution_is_one_kernel(device, target):
    def model(x, weight, bias):
        return F.silu(F.conv1d(x, weight, bias, padding=3, groups=6)[..., :24])

    args = [randn(shape, dtype=half) for shape in ((2, 6, 24), (6, 1, 4), (6,))]
    (only,) = kernels(model, args)
    assert only.extents["m"] == 2 * 6 * 24
    check_compiled(model, args, device, target)


@pytest.mark.parametrize("name", ["ragged rows", "columns in a loop", "booleans", "logarithms"])
def test_scans_compile_for_the_gpu(name, target, tmp_path):
    function, *args = SCANS[name]()
    cubins = mlc.lower(function, args, target=target).build().cubins()
    assert [spilled_bytes(cubin, tmp_path) for cubin in cubins.values()] == [0] * len(cubins)


@pytest.mark.parametrize("by_frequency", [False, True])
def test_a_crowded_table_is_summed_in_copies(by_frequency, device, target):
    def model(grad, ids):
        return torch.ops.aten.embedding_dense_backward(grad, ids, 10, 3, by_frequency)

    args = randn(3000, 4), torch.randint(10, [3000])
    stores = (op for k in kernels(model, args) for op in k.body.ops if isinstance(op, kernel.Store))
    assert max(op.buffer.type.numel for op in stores if op.combine) == 9 * 10 * 4
    check_compiled(model, args, device, target)


SHAPES = {
    "short rows": (lambda x: x.softmax(1), (200_000, 10), half),
    "shorter rows": (lambda x: x.sum(1), (500_000, 3), torch.float32),
    "odd rows": (lambda x: x.softmax(1), (10_000, 197), half),
    "windows": (lambda x: F.avg_pool2d(x, 2), (256, 112, 112), half),
}


def first_kernel(function, shape, dtype):
    program = mlc.lower(function, [torch.empty(shape, dtype=dtype)], "tiled")
    return next(iter(kernel.kernels_of(program.module).values())), core.Sizes(program.module)


@pytest.mark.parametrize("name", SHAPES)
def test_a_block_has_enough_to_do(name):
    definition, sizes = first_kernel(*SHAPES[name])
    assert bytes_moved(definition, sizes) / definition.blocks >= 4096


@pytest.mark.parametrize(
    ("function", "shape"),
    [(lambda x: x.T.contiguous(), (128, 4096)), (lambda x: x.sum(0), (10**5, 5))],
)
def test_a_small_input_fills_the_gpu(function, shape):
    assert first_kernel(function, shape, half)[0].blocks >= 132


@pytest.mark.parametrize("shape", [(17_000, 10), (2200, 197), (40, 1001), (600, 9001)])
def test_short_and_odd_rows_are_like_eager(shape, device):
    check_compiled(lambda x: x.softmax(1), [randn(shape, dtype=half)], device, "cuda")


def test_a_row_kernel_lets_the_next_start_only_after_its_wait(tmp_path):
    (cubin,) = mlc.lower(torch.neg, [randn(99)]).build().cubins().values()
    steps = re.findall("ACQBULK|PREEXIT|LDG", cuobjdump(cubin, "-sass", tmp_path))
    waited = steps.index("ACQBULK")
    assert steps[waited + 1] == "PREEXIT" and "LDG" not in steps[:waited]
