"""A model as a module of IR with its weights: what `mlc.lower` returns."""

from __future__ import annotations

import os
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.export import ExportedProgram
from torch.utils._pytree import TreeSpec, tree_leaves, tree_map_only, tree_unflatten
from xdsl.dialects.builtin import ModuleOp

from mlc import compilation, evaluator, pipeline
from mlc.collector import collector_paused
from mlc.compilation import Report
from mlc.dialects import core
from mlc.dialects.functions import BACKWARD, FORWARD, entry_function, function_named
from mlc.dialects.levels import level_of
from mlc.dialects.text import parse_module, print_module, read_text
from mlc.errors import ArgumentError, OptionError
from mlc.importers.exported import export, import_exported
from mlc.importers.fx import with_literals
from mlc.kernel_files import kernel_files
from mlc.options import parse_options
from mlc.pass_syntax import parse_passes
from mlc.runtime.arguments import Signature
from mlc.runtime.executable import Executable
from mlc.runtime.gradients import Runnable, call_with_gradients
from mlc.runtime.tensors import flat, restrided
from mlc.runtime.untraced import untraced
from mlc.weight_files import SUFFIX, read_weights, weights_beside, write_weights


@dataclass(frozen=True)
class Calling:
    """How the Python call that was traced maps onto `@main`."""

    fixed_inputs: Mapping[int, Any] = field(default_factory=dict)
    literal_results: Mapping[int, Any] = field(default_factory=dict)
    argument_structure: TreeSpec | None = None
    result_structure: TreeSpec | None = None

    def arguments(self, args: Sequence[Any], count: int) -> list[Any]:
        """The `count` arguments that `@main` takes from the caller."""
        leaves, wanted = self.flatten(args), count + len(self.fixed_inputs)
        if len(leaves) != wanted:
            raise ArgumentError(f"the program takes {wanted} arguments, not {len(leaves)}")
        for position, value in self.fixed_inputs.items():
            if isinstance(leaves[position], Tensor) or leaves[position] != value:
                raise ArgumentError(
                    f"argument {position} was {value!r} when the program was made, and must stay so"
                )
        return [leaf for position, leaf in enumerate(leaves) if position not in self.fixed_inputs]

    def results(self, results: Sequence[Any]) -> Any:
        results = with_literals(results, self.literal_results)
        if self.result_structure is not None:
            return tree_unflatten(results, self.result_structure)
        return results[0] if len(results) == 1 else tuple(results)

    def flatten(self, args: Sequence[Any]) -> Sequence[Any]:
        """Arguments come either flat, or nested as the examples were."""
        if all(isinstance(arg, Tensor | int | float | str | None) for arg in args):
            return args
        if self.argument_structure is None:
            return tree_leaves(args)
        try:
            return self.argument_structure.flatten_up_to((tuple(args), {}))
        except ValueError as error:
            raise ArgumentError(f"the arguments are not nested as the examples: {error}") from None


@dataclass(frozen=True, eq=False)
class Program:
    module: ModuleOp
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    _calling: Calling = field(default_factory=Calling)

    @classmethod
    def parse(cls, text: str, weights: Mapping[str, Tensor] | None = None) -> Program:
        return cls(parse_module(text), weights or {})

    @classmethod
    def load(cls, path: str | Path, device: str | torch.device = "cpu") -> Program:
        """Reads a `.mlir` file, and the `.safetensors` file beside it if there is one."""
        module, beside = parse_module(read_text(path), str(path)), weights_beside(path)
        return cls(module, read_weights(beside, module, device) if beside.exists() else {})

    def __str__(self) -> str:
        return print_module(self.module)

    def __repr__(self) -> str:
        return f"<mlc.Program at the {self.level} level>"

    @property
    def level(self) -> str:
        return level_of(self.module)

    def apply(self, passes: str) -> Program:
        """A new program, after passes such as `"simplify,fuse"`."""
        module = self.module.clone()
        pipeline.run_passes(module, parse_passes(passes))
        return replace(self, module=module)

    def lower(self, until: str = "host") -> Program:
        """A new program at a later level."""
        module = self.module.clone()
        compilation.lower_to(module, until)
        return replace(self, module=module)

    def report(self) -> Report:
        """Counts kernels, vendor calls and fallbacks."""
        return Report.of((self.lower("fused") if self.level == "graph" else self).module)

    def evaluate(self, *args: Any) -> Any:
        """Runs the reference evaluator, on the CPU. Results go to the arguments' device."""
        return self._call(self._runnables(self._evaluator), args)

    def _evaluator(self, function: core.FuncOp, signature: Signature) -> Callable[..., Any]:
        def run(device: torch.device, *arguments: Any) -> list[Any]:
            moved = [_on_cpu(x) if isinstance(x, Tensor) else x for x in arguments]
            sizes = dict(signature.sizes(moved))
            results = evaluator.evaluate(self.module, moved, sizes, function.symbol)
            for number in signature.written if device.type != "cpu" else ():
                arguments[number].copy_(moved[number])
            return [x.to(device) if isinstance(x, Tensor) else x for x in results]

        return run

    def _runnables(self, runner: Callable[[core.FuncOp, Signature], Any]) -> list[Runnable]:
        """The entry, and `@backward` if it follows that."""
        entry = entry_function(self.module)
        backward = function_named(self.module, BACKWARD) if entry.symbol == FORWARD else None
        signatures = {f: Signature(self.module, f) for f in (entry, backward) if f}
        return [Runnable(signature, runner(f, signature)) for f, signature in signatures.items()]

    def emit(self) -> dict[str, str]:
        """Finishes lowering, and gives each source file by name."""
        return compilation.lower_and_emit(self.module.clone())

    def kernel_files(self) -> dict[str, str]:
        """For each kernel, a Python file by name that makes its own arguments and times it."""
        if self.level not in ("graph", "fused"):
            raise OptionError(f"kernel files need the graph or the fused level, not {self.level}")
        module = self.module.clone()
        compilation.fuse_and_tune(module)
        pipeline.run_passes(module, parse_passes("schedule,alternate"))
        return kernel_files(module)

    def build(self) -> BuiltProgram:
        """Finishes lowering, and gives a function that runs the emitted kernels."""
        module = self.module.clone()
        return BuiltProgram(self, compilation.build(module), Report.of(module))

    def save(self, path: str | Path) -> None:
        """Writes the text, with source lines, and the weights beside it as `.safetensors`."""
        path = Path(path)
        if path.suffix.lower() == SUFFIX:
            raise ArgumentError(f"{path} is where the weights go; name the file .mlir")
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            text, weights = Path(scratch, "text"), Path(scratch, "weights")
            text.write_text(print_module(self.module, locations=True), encoding="utf-8")
            if self.weights:
                write_weights(weights, self.weights)
                os.replace(weights, weights_beside(path))
            os.replace(text, path)

    def _with_weights(self, signature: Signature, args: Sequence[Any]) -> list[Any]:
        """A value for each of the signature's arguments: one of `args`, or a weight."""
        names = signature.weights
        given = iter(self._calling.arguments(args, names.count(None)))
        try:
            return [next(given) if name is None else self.weights[name] for name in names]
        except KeyError as error:
            raise ArgumentError(f"the weight {error} is missing") from None

    def _call(self, functions: Sequence[Runnable], args: Sequence[Any]) -> Any:
        arguments = self._with_weights(functions[0].signature, args)
        if len(functions) == 1:
            results = functions[0](arguments)
        else:
            results = call_with_gradients(functions[0], functions[1], self.weights, arguments)
        return self._calling.results(results)


