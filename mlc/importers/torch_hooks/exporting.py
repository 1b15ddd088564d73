"""Patches that are in force while `torch.export` traces."""

import operator
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

import torch


@contextmanager
def eager_convolution_layouts() -> Iterator[None]:
    """`torch.export` turns cuDNN and oneDNN off, which changes the strides of a convolution."""
    switches = ("_cudnn_enabled", "_mkldnn_enabled")
    select = torch._C._select_conv_backend

    def read() -> list[bool]:
        return [getattr(torch._C, f"_get{switch}")() for switch in switches]

    def write(values: list[bool]) -> None:
        for switch, value in zip(switches, values):
            getattr(torch._C, f"_set{switch}")(value)

    def select_as_eager(*args: Any, **kwargs: Any) -> Any:
        while_tracing = read()
        write(eager)
        try:
            return select(*args, **kwargs)
        finally:
            write(while_tracing)

    eager = read()
    with patch.object(torch._C, "_select_conv_backend", select_as_eager):
        yield


Comparison = tuple[Callable[[Any, Any], Any], Any, Any]
_COMPARISONS = {
    "__eq__": operator.eq,
    "__ne__": operator.ne,
    "__lt__": operator.lt,
    "__le__": operator.le,
    "__gt__": operator.gt,
    "__ge__": operator.ge,
    "__bool__": operator.ne,
    "__sym_max__": operator.ge,
    "__sym_min__": operator.ge,
}
"""The methods of a size whose outcome depends on a comparison."""
_BEHIND_MAX = (
    "sym_max",
    "sym_min",
    "_tensor_min_max",
    "handle_torch_function",
    "__torch_function__",
)
"""The calls between a model's `max` or `min` and the size's own method."""


@contextmanager
def size_comparisons() -> Iterator[list[Comparison]]:
    """Those that the model's own code makes. Tracing has no guard for one that holds from 2 up."""
    found: list[Comparison] = []

    def watched(original: Callable[..., Any], compare: Any) -> Callable[..., Any]:
        def method(size: torch.SymInt, *other: Any) -> Any:
            result, caller = original(size, *other), sys._getframe(1)
            while caller.f_back and caller.f_code.co_name in _BEHIND_MAX:
                caller = caller.f_back
            is_exact = isinstance(result, torch.SymInt) and not result.node.expr.is_Atom
            if not (is_exact or caller.f_globals.get("__name__", "").split(".")[0] == "torch"):
                found.append((compare, size, other[0] if other else 0))
            return result

        return method

    methods: Any = {
        name: watched(getattr(torch.SymInt, name), op) for name, op in _COMPARISONS.items()
    }
    with patch.multiple(torch.SymInt, **methods):
        yield found
