"""What optimizers use. A `_foreach` operator becomes one ordinary operator for each tensor."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._inductor import inductor_prims

from mlc.importers.nodes import aten

_SAME_NAME = (
    "abs acos add asin atan ceil clamp_max clamp_min clone cos cosh div erf erfc exp expm1 floor"
    " frac lerp lgamma log log10 log1p log2 max mm mul neg pow reciprocal round rsqrt sigmoid sign"
    " sin sinh sqrt sub tan tanh trunc"
)


def _scaled(function: Any, x: Tensor, a: Tensor, b: Tensor, value: Any = 1) -> Tensor:
    if isinstance(value, int | float | complex):
        return function(x, a, b, value=value)
    return function(x, _half_to_float(a) * value, b).to(function(x, a, b).dtype)


def _half_to_float(x: Tensor) -> Tensor:
    return x.float() if x.is_floating_point() and x.itemsize < 4 else x


def _multiply_add(a: Any, b: Any, c: Any) -> Tensor:
    wide_a, wide_b = (_half_to_float(x) if isinstance(x, Tensor) else x for x in (a, b))
    return (wide_a * wide_b + c).to((a * b + c).dtype)


_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in _SAME_NAME.split()},
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "addcmul": partial(_scaled, torch.addcmul),
    "addcdiv": partial(_scaled, torch.addcdiv),
    "zero": torch.zeros_like,
    "copy": aten.copy,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
}


def _for_each(function: Callable[..., Tensor], *args: Any, **kwargs: Any) -> list[Tensor]:
    """A list has an entry for each tensor, and so has a tensor of scalars."""

    def entry(arg: Any, number: int) -> Any:
        is_listed = isinstance(arg, list | tuple) or (isinstance(arg, Tensor) and arg.dim() == 1)
        return arg[number] if is_listed else arg

    count = len(next(arg for arg in args if isinstance(arg, list | tuple)))
    return [function(*(entry(arg, n) for arg in args), **kwargs) for n in range(count)]


def optimizer_decompositions() -> dict[Any, Callable[..., Any]]:
    # Dynamo rewrites `addcmul_` and its like with this operator.
    return {inductor_prims.fma: _multiply_add, **foreach_decompositions()}


def foreach_decompositions() -> dict[Any, Callable[..., Any]]:
    table = {}
    for name, function in _FUNCTIONS.items():
        if (packet := getattr(aten, f"_foreach_{name}", None)) is None:
            continue
        for form in packet.overloads():
            overload = getattr(packet, form)
            if not overload._schema.is_mutable:
                table[overload] = partial(_for_each, function)
    return table