class BuiltProgram:
    """Runs on the device that its arguments are on. Kernels compile at the first call."""

    def __init__(self, program: Program, executable: Executable, report: Report) -> None:
        self._program, self._executable = program, executable
        self._functions = program._runnables(
            lambda function, _: executable.function(function.symbol)
        )
        self.report = report
        self.directory = executable.directory
        """Where the emitted sources are."""

    @untraced
    def __call__(self, *args: Any) -> Any:
        return self._program._call(self._functions, args)

    def cubins(self, arch: int = 90) -> dict[str, bytes]:
        """Each kernel's machine code. This needs no GPU."""
        return {
            name: binary.cubin for name, binary in self._executable.kernels.binaries(arch).items()
        }


class _LiveWeights(Mapping[str, Tensor]):
    """Looks each weight up in the model, so that one that has been replaced is seen."""

    def __init__(self, model: object, traced: Mapping[str, Tensor]) -> None:
        self._model, self._traced = model, traced
        self._paths = {name: name.split(".") for name in traced if _holds(model, name)}

    def __getitem__(self, name: str) -> Tensor:
        path = self._paths.get(name)
        return _attribute(self._model, path) if path else self._traced[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._traced)

    def __len__(self) -> int:
        return len(self._traced)


def _attribute(module: Any, path: list[str]) -> Any:
    """Through the tables, because `getattr` on a module is too slow for every call."""
    *owners, key = path
    for owner in owners:
        module = module._modules[owner]
    for table in (module._parameters, module._buffers):
        if key in table:
            return table[key]
    return vars(module)[key]


def _holds(model: object, name: str) -> bool:
    try:
        return isinstance(model, nn.Module) and isinstance(
            _attribute(model, name.split(".")), Tensor
        )
    except KeyError:
        return False


def apart(args: Sequence[Any]) -> Any:
    """The examples, with none a view or sharing memory, because tracing would build that in."""
    seen: set[int] = set()

    def alone(tensor: Tensor) -> Tensor:
        address = tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else 0
        is_shared = address and address in seen
        seen.add(address)
        if not is_shared and tensor._base is None:
            return tensor
        own = restrided(tensor.detach(), tensor.stride()) if is_shared else tensor
        return own.detach().requires_grad_(tensor.requires_grad)

    return tree_map_only(Tensor, alone, args)


def _on_cpu(tensor: Tensor) -> Tensor:
    if tensor.device.type == "cpu":
        return tensor.detach()
    return flat(tensor).cpu().as_strided(tensor.shape, tensor.stride())


def lower(
    model: Callable[..., Any] | ExportedProgram,
    args: Sequence[Any] = (),
    until: str = "graph",
    *,
    dynamic_shapes: Any = None,
    backward: bool = False,
    **options: Any,
) -> Program:
    """Traces `model` on `args` with `torch.export`, and lowers it to the level `until`."""
    settings = parse_options(options)
    pipeline.check_level(until)
    if not isinstance(args, tuple | list):
        raise OptionError(
            f"args must be a tuple of the model's arguments, not a {type(args).__name__}"
        )
    with collector_paused():
        if isinstance(model, ExportedProgram):
            exported = model
        else:
            exported = export(model, apart(args), dynamic_shapes, backward)
        imported = import_exported(exported, settings.strict, backward)
        module = imported.graph.module
        compilation.configure(module, settings, imported.graph.device)
        compilation.lower_to(module, until)
    calling = Calling(
        imported.fixed_inputs,
        imported.graph.literal_results,
        imported.argument_structure,
        imported.result_structure,
    )
    return Program(module, _LiveWeights(model, imported.weights), calling)
