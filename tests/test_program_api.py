"""`mlc.lower` and the `Program` that it returns."""

import ast

import pytest
import torch
from torch import nn, randn

import mlc
from mlc.dialects.levels import LEVELS
from mlc.errors import ArgumentError, OptionError
from tests.support import assert_every_level_parses_back, check, half


def small_model(device="cpu"):
    layers = nn.Linear(16, 32), nn.GELU(), nn.LayerNorm(32)
    return nn.Sequential(*layers).to(device, half), (randn(6, 16, dtype=half, device=device),)


@pytest.mark.parametrize("level", LEVELS)
def test_a_saved_level_loads_with_its_weights_and_runs(level, device, target, tmp_path):
    model, args = small_model(device)
    program = mlc.lower(model, args, level, target=target)
    program.save(tmp_path / "model.mlir")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.mlir", "model.safetensors"]
    loaded = mlc.Program.load(tmp_path / "model.mlir", device)
    assert (loaded.level, str(loaded), loaded.emit()) == (level, str(program), program.emit())
    check(loaded.evaluate, model, args, device)
    check(loaded.build(), model, args, device)


def test_tied_and_strided_weights_are_saved(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8))
    model[1].weight = model[0].weight
    model[2].weight = nn.Parameter(randn(8, 8).t())
    args = (randn(1, 8),)
    mlc.lower(model, args).save(tmp_path / "model.mlir")
    check(mlc.Program.load(tmp_path / "model.mlir").evaluate, model, args)


def test_missing_and_damaged_weights_are_named(tmp_path):
    model, args = small_model()
    mlc.lower(model, args).save(tmp_path / "model.mlir")
    (tmp_path / "model.safetensors").write_bytes(b"not weights")
    with pytest.raises(ArgumentError, match="not a valid safetensors file"):
        mlc.Program.load(tmp_path / "model.mlir")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(ArgumentError, match=r"the weight '0\.weight' is missing"):
        mlc.Program.load(tmp_path / "model.mlir").evaluate(*args)


def test_apply_gives_a_new_program():
    model, args = small_model()
    program = mlc.lower(model, args)
    text = str(program)
    fused = program.apply("simplify,legalize,fuse")
    assert (str(program), fused.level) == (text, "fused")
    assert fused.apply("schedule,tile").level == "tiled"
    check(fused.evaluate, model, args)


def test_wrong_passes_and_levels_are_named():
    program = mlc.lower(*small_model(), "fused")
    with pytest.raises(OptionError, match="did you mean 'simplify'"):
        program.apply("simplfy")
    with pytest.raises(OptionError, match="did you mean 'tiled'"):
        program.lower("tile")
    with pytest.raises(OptionError, match="past graph"):
        program.lower("graph")
    with pytest.raises(OptionError, match="args must be a tuple"):
        mlc.lower(torch.sin, randn(3))


def test_changed_weights_are_seen(device, target):
    model, args = small_model(device)
    built = mlc.lower(model, args, target=target).build()
    check(built, model, args, device)
    model[0].weight.data.mul_(-1)
    check(built, model, args, device)
    model[0].bias.data = torch.randn_like(model[0].bias)
    check(built, model, args, device)
    model.load_state_dict(small_model(device)[0].state_dict(), assign=True)
    check(built, model, args, device)
    model[2] = nn.LayerNorm(32).to(device, half)
    nn.init.normal_(model[2].weight)
    check(built, model, args, device)


def test_a_buffer_is_updated_in_the_model(device):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.total = nn.Buffer(torch.zeros(4, device=device))

        def forward(self, x):
            return self.total.add_(x) * 2

    model, x = Counter(), torch.ones(4, device=device)
    program = mlc.lower(model, (x,))
    assert [run(x)[0].item() for run in (program.evaluate, program.build())] == [2, 4]
    assert model.total.tolist() == [2] * 4


def test_arguments_and_results_keep_their_structure():
    def run(pair, named, power):
        return {"sum": pair[0] + pair[1] ** power, "rest": [named["a"] - named["b"], None, 3]}

    pair, a, b = [randn(4), randn(4)], randn(2), randn(2)
    program = mlc.lower(run, (pair, {"a": a, "b": b}, 2))
    for named in ({"a": a, "b": b}, {"b": b, "a": a}):
        torch.testing.assert_close(program.evaluate(pair, named, 2), run(pair, named, 2))
    with pytest.raises(ArgumentError, match="was 2 when the program was made"):
        program.evaluate(pair, {"a": a, "b": b}, 3)
    with pytest.raises(ArgumentError, match="nested"):
        program.evaluate(pair, {"a": a, "c": b}, 2)


