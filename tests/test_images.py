"""Windows and statistics of channels-last images: their results, and the shape of their kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import randn

import mlc
from mlc.dialects import fused, kernel
from tests.support import at_any_size, bfloat, check, check_compiled, half, on

SHARING = at_any_size("share-windows")


def image(*shape, dtype=half, mean=0):
    return (randn(shape) + mean).to(dtype, memory_format=torch.channels_last)


def kernels(model, args, **options):
    return [*kernel.kernels_of(mlc.lower(model, args, "fused", **options).module).values()]


def count(kind, definition):
    return sum(isinstance(op, kind) for op in definition.body.ops)


WINDOWS = {
    "7x7": ((2, 16, 5, 14), (7, 7), {"padding": 3}, half),
    "strided": ((1, 24, 9, 20), (5, 5), {"padding": 2, "stride": 2}, bfloat),
    "unpadded": ((2, 8, 6, 7), (3, 3), {}, torch.float32),
    "dilated": ((1, 8, 6, 12), (3, 5), {"padding": 2, "dilation": 2}, half),
    "one row": ((3, 10, 1, 12), (1, 5), {"padding": (0, 2)}, half),
}


@pytest.mark.parametrize("name", WINDOWS)
def test_depthwise_outputs_share_their_loads(name, device, target):
    shape, window, options, dtype = WINDOWS[name]

    def model(x, weight, bias):
        y = F.conv2d(x, weight, bias, groups=shape[1], **options)
        return y.relu() + x if y.shape == x.shape else y

    weight, bias = randn(shape[1], 1, *window, dtype=dtype), randn(shape[1], dtype=dtype)
    args = image(*shape, dtype=dtype), weight, bias
    assert any(count(fused.ReduceOp, k) > 1 for k in kernels(model, args, pipeline=SHARING))
    check_compiled(model, args, device, target, pipeline=SHARING)


@pytest.mark.parametrize("pool", [F.max_pool2d, F.avg_pool2d])
def test_pools_share_their_loads_at_any_batch(pool, device, target):
    def model(x):
        return pool(x, 3, 1, 1)

    options = {"dynamic_shapes": [{0: torch.export.Dim("batch")}], "pipeline": SHARING}
    program = mlc.lower(model, on(device, [image(2, 8, 5, 8)]), "fused", target=target, **options)
    assert [count(fused.ReduceOp, k) for k in kernel.kernels_of(program.module).values()] == [4]
    x = image(3, 8, 5, 8)
    x[1, 2, 3, 4] = torch.nan
    check(program.build(), model, [x], device)


def test_what_a_window_reads_is_computed_once():
    def model(x, first, second):
        return F.conv2d(F.silu(F.conv2d(x, first)), second, padding=2, groups=64)

    args = image(2, 32, 12, 12), randn(64, 32, 1, 1, dtype=half), randn(64, 1, 5, 5, dtype=half)
    (slow,) = (k for k in kernels(model, args) if "sigmoid" in k.symbol)
    assert isinstance(slow.anchor, kernel.Matmul)


STATISTICS = {
    "batch": (lambda x: torch.var_mean(x, (0, 2, 3)), (3, 64, 19, 21)),
    "groups": (lambda x: F.group_norm(x, 8), (2, 80, 20, 19)),
    "everything": (lambda x: x.std(), (1, 3, 120, 101)),
}


@pytest.mark.parametrize("name", STATISTICS)
@pytest.mark.parametrize(("dtype", "mean"), [(half, 3), (torch.float32, 1000)])
def test_a_variance_reads_its_input_once(name, dtype, mean, device, target):
    model, shape = STATISTICS[name]
    args = [image(*shape, dtype=dtype, mean=mean)]
    assert [count(fused.ReduceOp, k) for k in kernels(model, args) if k.anchor] == [3, 2]
    check_compiled(model, args, device, target)


def test_a_variance_in_pieces_takes_any_length(device, target):
    def model(x):
        return torch.var_mean(x, 1)

    shapes = [{1: torch.export.Dim("length")}]
    example = on(device, [randn(2, 40_000)])
    run = mlc.lower(model, example, dynamic_shapes=shapes, target=target).build()
    for length in (5, 4096, 9000):
        x = randn(2, length)
        x[1, 3] = torch.inf
        torch.testing.assert_close(run(x.to(device))[0].cpu(), x.var(1), equal_nan=True)


def test_a_pool_over_few_images_fills_the_gpu():
    first, _ = kernels(lambda x: F.silu(x).mean((2, 3)), [image(2, 48, 95, 95)])
    assert first.extents["m"] >= 64 * 48


@pytest.mark.parametrize("name", ["resizing", "softmax over channels"])
def test_it_is_one_kernel(name, device, target):
    x = image(2, 16, 9, 11)
    model, *args = {
        "resizing": (lambda x: F.interpolate(x, scale_factor=2, mode="bilinear"), x),
        "softmax over channels": (lambda x: x.softmax(1), x.contiguous()),
    }[name]
    assert len(kernels(model, args)) == 1
    check_compiled(model, args, device, target)


@pytest.mark.parametrize(("size", "window", "stride"), [(14, 7, 1), (36, 3, 1), (24, 5, 2)])
def test_the_taps_of_a_depthwise_gradient_share_their_loads(size, window, stride, device, target):
    def model(grad, x, weight):
        steps = ([stride] * 2, [window // 2] * 2, [1, 1], False, [0, 0], 8, [False, True, False])
        return torch.ops.aten.convolution_backward(grad, x, weight, None, *steps)[1]

    images = (image(2, 8, n, n, dtype=torch.float32) for n in (size // stride, size))
    args = *images, image(8, 1, window, window, dtype=torch.float32)
    assert count(fused.ReduceOp, kernels(model, args, pipeline=SHARING)[0]) > 1
    check_compiled(model, args, device, target, pipeline=SHARING)
