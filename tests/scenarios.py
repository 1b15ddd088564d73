"""Sequences of calls that tensor compilers have got wrong.

Each takes a `compile` function and a device, and returns everything that can be observed.
"""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support import shares_storage

SCENARIOS = {}
NAN, INF = math.nan, math.inf


def scenario(tolerance=None):
    def register(run):
        SCENARIOS[run.__name__] = run, tolerance
        return run

    return register


class Random:
    """Seeded inputs that depend on neither the device nor the global generator."""

    def __init__(self, seed, device):
        self.generator = torch.Generator().manual_seed(seed)
        self.device = device

    def randn(self, *shape, dtype=torch.float32, grad=False):
        values = torch.randn(shape, generator=self.generator)
        return values.to(self.device, dtype).requires_grad_(grad)

    def randint(self, low, high, *shape, dtype=torch.int64):
        return torch.randint(low, high, shape, generator=self.generator).to(self.device, dtype)

    def init(self, module):
        for name, tensor in module.to(self.device).state_dict().items():
            if tensor.is_floating_point():
                values = 0.4 * self.randn(*tensor.shape)
                tensor.copy_(values.exp() if name.endswith("running_var") else values)
        return module


def grads(module):
    return {name: weight.grad.clone() for name, weight in module.named_parameters()}


# Views and mutation


