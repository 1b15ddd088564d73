"""The accuracy contract: against a float64 run, at most twice eager's error."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

FLOOR_IN_ULP = 2


def in_float64(model: Callable[..., Any], args: Sequence[Any]) -> Any:
    """The result with float64 weights and arguments. Neither is changed."""

    def widen(tensor: Tensor) -> Tensor:
        return tensor.double() if tensor.is_floating_point() else tensor.clone()

    model = copy.deepcopy(model).double() if isinstance(model, nn.Module) else model
    with torch.no_grad():
        return model(*tree_map_only(Tensor, widen, list(args)))


def relative_error(value: Tensor, exact: Tensor) -> float:
    """In the 2-norm, over the elements where `exact` is finite."""
    finite = exact.isfinite()
    value, exact = value.double()[finite], exact.double()[finite]
    scale = exact.abs().max().clamp_min(1e-300) if exact.numel() else 1
    return float(((value - exact) / scale).norm() / (exact / scale).norm().clamp_min(1e-300))


def errors(ours: Any, eager: Any, exact: Any) -> list[tuple[float, float, float]]:
    """For each floating-point result: our error, eager's, and the most that is allowed."""
    found = []
    for mine, theirs, truth in zip(*map(tree_leaves, (ours, eager, exact)), strict=True):
        if isinstance(mine, Tensor) and mine.is_floating_point():
            truth = truth.double().where(theirs.isfinite(), torch.nan)
            reference = relative_error(theirs, truth)
            allowed = max(2 * reference, FLOOR_IN_ULP * torch.finfo(mine.dtype).eps)
            found.append((relative_error(mine, truth), reference, allowed))
    return found


def verdict(found: Sequence[tuple[float, float, float]], is_bound: bool = True) -> str:
    """The worst of the `errors`, marked OVER if it breaks the contract."""
    error, reference, allowed = max(found, key=lambda row: row[0] / row[2])
    holds = not is_bound or all(row[0] <= row[2] for row in found)
    return f"error {error:.2e}, eager's {reference:.2e}{'' if holds else f', OVER {allowed:.2e}'}"
