"""`mlc bench`: times a model beside eager, Inductor, and mlc without each pass."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import torch

from mlc import pipeline
from mlc.dialects import core
from mlc.errors import MlcError, OptionError
from mlc.program import BuiltProgram
from mlc.runtime import timing
from mlc.tools import progress
from mlc.tools.models import Model, load_model


def main(flags: Namespace) -> dict[str, Any]:
    model = load_model(flags)
    if flags.peer and model.eager is None:
        raise OptionError("--peer needs a PyTorch model, and a .mlir file has none")
    progress.doing("lowering")
    built = model.program.build()
    runners: dict[str, Callable[..., Any]] = {"mlc": built}
    if model.eager is not None:
        runners["eager"] = model.eager
    if flags.peer:
        runners["inductor"] = torch.compile(runners["eager"])
    print(f"On {timing.device_name(model.device)}: {built.report}")
    times: dict[str, float] = {}
    for name, runner in runners.items():
        progress.doing(f"compiling and timing {name}")
        times[name] = _milliseconds(runner, model)
        ratio = "" if name == "mlc" else f"  {times[name] / times['mlc']:.2f} times mlc's"
        print(f"{name:<8} {times[name]:10.4f} ms{ratio}", flush=True)
    figures = {"device": timing.device_name(model.device), **asdict(built.report), "ms": times}
    return figures | ({"without": _ablate(model, built)} if flags.ablate else {})


def _milliseconds(runner: Callable[..., Any], model: Model) -> float:
    with torch.no_grad():
        return timing.milliseconds(partial(runner, *model.arguments), model.device)


def _ablate(model: Model, whole: BuiltProgram) -> dict[str, dict[str, Any]]:
    """For each pass that can be left out, the figures of the program without it."""
    module, figures = model.program.module, dict[str, dict[str, Any]]()
    names = dict.fromkeys(step.transform.name for step in pipeline.steps(module))
    for name in progress.counted("ablation", [n for n in names if n not in pipeline.REQUIRED]):
        edits = f"{core.config_of(module).pipeline}; remove {name}"
        without = module.clone()
        pipeline.configure(without, pipeline=edits)
        try:
            built = replace(model.program, module=without).build()
            figures[name] = asdict(built.report) | {"same_code": built.directory == whole.directory}
            finding = "the same code"
            if not figures[name]["same_code"]:
                # A GPU's clock drifts as it warms up, so the whole pipeline is timed again.
                ms, whole_ms = (_milliseconds(runner, model) for runner in (built, whole))
                figures[name] |= {"ms": ms, "ratio": ms / whole_ms}
                finding = f"{ms:.4f} ms, {ms / whole_ms:.3f} times mlc's; {built.report}"
        except MlcError as error:
            figures[name], finding = {"error": str(error)}, f"fails: {error}"
        print(f"without {name:<20} {finding}", flush=True)
    return figures