@scenario()
def history_buffer_slides(compile, device):
    """A buffer overwritten with a shifted copy of itself is read before it is written."""

    class DelayLine(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("history", torch.zeros(37, 20))

        def forward(self, frames):
            joined = torch.cat([frames, self.history])
            self.history.copy_(joined[:37])
            return joined[37:] * 2

    random = Random(1, device)
    line = random.init(DelayLine())
    step = compile(line)
    return [(step(random.randn(3, 20)), line.history.clone()) for _ in range(3)]


@scenario()
def writes_through_views_reach_the_input(compile, device):
    """Writes through views land in the caller's storage, in order, and nowhere else."""

    def edit(grid):
        before = grid.sum(1)
        columns = grid.transpose(0, 1)
        columns[1::2].neg_()
        grid.diagonal().add_(before)
        return before, columns

    canvas = Random(2, device).randn(7, 9)
    before, columns = compile(edit)(canvas[1:6, 2:8])
    return before, columns, columns.stride(), shares_storage(columns, canvas), canvas


# Output strides and aliasing


@scenario()
def output_strides_match_eager(compile, device):
    """Each output has eager's strides, so the caller's view() keeps working."""

    def pick(volume, rows):
        moved = volume.movedim(0, 2).tanh()
        return {"moved": moved, "picked": moved.index_select(0, rows), "dense": moved.contiguous()}

    random = Random(3, device)
    outputs = compile(pick)(random.randn(4, 5, 7), random.randint(0, 5, 3))
    return {"values": outputs, "strides": {name: t.stride() for name, t in outputs.items()}}


@scenario()
def fresh_outputs_own_their_storage(compile, device):
    """An output that is a new tensor in eager aliases no input and no other output."""

    def refresh(table, slots, rows, gain):
        updated = table.index_put((slots,), rows)
        table.copy_(updated)
        return updated, gain * 1, gain.exp(), gain.exp()

    random = Random(4, device)
    table, gain = random.randn(6, 4), random.randn(4)
    slots = torch.tensor([4, 1], device=device)
    outputs = compile(refresh)(table, slots, random.randn(2, 4), gain)
    aliases = [[shares_storage(out, t) for t in (table, gain, *outputs)] for out in outputs]
    for out in outputs:
        out.add_(10)
    return {"aliases": aliases, "outputs": outputs, "table": table, "gain": gain}


# Input layout


@scenario()
def offset_changes_between_calls(compile, device):
    """Code compiled for an aligned input handles any offset, in views and gradients too."""

    def energy(window, weight):
        return (window * weight).square().sum(), window[3:]

    random = Random(5, device)
    stream, weight = random.randn(160), random.randn(64, grad=True)
    run, results = compile(energy), []
    for start in (0, 1, 64, 7):
        loss, tail = run(stream[start : start + 64], weight)
        results.append((loss, tail, tail.storage_offset(), torch.autograd.grad(loss, weight)))
    return results


@scenario()
def broadcast_input_then_dense_input(compile, device):
    """A stride-0 input acts as a full tensor, and a later dense input is not broadcast."""

    def deposit(base, rows, amounts):
        return base.index_add(0, rows, amounts) + base.sum(0)

    random = Random(6, device)
    rows, amounts = torch.tensor([3, 0], device=device), random.randn(2, 6)
    bases = [random.randn(6).expand(5, 6), random.randn(5, 6), random.randn(5, 1).expand(5, 6)]
    run = compile(deposit)
    return [run(base, rows, amounts) for base in bases], bases


# Size 0 and size 1


@scenario()
def empty_and_single_element_dims(compile, device):
    """Dims of size 0 and 1 give eager's values, reduction identities and gradients."""

    def head(main, extra, weight):
        joined = torch.cat([main, extra.sigmoid()], 1)
        return joined @ weight, extra.sum(1), extra.mean(1), (extra > 0).all(1)

    random = Random(7, device)
    run, results = compile(head, dynamic=True), []
    for batch, width in [(4, 0), (0, 2), (1, 1)]:
        weight = random.randn(3 + width, 6, grad=True)
        outputs = run(random.randn(batch, 3), random.randn(batch, width), weight)
        results.append((outputs, torch.autograd.grad(outputs[0].sum(), weight)))
    return results


# Dynamic shapes and scalars


@scenario()
def batch_size_changes_while_training(compile, device):
    """Forward and backward use each call's batch size and the optimizer's latest weights."""
    random = Random(8, device)
    net = random.init(
        nn.Sequential(nn.Linear(6, 10), nn.LayerNorm(10), nn.GELU(), nn.Linear(10, 4))
    )
    optimizer = torch.optim.SGD(net.parameters(), lr=0.2)
    loss_of = compile(lambda x, labels: F.cross_entropy(net(x), labels))
    results = []
    for batch in (16, 8, 67, 3, 1):
        optimizer.zero_grad()
        loss = loss_of(random.randn(batch, 6), random.randint(0, 4, batch))
        loss.backward()
        results.append((loss, grads(net)))
        optimizer.step()
    return results


@scenario()
def python_float_changes_between_calls(compile, device):
    """Every use of a Python float sees the value passed to this call."""

    def limit(x, bound):
        return (x * bound).clamp(-bound, bound), F.leaky_relu(x, bound / 10)

    x = Random(9, device).randn(5, 9)
    run = compile(limit)
    return [run(x, bound) for bound in (0.5, 1.5, 2.25, 0.125, 1.5)]


# Types, rounding and overflow


@scenario(tolerance=0)
def explicit_narrowing_casts_round(compile, device):
    """A cast to bf16 or fp16 rounds and overflows even when it is widened again at once."""

    def split(x):
        return x - x.bfloat16().float(), x.half().float().isinf()

    x = Random(10, device).randn(40) * 60_000
    return compile(split)(x)


@scenario()
def half_reductions_accumulate_in_fp32(compile, device):
    """Long fp16 and bf16 reductions neither stall nor overflow on the way to the result."""

    def summarize(half, brain):
        return half.mean(1), half.softmax(1).sum(1), brain.sum(1), brain.cumsum(1)[:, -1]

    x = Random(11, device).randn(2, 3001).abs() + 50
    return compile(summarize)(x.half(), x.bfloat16())


@scenario()
def integer_types_wrap_and_promote(compile, device):
    """Narrow integers wrap after each operation, and mixed types promote as in eager."""

    def mix(a, b, signed, scalar):
        return {
            "wrapped": (a + b) // 2,
            "widened": (a - b).float(),
            "mixed_sign": a + signed,
            "zero_dim": a.half() * scalar,
            "float_bound": signed.clamp(min=0.5),
            "total": a.sum(),
        }

    random = Random(12, device)
    a, b = random.randint(100, 256, 2, 35, dtype=torch.uint8)
    signed = random.randint(-128, 128, 35, dtype=torch.int8)
    return compile(mix)(a, b, signed, random.randn(dtype=torch.float64))


# NaN, infinity, signed zero and ties


@scenario()
def nan_propagates_through_min_and_max(compile, device):
    """NaN survives max, min, clamp, relu and a product with zero, from either operand."""

    def bounds(a, b):
        return a.maximum(b), a.minimum(b), a.clamp(-1, 1), a.relu(), a.amax(1), a.amin(1), a * 0

    a, b = Random(13, device).randn(2, 5, 37)
    a[0, 0] = a[1, 20] = a[2, 36] = b[3, 5] = NAN
    a[3, 9], a[4] = INF, -INF
    return compile(bounds)(a, b)


@scenario()
def arg_reductions_pick_the_first_winner(compile, device):
    """argmax and argmin return the first tie or first NaN, in logical order."""

    def winners(x):
        return x.argmax(1), x.argmin(1), x.min(0).indices, x[:3].t().argmax()

    x = Random(14, device).randint(0, 3, 6, 70, dtype=torch.float32)
    x[0, :9] = 1
    x[3], x[4, 41], x[4, 66], x[5] = -INF, NAN, NAN, INF
    return compile(winners)(x)


@scenario()
def fully_masked_rows(compile, device):
    """A row with no visible key is zero in fused attention and NaN when written by hand."""

    def attend(q, k, v, visible):
        scores = (q @ k.mT / math.sqrt(8)).masked_fill(~visible, -INF)
        return F.scaled_dot_product_attention(q, k, v, visible), scores.softmax(-1) @ v

    random = Random(15, device)
    q, k, v = random.randn(1, 2, 4, 8), random.randn(1, 2, 70, 8), random.randn(1, 2, 70, 8)
    first_visible = torch.tensor([[0], [70], [66], [69]], device=device)
    return compile(attend)(q, k, v, torch.arange(70, device=device) >= first_visible)


@scenario()
def zero_keeps_its_sign(compile, device):
    """Negation, addition of zero, ceil and abs give the zero that IEEE 754 prescribes."""

    def poles(x):
        return {"neg": 1 / -x, "add": 1 / (x + 0.0), "ceil": 1 / x.ceil(), "abs": 1 / x.abs()}

    return compile(poles)(torch.tensor([0.0, -0.0, -0.25, 3.0, -7.0], device=device).repeat(7))


# Integer division


@scenario()
def floor_division_of_negatives(compile, device):
    """// rounds down and trunc rounds to zero, for data and for index arithmetic alike."""

    def divide(a, b):
        offsets = torch.arange(a.shape[0], device=a.device) - 20
        return a // b, a // 4, a % b, a.div(b, rounding_mode="trunc"), offsets // 3, offsets % 7

    a = torch.arange(-18, 18, device=device)
    b = torch.tensor([5, -5, 2, -3], device=device).repeat(9)
    return compile(divide)(a, b)


# Variance


@scenario(tolerance=1e-2)
def variance_with_a_large_mean(compile, device):
    """Variance and layer norm stay accurate when the mean dwarfs the spread."""

    def normalize(x):
        return x.var(1), x.std(0), F.layer_norm(x, x.shape[1:])

    return compile(normalize)(Random(16, device).randn(6, 300) + 4000)


# Indices


@scenario()
def negative_and_repeated_indices(compile, device):
    """Negative indices wrap, and repeats add up in index_put and in a lookup's gradient."""

    def route(table, index, updates):
        return table[index] * updates, table.index_put((index,), updates, accumulate=True)

    random = Random(17, device)
    table, updates = random.randn(5, 3, grad=True), random.randn(40, 3, grad=True)
    looked_up, added = compile(route)(table, random.randint(-5, 5, 40), updates)
    (looked_up.sum() + added.square().sum()).backward()
    return looked_up, added, table, table.grad, updates.grad


# Attention rewrites


@scenario()
def attention_keeps_scale_mask_and_dropout(compile, device):
    """Hand-written attention keeps its own scale, the meaning of its mask and its dropout."""

    def attend(q, k, v, mask, p):
        q, k, v = (t.permute(0, 2, 1, 3) for t in (q, k, v))
        weights = (q @ k.transpose(-2, -1) / 1.7 + mask).softmax(-1)
        return (F.dropout(weights, p) if p else weights) @ v

    random = Random(19, device)
    q, k = random.randn(2, 16, 3, 16), random.randn(2, 16, 3, 16)
    v = torch.eye(16, device=device)[:, None].repeat(2, 1, 3, 1)  # The output is the weights.
    bias = random.randn(2, 1, 16, 16)
    run = compile(attend)
    plain, dropped = run(q, k, v, bias, 0), run(q, k, v, bias, 0.5)
    kept = dropped != 0
    return {
        "float_mask": plain,
        "bool_mask_adds_one": run(q, k, v, bias > 0, 0),
        "drops_half": 0.4 < kept.float().mean().item() < 0.6,
        "kept_are_rescaled": torch.where(kept, dropped / 2, plain),
    }


# Convolution and batch norm folding


@scenario()
def shared_conv_feeds_several_norms(compile, device):
    """Folding a batch norm into a convolution leaves the convolution's other uses alone."""
    random = Random(20, device)
    conv = random.init(nn.Conv2d(4, 6, 3, padding=1, groups=2))
    left = random.init(nn.BatchNorm2d(6, eps=0.1)).eval()
    right = random.init(nn.BatchNorm2d(6, affine=False)).eval()

    def towers(a, b):
        features = conv(a)
        return left(features) + features, right(conv(b))

    with torch.no_grad():
        outputs = compile(towers)(random.randn(2, 4, 5, 5), random.randn(2, 4, 5, 5))
    return outputs, conv.weight, conv.bias


# Weights changed after compiling


@scenario()
def weights_replaced_after_compile(compile, device):
    """The next call sees new weights, whether copied in, assigned or edited through .data."""
    random = Random(21, device)

    def build():
        return random.init(nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 3))).eval()

    net, x = build(), random.randn(4, 8)
    run = compile(net)
    with torch.no_grad():
        results = {"initial": run(x)}
        net.load_state_dict(build().state_dict())
        results["copied"] = run(x)
        net.load_state_dict(build().state_dict(), assign=True)
        results["assigned"] = run(x)
        net[0].weight.data.mul_(-1)
        results["edited"] = run(x)
    return results


