"""What `mlc run`, `mlc compile` and `mlc bench` do."""

import copy
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mlc import compilation
from mlc.dialects import core
from mlc.dialects.levels import LEVELS
from mlc.errors import MlcError, OptionError
from mlc.runtime import caching, timing
from mlc.tools import results, tensor_files
from mlc.tools.models import Model, load_model


def run_model(arguments: Namespace) -> None:
    if arguments.output:
        tensor_files.check_suffix(arguments.output)
    model = load_model(arguments)
    if arguments.check and arguments.evaluate and model.eager is None:
        raise OptionError("--check would compare the evaluator with itself; drop --evaluate")
    expected = tree_leaves(_reference(model)) if arguments.check else []
    if arguments.evaluate:
        outputs = tree_leaves(model.program.evaluate(*model.arguments))
        print(f"Evaluated at the {model.program.level} level")
    else:
        built = model.program.build()
        outputs = tree_leaves(built(*model.arguments))
        print(f"Ran on {timing.device_name(model.device)}: {built.report}")
    for number, output in enumerate(outputs):
        print(f"result {number}: {results.summary(output)}")
    if arguments.output:
        tensor_files.write(arguments.output, outputs)
        print(f"Saved the results in {arguments.output}")
    if arguments.check:
        _check(outputs, expected, "the evaluator" if model.eager is None else "eager")


def compile_model(arguments: Namespace) -> None:
    program, folder = load_model(arguments, runs=False).program, arguments.output
    levels = LEVELS[LEVELS.index(program.level) :]
    if arguments.kernel_files:
        caching.write_files(folder, program.kernel_files())
    compilation.lower_and_emit(program.module, dump=folder)
    built, arch = program.build(), core.config_of(program.module).arch
    cubins = built.cubins(arch)
    for name, cubin in cubins.items():
        (folder / f"{name}.cubin").write_bytes(cubin)
    print(built.report)
    print(f"Wrote to {folder}: the IR ({', '.join(levels)}), the sources, and", end=" ")
    print(f"{len(cubins)} cubins for sm_{arch}{'a' * (arch == 90)}")


def bench_model(arguments: Namespace) -> None:
    model = load_model(arguments)
    if arguments.peer and model.eager is None:
        raise OptionError("--peer needs a PyTorch model, and a .mlir file has none")
    built = model.program.build()
    runners: dict[str, Callable[..., Any]] = {"mlc": built}
    if model.eager is not None:
        runners["eager"] = model.eager
    if arguments.peer:
        runners["inductor"] = torch.compile(runners["eager"])
    print(f"On {timing.device_name(model.device)}: {built.report}")
    times: dict[str, float] = {}
    for name, runner in runners.items():
        with torch.no_grad():
            times[name] = timing.milliseconds(partial(runner, *model.arguments), model.device)
        ratio = "" if name == "mlc" else f"  {times[name] / times['mlc']:.2f} times mlc's"
        print(f"{name:<8} {times[name]:10.4f} ms{ratio}", flush=True)


def _reference(model: Model) -> Any:
    """Runs on copies, because a model may write to its arguments and its buffers."""
    arguments = copy.deepcopy(model.arguments)
    if model.eager is None:
        weights = copy.deepcopy(model.program.weights)
        return replace(model.program, weights=weights).evaluate(*arguments)
    # cuDNN's default, TF32, is too coarse to judge fp32 results by.
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        return copy.deepcopy(model.eager)(*arguments)


def _check(outputs: list[Any], expected: list[Any], reference: str) -> None:
    differences = [results.compare(*pair) for pair in zip(outputs, expected, strict=True)]
    for number, difference in enumerate(differences):
        print(f"result {number} against {reference}: {difference.description}")
    if wrong := [str(n) for n, difference in enumerate(differences) if not difference.is_small]:
        raise MlcError(f"result {', '.join(wrong)} does not agree with {reference}")
