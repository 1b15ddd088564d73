"""The values that a command runs a model on: from `--input`, its examples, or seeded at random."""

import math
from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten
from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import core, expr
from mlc.dialects.functions import entry_function, own_arguments
from mlc.dialects.text import parse_module
from mlc.dialects.types import DType, SizeType, TensorType, type_of
from mlc.errors import ArgumentError, OptionError, unknown_name
from mlc.evaluator.values import concrete, torch_dtype
from mlc.runtime.tensors import random_tensor
from mlc.tools import tensor_files
from mlc.tools.results import type_name
from mlc.weight_files import laid_out


def with_supplied(
    examples: tuple[Any, ...], flags: Namespace, device: torch.device, origin: str | None
) -> tuple[Any, ...]:
    """`examples` on the device, with the tensors among them replaced by those of `--input`."""
    on_device = tree_map_only(Tensor, lambda t: t.detach().to(device), examples)
    leaves, structure = tree_flatten(on_device)
    positions = [position for position, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    given = tensor_files.read_arguments(flags.input or (), len(positions), device)
    for number, tensor in given.items():
        if tensor.dtype is not (example := leaves[positions[number]]).dtype:
            raise ArgumentError(f"argument {number} must be {example.dtype}, not {tensor.dtype}")
        leaves[positions[number]] = tensor
    if origin:
        _say_origin(origin, {n: leaves[p] for n, p in enumerate(positions) if n not in given})
    return tree_unflatten(leaves, structure)


def seeded(flags: Namespace) -> str:
    return f"Seeded random values (--seed {flags.seed})"


def _say_origin(origin: str, arguments: dict[int, Any]) -> None:
    for number, value in arguments.items():
        if isinstance(value, Tensor):
            print(f"{origin} for argument {number}: {type_name(value)}")


def for_module(
    module: ModuleOp, stored: Mapping[str, Tensor], flags: Namespace, device: torch.device
) -> tuple[list[Any], dict[str, Tensor]]:
    """The entry's arguments and weights: from `--input` and `stored`, or else made up."""
    function = entry_function(module)
    names = function.weights[: len(own_arguments(function))]
    positions = [position for position, name in enumerate(names) if name is None]
    given = tensor_files.read_arguments(flags.input or (), len(positions), device)
    supplied = {positions[number]: tensor for number, tensor in given.items()}
    supplied |= {n: stored[name] for n, name in enumerate(names) if name and name in stored}
    values = _completed(module, supplied, dict(flags.size or ()), flags.seed, device)
    arguments = [values[position] for position in positions]
    weights = {name: value for name, value in zip(names, values) if name is not None}
    _say_origin(seeded(flags), {n: x for n, x in enumerate(arguments) if n not in given})
    if made_up := weights.keys() - stored.keys():
        print(f"{seeded(flags)} for {len(made_up)} of {len(weights)} weights")
    return arguments, weights


def for_export(flags: Namespace, facts: dict[str, Any], device: torch.device) -> list[Any]:
    """Values for the inputs in an export's manifest, made as for a function that takes them."""
    dtypes = {dtype.torch_name: dtype.name for dtype in DType}
    types = [f"{dtypes[x['dtype']]}{x['shape']} strides {x['strides']}" for x in facts["inputs"]]
    taken = ", ".join(f"%{number}: {kind}" for number, kind in enumerate(types)).replace("'", "")
    lines = [
        f"mlc.symbol {s} hint {top or max(low, 1)}" for s, (low, top) in facts["sizes"].items()
    ]
    module = parse_module("\n".join([*lines, f"mlc.func @main({taken}) {{ mlc.return }}"]))
    values, _ = for_module(module, {}, flags, device)
    for position, value in sorted((int(n), x) for n, x in facts["python"]["fixed_inputs"].items()):
        values.insert(position, value)
    return values


def _completed(
    module: ModuleOp,
    supplied: Mapping[int, Tensor],
    chosen_sizes: Mapping[str, int],
    seed: int,
    device: torch.device,
) -> list[Any]:
    """A value for each argument of `@main`, weights included, with `supplied` at its positions."""
    function, hints = entry_function(module), core.Sizes(module).hints
    for name in chosen_sizes.keys() - hints.keys():
        raise OptionError(unknown_name("size", name, hints))
    sizes = hints | _sizes_of(function, supplied) | dict(chosen_sizes)
    generator = torch.Generator().manual_seed(seed)
    values: list[Any] = []
    for argument, weight in zip(own_arguments(function), function.weights):
        given = supplied.get(argument.index)
        if isinstance(argument.type, SizeType):
            values.append(_size(argument.type, given, sizes))
        elif given is None:
            tensor = _random(type_of(argument), sizes, generator, device)
            values.append(_as_weight(tensor) if weight and tensor.is_floating_point() else tensor)
        else:
            values.append(laid_out(given, argument.type))
    return values


def _sizes_of(function: core.FuncOp, supplied: Mapping[int, Tensor]) -> dict[str, int]:
    """The symbols that the supplied values show directly."""
    shown: dict[str, int] = {}
    for position, tensor in supplied.items():
        kind = function.body.arg_types[position]
        if isinstance(kind, TensorType):
            shown |= zip(map(str, kind.shape), tensor.shape)
        elif isinstance(kind, SizeType) and isinstance(value := tensor.tolist(), int):
            shown[str(kind.data)] = value
    return shown


def _size(kind: SizeType, given: Tensor | None, sizes: dict[str, int]) -> int:
    if given is None:
        return expr.evaluate(kind.data, sizes)
    if not isinstance(value := given.tolist(), int):
        raise ArgumentError(f"an argument of {kind} must be one integer, not {type_name(given)}")
    return value


def _random(
    kind: TensorType, sizes: dict[str, int], generator: torch.Generator, device: torch.device
) -> Tensor:
    shape, strides = concrete(kind.shape, sizes), concrete(kind.strides, sizes)
    return random_tensor(shape, strides, torch_dtype(kind.dtype), generator, device)


def _as_weight(tensor: Tensor) -> Tensor:
    """Keeps a deep model finite: matrices preserve the scale, and a variance is positive."""
    if tensor.element_size() == 1:  # PyTorch cannot compute in FP8.
        return _as_weight(tensor.float()).to(tensor.dtype)
    return tensor / math.sqrt(math.prod(tensor.shape[1:])) if tensor.dim() > 1 else tensor.abs()
