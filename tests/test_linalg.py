"""Upstream MLIR in and out, with IREE's results as the reference."""

import itertools
import math
import random
import re
from functools import cache
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn, randn
from torch.utils._pytree import tree_leaves

import mlc
from mlc import pipeline
from mlc.dialects.text import parse_module
from mlc.dialects.upstream.scalars import PREDICATES
from mlc.errors import UnsupportedError
from mlc.linalg_export import to_linalg
from mlc.tools import cli
from tests.support import assert_every_level_parses_back, in_process, on

pytest.importorskip("iree.compiler")
from tests.iree_support import iree_opt, run_in_iree, through_torch_mlir

EXAMPLE = Path(__file__).parents[1] / "examples/linalg.mlir"


def assert_same(ours, theirs, tolerance=2e-5):
    for number, (x, y) in enumerate(zip(tree_leaves(ours), tree_leaves(theirs), strict=True)):
        bound = (4e-3 if y.dtype is torch.float16 else tolerance) * y.is_floating_point()
        torch.testing.assert_close(
            x.cpu(), y, rtol=bound, atol=bound, equal_nan=True, msg=f"result {number}: {{}}".format
        )


def attention(q, k, v):
    return (q @ k.mT / 8).softmax(-1) @ v


MODELS = {
    "matmul": (lambda x, w, b: F.gelu(F.linear(x, w, b)), [(2, 16, 32), (24, 32), (24,)]),
    "softmax": (lambda x: x.softmax(-1), [(5, 50)]),
    "layer_norm": (lambda x, w, b: F.layer_norm(x, (40,), w, b), [(2, 5, 40), (40,), (40,)]),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, 2, 1), [(2, 8, 9, 9), (16, 8, 3, 3), (16,)]),
    "attention": (attention, [(1, 2, 16, 64)] * 3),
}


@cache
def printed_and_run(name):
    model, shapes = MODELS[name]
    args = tuple(randn(shape).half() if name == "attention" else randn(shape) for shape in shapes)
    text = through_torch_mlir(model, args)
    return text, args, run_in_iree(text, args)


@pytest.mark.parametrize("name", MODELS)
def test_what_torch_mlir_prints_compiles_and_matches_iree(name, device, target):
    text, args, expected = printed_and_run(name)
    program = mlc.Program.parse(text)
    pipeline.configure(program.module, target=target)
    assert_same(program.build()(*on(device, args)), expected)
    report, fused = program.report(), str(program.lower("fused"))
    assert not report.vendor_calls and (report.launches == 1 or name == "convolution")
    anchor = {"matmul": "fused.matmul", "convolution": "patches", "attention": "fused.attention"}
    assert anchor.get(name, "fused.reduce") in fused


@pytest.mark.parametrize(
    "flag", ["--linalg-generalize-named-ops", "--mlir-print-op-generic", "--mlir-print-debuginfo"]
)
@pytest.mark.parametrize("name", ["matmul", "convolution", "attention"])
def test_iree_opts_other_forms_give_the_same_kernels(name, flag):
    def kernels(text):
        return re.sub(r"%\w+", "%", str(mlc.Program.parse(text).lower("fused")))

    text = printed_and_run(name)[0]
    assert kernels(iree_opt(text, flag)) == kernels(text)


@pytest.mark.parametrize("name", MODELS)
def test_iree_runs_what_mlc_writes(name):
    _, args, expected = printed_and_run(name)
    text = to_linalg(mlc.lower(MODELS[name][0], args).module)
    assert_same(run_in_iree(text, args), expected)
    assert_same(mlc.Program.parse(iree_opt(text, "--canonicalize")).evaluate(*args), expected)


