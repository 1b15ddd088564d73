"""Imports a model through `torch.export`."""

import copy
import inspect
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from types import FunctionType
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import ExportedProgram, ShapesCollection
from torch.export.graph_signature import ExportGraphSignature, InputKind, OutputKind
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import TreeSpec, tree_leaves

from mlc.errors import UnsupportedError
from mlc.importers.assumptions import exclude_unsafe_sizes, narrowed_ranges
from mlc.importers.decompositions import decompositions
from mlc.importers.fx import Imported, Interface, import_graph
from mlc.importers.joint import import_joint
from mlc.importers.torch_hooks.exporting import eager_convolution_layouts, size_comparisons

_COMPARISONS = "mlc_comparisons"


@dataclass
class ImportedModel:
    graph: Imported
    weights: dict[str, Tensor]
    fixed_inputs: dict[int, Any]
    """The flattened arguments that are not tensors. Tracing built their values in."""
    argument_structure: TreeSpec | None
    result_structure: TreeSpec | None


class _Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = _named_forward(function)

    def forward(self, *args: Any) -> Any:
        return self.function(*args)


def _named_forward(function: Callable[..., Any]) -> Callable[..., Any]:
    """`torch.export` records source lines only in functions of this name."""
    if not isinstance(function, FunctionType):
        return function
    code = function.__code__.replace(co_name="forward")
    twin = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    twin.__kwdefaults__ = function.__kwdefaults__
    return twin


def _for_wrapper(function: Callable[..., Any], count: int, dynamic_shapes: Any) -> Any:
    """The shapes of a function's `count` arguments, as those of `_Function`'s one `*args`."""
    if isinstance(dynamic_shapes, dict):
        names = list(inspect.signature(function).parameters)[:count]
        dynamic_shapes = [dynamic_shapes.get(name) for name in names] or dynamic_shapes
    return dynamic_shapes and (tuple(dynamic_shapes),)


def export(
    model: Callable[..., Any], args: Sequence[Any], dynamic_shapes: Any, backward: bool
) -> ExportedProgram:
    if isinstance(dynamic_shapes, ShapesCollection):
        model = model if isinstance(model, nn.Module) else _Function(model)
        dynamic_shapes = dynamic_shapes.dynamic_shapes(model, tuple(args))
    elif not isinstance(model, nn.Module):
        model, dynamic_shapes = _Function(model), _for_wrapper(model, len(args), dynamic_shapes)
    used = _TrainedTensors()
    watching = used if backward else nullcontext()
    with (
        torch.set_grad_enabled(backward),
        eager_convolution_layouts(),
        size_comparisons() as comparisons,
        watching,
    ):
        program = torch.export.export(model, tuple(args), dynamic_shapes=dynamic_shapes)
    program.graph_module.meta[_COMPARISONS] = comparisons
    for name, constant in program.constants.items():
        if backward and isinstance(constant, Tensor):
            program.constants[name] = used.tensors.get(_place(constant), constant)
    return program


class _TrainedTensors(TorchFunctionMode):
    """Export detaches the weights that no module owns, so this finds the originals."""

    def __init__(self) -> None:
        super().__init__()
        self.tensors: dict[object, Tensor] = {}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for x in tree_leaves((args, kwargs)):
            if type(x) in (Tensor, nn.Parameter) and x.requires_grad:
                self.tensors[_place(x)] = x
        return func(*args, **kwargs or {})


def _place(tensor: Tensor) -> object:
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _decomposed(program: ExportedProgram) -> ExportedProgram:
    with torch.no_grad(), eager_convolution_layouts(), warnings.catch_warnings():
        # PyTorch's own copying of the program sets this off.
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)
        return program.run_decompositions(decompositions(torch.export.default_decompositions()))


def _updates(signature: ExportGraphSignature, inputs: Mapping[Any, fx.Node]) -> dict[int, fx.Node]:
    """The results that are the new value of an input, by position."""
    updates = {}
    for position, spec in enumerate(signature.output_specs):
        if spec.kind.name.endswith("MUTATION") and spec.target in inputs:
            updates[position] = inputs[spec.target]
        elif spec.kind is not OutputKind.USER_OUTPUT:
            raise UnsupportedError(f"the model has a result of the kind {spec.kind.name}")
    return updates


def import_exported(program: ExportedProgram, strict: bool, backward: bool) -> ImportedModel:
    narrowed = narrowed_ranges(program, program.graph_module.meta.pop(_COMPARISONS, ()))
    program = program if backward else _decomposed(program)
    # The graph is edited, and may be the caller's own.
    module = copy.deepcopy(program.graph_module) if backward else program.graph_module
    graph, signature = module.graph, program.graph_signature
    inputs = list(zip(graph.find_nodes(op="placeholder"), signature.input_specs))
    supplied = [node for node, spec in inputs if spec.kind is InputKind.USER_INPUT]
    examples = {node: node.meta.get("val") for node in supplied}
    fixed = [node for node in supplied if not isinstance(examples[node], Tensor | torch.SymInt)]
    inputs = [(node, spec) for node, spec in inputs if node not in fixed]
    for node in fixed:
        graph.erase_node(node)

    names = {i: spec.target for i, (_, spec) in enumerate(inputs) if spec.target is not None}
    updates = _updates(signature, {spec.target or node.name: node for node, spec in inputs})
    interface = Interface(names, updates, program.range_constraints | narrowed, is_guarded=False)
    available: dict[str, Any] = {**program.state_dict, **program.constants}
    if not backward:
        imported = import_graph(module, interface, strict)
        constants = dict(zip((x.name for x in graph.find_nodes(op="get_attr")), imported.constants))
    elif updates:
        raise UnsupportedError("backward needs a program that writes its buffers in place")
    else:
        for position, name in names.items():  # A constant was traced without.
            inputs[position][0].meta["val"].requires_grad_(available[name].requires_grad)
        imported, constants = import_joint(module, interface, strict)
    exclude_unsafe_sizes(imported.module)

    weights = {name: available[name] for name in names.values()}
    weights.update(constants)
    fixed_inputs = {supplied.index(node): examples[node] for node in fixed}
    return ImportedModel(imported, weights, fixed_inputs, *program.call_spec)
