"""Each kernel as a file that times itself."""

import re
import runpy

import pytest
import torch
from torch.export import Dim

import mlc
from mlc.errors import OptionError
from mlc.tools import cli
from tests.support import half, in_process

LINE = r" *([\d.]+) ms +([\d.]+) GB +([\d.]+) GB/s  (\{tile = .*)"


def timed(path, capsys, monkeypatch, *flags):
    monkeypatch.setattr("sys.argv", [str(path), *flags])
    runpy.run_path(str(path), run_name="__main__")
    return [re.fullmatch(LINE, line).groups() for line in capsys.readouterr().out.splitlines()[1:]]


@pytest.mark.parametrize("where", ["anywhere", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_file_times_one_schedule_or_several(where, target, tmp_path, capsys, monkeypatch):
    def model(table, rows, w):
        return table[rows].softmax(1) @ w

    args = torch.randn(900, 64, dtype=half), torch.randint(900, (50,)), torch.randn(64, 40).half()
    shapes = (None, {0: Dim("rows")}, None)
    program = mlc.lower(model, args, dynamic_shapes=shapes, target=target)
    files, sources = program.kernel_files(), program.emit()
    # The rows that are gathered, their numbers and the result; then both operands and the product.
    expected = [50 * 64 * 2 * 2 + 50 * 8, (50 * 64 + 64 * 40 + 50 * 40) * 2]
    for (name, text), moved in reversed([*zip(files.items(), expected, strict=True)]):
        (path := tmp_path / name).write_text(text)
        assert runpy.run_path(str(path))["SOURCE"].removeprefix("\n") in sources.values()
        ((time, gigabytes, _, schedule),) = timed(path, capsys, monkeypatch)
        assert float(time) > 0 and float(gigabytes) == pytest.approx(moved / 1e9, abs=1e-6)
    schedules = [line[-1] for line in timed(path, capsys, monkeypatch, "--all", "--top", "2")]
    assert schedules[0] == schedule != schedules[1]


def test_the_command_writes_them_beside_the_sources(tmp_path, capsys):
    in_process(cli.main, capsys)(
        "compile", "examples/softmax.mlir", "-o", tmp_path, "--kernel-files"
    )
    (path,) = tmp_path.glob("time_*.py")
    assert (tmp_path / f"{path.stem.removeprefix('time_')}.cu").read_text() in path.read_text()


def test_a_tiled_kernel_has_no_other_schedules():
    with pytest.raises(OptionError, match="not tiled"):
        mlc.lower(torch.sin, (torch.randn(3),), "tiled").kernel_files()
