"""What forward saves, how backward frees it, and whole training steps."""

import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils.checkpoint import checkpoint

import mlc
from benchmarks.workloads import BertBlock
from mlc.runtime import host
from mlc.runtime.host import Launches
from mlc.transforms import plan_memory
from tests.support import check_compiled


def saved_by(run, *args):
    """The result, and the tensors that were saved for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        return run(*args), saved


def assert_same_gradients(ours, theirs, inputs, **tolerances):
    torch.testing.assert_close(ours, theirs, **tolerances)
    seed = torch.randn_like(ours)
    gradients = (torch.autograd.grad(result, inputs, seed) for result in (ours, theirs))
    torch.testing.assert_close(*gradients, **tolerances)


CLOSE = {"rtol": 1e-4, "atol": 1e-4}


LAYOUTS = {
    "transposed": lambda x: x.t().contiguous().t(),
    "sparse rows": lambda x: x.repeat_interleave(2, 1).repeat(1, 2)[:, : 2 * x.size(1) : 2],
    "broadcast": lambda x: x[:1].expand_as(x),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_hook_may_change_the_strides_of_saved_tensors(layout, dynamic, device):
    def model(x, w):
        return F.log_softmax(x.sin() @ w, 1)[:, :5]

    x = LAYOUTS[layout](randn(6, 8, device=device)).requires_grad_()
    w = randn(8, 1027, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.contiguous, lambda t: t):
        result = mlc.compile(model, dynamic=dynamic, strict=True)(x, w)
    assert_same_gradients(result, model(x, w), (x, w), **CLOSE)


def test_attention_saves_no_scores_at_any_size(device, target):
    block = BertBlock(32, 2).to(device)
    run = mlc.compile(block, dynamic=True, fullgraph=True, strict=True, target=target)
    for step, (batch, length) in enumerate(((3, 11), (5, 7))):
        x, mask = randn(batch, length, 32, device=device), randn(batch, 1, 1, length) > -1
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            result, saved = saved_by(run, x, mask.to(device))
        assert not [t for t in saved if t.shape[-2:] == (length, length)]
        assert_same_gradients(result, block(x, mask.to(device)), [*block.parameters()], **CLOSE)


@pytest.mark.parametrize("rows", [16, 1 << 16])
def test_an_activation_is_computed_again_only_if_it_is_large(rows, monkeypatch):
    monkeypatch.setattr(Launches, "__call__", lambda *arguments: None)
    model = nn.Sequential(nn.Linear(8, 256), nn.GELU(), nn.Linear(256, 8))
    _, saved = saved_by(mlc.compile(model), randn(rows, 8))
    assert sum(t.numel() // (rows * 256) for t in saved) == (2 if rows == 16 else 1)


def test_autocast_gives_eagers_gradients(device, target):
    model = nn.Sequential(nn.Linear(16, 32), nn.LayerNorm(32), nn.GELU(), nn.Linear(32, 8))
    model, x = model.to(device), randn(24, 16, device=device)
    with torch.autocast(device, torch.bfloat16):
        results = mlc.compile(model, strict=True, target=target)(x), model(x)
    assert_same_gradients(*results, [*model.parameters()], rtol=3e-2, atol=6e-2)


def test_checkpoints_save_only_their_inputs(device):
    blocks = [nn.Sequential(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 8)) for _ in range(3)]
    blocks = nn.ModuleList(blocks).to(device)

    def model(x):
        for block in blocks:
            x = checkpoint(block, x, use_reentrant=False)
        return x

    x = randn(5, 8, device=device)
    result, saved = saved_by(mlc.compile(model, fullgraph=True, strict=True), x)
    assert [t.shape for t in saved if len(t) == 5] == [(5, 8)] * 3
    assert_same_gradients(result, model(x), [*blocks.parameters()], **CLOSE)


def test_a_checkpoint_with_dropout_and_attention_stays_compiled(device, caplog):
    def block(x):
        return F.dropout(F.scaled_dot_product_attention(x, x, x).exp(), 0.5)

    x = randn(2, 2, 16, 8, device=device, requires_grad=True)
    result = mlc.compile(lambda x: checkpoint(block, x, use_reentrant=False), fullgraph=True)(x)
    kept = result.detach() != 0
    wide = x.double()  # Eager's own fp32 error is more than the tolerance here.
    expected = F.scaled_dot_product_attention(wide, wide, wide).exp().float() * kept * 2
    assert_same_gradients(result, expected, [x], **CLOSE)
    assert 0.35 < kept.float().mean() < 0.65 and "PyTorch runs" not in caplog.text


def test_backward_sees_the_old_value_of_a_buffer_that_forward_wrote(device):
    def model(x, count):
        y = x * (count + 1).sqrt()
        count.mul_(3)
        return y

    x, count = randn(6, device=device, requires_grad=True), torch.rand(6, device=device)
    twin, run = count.clone(), mlc.compile(model, strict=True)
    assert_same_gradients(*(f(x, c) + f(x, c) for f, c in ((run, count), (model, twin))), [x])


@pytest.mark.parametrize("in_block", [1, 4])
def test_backward_frees_what_was_saved_as_it_goes(in_block, device, monkeypatch):
    monkeypatch.setattr(plan_memory, "_FEWEST_BYTES_FREED", 1)
    layers = (layer for _ in range(4 * in_block) for layer in (nn.Linear(8, 8), nn.Tanh()))
    model, x = nn.Sequential(*layers).to(device), randn(64, 8, device=device)
    monkeypatch.setattr("mlc.dialects.host.BLOCK_BYTES", in_block * x.nbytes)
    result, saved = saved_by(mlc.compile(lambda x: model(x).sum()), x)
    watched = [weakref.ref(t) for t in saved if t.nbytes == in_block * x.nbytes and t is not x]
    saved.clear()
    alive, launch = [], Launches.__call__

    def counting(*arguments):
        alive.append(sum(watcher() is not None for watcher in watched))
        launch(*arguments)

    monkeypatch.setattr(Launches, "__call__", counting)
    assert_same_gradients(result, model(x).sum(), [*model.parameters()], **CLOSE)
    assert alive == sorted(alive, reverse=True) and alive[0] == 4 and alive[-1] == 0


@pytest.mark.parametrize("dynamic", [False, True])
def test_saved_tensors_share_memory_but_results_do_not(dynamic, device):
    layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(4)).to(device)

    def model(x):
        for layer in layers:
            x = layer(x).tanh()
        return x

    x = randn(60, 8, device=device)
    result, saved = saved_by(mlc.compile(model, dynamic=dynamic), x)
    activations = [t for t in saved if t.shape == x.shape and t is not x]
    assert len(activations) == 4 and len({t.untyped_storage().data_ptr() for t in activations}) <= 2
    assert result.untyped_storage().nbytes() == result.nbytes
    assert_same_gradients(result, model(x), [*layers.parameters()], **CLOSE)


class Tower(nn.Sequential):
    """It saves six activations of 2 KB."""

    def __init__(self):
        super().__init__(*(layer for _ in range(6) for layer in (nn.Linear(8, 8), nn.Tanh())))

    def forward(self, x):
        return super().forward(x).sum(0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_small_tensors_are_saved_as_one_block(dtype, device, target):
    model, x = Tower().to(device, dtype), randn(64, 8, device=device, dtype=dtype)
    result, saved = saved_by(mlc.compile(model, strict=True, target=target), x)
    made = [t for t in saved if t is not x and not isinstance(t, nn.Parameter)]
    assert [t.shape for t in made] == [(6 * x.numel(),)]
    assert_same_gradients(result, model(x), [*model.parameters()], **CLOSE)


@pytest.mark.parametrize("pipeline", ["", "remove plan-memory"])
def test_planning_removes_a_blocks_copies(pipeline, device, monkeypatch):
    called, find = set(), host.operator
    monkeypatch.setattr(host, "operator", lambda name: called.add(name) or find(name))
    model, x = Tower().to(device), randn(64, 8, device=device)
    result = mlc.compile(model, strict=True, pipeline=pipeline)(x)
    assert_same_gradients(result, model(x), [*model.parameters()], **CLOSE)
    assert called == ({"aten.cat.default", "aten.slice_copy.Tensor"} if pipeline else set())


@pytest.mark.parametrize("start", [1, 4])
def test_a_hook_may_hand_a_block_back_inside_other_memory(start, device):
    def moved(t):
        return F.pad(t.detach().flatten(), (start, 0))[start:].view(t.shape)

    model, x = Tower().to(device), randn(64, 8, device=device)
    with torch.autograd.graph.saved_tensors_hooks(moved, lambda t: t):
        result = mlc.compile(model, strict=True)(x)
    assert_same_gradients(result, model(x), [*model.parameters()], **CLOSE)


@pytest.mark.parametrize("backend", ["eager", "mlc"])
def test_compiled_autograd_takes_a_block_apart(backend, device):
    model, x = Tower().to(device), randn(64, 8, device=device)
    expected = torch.autograd.grad(model(x).sum(), [*model.parameters()])
    loss = mlc.compile(model, strict=True)(x).sum()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend=backend)):
        loss.backward()
    torch.testing.assert_close([p.grad for p in model.parameters()], expected, **CLOSE)


def test_backward_leaves_a_retained_block_as_it_was(device):
    class Marked(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x @ x)
            return x + 1

        @staticmethod
        def backward(ctx, gradient):
            [square] = ctx.saved_tensors
            return square.index_add(0, torch.arange(8, device=gradient.device), gradient)

    def model(x):
        for _ in range(5):
            x = Marked.apply(x)
        return x.sum()

    x = randn(8, 8, device=device, requires_grad=True)
    loss, expected = mlc.compile(model, strict=True)(x), torch.autograd.grad(model(x), x)
    for _ in range(2):
        found = torch.autograd.grad(loss, x, retain_graph=True)
        torch.testing.assert_close(found, expected, **CLOSE)


@pytest.mark.parametrize("use", ["loss", "returned", "fallback"])
def test_logits_of_an_odd_vocabulary_are_padded_if_only_saved(use, device):
    head = nn.Linear(16, 1027, device=device, dtype=torch.float16)
    x, labels = randn(2, 5, 16, device=device), torch.randint(1027, (10,), device=device)

    def model(x):
        logits = head(x.half())
        loss = F.cross_entropy(logits.float().flatten(0, 1), labels)
        if use == "fallback":
            return loss + torch.special.i0(logits[1, 1:]).mean()
        return (loss, logits) if use == "returned" else loss

    result, saved = saved_by(mlc.compile(model), x)
    assert any(1088 in t.stride() for t in saved) == (use != "returned")
    expected = model(x)
    if use == "returned":
        assert result[1].stride() == expected[1].stride()
        result, expected = sum(result), sum(expected)
    assert_same_gradients(result, expected, [*head.parameters()], rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_gelus_gradient_is_right_for_every_half(dtype, device, target):
    x = torch.arange(-(2**15), 2**15).short().view(dtype).to(device)

    def slope(x):
        return torch.ops.aten.gelu_backward(torch.ones_like(x), x)

    found, exact = mlc.compile(slope, target=target)(x).double(), slope(x.double())
    torch.testing.assert_close(found, exact, rtol=torch.finfo(dtype).eps, atol=1e-5, equal_nan=True)


def test_a_repeated_activation_shares_the_epilogue_of_its_gradient(device, target):
    def backward(grad, weight, x):
        gate = x.tanh()
        return (grad @ weight) * (1 - gate * gate), x * gate

    args = [randn(shape, dtype=torch.float16) for shape in ((130, 64), (64, 72), (130, 72))]
    assert mlc.lower(backward, args, target=target).report().launches == 1
    check_compiled(backward, args, device, target)


@pytest.mark.gpu
def test_addresses_that_cycle_are_not_patched(monkeypatch):
    from mlc.runtime import driver

    def model(*tensors):
        return [t.sum(0).exp() * t for t in tensors]

    sets = [[randn(8, 8 + n, device="cuda") for n in range(40)] for _ in range(2)]
    run, updates, update = mlc.compile(model), [], driver.Graph.update
    monkeypatch.setattr(driver.Graph, "update", lambda *a: updates.append(update(*a)))
    for step in range(16):
        if step == 12:
            updates.clear()
        torch.testing.assert_close(run(*sets[step % 2]), model(*sets[step % 2]), **CLOSE)
    assert not updates


@pytest.mark.gpu
def test_peak_memory_is_no_higher_than_inductors():
    blocks = nn.ModuleList(BertBlock() for _ in range(6)).cuda()
    x, mask = randn(32, 128, 768, device="cuda"), torch.ones(32, 1, 1, 128, device="cuda") > 0

    def loss(x):
        for block in blocks:
            x = block(x, mask)
        return x.square().mean()

    peaks = {}
    for backend in ("inductor", "mlc"):
        run = torch.compile(loss, backend=backend)
        for _ in range(3):
            blocks.zero_grad()
            torch.cuda.reset_peak_memory_stats()
            run(x).backward()
        peaks[backend] = torch.cuda.max_memory_allocated()
    assert peaks["mlc"] <= peaks["inductor"], peaks


@pytest.mark.parametrize("holder", ["nobody", "graph", "user"])
def test_backward_overwrites_logits_only_if_nothing_else_holds_them(holder, device, monkeypatch):
    def model(x, w, labels):
        return F.cross_entropy(x @ w, labels)

    def reuse(old, *layout):
        new = real_reuse(old, *layout)
        in_place.append(new.data_ptr() == old.data_ptr())
        return new

    real_reuse, in_place = host.reuse, []
    monkeypatch.setattr(host, "reuse", reuse)
    monkeypatch.setattr("mlc.dialects.host.BLOCK_BYTES", 1024)
    x, w = (torch.randn(s, device=device, requires_grad=True) for s in ((24, 16), (16, 72)))
    labels = torch.randint(72, (24,), device=device)
    expected = torch.autograd.grad(model(x, w, labels), (x, w))
    compiled, args = mlc.compile(model, strict=True), (x, w, labels)
    loss, held = saved_by(compiled, *args) if holder == "user" else (compiled(*args), [])
    before = [tensor.clone() for tensor in held]
    for is_last in (False, True)[holder != "graph" :]:
        found = torch.autograd.grad(loss, (x, w), retain_graph=not is_last)
        torch.testing.assert_close(found, expected)
    assert in_place == {"nobody": [True], "graph": [False, True], "user": [False]}[holder]
    torch.testing.assert_close(held, before, rtol=0, atol=0)


def test_a_result_made_without_gradients_can_take_some_in_place(device):
    """The traced group norm ends in a view, and eager's does not."""
    x, bias = randn(3, 6, 4, device=device), randn(4, device=device, requires_grad=True)
    with torch.no_grad():
        result = mlc.compile(lambda x: F.group_norm(x, 2), dynamic=True, strict=True)(x)
    result += bias
    (gradient,) = torch.autograd.grad(result.sum(), bias)
    assert gradient.tolist() == [result.numel() / 4] * 4


def test_compiled_autograd_gives_eagers_gradients(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.GELU()).to(device)
    x = randn(5, 8, device=device)
    expected = torch.autograd.grad(model(x).square().sum(), list(model.parameters()))
    with torch._dynamo.config.patch(compiled_autograd=True):
        mlc.compile(lambda: model(x).square().sum().backward())()
    torch.testing.assert_close(tuple(p.grad for p in model.parameters()), expected)
