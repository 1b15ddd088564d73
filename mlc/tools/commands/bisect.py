"""`mlc bisect`: finds the pass or the kernel that makes a result wrong, and a small case of it."""

import shlex
from argparse import Namespace
from bisect import bisect_left
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation

from mlc import pipeline
from mlc.dialects import core, host
from mlc.dialects.functions import entry_function, written_in_place
from mlc.errors import MlcError
from mlc.program import Program
from mlc.tools import progress, tensor_files
from mlc.tools.models import load_model, refuse_to_overwrite
from mlc.tools.shrinking import cut_out, drop_ops
from mlc.tools.stages import Case, Fault, copied, lowered
from mlc.weight_files import weights_beside

_FAINTEST = 0.01
"""Once a fault is seen, an error below this part of it is taken for rounding."""


def main(flags: Namespace) -> None:
    model = load_model(flags)
    only_checks = flags.output.exists() and flags.output.resolve() == Path(flags.model).resolve()
    if not only_checks:
        refuse_to_overwrite(model, flags, flags.output, weights_beside(flags.output))
    torch.backends.cudnn.allow_tf32 = False  # The evaluator's convolutions are not that coarse.
    progress.doing("evaluating in float64")
    module = lowered(model.program.module, pipeline.steps(model.program.module), 0)
    case = Case(module, model.flat_arguments(), model.device, flags.tolerance)
    steps = pipeline.steps(module)

    @cache
    def fault_at(stage: int) -> Fault | None:
        name = f"after {steps[stage - 1].transform.name}" if stage <= len(steps) else "the kernels"
        progress.doing(f"checking {name}")
        fault = case.fault(steps, stage)
        print(f"{name}: {fault.description if fault else 'right'}", flush=True)
        return fault

    last = len(steps) + 1
    if not (fault := fault_at(last)):
        print("The results agree with the float64 reference")
        return
    tolerance = max(flags.tolerance, _FAINTEST * min(fault.error, 1))
    case.allowed = [max(allowed, tolerance) for allowed in case.allowed]
    stage = bisect_left(range(last), True, 1, key=lambda stage: bool(fault_at(stage)))
    if stage < last:
        culprit = f"the pass {steps[stage - 1].transform.name} (number {stage} of {len(steps)})"
    else:
        culprit = _first_wrong_launch(case, lowered(case.module, steps, last), tolerance)
    print(f"The first fault is in {culprit}", flush=True)
    if not only_checks:
        _save(*_shrunk(case, steps, stage, fault_at(stage) or fault, tolerance), flags)
    raise MlcError(f"found a fault in {culprit}")


def _first_wrong_launch(case: Case, module: ModuleOp, tolerance: float) -> str:
    """Runs each launch alone, on the values that the evaluator gives it."""
    launches = [op for op in module.walk() if isinstance(op, host.LaunchOp)]
    found: list[str] = []

    def check(op: Operation, operands: Sequence[Any]) -> None:
        if isinstance(op, host.LaunchOp) and not found:
            place = f"launch {launches.index(op) + 1} of {len(launches)}"
            progress.doing(f"checking {place}")
            alone = cut_out([op], {op: operands}, case.sizes)
            with torch.random.fork_rng([]):
                fault = Case(*alone, case.device, tolerance).fault((), 1)
            if fault:
                print(f"{place}: {fault.description}")
                where = ", from ".join(filter(None, [place, core.source_line(op.location)]))
                found.append(f"the kernel {op.callee} ({where})")

    case.evaluate(module, check)
    return found[0] if found else "the emitted program, although each launch is right alone"


def _shrunk(
    case: Case, steps: Sequence[pipeline.Step], stage: int, fault: Fault, tolerance: float
) -> tuple[ModuleOp, Sequence[Any]]:
    """A part of the module that is right until `stage`, and then fails in the same way."""
    function, smallest = entry_function(case.module), case
    seen: dict[Operation, list[Any]] = {}
    written = written_in_place(function)

    def record(op: Operation, operands: Sequence[Any]) -> None:
        seen[op] = [copied(x) if value in written else x for value, x in zip(op.operands, operands)]

    def fails(ops: list[Operation]) -> bool:
        nonlocal smallest
        try:
            part = Case(*cut_out(ops, seen, case.sizes), case.device, tolerance)
        except (MlcError, IndexError):  # Not every part is a program.
            return False
        found = part.fault(steps, stage)
        if found and found.exception is fault.exception and not part.fault(steps, stage - 1):
            smallest = part
        return smallest is part

    case.evaluate(case.module, record)
    drop_ops(function, fails)
    return smallest.module, smallest.arguments


def _save(module: ModuleOp, arguments: Sequence[Any], flags: Namespace) -> None:
    function, inputs = entry_function(module), flags.output.with_suffix(".inputs.safetensors")
    named = list(zip(function.weights, arguments))
    Program(module, {name: x for name, x in named if name}).save(flags.output)
    tensor_files.write(inputs, [x for name, x in named if not name])
    loads = [word for file in flags.load or () for word in ("--load", file)]
    command = shlex.join(map(str, ["mlc", "bisect", flags.output, "-i", inputs, *loads]))
    print(f"Wrote {len(function.body.ops) - 1} ops that show it to {flags.output}. To repeat:")
    print(f"  {command}")
