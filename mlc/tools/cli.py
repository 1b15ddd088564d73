"""`mlc`: runs, compiles or times a model. Only parsing is here, so `--help` needs no PyTorch."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name

from mlc.options import PRECISIONS
from mlc.targets import target_names
from mlc.tools.command_line import ArgumentParser, exit_status

_MODEL_HELP = (
    "a .mlir file, a .pt2 file, file.py:function (returning a module and its arguments), "
    "or hf:NAME (a model of transformers)"
)


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    command = f"mlc.tools.commands:{arguments.command}_model"
    return exit_status("mlc", lambda: resolve_name(command)(arguments))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="mlc",
        description="Compiles PyTorch models to CUDA C++ or Triton.",
        example="mlc run examples/softmax.mlir --check",
    )
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, summary: str, example: str) -> ArgumentParser:
        added = commands.add_parser(name, help=summary, description=summary, example=example)
        _add_model_arguments(added)
        return added

    add = command(
        "run",
        "compile a model, run it once and summarise its results",
        "mlc run hf:sentence-transformers/all-MiniLM-L6-v2 --dtype float16 --length 16 --check",
    ).add_argument
    add("-o", "--output", metavar="FILE", type=Path, help="save results (.safetensors or .npy)")
    add("--evaluate", action="store_true", help="use the reference evaluator, not the kernels")
    add("--check", action="store_true", help="compare with eager, or else with the evaluator")

    add = command(
        "compile",
        "write each level's IR, the sources and the cubins; needs no GPU",
        "mlc compile examples/mlp.py:build --target triton -o build/mlp",
    ).add_argument
    add("-o", "--output", metavar="DIR", type=Path, required=True, help="the folder to write to")
    add("--kernel-files", action="store_true", help="also write a file that times each kernel")

    add = command(
        "bench",
        "time a model, beside eager if it is a PyTorch model",
        "mlc bench examples/mlp.py:build --peer",
    ).add_argument
    add("--peer", action="store_true", help="also time torch.compile's Inductor")
    return parser


def _add_model_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help=_MODEL_HELP)

    add = parser.add_argument_group("compilation").add_argument
    add("--target", choices=target_names(), help="default: a .mlir file's own, or else cuda")
    add("--autotune", action="store_true", help="time candidate schedules on the GPU")
    add("--freeze", action="store_true", help="promise that the weights will not change")
    add("--strict", action="store_true", help="make a fallback to PyTorch an error")
    add("--precision", choices=PRECISIONS, help="default: native")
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


def _size(text: str) -> tuple[str, int]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not of the form s0=16")
    return name, _count(value)


if __name__ == "__main__":
    sys.exit(main())
