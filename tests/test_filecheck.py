"""Runs the `// RUN:` lines of tests/filecheck in this process."""

import io
import re
import shlex
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from filecheck.matcher import Matcher
from filecheck.options import parse_argv_options

from mlc.dialects.text import DIALECTS
from mlc.pipeline import PASSES
from mlc.tools import opt

FOLDER = Path(__file__).parent / "filecheck"
FILES = sorted(FOLDER.rglob("*.mlir"))
TOOLS = {
    "mlc-opt": lambda words: opt.main(words[1:]),
    "filecheck": lambda words: Matcher.from_opts(parse_argv_options(words)).run(),
}


def directives(path, prefix):
    return re.findall(rf"// {prefix}: (.*)", path.read_text(encoding="utf-8"))


@pytest.mark.parametrize("path", FILES, ids=lambda path: str(path.relative_to(FOLDER)))
def test_file(path, tmp_path, monkeypatch):
    lines = directives(path, "RUN")
    assert lines and all("| filecheck %s" in line for line in lines)
    pipe = tmp_path / "pipe"
    for line in lines:
        pipe.write_text("")
        for command in line.split(" | "):
            words = [str(path) if word == "%s" else word for word in shlex.split(command)]
            with pipe.open(encoding="utf-8") as stdin, redirect_stdout(io.StringIO()) as stdout:
                monkeypatch.setattr("sys.stdin", stdin)
                assert TOOLS[words[0]](words) == 0, line
            pipe.write_text(stdout.getvalue(), encoding="utf-8")


@pytest.mark.parametrize("dialect", DIALECTS, ids=lambda dialect: dialect.name)
def test_every_op_has_a_round_trip(dialect):
    path = FOLDER / "dialects" / f"{dialect.name}.mlir"
    assert any("--print-op-generic | mlc-opt" in line for line in directives(path, "RUN"))
    checked = set(re.findall(r"\w+\.\w+", " ".join(directives(path, "CHECK(?:-NEXT)?"))))
    assert not {op.name for op in dialect.operations} - checked


@pytest.mark.parametrize("name", PASSES)
def test_every_pass_has_a_file(name):
    path = FOLDER / "passes" / f"{name.replace('-', '_')}.mlir"
    pipelines = re.findall(r"-p (\S+)", " ".join(directives(path, "RUN")))
    assert any(name in re.split("[,{]", pipeline.strip("'")) for pipeline in pipelines)