def test_views_lookups_and_symbolic_sizes_are_written():
    def model(x, rows):
        y = torch.cat([F.pad(x.t(), (1, 2), value=-math.inf).flip(1)[::2], x.t()[:3]], 1)
        image = F.conv1d(x.view(-1, 2, 3), x[:2].view(4, 1, 3), padding=1, groups=2)
        return y.sigmoid(), x[rows].amax(0), (x > 0).any(1), rows % 3, x.tril()[1:].cumsum(0), image

    sizes = ({0: torch.export.Dim.DYNAMIC}, None)
    program = mlc.lower(model, (randn(5, 6), torch.tensor([3, 0])), dynamic_shapes=sizes)
    args, text = (randn(9, 6), torch.tensor([-1, 4])), to_linalg(program.module)
    assert_same(run_in_iree(text, args), model(*args))
    assert_same(mlc.Program.parse(text).evaluate(*args), model(*args))


def test_symbolic_strides_are_dropped():
    sizes = ({0: torch.export.Dim.AUTO, 1: torch.export.Dim.AUTO},)
    program, x = mlc.lower(torch.exp, (randn(5, 9)[:, :6],), dynamic_shapes=sizes), randn(4, 7)
    assert_same(run_in_iree(to_linalg(program.module), (x,)), x.exp())
    text = "mlc.symbol s0 hint 8 mlc.func @main(%x: f32[3] strides [s0]) {"
    text += " %step = mlc.index s0 : i64 mlc.return %step }"
    with pytest.raises(UnsupportedError, match="s0, a size that only a stride gives, has no form"):
        to_linalg(parse_module(text))


def test_weights_in_the_text_are_made_once(device):
    model = nn.Sequential(
        *(nn.Conv2d(3, 4, 3), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, padding=1, groups=4), nn.SiLU()),
        *(nn.Conv2d(4, 6, 1, groups=2), nn.AvgPool2d(2), nn.Flatten(), nn.Linear(24, 3)),
    )
    args = (randn(2, 3, 10, 10),)
    program = mlc.Program.parse(through_torch_mlir(model, args))
    assert not program.report().vendor_calls
    assert_same(program.build()(*on(device, args)), model(*args).detach())
    assert_every_level_parses_back(program)


def test_lookups_masks_and_symbolic_sizes_are_read(device):
    def model(ids, table):
        x = F.embedding(ids, table).view(-1, 2, 4, 16)
        return F.scaled_dot_product_attention(x, x.flip(2), x, is_causal=True).flatten(0, 1)

    table, sizes = randn(9, 32), ({0: torch.export.Dim.DYNAMIC}, None)
    text = through_torch_mlir(model, (torch.randint(9, (3, 4)), table), sizes)
    args = (torch.randint(9, (5, 4)), table)
    assert_same(mlc.Program.parse(text).build()(*on(device, args)), model(*args))


def test_broadcasts_of_symbolic_sizes_fuse():
    sizes = ({0: torch.export.Dim.DYNAMIC},)
    text = through_torch_mlir(lambda x: F.layer_norm(x, (8,)), (randn(3, 8),), sizes)
    program, x = mlc.Program.parse(text), randn(1, 8)
    assert program.report().launches == 1
    assert_same(program.evaluate(x), F.layer_norm(x, (8,)))


def test_calls_and_constants_of_each_type():
    dtypes = {"i1": torch.bool, "i8": torch.int8, "bf16": torch.bfloat16, "index": torch.int64}
    values = {"i1": "true, false, true", "bf16": "1.0, 0.0, -3.0"}
    kinds = {name: f"tensor<3x{name}>" for name in dtypes}
    ops = [
        (f"arith.constant dense<[{values.get(x, '1, 0, -3')}]> : {t}", t) for x, t in kinds.items()
    ]
    ops.append(("call @twice(%1) : (tensor<3xi8>) -> tensor<3xi8>", kinds["i8"]))
    twice = function({"x": kinds["i8"]}, [("arith.addi %x, %x : tensor<3xi8>", kinds["i8"])])
    text = function({}, ops) + twice.replace("@main", "private @twice")
    expected = [torch.tensor([1, 0, -3]).to(dtype) for dtype in dtypes.values()]
    assert_same(mlc.Program.parse(text).evaluate(), [*expected, expected[1] * 2])


