"""The manifest: what an export holds, for people and for `mlc.load`."""

import json
from contextlib import suppress
from pathlib import Path
from typing import Any

from torch.utils._pytree import treespec_dumps, treespec_loads
from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import core
from mlc.dialects.expr import Size
from mlc.dialects.types import type_of
from mlc.errors import ArgumentError, UnsupportedError
from mlc.exporter.lowering import checks_indices
from mlc.program import Calling
from mlc.targets import cpp_host

FILE_NAME = "manifest.json"
FORMAT_VERSION = 1
"""Of the manifest and of `model.h`. Later releases must open every earlier one."""
_STRUCTURES = ("argument_structure", "result_structure")
_VALUES = ("fixed_inputs", "literal_results")


def write(folder: Path, module: ModuleOp, calling: Calling, **facts: Any) -> None:
    def sizes(values: tuple[Size, ...]) -> list[int | str]:
        return [size if isinstance(size, int) else str(size) for size in values]

    def tensor(name: str, value: Any, is_written: bool) -> dict[str, Any]:
        kind = type_of(value)
        layout = {"shape": sizes(kind.shape), "strides": sizes(kind.strides)}
        return {"name": name, "dtype": kind.dtype.torch_name, **layout, "written": is_written}

    config = core.config_of(module)
    python: dict[str, Any] = {key: dict(getattr(calling, key)) for key in _VALUES}
    for key in _STRUCTURES:
        with suppress(NotImplementedError):  # A container with no name leaves the call flat.
            tree = getattr(calling, key)
            python[key] = tree and treespec_dumps(tree)
    manifest = {
        "format_version": FORMAT_VERSION,
        "target": config.target,
        "arch": config.arch,
        **facts,
        "checks_indices": checks_indices(module),
        "sizes": {s: [op.lowest, op.highest] for s, op in core.Sizes(module).symbols.items()},
        **{role: [tensor(*x) for x in found] for role, found in cpp_host.interface(module).items()},
        "python": python,
    }
    (folder / FILE_NAME).write_text(json.dumps(manifest, indent=1, default=repr) + "\n")


def read(folder: Path) -> tuple[dict[str, Any], Calling]:
    path = folder / FILE_NAME
    try:
        manifest = json.loads(path.read_bytes())
        if (version := manifest["format_version"]) > FORMAT_VERSION:
            raise UnsupportedError(
                f"{path} has format version {version}, and this mlc reads up to {FORMAT_VERSION}"
            )
        if missing := {"check_mode", "checks_indices", "inputs", "outputs"} - manifest.keys():
            raise KeyError(min(missing))
        python = manifest["python"]
        fields: dict[str, Any] = {k: {int(n): x for n, x in python[k].items()} for k in _VALUES}
        for key in filter(python.get, _STRUCTURES):
            with suppress(NotImplementedError):  # What defines the container is not imported.
                fields[key] = treespec_loads(python[key])
    except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
        raise ArgumentError(f"{path} is not the manifest of an export: {error!r}") from None
    return manifest, Calling(**fields)
