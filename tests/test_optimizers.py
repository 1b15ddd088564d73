"""Compiled optimizer steps: updates in place, and many small tensors in one launch."""

import copy
from functools import partial

import pytest
import torch
from torch import nn, optim, randn

import mlc
from mlc.importers.decompositions.optimizers import foreach_decompositions
from tests.support import check, check_compiled, spilled_bytes

OPTIMIZERS = {
    "sgd": partial(optim.SGD, lr=0.1, momentum=0.9, nesterov=True, weight_decay=0.01),
    "adam": partial(optim.Adam, lr=0.01, amsgrad=True),
    "adam_one_by_one": lambda weights, foreach: optim.Adam(weights, foreach=False),
    "adamw": partial(optim.AdamW, lr=0.01, weight_decay=0.1),
}


@pytest.mark.parametrize(
    ("name", "target"), [*((name, "cuda") for name in OPTIMIZERS), ("adamw", "triton")]
)
def test_a_step_follows_eager_in_a_few_launches(name, device, target, tmp_path, monkeypatch):
    monkeypatch.setenv("MLC_DUMP_DIR", str(tmp_path))
    ours = nn.Sequential(nn.Linear(7, 33), nn.Linear(33, 1)).to(device)
    theirs = copy.deepcopy(ours)
    compiled, eager = (OPTIMIZERS[name](m.parameters(), foreach=True) for m in (ours, theirs))
    step = mlc.compile(compiled.step, strict=True, target=target)
    for _ in range(4):
        for a, b in zip(ours.parameters(), theirs.parameters()):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        step(), eager.step()
        torch.testing.assert_close([*ours.parameters()], [*theirs.parameters()])
    reports = [mlc.Program.load(path).report() for path in tmp_path.glob("*/host.mlir")]
    assert reports and max(report.launches for report in reports) <= 3, reports


def test_a_large_update_needs_no_memory_and_no_copy():
    def adam(p, g, m, v):
        m.lerp_(g, 0.1)
        v.mul_(0.99).addcmul_(g, g, value=0.01)
        p.addcdiv_(m, v.sqrt() + 1e-8, value=-0.01)

    args = [torch.rand(600, 1000) for _ in range(4)]
    program = mlc.lower(adam, args, "host")
    assert program.report().launches == 1 and "host.temporary" not in str(program)
    check(program.evaluate, adam, args)


def shifts(x, y):
    x.copy_(x.roll(1) + 1)


def swaps(x, y):
    old = x * 2
    x.copy_(y + 1)
    y.copy_(old)


def reads_the_old_value_later(x, y):
    old = x.clone()
    x.add_(y)
    return x.cumsum(0) * old.flip(0)


def returns_the_new_value(x, y):
    new = x + y
    x.copy_(new)
    return new


def normalises(x, y):
    x.div_(x.abs().sum())
    y.mul_(y[0].clone())


@pytest.mark.parametrize(
    "model", [shifts, swaps, reads_the_old_value_later, returns_the_new_value, normalises]
)
def test_an_update_spares_what_is_still_to_be_read(model, device, target):
    check_compiled(model, (randn(3000), randn(3000)), device, target)


def test_small_kernels_of_any_length_and_type_share_a_launch(device, target):
    def model(table, rows, scalar, odd, flags, columns):
        table.index_copy_(0, rows, odd[:6].view(2, 3))
        return scalar.exp(), odd.half() * 2, ~flags, columns[rows].sin(), odd[::2] + scalar

    args = randn(5, 3), torch.tensor([4, 1]), randn(()), randn(1031), randn(9) > 0, randn(6, 5)
    assert mlc.lower(model, args).report().launches == 1
    check_compiled(model, args, device, target)


def test_calls_of_one_reduction_share_a_launch(device, target, tmp_path):
    def model(*tensors):
        return [x.sum(0) for x in tensors]

    large = mlc.lower(model, [randn(256, 768) for _ in range(16)], target=target).build()
    assert not any(spilled_bytes(cubin, tmp_path) for cubin in large.cubins().values())
    args = [randn(70, 48) for _ in range(5)]
    assert mlc.lower(model, args).report().launches == 1
    check_compiled(model, args, device, target)


@pytest.mark.parametrize("operator", foreach_decompositions(), ids=str)
def test_each_foreach_operator_is_decomposed_rightly(operator):
    def example(parameter):
        kind = str(parameter.type)
        if kind == "Tensor":
            return torch.rand(2 if parameter.name == "scalars" else ()) + 0.5
        lists = {"List[Tensor]": [torch.rand(3, 3) + 0.01 for _ in "ab"], "List[number]": [0.5, 2]}
        return lists.get(kind, 0.7 if kind == "number" else parameter.default_value)

    schema = operator._schema.arguments
    args = [example(x) for x in schema if not x.kwarg_only]
    kwargs = {x.name: example(x) for x in schema if x.kwarg_only}
    found = foreach_decompositions()[operator](*args, **kwargs)
    torch.testing.assert_close(found, operator(*args, **kwargs))
