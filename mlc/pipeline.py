"""The passes, in the order that takes a module from the graph level to the host level."""

import inspect
import shlex
import time
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from tempfile import NamedTemporaryFile
from typing import Any, ClassVar, NamedTuple

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from mlc import debug, plugins
from mlc.collector import collector_paused
from mlc.dialects import core
from mlc.dialects.builder import erase
from mlc.dialects.kernel import kernels_of
from mlc.dialects.levels import LEVELS, level_of
from mlc.dialects.text import make_context, print_module
from mlc.dialects.verifier import verify
from mlc.errors import InvalidIRError, MlcError, OptionError, PassError, placed, unknown_name
from mlc.pass_syntax import parse_edits
from mlc.transforms.absorb_casts import AbsorbCasts
from mlc.transforms.alternate import Alternate
from mlc.transforms.batch_launches import BatchLaunches
from mlc.transforms.bufferize import Bufferize
from mlc.transforms.fold_norms import FoldNorms
from mlc.transforms.freeze import Freeze
from mlc.transforms.fusion import Fuse
from mlc.transforms.legalize import Legalize
from mlc.transforms.lower_convolutions import LowerConvolutions
from mlc.transforms.merge_projections import MergeProjections
from mlc.transforms.overlap_collectives import OverlapCollectives
from mlc.transforms.overlap_launches import OverlapLaunches
from mlc.transforms.plan_memory import PlanMemory
from mlc.transforms.prepare_masks import PrepareMasks
from mlc.transforms.quantize import Quantize
from mlc.transforms.raise_attention import RaiseAttention
from mlc.transforms.schedule import Schedule
from mlc.transforms.share_windows import ShareWindows
from mlc.transforms.simplify import Simplify
from mlc.transforms.split_domains import SplitDomains
from mlc.transforms.split_keys import SplitKeys
from mlc.transforms.split_projections import SplitProjections
from mlc.transforms.split_reductions import SplitReductions
from mlc.transforms.stage_arguments import StageArguments
from mlc.transforms.tile import Tile
from mlc.transforms.update_in_place import UpdateInPlace

PIPELINE: dict[str, list[type[ModulePass]]] = {
    "graph": [],
    "fused": [
        Simplify,
        RaiseAttention,
        LowerConvolutions,
        SplitProjections,
        MergeProjections,
        Quantize,
        FoldNorms,
        SplitKeys,
        Legalize,
        PrepareMasks,
        SplitReductions,
        Simplify,
        Freeze,
        Fuse,
        Freeze,
        UpdateInPlace,
        AbsorbCasts,
        SplitDomains,
        ShareWindows,
        StageArguments,
        BatchLaunches,
        OverlapCollectives,
    ],
    "tiled": [Schedule, Alternate, Tile],
    "host": [Bufferize, PlanMemory, OverlapLaunches],
}
"""The passes that lead to each level from the one before it."""

PASSES = {step.name: plugins.passes.register(step) for level in PIPELINE.values() for step in level}
"""The built-in passes. `plugins.passes` has all."""

REQUIRED = tuple(step.name for step in (Legalize, Fuse, Schedule, Tile, Bufferize))
OPTIONAL = tuple(name for name in PASSES if name not in REQUIRED)
"""The built-in passes that only make a program faster or smaller, and so may be removed."""


class Step(NamedTuple):
    level: str
    """The level that the pass helps to reach."""
    transform: ModulePass


class NamedPipeline(ModulePass):
    """Runs what is left of the pipeline, with the module's edits, up to the level in its name."""

    level: ClassVar[str]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        lower_to(op, self.level)


@plugins.passes.register
class ToFused(NamedPipeline):
    name, level = "to-fused", "fused"


@plugins.passes.register
class ToTiled(NamedPipeline):
    name, level = "to-tiled", "tiled"


@plugins.passes.register
class ToHost(NamedPipeline):
    name, level = "to-host", "host"


