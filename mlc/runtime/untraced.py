"""Keeps PyTorch's tracers away from a built program, whose kernels they would not see."""

from collections.abc import Callable
from functools import wraps

import torch
from torch._C import _TorchDispatchModeKey as Mode

from mlc.errors import UnsupportedError
from mlc.torch_internals import is_transformed

_TRACING_MODES = Mode.PROXY, Mode.FAKE, Mode.FUNCTIONAL


def untraced[**Arguments, Result](call: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    @wraps(call)
    def run(*args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        if torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(run)(*args, **kwargs)  # pyright: ignore
        if (
            is_transformed()
            or torch._C._is_tracing()  # pyright: ignore[reportAttributeAccessIssue]
            or any(map(torch._C._get_dispatch_mode, _TRACING_MODES))
        ):
            raise UnsupportedError(
                "a built program cannot be traced, transformed by torch.func or given tangents; "
                "do that to the model, and lower the result"
            )
        return call(*args, **kwargs)

    return run
