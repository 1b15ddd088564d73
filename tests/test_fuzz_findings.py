"""A small case of each fault that the fuzzers, or a reading of the caveats, have found."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import randn
from torch.export import Dim

import mlc
from mlc.errors import ArgumentError
from tests.fuzz.checks import Case, Input, Trial
from tests.support import check, half, on, shares_storage


@pytest.mark.parametrize(
    ("model", "smallest"),
    [
        (lambda x: x + 1 if x.size(0) == 1 else x - 1, 2),
        (lambda x: x + 1 if x.size(0) > 1 else x - 1, 2),
        (lambda x: x.sum() if x.numel() else x.new_ones(()), 1),
        (lambda x: x.sum() / max(x.size(0), 1), 1),
        (lambda x: x.squeeze() * 2, 2),
        (lambda x: x.squeeze(dim=-2) * 2, 2),
        (lambda x: x.squeeze(1) * max(x.size(0), 3), 0),
    ],
)
def test_a_size_at_which_the_model_takes_another_path_is_refused(model, smallest):
    traced = mlc.lower(model, (randn(5, 4),), dynamic_shapes=({0: Dim("batch")},))
    program = mlc.Program.parse(str(traced))
    check(program.evaluate, model, (randn(smallest, 4),))
    for size in range(smallest):
        with pytest.raises(ArgumentError, match=f"at least {smallest}"):
            program.evaluate(randn(size, 4))


def test_each_of_more_than_ten_lookups_keeps_its_own_range():
    def model(x, *lookups):
        return x[lookups], x.index_put(lookups, x.new_ones(()))

    x = randn(*[2] * 10, 5)
    args = (x, *(torch.tensor([size - 1, 0]) for size in x.shape))
    check(mlc.lower(model, args, "fused").evaluate, model, args)


@pytest.mark.parametrize("grouped", [False, True])
def test_attention_without_heads(grouped):
    if grouped and torch.__version__ < "2.12":
        pytest.skip("PyTorch's own attention divides by zero, and ends the process")
    args = [randn(2, 0, 5, 8)] * 3
    program = mlc.lower(partial(F.scaled_dot_product_attention, enable_gqa=grouped), args)
    program = mlc.Program.parse(str(program))
    assert program.evaluate(*args).shape == program.build()(*args).shape == (2, 0, 5, 8)


def test_a_view_of_a_written_argument_shares_its_memory(device):
    def model(x):
        x.T.add_(1)
        return x, x[:, -1], x.chunk(2)[1], x.clone()

    args = (randn(4, 10)[:, ::2],)
    built = mlc.lower(model, on(device, args)).build()
    check(built, model, args, device)
    (x,) = on(device, args)
    assert [shares_storage(x, y) for y in built(x)] == [True, True, True, False]


def test_an_example_that_is_a_view_may_have_dynamic_sizes():
    def model(x, y):
        return torch.stack([x, y]).sum(1)

    def views(rows):
        return randn(rows, 12)[:, :6], randn(rows * 6 + 1)[1:].view(rows, 6)

    program = mlc.lower(model, views(5), dynamic_shapes=({0: Dim.AUTO}, {0: Dim.AUTO}))
    check(program.evaluate, model, views(9))


def test_training_may_overwrite_the_result_of_an_unfused_attention():
    lines = ["v0 = F.scaled_dot_product_attention(x0, x0, x0)", "v0[:, 0].neg_()"]
    inputs = {"x0": Input((2, 1, 1, 8, 8), "f16")}  # PyTorch 2.14 fuses three dimensions too.
    Trial(Case(lines, ["v0"], inputs, gradients=True)).check("passes")


def test_the_widest_heads_have_a_schedule_with_a_mask(device):
    args = [randn(1, 2, 70, 256, dtype=half) for _ in "qkv"] + [randn(70, 70, dtype=half)]
    built = mlc.lower(F.scaled_dot_product_attention, on(device, args)).build()
    check(built, F.scaled_dot_product_attention, args, device)


def test_a_chain_whose_two_results_exceed_the_registers_is_spelled_out():
    program = mlc.Program.parse("""
    mlc.func @main(%x: f16[2, 9, 256]) {
      %y, %z = graph.chain %x, %x, %x, %x : f32[2, 9, 256], f32[2, 9, 256] (%s: f32, %t: f32) {
        mlc.return %s, %t
      }
      mlc.return %y, %z
    }""")
    x = randn(2, 9, 256).round().half()
    torch.testing.assert_close(program.lower().evaluate(x), program.evaluate(x))


def test_attention_over_one_key_gives_its_queries_no_gradient(device, target):
    q, k, v = (randn(1, 2, n, 64, device=device).mul(9).requires_grad_() for n in (5, 1, 1))
    result = mlc.compile(lambda *x: F.scaled_dot_product_attention(*x), target=target)(q, k, v)
    result.backward(seeds := torch.randn_like(result))
    assert not q.grad.any() and not k.grad.any()
    torch.testing.assert_close(v.grad, seeds.sum(2, keepdim=True))


def test_a_model_may_overwrite_the_queries_of_an_unfused_attention(device):
    def model(q, k):
        q = q * 2
        result = F.scaled_dot_product_attention(q, k, k)
        q[0] = 1
        return result + q

    args = [randn(2, 1, 1, 6, 8, device=device, requires_grad=True) for _ in range(2)]
    found = (torch.autograd.grad(run(*args).sum(), args) for run in (mlc.compile(model), model))
    torch.testing.assert_close(*found)


def test_a_lowered_gradient_may_divide_by_a_dynamic_size(device):
    def model(x):
        return F.batch_norm(
            F.interpolate(x[:, :, ::2], scale_factor=2), None, None, training=True
        ).sin()

    x, other = (randn(n, 3, n, 4, device=device, requires_grad=True) for n in (6, 5))
    shapes = [{0: Dim.DYNAMIC, 2: Dim.DYNAMIC}]
    program = mlc.lower(model, [x], dynamic_shapes=shapes, backward=True, strict=True)
    found = (torch.autograd.grad(run(other).sum(), other) for run in (program.evaluate, model))
    torch.testing.assert_close(*found)


def test_a_product_over_a_dynamic_size_of_zero_names_its_cause(device):
    depth, args = Dim("depth"), on(device, [randn(70, 64, dtype=half), randn(64, 32, dtype=half)])
    run = mlc.lower(lambda a, b: a @ b, args, dynamic_shapes=({1: depth}, {0: depth})).build()
    with pytest.raises(ArgumentError, match="dynamic size of 0"):
        run(args[0][:, :0], args[1][:0])
    check(run, torch.matmul, args, device)


@pytest.mark.parametrize("shape", [(1, 32, 5, 6), (2, 32, 1, 6)], ids=str)
def test_a_convolution_takes_a_broadcast_image(shape, device, target):
    def model(x, weight):
        return F.conv2d(x.expand(2, 32, 5, 6), weight)

    x = randn(shape, dtype=half).contiguous(memory_format=torch.channels_last)
    check(mlc.compile(model, target=target), model, (x, randn(16, 32, 3, 3, dtype=half)), device)


@pytest.mark.parametrize("shape", [(2, 3, 9, 8), (3, 9, 8)], ids=str)
def test_fp32_attention_with_huge_scores_has_accurate_gradients(shape):
    inputs = {f"x{n}": Input(shape, "f32", "normal", "dense") for n in range(3)}
    lines = ["v0 = F.scaled_dot_product_attention(x0 * 4096, x1, x2)"]
    Trial(Case(lines, ["v0"], inputs, gradients=True, resized={}, seed=1)).check("passes")


def test_the_result_of_an_attention_with_a_learned_bias_may_be_overwritten():
    inputs = {f"x{n}": Input((2, 3, 4, 4), "f32", "normal", "dense") for n in range(4)}
    lines = ["v0 = F.scaled_dot_product_attention(x0, x1, x2, x3)", "v0.neg_()"]
    Trial(Case(lines, ["v0"], inputs, gradients=True, resized={}, seed=1)).check("passes")


@pytest.mark.parametrize("written", ["v0", "v1", "v2"])
@pytest.mark.parametrize("width", [1, 8])
def test_what_an_unfused_attention_does_not_save_may_be_overwritten(written, width, device):
    lines = ["v0 = x0 * 2", "v1 = x1 * 2", "v2 = F.scaled_dot_product_attention(v0, v1, x2)"]
    inputs = {f"x{n}": Input((2, 2, 5, size), "f32") for n, size in enumerate([width, width, 3])}
    case = Case([*lines, f"{written}.mul_(2)"], ["v2"], inputs, gradients=True)
    Trial(case, device).check("cuda")


@pytest.mark.parametrize("function", ["prod", "cumprod"])
def test_roundings_do_not_add_up_in_a_product_of_equal_factors(function, device, target):
    x = (randn(130, 130, device=device) > 0).tanh() / 130 + 1
    found = mlc.lower(lambda x: getattr(x, function)(1), (x,), target=target).build()(x)
    torch.testing.assert_close(found.double(), getattr(x.double(), function)(1), rtol=7e-8, atol=0)


def test_a_short_fp32_matmul_is_as_exact_as_plain_sums(device):
    a, b = randn(300, 4, device=device), randn(4, 200, device=device)
    found, exact = mlc.lower(torch.matmul, (a, b)).build()(a, b), a.double() @ b.double()
    assert (found - exact).norm() < 1.25 * (a @ b - exact).norm()


def test_a_grouped_convolution_without_channels_has_gradients():
    inputs = {"x1": Input((1, 0, 4, 4), "f16"), "x2": Input((8, 0, 3, 1), "f16")}
    lines = ["v0 = F.conv2d(x1, x2, padding=1, groups=2)"]
    Trial(Case(lines, ["v0"], inputs, gradients=True)).check("passes")


def test_fp32_attention_with_sharp_weights_has_accurate_gradients(device):
    inputs = {f"x{n}": Input((2, 2, 20, 16), "f32") for n in range(3)}
    lines = ["v0 = F.scaled_dot_product_attention(x0 * 4, x1, x2)"]
    Trial(Case(lines, ["v0"], inputs, gradients=True), device).check("cuda")


@pytest.mark.parametrize("limits", ["-1, 2", "min=-1", "-300, 300", "max=x0.shape[0] * 9"])
@pytest.mark.parametrize("dtype", ["u8", "i8"])
def test_a_limit_beyond_an_integer_types_range_is_treated_as_in_eager(limits, dtype):
    if limits != "-1, 2" and torch.__version__ < "2.15":
        pytest.skip("eager may refuse such a limit")
    case = Case(
        [f"v0 = x0.clamp({limits})"], ["v0"], {"x0": Input((30, 3), dtype)}, False, {30: 57}
    )
    Trial(case).check("passes")


def test_the_evaluator_gives_a_result_for_a_sum_over_a_dynamic_size_of_zero():
    def model(x, y):
        return x[:-1].sum(0) + y

    shapes = ({0: torch.export.Dim.AUTO}, None)
    program = mlc.lower(model, (randn(33, 5), y := randn(5)), "fused", dynamic_shapes=shapes)
    assert torch.equal(program.evaluate(randn(1, 5), y), y)


@pytest.mark.parametrize(
    ("function", "dtype"), [("softmax", "u8"), ("softmax", "i1"), ("log_softmax", "u8")]
)
def test_an_empty_result_needs_no_kernel_for_its_dtype(function, dtype):
    case = Case([f"v0 = x0.{function}(1)"], ["v0"], {"x0": Input((2, 0), dtype)})
    Trial(case).check("passes")


def test_an_infinity_in_an_integer_tensor_is_pytorchs_error():
    with pytest.raises(RuntimeError, match="without overflow"):
        mlc.compile(lambda x: x + torch.full_like(x, torch.inf))(torch.arange(4))


def test_a_scatter_keeps_its_shape_when_a_library_reads_its_source_reshaped(device):
    def model(x, w, index, rows):
        y = x.sin()
        return y.flatten(0, 1) @ w, y.index_copy(1, index, rows)

    x, w, rows = (randn(s, device=device).double() for s in ((4, 16, 8), (8, 4), (4, 2, 8)))
    args = x, w, torch.tensor([3, 1], device=device), rows
    torch.testing.assert_close(mlc.compile(model)(*args), model(*args))


@pytest.mark.parametrize("make", [lambda x: x @ x[0], lambda x: x.mT.reshape(12, 4)])
@pytest.mark.parametrize("dynamic", [False, True])
def test_results_still_share_memory_after_a_write(make, dynamic, device):
    def model(x):
        y = make(x)
        row, flat = y[0], y.flatten()
        y[1:] = 1
        return y, row, flat, make(x)

    x = randn(3, 4, 4, device=device)
    found, expected = mlc.compile(model, dynamic=dynamic, strict=True)(x), model(x)
    for results in (found, expected):
        results[0].add_(1)
    torch.testing.assert_close(found, expected)


def test_a_view_of_a_row_counted_from_the_end_is_refused_where_that_count_is_zero():
    """Tracing's offset for the view would lie one row past the end."""
    program = mlc.lower(
        lambda x, y: x[-(y.size(0) // 2)],
        (randn(4, 3), randn(4)),
        dynamic_shapes=(None, {0: Dim.AUTO}),
    )
    x = randn(5, 3)[:4]
    assert torch.equal(program.evaluate(x, randn(2)), x[-1])
    with pytest.raises(ArgumentError, match="makes s0 1"):
        program.evaluate(x, randn(1))


@pytest.mark.parametrize("name", ["passes", "cuda"])
def test_the_bias_of_a_convolution_without_input_channels_has_a_zero_gradient(name):
    shapes = {"x0": (2, 0, 5, 5), "x1": (4, 0, 3, 3), "x2": (4,)}
    inputs = {name: Input(shape, "f32") for name, shape in shapes.items()}
    Trial(Case(["v0 = F.conv2d(x0, x1, x2)"], ["v0"], inputs, gradients=True)).check(name)
