"""Turns the MODEL of a command line, and its flags, into a program and its arguments."""

import errno
import os
import runpy
import sys
import zipfile
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import Dim, ShapesCollection
from torch.export.passes import move_to_device_pass
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves, tree_unflatten

from mlc import compilation, plugins
from mlc.dialects import core
from mlc.dialects.functions import entry_function
from mlc.dialects.text import parse_module, read_text
from mlc.errors import ArgumentError, OptionError, UnsupportedError, unknown_name
from mlc.options import Options, parse_options
from mlc.program import Program, apart, lower
from mlc.runtime import timing
from mlc.runtime.arguments import Signature
from mlc.tools import hugging_face, inputs, progress
from mlc.tools.command_line import blaming
from mlc.weight_files import read_tensors, weights_beside

_OWN_FLAGS = {
    ".mlir": ("weights", "size"),
    ".pt2": ("trust_pt2",),
    "hf:": ("dtype", "batch", "length"),
}


@dataclass(frozen=True)
class Model:
    program: Program
    arguments: Sequence[Any]
    device: torch.device
    eager: Callable[..., Any] | None = None
    weights_file: Path | None = None

    def flat_arguments(self) -> list[Any]:
        """A value for each argument of the entry function, weights included."""
        return self.program._with_weights(Signature(self.program.module), self.arguments)


def load_model(flags: Namespace, runs: bool = True) -> Model:
    """`runs` is false if only the program is wanted, so that no values need to be made up."""
    kind, device = kind_of(flags.model), device_named(flags.device)
    for owner, names in _OWN_FLAGS.items():
        for name in names:
            if owner != kind and getattr(flags, name):
                raise OptionError(f"--{name.replace('_', '-')} is only for {owner} models")
    if getattr(flags, "dynamic", None) and kind in (".mlir", ".pt2"):
        raise OptionError(f"--dynamic is not for a {kind} file, which has its own sizes")
    for file in flags.load or ():
        plugins.load(file)
    parse_options(_options(flags))  # A mistake in these should not wait for the model to load.
    torch.manual_seed(flags.seed)
    progress.doing(f"loading {flags.model}")
    if kind == ".mlir":
        return _from_mlir(flags, device, runs)
    if kind == ".pt2":
        return _from_pt2(flags, device)
    return _from_python(flags, device, runs)


def refuse_to_overwrite(model: Model, flags: Namespace, *outputs: Path) -> None:
    """An output that is named after the model is easily the file of its text or its weights."""
    sources = {"the model": _file_of(flags.model), "the model's weights": model.weights_file}
    for what, source in sources.items():
        for output in outputs:
            if source and source.exists() and output.exists() and output.samefile(source):
                raise OptionError(f"writing {output} would overwrite {what}; choose another -o")


def refuse_flags_for_export(flags: Namespace) -> None:
    """An export is compiled already, so only its inputs can be chosen."""
    for name in chain(_options(flags), *_OWN_FLAGS.values()):
        if name != "size" and getattr(flags, name):
            raise OptionError(f"--{name.replace('_', '-')} is not for an export")


def kind_of(model: str) -> str:
    """`"hf:"`, or the file's suffix in lower case."""
    if model.startswith("hf:"):
        return "hf:"
    path = _file_of(model)
    if path.is_dir() or not path.exists():
        code = errno.EISDIR if path.is_dir() else errno.ENOENT
        raise OSError(code, os.strerror(code), str(path))
    if (suffix := path.suffix.lower()) in (".mlir", ".pt2") or path != Path(model):
        return suffix
    raise OptionError(f"{model}: MODEL is a .mlir file, a .pt2 file, file.py:function or hf:NAME")


def _file_of(model: str) -> Path:
    file = model.rpartition(":")[0]
    return Path(file if file.lower().endswith(".py") else model)


