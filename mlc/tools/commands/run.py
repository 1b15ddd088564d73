"""`mlc run`: runs a model once, and checks its results."""

import copy
from argparse import Namespace
from dataclasses import replace
from typing import Any

import torch
from torch.utils._pytree import tree_leaves

from mlc.errors import MlcError, OptionError
from mlc.program import Program
from mlc.runtime import timing
from mlc.tools import progress, results, tensor_files
from mlc.tools.models import Model, load_model, refuse_to_overwrite


def main(flags: Namespace) -> None:
    if flags.output:
        tensor_files.check_suffix(flags.output)
    model = load_model(flags)
    if flags.output:
        refuse_to_overwrite(model, flags, flags.output)
    references: dict[str, list[Any]] = {}
    progress.doing("computing the reference")
    if flags.check:
        if flags.evaluate and model.eager is None:
            raise OptionError("--check would compare the evaluator with itself; drop --evaluate")
        references["the evaluator" if model.eager is None else "eager"] = _reference(model)
    if flags.against:
        original = replace(model.program, module=Program.load(flags.against).module)
        references[str(flags.against)] = _reference(replace(model, program=original, eager=None))
    progress.doing("evaluating" if flags.evaluate else "compiling and running")
    if flags.evaluate:
        outputs = tree_leaves(model.program.evaluate(*model.arguments))
        print(f"Evaluated at the {model.program.level} level")
    else:
        built = model.program.build()
        outputs = tree_leaves(built(*model.arguments))
        print(f"Ran on {timing.device_name(model.device)}: {built.report}")
    for number, output in enumerate(outputs):
        print(f"result {number}: {results.summary(output)}")
    if flags.output:
        tensor_files.write(flags.output, outputs)
        print(f"Saved the results in {flags.output}")
    for name, expected in references.items():
        _check(outputs, expected, name)


def _reference(model: Model) -> list[Any]:
    """Runs on copies, because a model may write to its arguments and its buffers."""
    arguments = copy.deepcopy(model.arguments)
    if model.eager is None:
        weights = copy.deepcopy(model.program.weights)
        return tree_leaves(replace(model.program, weights=weights).evaluate(*arguments))
    # cuDNN's default, TF32, is too coarse to judge fp32 results by.
    torch.backends.cudnn.allow_tf32 = False
    with torch.no_grad():
        return tree_leaves(copy.deepcopy(model.eager)(*arguments))


def _check(outputs: list[Any], expected: list[Any], reference: str) -> None:
    if len(outputs) != len(expected):
        raise MlcError(f"there are {len(outputs)} results, but {reference} gives {len(expected)}")
    differences = [results.compare(*pair) for pair in zip(outputs, expected, strict=True)]
    for number, difference in enumerate(differences):
        print(f"result {number} against {reference}: {difference.description}")
    if wrong := [str(n) for n, difference in enumerate(differences) if not difference.is_small]:
        raise MlcError(f"result {', '.join(wrong)} does not agree with {reference}")
