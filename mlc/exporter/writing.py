"""`mlc.export`."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram

from mlc.collector import collector_paused
from mlc.dialects import core
from mlc.dialects.types import type_of
from mlc.errors import ArgumentError, OptionError, UnsupportedError
from mlc.exporter import building, manifest
from mlc.exporter.lowering import checks_indices, lower_for_export
from mlc.program import Program, lower
from mlc.targets import cpp_host
from mlc.weight_files import write_weights

WEIGHTS = "weights.safetensors"
_ENTRIES = (
    *(manifest.FILE_NAME, WEIGHTS, building.LIBRARY, "model.h", "CMakeLists.txt"),
    *("host", "kernels", "emulator"),
)


def export(
    model: Callable[..., Any] | ExportedProgram | Program,
    args: Sequence[Any],
    folder: str | Path,
    *,
    dynamic_shapes: Any = None,
    check_mode: bool = False,
    **options: Any,
) -> Path:
    """Writes a library with a C interface. With `check_mode`, it emulates the GPU on the CPU."""
    folder = Path(folder).absolute()
    taken = [name for name in _ENTRIES if (folder / name).exists()]
    if taken and not _is_export(folder):
        raise OptionError(f"{folder} is not an earlier export, and already holds {taken[0]}")
    if isinstance(model, Program):
        if options or dynamic_shapes is not None:
            raise OptionError("a Program already has its options and its dynamic shapes")
    elif options.pop("strict", True) is not True or "backward" in options or "until" in options:
        raise OptionError("an export is always strict, whole, and for inference")
    else:
        model = lower(model, args, dynamic_shapes=dynamic_shapes, strict=True, **options)
    module = model.module.clone()
    with collector_paused():
        lower_for_export(module)
    if core.config_of(module).target != "cuda" and (check_mode or checks_indices(module)):
        need = "check mode" if check_mode else "surviving an index that is out of range"
        raise UnsupportedError(f"in an export, {need} needs the target 'cuda'")
    weights = {x.name: _weight(model, x) for x in cpp_host.interface(module)["constants"]}

    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        workspace = building.write_sources(module, new, check_mode)
        building.compile_library(new, check_mode)
        write_weights(new / WEIGHTS, weights)
        needs = [] if check_mode else ["libcuda.so.1"]
        facts = {"check_mode": check_mode, "needs": needs, "workspace_bytes": workspace}
        manifest.write(new, module, model._calling, **facts)
        old.mkdir()
        # The manifest leaves first and arrives last, so that half an export cannot be loaded.
        leaving = [(folder / name, old / name) for name in taken]
        arriving = [(new / name, folder / name) for name in _ENTRIES if (new / name).exists()]
        _move_all([*leaving, *reversed(arriving)])
    return folder


def _is_export(folder: Path) -> bool:
    """Other tools also write a `manifest.json` with a `format_version`."""
    path = folder / manifest.FILE_NAME
    text = path.read_bytes() if path.is_file() else b""
    return b'"format_version"' in text and b'"check_mode"' in text


def _weight(program: Program, constant: cpp_host.Tensor) -> torch.Tensor:
    weight, kind = program.weights.get(constant.name), type_of(constant.value)
    wanted = getattr(torch, kind.dtype.torch_name), kind.shape
    if weight is None or (weight.dtype, weight.shape) != wanted:
        raise ArgumentError(f"the weight {constant.name!r} is missing, or is not {kind}")
    return weight


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Makes all the moves, or none."""
    done = []
    try:
        for source, destination in moves:
            done.append((source.rename(destination), source))
    except BaseException:
        for destination, source in reversed(done):
            destination.rename(source)
        raise