# Lifetime of outputs


@scenario()
def earlier_outputs_survive_later_calls(compile, device):
    """Outputs kept by the caller, or fed back in, are not overwritten by a later call."""
    random = Random(22, device)
    weight, states = random.randn(9, 9), [random.randn(2, 9)]
    step = compile(lambda state: (state @ weight).sin() + state.flip(1))
    for _ in range(5):
        states.append(step(states[-1]).detach())
    return states


# Dropout


@scenario()
def dropout_mask_is_shared_with_backward(compile, device):
    """Backward applies the mask that forward drew, even when it is recomputed."""

    def block(x):
        return F.dropout(x.mT.contiguous(), 0.25)

    x = (Random(23, device).randn(4, 24, 32).abs() + 1).requires_grad_()
    run = compile(lambda x: checkpoint(block, x, use_reentrant=False))
    outputs = [run(x), run(x)]
    masks = [(out != 0).mT for out in outputs]
    backward = [torch.autograd.grad(out.sum(), x)[0] for out in outputs]
    return {
        "gradient_error": [grad - mask / 0.75 for grad, mask in zip(backward, masks)],
        "keep_rate": [0.7 < mask.float().mean().item() < 0.8 for mask in masks],
        "calls_independent": 0.55 < (masks[0] == masks[1]).float().mean().item() < 0.7,
    }


