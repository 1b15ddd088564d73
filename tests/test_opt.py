"""`mlc-opt` as a command: its input, its output and its failures."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from mlc.dialects.levels import LEVELS, level_of
from mlc.dialects.text import parse_module
from mlc.tools import opt
from tests.support import in_process

SOFTMAX = Path(__file__).parents[1] / "examples/softmax.mlir"
COMMAND = [sys.executable, "-m", "mlc.tools.opt"]


@pytest.fixture
def mlc_opt(capsys):
    return in_process(opt.main, capsys)


@pytest.mark.parametrize("level", LEVELS)
def test_each_level_gives_the_same_source(mlc_opt, level, target, tmp_path):
    path = tmp_path / "out.mlir"
    assert mlc_opt(SOFTMAX, "--until", level, "-t", target, "-o", path) == ""
    assert level_of(parse_module(path.read_text())) == level
    assert mlc_opt(path, "-t", target) == mlc_opt(SOFTMAX, "-t", target)


def test_static_headers_are_not_printed(mlc_opt):
    lines = mlc_opt(SOFTMAX, "-t", "cuda").splitlines()
    assert lines[0].endswith(".cu") and "# main.py" in lines
    assert "#pragma once" not in lines


def test_passes_are_shown_and_timed(capsys, monkeypatch):
    monkeypatch.delenv("MLC_DEBUG")
    flags = ["-p", "simplify,fuse", "--print-between-passes", "--time-passes"]
    assert opt.main([str(SOFTMAX), *flags]) == 0
    out, err = capsys.readouterr()
    assert out.count("builtin.module") == 3 and "// IR before fuse:" in out
    assert [line.split(":")[0] for line in err.splitlines()] == ["simplify", "fuse"]


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["-p", "fuze"], 1, "unknown pass 'fuze'; did you mean 'fuse'?"),
        (["-p", "fuse{fast=true}"], 1, "unknown option of fuse 'fast'"),
        (["-p", "fuse{"], 1, "fuse{"),
        (["-t", "trition"], 1, "did you mean 'triton'?"),
        (["--until", "tile"], 2, "did you mean 'tiled'?"),
        (["--time-pases"], 2, "did you mean '--time-passes'?"),
        (["-p", "fuse", "--until", "graph"], 1, "which is past graph"),
        (["-o", "."], 1, "Is a directory"),
    ],
)
def test_a_wrong_command_line_is_explained(mlc_opt, flags, status, message):
    assert message in mlc_opt(SOFTMAX, *flags, status=status)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", ":1:1: there is no IR"),
        ("mlc.func @main() {\n  mlc.return\n", ":3:1: expected an op or '}'"),
        ('mlc.config target "' + "cuda " * 40, ":1:19: this string"),
        ("mlc.symbol s0 hint " + "(" * 5000, ":1:1: this is nested too deeply"),
        ("mlc.symbol s0 hint " + "9" * 5000, ":1:1: "),
        ('"builtin.module"() : () -> ()', ":1:1: Expected 1 region"),
        ("#a = affine_map<(d0) -> (1 floordiv 0)>", ":1:1: "),
    ],
    ids=["empty", "cut", "string", "deep", "huge", "module", "alias"],
)
def test_malformed_text_gets_a_place_and_keeps_the_output(mlc_opt, text, message, tmp_path):
    source, output = tmp_path / "in.mlir", tmp_path / "out.mlir"
    source.write_text(text)
    output.write_text("precious")
    assert f"{source}{message}" in mlc_opt(source, "-o", output, status=1)
    assert output.read_text() == "precious"


def test_unreadable_inputs_are_named(mlc_opt, tmp_path):
    assert "absent.mlir: No such file" in mlc_opt(tmp_path / "absent.mlir", status=1)
    assert f"{tmp_path}: Is a directory" in mlc_opt(tmp_path, status=1)


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.replace(b" ", b"\t"),
        lambda data: "// größer 行\n".encode() + "// größer\n".encode("cp1252") + data,
        lambda data: data.rstrip() + b" // The end.",
    ],
    ids=["crlf", "bom", "tabs", "comments", "no-final-newline"],
)
def test_files_from_other_editors_read_the_same(mlc_opt, change, tmp_path):
    (tmp_path / "in.mlir").write_bytes(change(SOFTMAX.read_bytes()))
    assert mlc_opt(tmp_path / "in.mlir") == mlc_opt(SOFTMAX)


def test_it_reads_a_pipe_and_imports_neither_torch_nor_triton(target):
    done = subprocess.run(
        [*COMMAND, "-t", target],
        input=SOFTMAX.read_text(),
        env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"},
        capture_output=True,
        text=True,
        check=True,
    )
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "# main.py" in done.stdout
    assert "xdsl" in imported and not {"torch", "triton"} & imported


def test_a_closed_pipe_is_quiet():
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer) as stdout:
        done = subprocess.run([*COMMAND, SOFTMAX], stdout=stdout, stderr=subprocess.PIPE)
    assert (done.returncode, done.stderr) == (141, b"")
