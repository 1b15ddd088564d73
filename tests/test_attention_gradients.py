"""Attention trains as one op each way, within the accuracy contract."""

import pytest
import torch
import torch.nn.functional as F

import mlc
from benchmarks import accuracy
from mlc.dialects.kernel import kernels_of
from mlc.dialects.levels import LEVELS
from mlc.importers.torch_hooks.aot import attention_kept_whole
from mlc.targets import target_of
from tests.support import assert_every_level_parses_back, bfloat, half
from tests.test_schedules import distinct_kinds


def padding(queries, keys, dtype):
    mask = torch.rand(2, 1, queries, keys) < 0.7
    mask[0, 0, 3] = False
    return mask


def huge_bias(queries, keys, dtype):
    """Its first row is all -1e4, which a sum of the maximum and a logarithm would round away."""
    bias = torch.randn(1, 2, queries, keys).masked_fill(torch.rand(queries, keys) < 0.3, -1e4)
    bias[..., 0, :] = -1e4
    return bias.to(dtype)


def learned_bias(queries, keys, dtype):
    return torch.randn(2, 1, keys, dtype=dtype).requires_grad_()


CASES = {
    "plain": {},
    "causal": {"queries": 200, "keys": 200, "is_causal": True, "dtype": bfloat},
    "more_keys": {"queries": 70, "keys": 290, "is_causal": True},
    "more_queries": {"queries": 150, "keys": 33, "is_causal": True, "widths": (72, 72)},
    "padding": {"mask": padding},
    "huge_bias": {"mask": huge_bias, "scale": 0.3},
    "learned_bias": {"mask": learned_bias, "queries": 40, "keys": 24},
    "grouped": {"heads": 1, "enable_gqa": True, "widths": (128, 128)},
    "unequal_widths": {"widths": (24, 136)},
    "odd_width": {"widths": (20, 20)},
    "fp32": {"dtype": torch.float32, "is_causal": True},
    "fp64": {"dtype": torch.float64, "mask": padding, "queries": 9, "keys": 11},
}


def example(
    device, queries=90, keys=77, widths=(32, 32), heads=2, dtype=half, mask=None, **options
):
    def model(q, k, v, mask=None):
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, **options)

    shapes = (queries, 2, widths[0]), (keys, heads, widths[0]), (keys, heads, widths[1])
    args = [torch.randn(2, *shape, dtype=dtype).requires_grad_() for shape in shapes]
    args += [mask(queries, keys, dtype)] if mask else []
    return model, [x.detach().to(device).requires_grad_(x.requires_grad) for x in args]


def with_gradients(model, args):
    result = model(*args)
    weights = torch.randn(result.shape, generator=torch.Generator().manual_seed(1)).bfloat16()
    trained = [x for x in args if x.requires_grad]
    return [result.detach(), *torch.autograd.grad(result, trained, weights.to(result))]


def assert_accurate(found, model, args):
    wide = [x.double() if x.is_floating_point() else x for x in args]
    eager, exact = with_gradients(model, args), with_gradients(model, wide)
    assert all(x.isfinite().all() for x in found)
    for error, reference, allowed in accuracy.errors(found, eager, exact):
        assert error <= max(allowed, 1e-13), f"error {error:.2e}, and eager's is {reference:.2e}"
    return eager


@pytest.mark.parametrize("name", CASES)
def test_gradients_keep_the_contract(name, device, target):
    model, args = example(device, **CASES[name])
    found = with_gradients(mlc.compile(model, strict=True, target=target), args)
    assert found[0].stride() == assert_accurate(found, model, args)[0].stride()


@pytest.mark.parametrize("dtype", [half, torch.float32])
def test_both_passes_drop_the_same_weights(dtype, device, target):
    def model(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, dropout_p=0.25)

    def with_mask(q, k, v):
        return ((q @ k.mT / 8).softmax(-1) * kept / 0.75) @ v

    q, k = (torch.randn(2, 3, n, 64, dtype=dtype, device=device).requires_grad_() for n in (75, 64))
    # With these values, the result is the weights.
    args = q, k, torch.eye(64, dtype=dtype, device=device).repeat(2, 3, 1, 1).requires_grad_()
    compiled = mlc.compile(model, strict=True, target=target)
    found = with_gradients(compiled, args)
    kept = found[0] != 0
    assert 0.73 < kept.float().mean() < 0.77
    assert 0.6 < (kept == (compiled(*args) != 0)).float().mean() < 0.65
    assert_accurate(found, with_mask, args)


