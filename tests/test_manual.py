"""The examples in the pages for researchers run, and print what the pages show."""

import doctest
import re
import shlex
from pathlib import Path

import pytest

from benchmarks import chart
from mlc.tools import cli, opt, reference
from tests.plugin_support import fresh_registries  # noqa: F401
from tests.support import in_process

ROOT = Path(__file__).parents[1]
COMMANDS = {"mlc": cli.main, "mlc-opt": opt.main}


@pytest.mark.parametrize("page", ["tutorial", "extending", "mlc-opt", "linalg"])
def test_examples(page, capsys, tmp_path, monkeypatch):
    """A block that starts with a file's name is that file. A plain one after Python is output."""
    monkeypatch.chdir(tmp_path)
    Path("examples").symlink_to(ROOT / "examples")
    blocks = re.findall(
        r"(?ms)^```(\w*)\n(.*?)^```$", (ROOT / f"docs/{page}.md").read_text("utf-8")
    )
    names, printed = {"__name__": __name__}, None
    for language, code in blocks:
        if file := re.match(r"(?:#|//) (\w+\.\w+)\n", code):
            Path(file[1]).write_text(code)
        elif language == "python":
            exec(code, names)
        elif language == "sh":
            for command, *words in map(shlex.split, code.splitlines()):
                in_process(COMMANDS[command], capsys)(*words)
        elif not language and printed:
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            assert doctest.OutputChecker().check_output(code, printed, flags), printed
        printed = capsys.readouterr().out
    assert blocks


def test_the_reference_is_current():
    stale = "run: python -m mlc.tools.reference > docs/reference.md"
    assert (ROOT / "docs/reference.md").read_text("utf-8") == reference.page(), stale


def test_the_chart_is_current():
    stale = "run: python -m benchmarks.chart > docs/speed.svg"
    assert (ROOT / "docs/speed.svg").read_text("utf-8") == chart.chart(), stale
    assert len(chart.speed_ups()) == 28