def function(arguments, results):
    """Each result is `(op, type)`, and may use those before it as `%0`, `%1`, ..."""
    head = ", ".join(f"%{name}: {kind}" for name, kind in arguments.items())
    lines = "".join(f"  %{number} = {op}\n" for number, (op, _) in enumerate(results))
    types = ", ".join(kind for _, kind in results)
    names = ", ".join(f"%{number}" for number in range(len(results)))
    return f"func.func @main({head}) -> ({types}) {{\n{lines}  return {names} : {types}\n}}\n"


def test_scalar_ops_mean_what_they_do_in_iree():
    floats = [math.nan, -math.inf, -2.5, -0.5, 0.0, 0.5, 1.5, 3.0]
    x, y = torch.cartesian_prod(*[torch.tensor(floats)] * 2).T
    i, j = torch.cartesian_prod(*[torch.tensor([-128, -7, -2, 1, 2, 3, 7, 127])] * 2).T.char()
    args = dict(x=x, y=y, i=i, j=j, n=j & 7, p=i > 0, q=j > 1, h=torch.linspace(0.1, 0.9, 64))
    f32, i8, i1, i32 = (f"tensor<64x{name}>" for name in ("f32", "i8", "i1", "i32"))
    ops = [(f"arith.cmpf {name}, %x, %y : {f32}", i1) for name in PREDICATES["arith.cmpf"]]
    for name, operands in itertools.product(
        PREDICATES["arith.cmpi"], (f"%i, %j : {i8}", f"%p, %q : {i1}")
    ):
        ops.append((f"arith.cmpi {name}, {operands}", i1))
    for names, operands, kind in [
        ("addf subf mulf divf maximumf minimumf maxnumf minnumf", "%x, %y", f32),
        ("addi subi muli divsi divui floordivsi remsi remui maxsi minui xori", "%i, %j", i8),
        ("shli shrsi shrui", "%i, %n", i8),
        ("addi muli andi ori xori maxsi maxui minsi", "%p, %q", i1),
    ]:
        ops += [(f"arith.{name} {operands} : {kind}", kind) for name in names.split()]
    for cast, kind in [
        *((f"{name} %i : {i8}", i32) for name in ("extsi", "extui")),
        *((f"{name} %p : {i1}", i32) for name in ("extsi", "extui")),
        *((f"{name} %i : {i8}", f32) for name in ("sitofp", "uitofp")),
        *((f"{name} %p : {i1}", f32) for name in ("sitofp", "uitofp")),
        *((f"trunci %i : {i8}", i1), (f"bitcast %h : {f32}", i32)),
    ]:
        ops.append((f"arith.{cast} to {kind}", kind))
    ops += [(f"math.{name} %x : {f32}", f32) for name in ("round", "roundeven", "floor", "absf")]
    ops += [(f"math.{name} %h : {f32}", f32) for name in ("erf", "log1p", "rsqrt", "tanh", "exp2")]
    text = function(dict(zip(args, (f32, f32, i8, i8, i8, i1, i1, f32))), ops)
    found = mlc.Program.parse(text).lower("fused").evaluate(*args.values())
    assert_same(found, run_in_iree(text, args.values()))


