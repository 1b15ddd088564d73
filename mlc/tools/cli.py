"""`mlc`: runs, times and inspects a model. Only parsing is here, so `--help` needs no PyTorch."""

import argparse
import json
import re
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout, suppress
from importlib import import_module
from pathlib import Path

from mlc.options import PRECISIONS
from mlc.targets import target_names
from mlc.tools import progress
from mlc.tools.command_line import ArgumentParser, blaming, exit_status

_MODEL_HELP = (
    "a .mlir file, a .pt2 file, file.py:function (returning a module and its arguments), "
    "or hf:NAME (a model of transformers)"
)
_JSON_HELP = "print the figures as JSON, and all else on stderr"
_VALUE_ERRORS = (IndexError, RuntimeError, MemoryError)
"""What PyTorch raises for an index out of range, say, or for a tensor that is too large."""


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    return exit_status("mlc", lambda: _perform(flags))


def _perform(flags: argparse.Namespace) -> None:
    """With `--json`, stdout gets only the figures that the command returns."""
    as_json = getattr(flags, "json", False)
    with (
        progress.shown(),
        redirect_stdout(sys.stderr if as_json else sys.stdout),
        blaming(f"{flags.command} failed", kinds=_VALUE_ERRORS),
    ):
        figures = import_module(f"mlc.tools.commands.{flags.command}").main(flags)
    if as_json:
        print(json.dumps(figures, indent=2))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="mlc",
        description="Compiles PyTorch models to CUDA C++ or Triton.",
        example="mlc run examples/softmax.mlir --check",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(
        name: str, summary: str, example: str, has_model: bool = True
    ) -> Callable[..., object]:
        """Gives the function that adds a flag to the command."""
        added = commands.add_parser(name, help=summary, description=summary, example=example)
        if has_model:
            _add_model_arguments(added)
        return added.add_argument

    add = command(
        "run",
        "compile a model, run it once and summarise its results",
        "mlc run hf:sentence-transformers/all-MiniLM-L6-v2 --dtype float16 --length 16 --check",
    )
    add("-o", "--output", metavar="FILE", type=Path, help="save results (.safetensors or .npy)")
    add("--evaluate", action="store_true", help="use the reference evaluator, not the kernels")
    add("--check", action="store_true", help="compare with eager, or else with the evaluator")
    add("--against", metavar="FILE", type=Path, help="compare with this .mlir file, unedited")

    add = command(
        "compile",
        "write each level's IR, the sources and the cubins; needs no GPU",
        "mlc compile examples/mlp.py:build --target triton -o build/mlp",
    )
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to write to")
    add("--kernel-files", action="store_true", help="also write a file that times each kernel")

    add = command(
        "export",
        "write a library with a C interface that needs neither Python nor PyTorch; needs no GPU",
        "mlc export examples/mlp.py:build --dynamic 0:0=512 -o build/mlp",
    )
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to write to")
    add(
        "--dynamic",
        metavar="ARG:DIM=MAX",
        type=_dynamic,
        action="append",
        help="let a dimension of a tensor argument vary up to MAX; repeatable",
    )
    add("--check-mode", action="store_true", help="emulate the GPU on the CPU, for tests")

    add = command(
        "bench",
        "time a model, beside eager if it is a PyTorch model",
        "mlc bench examples/mlp.py:build --peer --ablate",
    )
    add("--peer", action="store_true", help="also time torch.compile's Inductor")
    add("--ablate", action="store_true", help="also time mlc without each optional pass")
    add("--json", action="store_true", help=_JSON_HELP)

    add = command(
        "profile",
        "time each kernel of a model or of an export's folder, with L2 flushed between calls",
        "mlc profile examples/mlp.py:build --trace trace.json",
    )
    add("--iterations", metavar="N", type=_positive, help="default: 20 on a GPU, 1 on the CPU")
    add("--trace", metavar="FILE", type=Path, help="also write a trace for Perfetto")
    add("--json", action="store_true", help=_JSON_HELP)

    add = command(
        "explain",
        "write a page that follows a model from its source lines to its kernels",
        "mlc explain examples/mlp.py:build -o mlp.html",
    )
    add("-o", "--output", metavar="FILE", type=Path, default="explain.html", help="the .html file")

    add = command(
        "bisect",
        "find the pass or the kernel that makes a result wrong, and a few ops that show it",
        "mlc bisect examples/mlp.py:build --load mine.py --pipeline 'insert mine before fuse'",
    )
    add(
        "-o",
        "--output",
        metavar="FILE",
        type=Path,
        default="reproducer.mlir",
        help="the .mlir file",
    )
    add(
        "--tolerance",
        metavar="X",
        type=_fraction,
        default=0,
        help="a relative error that is no fault",
    )

    add = command("cache", "show or clear the disk cache", "mlc cache --clear", has_model=False)
    add("--clear", action="store_true", help="remove every entry")

    command(
        "doctor",
        "say what is installed, what is missing and what works",
        "mlc doctor",
        has_model=False,
    )
    return parser


def _add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)

    add = parser.add_argument_group("compilation").add_argument
    add("--target", help=f"{' or '.join(target_names())} (default: a .mlir file's own, else cuda)")
    add("--autotune", action="store_true", help="time candidate schedules on the GPU")
    add("--freeze", action="store_true", help="promise that the weights will not change")
    add("--strict", action="store_true", help="make a fallback to PyTorch an error")
    add("--precision", choices=PRECISIONS, help="default: native")
    add("--pipeline", metavar="EDITS", help="such as 'remove alternate; insert X before fuse'")
    add("--load", metavar="FILE", action="append", help="run a plugin's .py file; repeatable")
    add("--device", help="cpu, cuda or cuda:N (default: the GPU, if there is one)")

    add = parser.add_argument_group("values").add_argument
    add(
        "-i",
        "--input",
        metavar="FILE",
        type=Path,
        action="append",
        help="the next argument (.npy), or arguments named 0, 1, ... (.safetensors); repeatable",
    )
    add("--seed", type=_count, default=0, help="of the values that are not supplied (default: 0)")

    add = parser.add_argument_group("for one kind of MODEL").add_argument
    add("--weights", metavar="FILE", type=Path, help=".mlir: a .safetensors file of weights")
    add("--size", metavar="s0=N", type=_size, action="append", help=".mlir: a symbol's value")
    add("--trust-pt2", action="store_true", help=".pt2: load it, although that can run its code")
    dtypes = ("float16", "bfloat16", "float32", "float64")
    add("--dtype", choices=dtypes, help="hf: the weights' type (default: the checkpoint's)")
    add("--batch", metavar="N", type=_positive, help="hf: the batch size (default: 1)")
    add("--length", metavar="N", type=_positive, help="hf: tokens (128) or audio samples (16000)")


def _count(text: str) -> int:
    if not (text.isdecimal() and len(text) < 19):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of at most 18 digits")
    return int(text)


def _positive(text: str) -> int:
    if _count(text) == 0:
        raise argparse.ArgumentTypeError("must be at least 1")
    return int(text)


def _fraction(text: str) -> float:
    with suppress(ValueError):
        if 0 <= float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number from 0 to 1")


def _dynamic(text: str) -> tuple[int, int, int]:
    if not (found := re.fullmatch(r"(\d+):(\d+)=(\d+)", text)):
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form 0:1=512")
    return _count(found[1]), _count(found[2]), _count(found[3])


def _size(text: str) -> tuple[str, int]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form s0=16")
    return name, _count(value)


if __name__ == "__main__":
    sys.exit(main())
