"""Graphs that mix 0-d CPU tensors with CUDA ones. Fake tensors stand in for a GPU."""

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

import mlc
from mlc.dialects import core, kernel
from mlc.importers.fx import Interface, import_graph
from tests.support import check, check_compiled


def imported(model):
    with FakeTensorMode():
        graph = make_fx(model)(torch.empty(4, 8, device="cuda"), torch.empty((), device="cpu"))
    return mlc.Program(import_graph(graph, Interface(), strict=True).module)


def steps(program):
    ops = core.main_function(program.lower("fused").module).body.ops
    calls = (op for op in ops if isinstance(op, core.ExternOp | kernel.Invocation))
    return [op.operator if isinstance(op, core.ExternOp) else "kernel" for op in calls]


def test_a_scalar_is_filled_in_once_before_any_kernel():
    def model(x, rate):
        return x.sum(0) * rate.exp(), x * rate

    program = imported(model)
    assert program.report().fallbacks == ()
    assert steps(program)[:2] == ["aten.empty.memory_format", "aten.fill.Tensor"]
    assert set(steps(program)[2:]) == {"kernel"}
    check(program.build(), model, (torch.randn(4, 8), torch.tensor(0.5)))


def test_a_scalar_that_is_returned_is_computed_on_the_cpu():
    def model(x, rate):
        doubled = rate * 2
        return x * doubled, doubled

    program = imported(model)
    assert program.report().fallbacks == ()
    assert steps(program).count("aten.mul.Tensor") == 1
    check(program.build(), model, (torch.randn(4, 8), torch.tensor(0.5)))


def test_a_literal_is_a_constant():
    def model(x, _):
        return x / (torch.tensor(64.0) * 3).sqrt(), torch.tensor(-0.0) * x, x + torch.tensor(2**40)

    program = imported(model)
    assert set(steps(program)) == {"kernel"}
    check_compiled(model, (torch.randn(4, 8), torch.tensor(0.5)), "cpu", "cuda")
