"""Matmuls that round their fp32 weights themselves."""

import pytest
import torch
import torch.nn.functional as F

import mlc
from mlc import pipeline
from mlc.dialects.core import main_function
from mlc.dialects.kernel import kernels_of
from mlc.errors import InvalidIRError
from mlc.targets import target_of
from mlc.transforms.absorb_casts import AbsorbCasts
from tests.support import assert_every_level_parses_back, bfloat, check, half, on
from tests.test_schedules import distinct_kinds


def kept(x, weight):
    rounded = weight.to(x.dtype)
    return F.linear(x, rounded).relu(), rounded


def kept_transposed(x, weight):
    rounded = weight.to(x.dtype)
    return x @ rounded, rounded


def gated(x, gate, up):
    rounded = gate.to(x.dtype), up.to(x.dtype)
    return F.linear(x, rounded[0]) * F.linear(x, rounded[1]), rounded


def arguments(dtype, left, *rights):
    return [torch.randn(left, dtype=dtype) / 4, *(torch.randn(shape) / 4 for shape in rights)]


CASES = {
    "kept": lambda: (kept, arguments(half, (270, 200), (168, 200))),
    "transposed": lambda: (kept_transposed, arguments(bfloat, (130, 140 * 4), (140 * 4, 136))),
    "gated": lambda: (gated, arguments(half, (70, 520), (40, 520), (40, 520))),
    "dropped": lambda: (lambda x, w: kept(x, w)[0], arguments(bfloat, (5, 136), (100, 136))),
}


def only_kernel(program):
    (kernel,) = kernels_of(program.module).values()
    return kernel


@pytest.mark.parametrize("name", CASES)
def test_every_schedule_rounds_as_eager_does(name, device, target):
    model, args = CASES[name]()
    program = mlc.lower(model, on(device, args), "fused")
    pipeline.configure(program.module, target=target, multiprocessors=2 if name == "kept" else 20)
    kernel, expected = only_kernel(program), model(*on(device, args))
    assert len(kernel.anchor.copies) == (len(args) - 1) * (name != "dropped")
    for schedule in distinct_kinds(target_of(program.module).schedules(kernel)):
        kernel.schedule = schedule
        check(run := program.build(), model, args, device)
        if name != "dropped":
            torch.testing.assert_close(run(*on(device, args))[1], expected[1], rtol=0, atol=0)


def test_it_evaluates_and_parses_back():
    model, args = CASES["gated"]()
    program = mlc.lower(model, args)
    assert_every_level_parses_back(program)
    for level in ("fused", "tiled", "host"):
        check(program.lower(level).evaluate, model, args)


def written_between(x, weight):
    rounded = weight.to(x.dtype)
    weight.mul_(2)
    return F.linear(x, rounded)


def written_by_the_product(x, weight):
    left = x.repeat(6, 1)[:48, :48]
    return weight.copy_((left @ weight.to(x.dtype)).float() + 1)


def read_first(x, weight):
    rounded = weight.to(x.dtype)
    return F.linear(F.linear(x, rounded[:32]).repeat(1, 2), rounded)


def odd_rows(x, weight):
    return F.linear(x[:, :60], weight.to(x.dtype)[:, :60])


@pytest.mark.parametrize("model", [written_between, written_by_the_product, read_first, odd_rows])
def test_other_uses_of_the_weights_see_the_right_values(model, device):
    args = arguments(half, (9, 64), (48, 64))
    check(mlc.lower(model, on(device, args)).build(), model, args, device)


def test_a_matmul_does_not_round_what_it_overwrites():
    def model(x, weight):
        return (x @ weight.to(x.dtype)).float()

    args, without = arguments(half, (48, 48), (48, 64)), "remove absorb-casts"
    program = mlc.lower(model, args, "fused", pipeline=without)
    *_, call, end = main_function(program.module).body.ops
    call.set_operands([*call.operands, call.parent.args[1]])
    end.set_operands([])
    pipeline.run_passes(program.module, [AbsorbCasts()])
    assert len(kernels_of(program.module)) == 2


def test_many_rows_keep_a_cast_of_their_own():
    program = mlc.lower(kept, arguments(half, (4096, 64), (64, 64)), "fused")
    assert len(kernels_of(program.module)) == 2


def test_a_copy_must_be_an_output():
    text = str(mlc.lower(*CASES["kept"](), "fused"))
    with pytest.raises(InvalidIRError, match="a copy must be a whole output"):
        mlc.Program.parse(text.replace("mlc.strided %rounded", "mlc.strided %in"))
