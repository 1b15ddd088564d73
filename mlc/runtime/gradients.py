"""Joins a module's `@forward` and `@backward` to PyTorch's autograd."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mlc.dialects.functions import NO_GRADIENT, saved_number
from mlc.errors import NO_SECOND_DERIVATIVES, InvalidIRError, UnsupportedError
from mlc.runtime.arguments import Signature


class Runnable(NamedTuple):
    signature: Signature
    run: Callable[..., Any]

    def __call__(self, arguments: Sequence[Any]) -> Sequence[Any]:
        return self.signature.call(self.run, arguments)


def call_with_gradients(
    forward: Runnable, backward: Runnable, weights: Mapping[str, Tensor], arguments: Sequence[Any]
) -> Sequence[Any]:
    """The model's own results, without what `@forward` has saved."""
    return _Differentiable.apply(forward, backward, weights, *arguments)  # pyright: ignore


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, forward: Runnable, backward: Runnable, weights: Any, *args: Any) -> Any:
        results, names = forward(args), backward.signature.weights
        count = names.count(None)
        try:
            numbers = {name: saved_number(name) for name in names if name}
            held = {n: weights[n] if i is None else results[i] for n, i in numbers.items()}
        except IndexError:
            raise InvalidIRError("@backward takes a result that @forward does not give") from None
        tensors = {name: x for name, x in held.items() if isinstance(x, Tensor)}
        ctx.save_for_backward(*tensors.values())
        ctx.run, ctx.names = backward, list(tensors)
        ctx.sizes = {name: x for name, x in held.items() if name not in tensors}
        kinds = (kind for kind, name in zip(backward.signature.types, names) if name is None)
        inert = (x for x, kind in zip(results, kinds) if kind == NO_GRADIENT)
        ctx.mark_non_differentiable(*(x for x in inert if isinstance(x, Tensor)))
        return tuple(results[:count])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:  # pyright: ignore
        if torch.is_grad_enabled():
            raise UnsupportedError(NO_SECOND_DERIVATIVES)
        held, signature = ctx.sizes | dict(zip(ctx.names, ctx.saved_tensors)), ctx.run.signature
        given, arguments = iter(gradients), []
        for name, kind in zip(signature.weights, signature.types):
            value = held[name] if name else next(given)
            arguments.append(0 if kind == NO_GRADIENT else value)
        return None, None, None, *(x if isinstance(x, Tensor) else None for x in ctx.run(arguments))
