"""The state of tracing at the time that Dynamo calls a backend."""

import sys
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch._subclasses import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor
from torch.autograd import forward_ad
from torch.utils._python_dispatch import _disable_current_modes

from mlc.errors import UnsupportedError


def around_compilations(backend: Callable[..., Any], context: Callable[[], Any]) -> None:
    """From now until Dynamo is reset, it compiles each frame for `backend` inside the context."""
    stack = ExitStack()

    def start(_: object) -> None:
        if _current_backend() is backend:
            stack.enter_context(context())

    torch._dynamo.callback_handler.register_start_callback(start)
    torch._dynamo.callback_handler.register_end_callback(lambda _: stack.close())


def _current_backend() -> object:
    """Dynamo does not tell its callbacks, so this looks in the frame of its `_compile` function."""
    caller = sys._getframe(1)
    while caller.f_back and "compiler_fn" not in caller.f_code.co_cellvars:
        caller = caller.f_back
    wrapper = getattr(caller.f_locals.get("compiler_fn"), "_torchdynamo_orig_backend", None)
    return getattr(wrapper, "compiler_fn", wrapper)


def real_tensors() -> AbstractContextManager[object]:
    """A backend is called while tracing is active, where every new tensor is a fake one."""
    return _disable_current_modes()


def refuse_hidden_state(inputs: Sequence[Any]) -> None:
    """Of real inputs, which tracing would not see. Dynamo then guards on each kind."""
    if context := TracingContext.try_get():
        install_guard(GlobalStateSource().make_guard(GuardBuilder.DUAL_LEVEL))
        # Dynamo's DDP optimizer gives fake tensors too, but of Dynamo's own mode.
        if any(isinstance(x, FakeTensor) and x.fake_mode is not context.fake_mode for x in inputs):
            raise UnsupportedError("its inputs are fake tensors")
    if forward_ad._current_level >= 0:
        raise UnsupportedError("its inputs may carry forward derivatives")
    if any(isinstance(x, Tensor) and x._is_zerotensor() for x in inputs):
        raise UnsupportedError("an input is a zero tensor without memory")


def is_inference(module: fx.GraphModule) -> bool:
    """Whether a graph from Dynamo starts without gradients, and takes no forward derivatives."""
    return not (torch.is_grad_enabled() or has_duals(module))


def has_duals(module: fx.GraphModule) -> bool:
    """By name, because the functions that Dynamo records for them differ between releases."""
    return any("_dual" in getattr(node.target, "__name__", "") for node in module.graph.nodes)


def is_plain_inference(operands: Sequence[Tensor]) -> bool:
    """Whether an operator is being traced with no gradient, autocast or subclass to serve."""
    is_plain = all(type(x) is FunctionalTensor and x.layout == torch.strided for x in operands)
    return is_plain and not (torch.is_grad_enabled() or torch._C._is_any_autocast_enabled())