@pytest.mark.parametrize("rank", [2, 3])
def test_a_convolutions_result_has_eagers_strides(rank, device):
    image = randn(2, *[6] * rank, 8, device=device).movedim(-1, 1)
    model = (nn.Conv2d if rank == 2 else nn.Conv3d)(8, 16, 3, device=device)
    check(mlc.lower(model, (image,)).evaluate, model, (image,), device)


def test_an_exported_program_is_accepted():
    model, args = small_model()
    check(mlc.lower(torch.export.export(model, args)).evaluate, model, args)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ((), "takes 1 arguments, not 0"),
        ((3,), "argument 0 must be f16.6, 16., not a int"),
        ((randn(6, 16),), "must be f16.6, 16., not torch.float32.6, 16."),
        ((randn(7, 16, dtype=half),), "not torch.float16.7, 16."),
        ((randn(96, dtype=half),), "not torch.float16.96."),
        ((randn(6, 16, dtype=half).to_sparse(),), "sparse"),
        ((randn(6, 16, dtype=half, device="meta"),), "is on meta"),
    ],
)
def test_wrong_arguments_are_refused(args, message):
    program = mlc.lower(*small_model())
    for run in (program.evaluate, program.build()):
        with pytest.raises(ArgumentError, match=message):
            run(*args)


def test_other_strides_are_copied_both_ways(device):
    def double(x):
        return x.mul_(2).sum(1)

    built = mlc.lower(double, (randn(4, 6, device=device),)).build()
    check(built, double, (randn(6, 8).t()[::2],), device)


def test_a_lazily_negated_argument_is_resolved():
    x = torch.complex(randn(8), randn(8))
    built = mlc.lower(lambda x: x + 1, (x.imag,)).build()
    torch.testing.assert_close(built(x.conj().imag), 1 - x.imag)


def test_a_dense_argument_cannot_stand_for_a_broadcast_one():
    program = mlc.lower(torch.sin, (randn(3).expand(4, 3),))
    with pytest.raises(ArgumentError, match="was broadcast"):
        program.evaluate(randn(4, 3))


def test_a_written_argument_must_not_overlap_another():
    built = mlc.lower(lambda a, b: a.add_(1) + b, (randn(8), randn(8))).build()
    line = randn(16)
    built(line[:8], line[8:])
    with pytest.raises(ArgumentError, match="writes argument 0, which overlaps argument 1"):
        built(line[:8], line[4:12])


def test_one_example_for_two_arguments_does_not_merge_them():
    x = randn(8)
    check(mlc.lower(torch.sub, (x, x)).evaluate, torch.sub, (x, randn(8)))


def test_autograd_notices_a_written_argument():
    built = mlc.lower(lambda x: x.add_(1), (randn(8),)).build()
    x = randn(8)
    loss = (randn(8, requires_grad=True) * x).sum()
    built(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize(
    "name", ['say "hi"', "it's", "one\nraise SystemExit", "a\rb\\", "größe_重み", "{{ 7 * 7 }} */"]
)
def test_a_weights_name_stays_text(name, target, tmp_path):
    def with_weight_called(name):
        text = str(mlc.lower(nn.PReLU().requires_grad_(False), (x,), target=target))
        program = mlc.Program.parse(text, {name: weight})
        program.module.body.block.last_op.weights = [name, None]
        return program

    x, weight = randn(8), torch.tensor([0.5])
    program, plain = with_weight_called(name), with_weight_called("weight")
    ours, theirs = program.emit(), plain.emit()
    assert ast.dump(ast.parse(ours.pop("main.py"))) == ast.dump(ast.parse(theirs.pop("main.py")))
    assert ours == theirs
    assert_every_level_parses_back(program)
    program.save(tmp_path / "model.mlir")
    loaded = mlc.Program.load(tmp_path / "model.mlir")
    assert list(loaded.weights) == [name]
    torch.testing.assert_close(loaded.build()(x), x.prelu(weight))


def test_a_models_own_weight_names_are_kept():
    model = nn.Sequential()
    model.add_module("größe 重み", nn.LayerNorm(8))
    program = mlc.lower(model, (randn(2, 8),))
    assert set(program.weights) == set(model.state_dict())
    assert_every_level_parses_back(program)
