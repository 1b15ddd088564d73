"""The passes, in the order that takes a module from the graph level to the host level."""

import time
from collections.abc import Sequence
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from mlc import debug
from mlc.collector import collector_paused
from mlc.dialects import core
from mlc.dialects.builder import erase
from mlc.dialects.kernel import kernels_of
from mlc.dialects.levels import LEVELS, level_of
from mlc.dialects.text import make_context
from mlc.dialects.verifier import verify
from mlc.errors import OptionError, unknown_name
from mlc.transforms.alternate import Alternate
from mlc.transforms.batch_launches import BatchLaunches
from mlc.transforms.bufferize import Bufferize
from mlc.transforms.fold_norms import FoldNorms
from mlc.transforms.freeze import Freeze
from mlc.transforms.fusion import Fuse
from mlc.transforms.legalize import Legalize
from mlc.transforms.lower_convolutions import LowerConvolutions
from mlc.transforms.merge_projections import MergeProjections
from mlc.transforms.plan_memory import PlanMemory
from mlc.transforms.quantize import Quantize
from mlc.transforms.raise_attention import RaiseAttention
from mlc.transforms.schedule import Schedule
from mlc.transforms.simplify import Simplify
from mlc.transforms.split_domains import SplitDomains
from mlc.transforms.split_reductions import SplitReductions
from mlc.transforms.tile import Tile
from mlc.transforms.update_in_place import UpdateInPlace

PIPELINE: dict[str, list[type[ModulePass]]] = {
    "graph": [],
    "fused": [
        Simplify,
        RaiseAttention,
        LowerConvolutions,
        MergeProjections,
        Quantize,
        FoldNorms,
        Legalize,
        SplitReductions,
        Simplify,
        Freeze,
        Fuse,
        Freeze,
        UpdateInPlace,
        SplitDomains,
        BatchLaunches,
    ],
    "tiled": [Schedule, Alternate, Tile],
    "host": [Bufferize, PlanMemory],
}
"""The passes that lead to each level from the one before it."""

PASSES = {step.name: step for steps in PIPELINE.values() for step in steps}


def parse_passes(text: str) -> list[ModulePass]:
    """Reads a list such as `simplify,fuse`."""
    try:
        specs = list(parse_pipeline(text))
    except ArgSpecParseError as error:
        raise OptionError(str(error).rstrip()) from None
    passes = []
    for spec in specs:
        if spec.name not in PASSES:
            raise OptionError(unknown_name("pass", spec.name, PASSES))
        known = [name.replace("_", "-") for name in PASSES[spec.name].__dataclass_fields__]
        for option in spec.parameters:
            if option == "name" or option.replace("_", "-") not in known:
                options = [name for name in known if name != "name"]
                raise OptionError(unknown_name(f"option of {spec.name}", option, options))
        passes.append(PASSES[spec.name].from_spec(spec))
    return passes


def run_passes(module: ModuleOp, passes: Sequence[ModulePass]) -> None:
    context = make_context()
    with collector_paused():
        for step in passes:
            start = time.perf_counter()
            step.apply(context, module)
            debug.log(debug.TIMES, f"{step.name}: {time.perf_counter() - start:.3f} s")
            if debug.level() >= debug.VERIFY:
                verify(module)


def check_level(level: str) -> None:
    if level not in LEVELS:
        raise OptionError(unknown_name("level", level, LEVELS))


def lower_to(module: ModuleOp, until: str) -> None:
    """Runs the passes between the module's level and `until`."""
    check_level(until)
    start, stop = LEVELS.index(level_of(module)), LEVELS.index(until)
    if stop < start:
        raise OptionError(f"the module is at the {LEVELS[start]} level, which is past {until}")
    for level in LEVELS[start + 1 : stop + 1]:
        run_passes(module, [step() for step in PIPELINE[level]])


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
    block = module.body.block
    block.insert_op_before(new, block.first_op) if block.first_op else block.add_op(new)