# Gradient accumulation and retained graphs


@scenario()
def gradients_accumulate_over_microbatches(compile, device):
    """Gradients add up across calls, also when several forwards precede their backwards."""
    random = Random(24, device)
    net = random.init(nn.Sequential(nn.Linear(5, 12), nn.SiLU(), nn.Linear(12, 2)))
    loss_of = compile(lambda x: net(x).square().mean())
    for _ in range(3):
        loss_of(random.randn(4, 5)).backward()
    in_turn = grads(net)
    for loss in [loss_of(random.randn(4, 5)) for _ in range(3)]:
        loss.backward()
    return in_turn, grads(net)


@scenario()
def retained_graph_runs_backward_again(compile, device):
    """A backward pass with retain_graph leaves the saved activations intact."""
    random = Random(25, device)
    net = random.init(nn.Sequential(nn.Linear(7, 7), nn.LayerNorm(7), nn.Tanh(), nn.Linear(7, 7)))
    out = compile(net)(random.randn(5, 7))
    losses = [out.abs().mean(), out.sin().sum()]
    probes = [torch.autograd.grad(loss, net[0].weight, retain_graph=True) for loss in losses]
    sum(losses).backward()
    return out, probes, grads(net)


# Autocast


@scenario()
def fp32_region_inside_autocast(compile, device):
    """A region with autocast off stays fp32, in backward too, while the rest is bf16."""
    device_type = torch.device(device).type

    def project(x, low, high):
        with torch.autocast(device_type, torch.bfloat16):
            hidden = x @ low
            with torch.autocast(device_type, enabled=False):
                return hidden, hidden.float() @ high

    random = Random(26, device)
    # Small integers keep the bf16 product exact, so the fp32 results compare tightly.
    x, low = random.randint(-3, 4, 2, 8, 8, dtype=torch.float32)
    high = random.randn(8, 3, grad=True)
    hidden, out = compile(project)(x, low, high)
    out.backward(random.randn(8, 3))
    return hidden, out, high.grad


