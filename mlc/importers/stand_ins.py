"""Helps to write PyTorch code that is traced in place of the model's."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_library = torch.library.Library("mlc", "FRAGMENT")


def define(
    name: str,
    schema: str,
    function: Callable[..., Any],
    types: Callable[..., Any],
    tags: Sequence[torch.Tag] = (),
) -> Any:
    """The operator `mlc::name`. Tracing runs only `types`, and a fallback runs `function`."""
    _library.define(name + schema, tags=tags)
    _library.impl(name, function, "CompositeExplicitAutograd")
    torch.library.register_fake(f"mlc::{name}", types, lib=_library)
    return getattr(torch.ops.mlc, name).default


def widened(x: Tensor) -> Tensor:
    """In fp32 or wider."""
    return x.to(torch.promote_types(x.dtype, torch.float32))
