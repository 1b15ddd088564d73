"""Keeps PyTorch's tracers away from a built program, whose kernels they would not see."""

from collections.abc import Callable
from functools import wraps

import torch
from torch._C import _TorchDispatchModeKey as Mode
from torch.autograd import forward_ad

from mlc.errors import UnsupportedError

_TRACING_MODES = Mode.PROXY, Mode.FAKE, Mode.FUNCTIONAL


def untraced[**Arguments, Result](call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(call)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(run)(*args, **kwargs)  # pyright: ignore
        if (
            torch._C._are_functorch_transforms_active()
            or forward_ad._current_level >= 0
            or torch._C._is_tracing()  # pyright: ignore[reportAttributeAccessIssue]
            or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
        ):
            raise UnsupportedError(
                "a built program cannot be traced, transformed by torch.func or given tangents; "
                "do that to the model, and lower the result"
            )
        return call(*args, **kwargs)

    return run