# Faults that AOTAutograd has by default


@scenario()
def autocast_around_the_call_spares_fp32_backward(compile, device):
    """A region that turns autocast off keeps fp32 in backward too."""

    def score(x, weight):
        with torch.autocast(x.device.type, enabled=False):
            return (x @ weight).square().sum()

    random = Random(41, device)
    x, weight = random.randn(12, 40), random.randn(40, 9, grad=True)
    with torch.autocast(x.device.type, torch.bfloat16):
        loss = compile(score)(x, weight)
    return loss, torch.autograd.grad(loss, weight)


@scenario()
def graph_is_retained_after_an_ordinary_backward(compile, device):
    """`retain_graph` works on any step, not only when the first step used it."""
    random = Random(42, device)
    net = random.init(nn.Sequential(nn.Linear(6, 10), nn.GELU(), nn.Linear(10, 2)))
    run = compile(net)
    run(random.randn(5, 6)).sum().backward()
    loss = run(random.randn(5, 6)).sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return grads(net)


def _bump(written, read):
    written.add_(1)
    return read * 2


@scenario()
def inputs_overlap_only_on_a_later_call(compile, device):
    """A write to one input is seen through another that shares its memory."""
    random = Random(43, device)
    run, line = compile(_bump), random.randn(12)
    return run(random.randn(8), random.randn(8)), run(line[:8], line[4:]), line


