"""Prints `docs/operators.md`, from the importer's tables."""

import sys
import textwrap
from collections.abc import Iterable
from typing import Any

import torch

from mlc.importers.aten import LOWERINGS
from mlc.importers.decompositions import decompositions

_PAGE = """\
# Operators

These are the ATen operators that mlc compiles. `python -m mlc.tools.operator_list` prints this page
from the importer, here with PyTorch {version}. Operators such as `linear`, `einsum`, `interpolate`
and the in-place forms are not listed, because PyTorch traces them as others. Anything else
[falls back](api.md) to PyTorch.

## Where results may differ from eager's

| Operators | Behaviour |
|---|---|
| Random operators | They follow `torch.manual_seed`, but give other numbers than eager. Each call of a graph draws its seeds from PyTorch's generator, and kernels expand them with Philox-2x32 in 7 rounds. A dropout rate between 0.01 and 0.99 is rounded to a multiple of 2⁻¹⁶. |
| Scatters that accumulate | They add atomically, in any order, and halves in fp32. Under `torch.use_deterministic_algorithms(True)`, PyTorch's own kernel runs every scatter whose order could matter. |
| `sort`, `topk`, `kthvalue`, `median` | Eager leaves open which of several equal elements it picks, unless a sort is `stable`. NaNs of either sign sort last, as on the CPU; eager on a GPU may order negative ones otherwise. |
| `interpolate` on `uint8` | Bilinear results can differ by 1. |

## Vendor calls

| Operator | PyTorch's kernel runs it |
|---|---|
| `sort`, `topk`, `kthvalue`, `median` | if rows have a symbolic length, or more than 128 elements in a large tensor; never for the top 1 |
| `scatter_reduce`, `index_reduce` | for products |
| `_grouped_mm` | always |
| `convolution_backward` | for the gradient of a filter whose windows overlap, unless it is depthwise |

## Lowered by mlc

A lowering may decline unusual arguments, such as an integer convolution or a boolean mask that
selects several values. The call then falls back.

{lowered}

## Decomposed into those

{decomposed}

## Core ATen operators that fall back

{missing}
"""  # noqa: E501


def _names(operators: Iterable[Any]) -> set[str]:
    functional = (op for op in operators if not op._schema.is_mutable)
    return {op.__name__.partition(".")[0] for op in functional if op.namespace == "aten"}


def _listed(names: Iterable[str]) -> str:
    return textwrap.fill(", ".join(f"`{name}`" for name in sorted(names)), 100)


def _dispatched() -> list[Any]:
    """The ATen operators that tracing can record."""
    names = (name.partition("::") for name in torch._C._dispatch_get_all_op_names())
    parts = (name.partition(".") for space, _, name in names if space == "aten")
    found = (getattr(getattr(torch.ops.aten, name), form or "default") for name, _, form in parts)
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return [op for op in found if not op.has_kernel_for_dispatch_key(composite)]


def page() -> str:
    by_module: dict[str, list[Any]] = {}
    for operator, lowering in LOWERINGS.items():
        by_module.setdefault(getattr(lowering, "func", lowering).__module__, []).append(operator)
    sections = (
        f"{(sys.modules[module].__doc__ or '').splitlines()[0]}\n\n{_listed(_names(operators))}"
        for module, operators in sorted(by_module.items())
        if _names(operators)
    )
    table, operators, lowered = decompositions(), _dispatched(), _names(LOWERINGS)
    decomposed = _names(op for op in operators if op in table) - lowered
    core = _names(op for op in operators if torch.Tag.core in op.tags)
    return _PAGE.format(
        version=".".join(torch.__version__.split(".")[:2]),
        lowered="\n\n".join(sections),
        decomposed=_listed(decomposed),
        missing=_listed(core - lowered - decomposed - {"_local_scalar_dense"}),
    )


if __name__ == "__main__":
    print(page(), end="")