def test_named_ops_mean_what_they_do_in_iree():
    arguments, results = {}, []

    def add(name, *shapes, suffix=None):
        kinds = [f"tensor<{'x'.join([*shape.split(), 'f32'])}>" for shape in shapes]
        names = [f"a{len(arguments) + number}" for number in range(len(kinds))]
        arguments.update(zip(names, kinds))
        ins = f"ins({', '.join(f'%{x}' for x in names[:-1])} : {', '.join(kinds[:-1])})"
        end = f"-> {kinds[-1]}" if suffix is None else suffix
        results.append((f"linalg.{name} {ins} outs(%{names[-1]} : {kinds[-1]}) {end}", kinds[-1]))

    steps = "{strides = dense<[2, 1]> : vector<2xi64>, dilations = dense<[1, 2]> : vector<2xi64>}"
    add("batch_matmul", "2 3 4", "2 4 5", "2 3 5")
    add("matvec", "3 4", "4", "3")
    add("vecmat", "4", "4 5", "5")
    add("dot", "4", "4", "")
    add(f"conv_2d_nhwc_hwcf {steps}", "1 8 7 2", "3 2 2 4", "1 3 5 4")
    add(f"conv_2d_nhwgc_gfhwc {steps}", "1 7 7 2 3", "2 4 3 2 3", "1 3 5 2 4")
    add(f"depthwise_conv_2d_nhwc_hwcm {steps}", "2 7 7 3", "3 2 3 2", "2 3 5 3 2")
    add(f"pooling_nhwc_min {steps}", "1 7 7 2", "3 2", "1 3 5 2")
    add("transpose", "2 3 4", "3 4 2", suffix="permutation = [1, 2, 0]")
    add("broadcast", "3", "2 3 4", suffix="dimensions = [0, 2]")
    add("reduce { arith.maxnumf }", "2 3 4", "3", suffix="dimensions = [0, 2]")
    add("map { arith.subf }", "3", "3", "3", suffix="")
    add("elementwise <max_signed>", "3", "3", "3")
    big, small = arguments["a0"], "tensor<2xf32>"
    results += [
        (f"tensor.extract_slice %a0[1, 0, 1] [1, 2, 1] [1, 2, 1] : {big} to {small}", small),
        (
            f"tensor.insert_slice %13 into %a0[0, 1, 0] [1, 1, 2] [1, 1, 3] : {small} into {big}",
            big,
        ),
    ]
    args = [randn([*map(int, re.findall(r"(\d+)x", kind))]) for kind in arguments.values()]
    text = function(arguments, results)
    expected = run_in_iree(text, args)
    for form in (text, iree_opt(text, "--mlir-print-op-generic")):
        assert_same(mlc.Program.parse(form).lower("fused").evaluate(*args), expected)


def test_the_commands_take_linalg(capsys):
    assert "float32[128, 4]" in in_process(cli.main, capsys)("run", EXAMPLE, "--check")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("linalg.softmax", "linalg.pack", "10:8: mlc does not support the op linalg.pack"),
        ("tensor.dim", "scf.if", "5:11: mlc does not support the op scf.if"),
        ("64x4xf32", "64x4xcomplex<f32>", "2:1: func.func: .* the type tensor<64x4xcomplex"),
        ("64x4xf32", "63x4xf32", "8:3: linalg.matmul: .* sizes 64 and 63 differ"),
        ("dense<[0.5, -1.0, 0.0, 2.0]>", "dense_resource<__elided__>", "4:3: .* not in the file"),
        ("[0.5, -1.0, 0.0, 2.0]> : tensor<4", "1.0> : tensor<99999x99999", "4:3: a constant can"),
    ],
)
def test_what_cannot_be_read_is_named_with_its_place(old, new, message):
    with pytest.raises(mlc.MlcError, match=f"^in.mlir:{message}"):
        parse_module(EXAMPLE.read_text().replace(old, new), "in.mlir")


def test_what_cannot_be_written_is_named_with_its_place():
    with pytest.raises(UnsupportedError, match=r"test_linalg.py:\d+: lgamma of f32 has no form"):
        to_linalg(mlc.lower(lambda x: x.lgamma(), (randn(3),)).module)


def test_damaged_text_gives_a_placed_error_or_a_module():
    texts = [EXAMPLE.read_text(), printed_and_run("convolution")[0]]
    for seed in range(200):
        choose = random.Random(seed)
        words = re.findall(r"\w+|\W", choose.choice(texts))
        places = [place for place, word in enumerate(words) if word.strip()]
        words[choose.choice(places)] = choose.choice(["", "0", words[choose.choice(places)]])
        try:
            parse_module("".join(words), "in.mlir")
        except mlc.MlcError as error:
            assert re.match(r"in.mlir:\d+:\d+: ", str(error)), seed