@scenario()
def overlap_moves_between_calls(compile, device):
    """Inputs that overlapped while compiling may later overlap elsewhere, or not at all."""
    random = Random(44, device)
    run, line = compile(_bump), random.randn(16)
    starts = [(0, 4), (0, 4), (1, 5), (0, 2), (0, 8)]
    return [(run(line[a : a + 8], line[b : b + 8]), line.clone()) for a, b in starts]


@scenario()
def longer_inputs_overlap_at_the_same_addresses(compile, device):
    run, line = compile(_bump, dynamic=True), Random(45, device).randn(24)
    return [run(line[:length], line[8 : 8 + length]) for length in (6, 12, 6)], line


@scenario()
def input_is_overwritten_from_a_fallbacks_view_of_it(compile, device):
    def reverse(x):
        x.copy_(x.view(torch.int32).flip(0) >> 20)

    x = Random(46, device).randn(9000)
    compile(reverse)(x)
    return x


@scenario()
def equal_sizes_are_written_differently(compile, device):
    """`a*b` rows meet `c` rows in every kind of operator."""

    def meet(x, y, rows):
        flat = x.flatten(0, 1)
        picked = flat[rows, (x[..., 0].flatten() > 0).long()]
        attended = F.scaled_dot_product_attention(y[None], flat[None], y[None], flat @ y.t() > -9)
        y += flat
        return flat * y, flat.t() @ y, torch.cat([flat, y], 1), picked, attended

    random, run, results = Random(48, device), compile(meet, dynamic=True), []
    for a, b in ((2, 3), (5, 7)):
        y = random.randn(a * b, 8)
        results.append((run(random.randn(a, b, 8), y, random.randint(0, a * b, a * b)), y))
    return results


@scenario()
def a_derived_size_of_one_broadcasts(compile, device):
    run = compile(lambda x, y: (x[::4] + y, x[::4].expand_as(y) * 2), dynamic=True)
    random = Random(49, device)
    return [run(random.randn(a), random.randn(b)) for a, b in ((3, 6), (4, 9), (20, 5))]


@scenario()
def cpu_scalars_change_between_calls(compile, device):
    """A 0-d tensor on the CPU may meet tensors on any device, and stays on the CPU itself."""

    def scale(x, factor):
        doubled = factor * 2
        return x * doubled + factor, doubled

    run, x = compile(scale), Random(47, device).randn(5, 9)
    return [run(x, torch.tensor(factor)) for factor in (0.5, -3.0, 7.0)]


# Writes between forward and backward


@scenario()
def input_and_result_are_overwritten_before_backward(compile, device):
    """Backward depends on no tensor of the caller's that eager would not have saved."""

    def model(x, weight):
        hidden = (x + 1) @ weight
        return hidden, (hidden * 2).sin() * (hidden * 3).cos()

    random = Random(50, device)
    x, weight = random.randn(3, 5), random.randn(5, 5, grad=True)
    hidden, result = compile(model)(x, weight)
    x.zero_()
    return torch.autograd.grad(hidden.relu_().sum() + result.sum(), weight)


@scenario()
def differentiable_input_is_written(compile, device):
    def model(hidden):
        hidden.t()[1:].mul_(3)
        return hidden[0], hidden.sin()

    x = Random(51, device).randn(4, 5, grad=True)
    row, waves = compile(model)(hidden := x * 1)
    (row.sum() + waves.sum() + hidden.cos().sum()).backward()
    return row, waves, hidden, x.grad, shares_storage(row, hidden)


@scenario()
def equal_gradients_accumulate_apart(compile, device):
    """Two weights that get the same gradient do not end up sharing its memory."""
    random, run = Random(52, device), compile(lambda a, b: (a + b).view(2, 2).exp())
    a, b = random.randn(4, grad=True), random.randn(4, grad=True)
    for _ in range(2):
        run(a, b).sum().backward()
    return a.grad, b.grad, shares_storage(a.grad, b.grad)