def test_pytorch_can_run_the_traced_operators():
    """A graph that falls back as a whole relies on this."""
    for name in ("huge_bias", "grouped", "more_keys", "learned_bias"):
        model, args = example("cpu", **CASES[name])
        with attention_kept_whole(), torch._dispatch.python.enable_python_dispatcher():
            found = with_gradients(model, args)
        assert_accurate(found, model, args)


def test_one_compilation_serves_every_batch_and_length(device, target):
    compiled = mlc.compile(example(device, is_causal=True)[0], target=target, dynamic=True)
    for number, length in enumerate((70, 131, 9)):
        model, args = example(device, queries=length, keys=length, is_causal=True)
        with torch.compiler.set_stance("fail_on_recompile" if number else "default"):
            assert_accurate(with_gradients(compiled, args), model, args)


def test_keys_and_values_of_separately_traced_lengths_are_matched(device):
    model, args = example(device, mask=padding)
    torch._dynamo.maybe_mark_dynamic(args[2], 1)
    assert_accurate(with_gradients(mlc.compile(model, strict=True), args), model, args)


CHAIN = """
mlc.config target "{target}" multiprocessors 2
mlc.func @main(%a: f16[3, 200, 40], %b: f16[3, 150, 40],
               %c: f16[3, 200, 40], %d: f16[3, 150, 40]) {{
  %0, %1 = graph.chain %a, %b, %c, %d triangle "upper" : f32[3, 200, 40], f32[3, 200, 40]
      (%first: f32, %second: f32) {{
    mlc.return %second, %first
  }}
  mlc.return %0, %1
}}
"""


def test_every_level_and_every_kind_of_schedule_agree(device, target):
    # Products of small integers are exact in half precision.
    a, b, c, d = args = [torch.randint(-3, 4, (3, n, 40)).to(device, half) for n in (200, 150) * 2]
    expected = (c @ d.mT).triu().float() @ b.float(), (a @ b.mT).triu().float() @ d.float()
    program = mlc.Program.parse(CHAIN.format(target=target))
    assert_every_level_parses_back(program)
    for level in LEVELS:
        torch.testing.assert_close(program.lower(level).evaluate(*args), expected, rtol=0, atol=0)
    program = program.lower("fused")
    (kernel,) = kernels_of(program.module).values()
    for schedule in distinct_kinds(target_of(program.module).schedules(kernel)):
        kernel.schedule = schedule
        torch.testing.assert_close(program.build()(*args), expected, rtol=0, atol=0)
    assert all(program.build().cubins().values())


@pytest.mark.parametrize(("offset", "is_dropped"), [(0, True), (99, True), (1, False)])
def test_a_constant_mask_that_a_flag_can_express_is_dropped(
    offset, is_dropped, device, tmp_path, monkeypatch
):
    def model(q, k, v):
        positions = torch.ones(40, device=q.device).cumsum(0)
        return F.scaled_dot_product_attention(q, k, v, positions <= positions[:, None] + offset)

    monkeypatch.setenv("MLC_DUMP_DIR", str(tmp_path))
    args = [torch.randn(1, 2, 40, 16, dtype=half, device=device).requires_grad_() for _ in range(3)]
    compiled = mlc.compile(model, strict=True)
    assert_accurate(with_gradients(compiled, args), model, args)
    with torch.no_grad():
        torch.testing.assert_close(compiled(*args), model(*args), rtol=1e-2, atol=2e-3)
    texts = [path.read_text() for path in tmp_path.glob("*/graph.mlir")]
    assert ["i1[" not in text.replace("i1[1, 2, 40, 1]", "") for text in texts] == [is_dropped] * 3