def device_named(name: str | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name is not None and name.startswith("cuda") and not gpus:
        raise OptionError("PyTorch sees no GPU; --device cpu runs the kernels in an emulator")
    if name in (None, "cuda"):
        return timing.default_device()
    if name != "cpu" and name not in gpus:
        raise OptionError(unknown_name("device", name, ["cpu", "cuda", *gpus]))
    if name in gpus:
        torch.cuda.set_device(name)
    return torch.device(name)


def _options(flags: Namespace | core.ConfigOp) -> dict[str, Any]:
    """The options that were given. An empty `--pipeline` is one, and undoes a file's edits."""
    values = {field.name: getattr(flags, field.name, None) for field in fields(Options)}
    return {name: value for name, value in values.items() if value not in (None, False)}


def _from_mlir(flags: Namespace, device: torch.device, runs: bool) -> Model:
    module = parse_module(read_text(flags.model), flags.model)
    entry_function(module)  # A file without one is refused, also if it is not to be run.
    config = core.config_of(module)
    options = parse_options(_options(config) | _options(flags))
    # A file that describes its GPU keeps that description.
    compilation.configure(module, options, torch.device("cpu") if config.parent else device)
    if options.strict and (fallbacks := compilation.Report.of(module).fallbacks):
        raise UnsupportedError(f"--strict forbids the fallback to {fallbacks[0]}")
    if not runs:
        return Model(Program(module), (), device)

    beside = weights_beside(flags.model)
    source = flags.weights or (beside if beside.exists() else None)
    stored = read_tensors(source, device) if source else {}
    arguments, weights = inputs.for_module(module, stored, flags, device)
    is_used = not stored.keys().isdisjoint(weights)
    return Model(Program(module, weights), arguments, device, None, source if is_used else None)


def _from_pt2(flags: Namespace, device: torch.device) -> Model:
    # Besides unpickling, torch.export.load evaluates size expressions as Python and loads
    # compiled libraries from the archive, so no inspection makes a stranger's file safe.
    if not flags.trust_pt2:
        raise OptionError(
            f"loading {flags.model} can run any code that the file holds, because PyTorch "
            "unpickles it; pass --trust-pt2 if you trust where it came from"
        )
    if not zipfile.is_zipfile(flags.model):
        raise ArgumentError(f"{flags.model} is not an archive from torch.export.save")
    with blaming(f"cannot load {flags.model}"):
        exported = move_to_device_pass(torch.export.load(flags.model), device)
    if exported.example_inputs is None:
        raise ArgumentError(f"{flags.model} was saved without its example inputs")
    call = inputs.with_supplied(exported.example_inputs, flags, device, "Example values")
    arguments, structure = tree_flatten(call)
    program = lower(exported, **_options(flags))
    return Model(program, arguments, device, _Flattened(exported.module(), structure))


class _Flattened(nn.Module):
    """Takes an exported program's positional and keyword arguments as one flat list."""

    def __init__(self, module: nn.Module, structure: TreeSpec) -> None:
        super().__init__()
        self.module = module
        self.nest = lambda leaves: tree_unflatten(leaves, structure)

    def forward(self, *leaves: Any) -> Any:
        positional, keywords = self.nest(leaves)
        return self.module(*positional, **keywords)


def _from_python(flags: Namespace, device: torch.device, runs: bool) -> Model:
    is_hosted, dynamic = flags.model.startswith("hf:"), getattr(flags, "dynamic", None)
    if is_hosted:
        with blaming(f"cannot load {flags.model}"):
            function, examples = hugging_face.load(
                flags.model.removeprefix("hf:"), flags.dtype, flags.batch or 1, flags.length
            )
    else:
        function, examples = _call_factory(flags.model)
    if isinstance(function, nn.Module):
        function.to(device)
    origin = inputs.seeded(flags) if is_hosted else "Example values"
    arguments = inputs.with_supplied(tuple(examples), flags, device, origin if runs else None)
    progress.doing("tracing")
    with blaming(f"cannot trace {flags.model}"):
        traced = apart(arguments)  # Shapes are looked up by tensor, so these must be final.
        shapes = _dynamic_shapes(traced, dynamic) if dynamic else None
        program = lower(function, traced, dynamic_shapes=shapes, **_options(flags))
    return Model(program, arguments, device, function)


def _dynamic_shapes(arguments: Any, wanted: list[tuple[int, int, int]]) -> ShapesCollection:
    tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, Tensor)]
    shapes = ShapesCollection()
    for number, dim, highest in wanted:
        if number >= len(tensors) or dim >= tensors[number].dim():
            raise OptionError(f"--dynamic: there is no argument {number} with a dimension {dim}")
        if not 2 <= (size := tensors[number].size(dim)) <= highest:
            raise OptionError(
                f"--dynamic {number}:{dim}={highest} needs an example of 2 to {highest}, not {size}"
            )
        shapes[tensors[number]][dim] = Dim.DYNAMIC(max=highest)
    return shapes


def _call_factory(model: str) -> tuple[Callable[..., Any], Sequence[Any]]:
    file, _, name = model.rpartition(":")
    sys.path.insert(0, str(Path(file).parent.absolute()))  # As for a script, to import siblings.
    with blaming(f"cannot load {model}", Path(file)):
        defined = runpy.run_path(str(Path(file)))
        if not callable(defined.get(name)):
            known = [key for key, value in defined.items() if callable(value)]
            raise OptionError(f"{file}: {unknown_name('function', name, known)}")
        returned = defined[name]()
    match returned:
        case (function, [*examples]) if callable(function):
            return function, examples
    raise ArgumentError(f"{model} must return a module and a tuple of its arguments")
