"""Decoding attention in pieces, and launches that run side by side."""

import math

import pytest
import torch
import torch.nn.functional as F

import mlc
from mlc.dialects import core, host
from tests.support import check, on


def decode(q, k, v, mask):
    return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)


@pytest.mark.parametrize(
    ("dtype", "queries", "keys"), [(torch.bfloat16, 1, 512), (torch.float32, 3, 541)], ids=str
)
def test_pieces_of_the_keys_join_to_eagers_result(dtype, queries, keys, device, target):
    q, k, v = (torch.randn(2, h, n, 32).to(dtype) for h, n in ((4, queries), *[(2, keys)] * 2))
    mask = torch.randn(2, 4, queries, keys).to(dtype)
    mask[0, :, :, 200:], mask[1, 0], mask[1, 1, :, :130] = -math.inf, -math.inf, -math.inf
    mask[1, 2, :, 256:] += 90
    program = mlc.lower(decode, on(device, (q, k, v, mask)), "fused", target=target)
    assert "fused.reduce max" in str(program)
    check(program.build(), decode, (q, k, v, mask), device)


def test_spelled_out_decoding_keeps_the_nan_of_a_hidden_row(device, target):
    def model(q, k, v, seen):
        return (q @ k.mT).masked_fill(~seen, -math.inf).softmax(-1) @ v

    q, k, v = (torch.randn(2, n, 16, dtype=torch.float16) for n in (2, 512, 512))
    seen = torch.arange(512) < torch.tensor([0, 300])[:, None]
    check(mlc.compile(model, target=target, strict=True), model, (q, k, v, seen), device)


@pytest.mark.parametrize("group", [2, 6])
def test_repeated_keys_are_not_copied(group, device, target):
    def model(q, k, v):
        k, v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v)

    args = [torch.randn(2, h, 70, 32, dtype=torch.float16) for h in (6, 6 // group, 6 // group)]
    program = mlc.lower(model, on(device, args), target=target)
    assert program.report().launches == 1
    check(program.build(), model, args, device)


def branches(x, a, b, c):
    for _ in range(3):
        x = (x @ a).relu() @ a.T + x.flip(0).softmax(0) @ b + x.sum(0) * (x @ c).amax(1, True)
        x = F.layer_norm(x, x.shape[1:])
    return x


def test_launches_that_overlap_may_run_in_any_order(device):
    args = on(device, [torch.randn(shape) for shape in ((40, 64), (64, 96), (64, 64), (64, 72))])
    program = mlc.lower(branches, args, "host")
    expected = program.build()(*args)
    body = core.main_function(program.module).body
    launches = [op for op in body.ops if isinstance(op, host.LaunchOp)]
    assert sum(op.order == "follows" for op in launches) >= 3
    for op in launches:  # Each follower goes in front of the one before it.
        if op.order != "follows":
            following = body.last_op
        op.detach()
        body.insert_op_before(op, following)
        following, op.order = op, "alone"
    assert torch.equal(program.build()(*args), expected)