def edited_steps(edits: str) -> list[Step]:
    """The whole pipeline after edits such as `remove fold-norms; insert my-pass before fuse`."""
    found = [Step(level, step()) for level, passes in PIPELINE.items() for step in passes]
    for edit in parse_edits(edits):
        places = edit.places([step.transform.name for step in found])
        if edit.how == "remove" and edit.name in REQUIRED:
            raise OptionError(
                f"the pass {edit.name} is required; it can be replaced, but not removed"
            )
        if any(isinstance(step, NamedPipeline) for step in edit.passes):
            raise OptionError(f"{edit.text!r} would put the pipeline inside itself")
        for place in reversed(places):
            level, old = found[place]
            found[place : place + 1] = [Step(level, step) for step in edit.in_place_of(old)]
    return found


def steps(module: ModuleOp, until: str = "host") -> list[Step]:
    """The passes between the module's level and `until`, after the edits in its `mlc.config`."""
    check_level(until)
    start, stop = LEVELS.index(level_of(module)), LEVELS.index(until)
    if stop < start:
        raise OptionError(f"the module is at the {LEVELS[start]} level, which is past {until}")
    whole = edited_steps(core.config_of(module).pipeline)
    return [step for step in whole if step.level in LEVELS[start + 1 : stop + 1]]


def run_passes(
    module: ModuleOp, passes: Sequence[ModulePass], checked: bool = False
) -> list[float]:
    """Gives the seconds that each took. A plugin's is always `checked`: see `_reproducible`."""
    context, seconds = make_context(), []
    checked = checked or debug.level() >= debug.VERIFY
    with collector_paused():
        original = module.clone() if checked or any(x.name not in PASSES for x in passes) else None
        for count, step in enumerate(passes, 1):
            start = time.perf_counter()
            with _reproducible(original, passes[:count], passed_on=MlcError):
                step.apply(context, module)
            seconds.append(time.perf_counter() - start)
            debug.log(debug.TIMES, f"{step.name}: {seconds[-1]:.3f} s")
            if checked or step.name not in PASSES:
                with _reproducible(original, passes[:count]):
                    verify(module)
    return seconds


@contextmanager
def _reproducible(
    original: ModuleOp | None, passes: Sequence[ModulePass], passed_on: Any = ()
) -> Iterator[None]:
    """Blames an exception on the last pass, and saves the module that the passes started from."""
    try:
        yield
    except Exception as error:
        if original is None or isinstance(error, passed_on):
            raise
        debug.log(debug.SUMMARY, traceback.format_exc())
        home = getattr(inspect.getmodule(passes[-1]), "__file__", None)
        is_invalid = isinstance(error, InvalidIRError)
        fault = f"left invalid IR: {error}" if is_invalid else f"failed: {placed(error, home)}"
        flags = [word for file in plugins.loaded_files for word in ("--load", str(file))]
        command = shlex.join([*flags, "-p", ",".join(map(str, passes))])
        text = f"// RUN: mlc-opt %s {command}\n{print_module(original, locations=True)}"
        with NamedTemporaryFile(prefix="mlc-", suffix=".mlir", delete=False) as file:
            file.write(text.encode())
        raise PassError(
            f"the pass {passes[-1].name} {fault}\n"
            f"To see this again: mlc-opt {shlex.quote(file.name)} {command}"
        ) from error


def check_level(level: str) -> None:
    if level not in LEVELS:
        raise OptionError(unknown_name("level", level, LEVELS))


def lower_to(module: ModuleOp, until: str) -> None:
    run_passes(module, [step.transform for step in steps(module, until)])
    check_reached(module, until)


def check_reached(module: ModuleOp, level: str) -> None:
    """What replaces a required pass may not do its job. A module without kernels has no level."""
    if core.config_of(module).pipeline and (reached := level_of(module)) != level:
        idle = (core.SizeOp, core.StridedOp, core.ExternOp, core.ReturnOp)
        if not all(isinstance(op, idle) for f in core.functions(module) for op in f.body.ops):
            raise OptionError(f"the edited pipeline gives the {reached} level, and not {level}")


def configure(module: ModuleOp, **settings: Any) -> None:
    """Changes entries of the module's `mlc.config`."""
    old = core.config_of(module)
    new = core.ConfigOp(**(old.literals | settings))
    if new.target != old.target and any(k.schedule for k in kernels_of(module).values()):
        raise OptionError(
            f"the kernels are already scheduled for the target {old.target!r}; "
            f"start from the graph or the fused level to compile for {new.target!r}"
        )
    if old.parent is not None:
        erase(old)
    Rewriter.insert_op(new, InsertPoint.at_start(module.body.block))
