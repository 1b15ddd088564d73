"""Errors that the user can act on. The tools print them without a traceback."""

import traceback
from collections.abc import Iterable
from difflib import get_close_matches

NO_SECOND_DERIVATIVES = (
    "a compiled backward pass cannot be differentiated; leave out create_graph=True, or run this "
    "part of the model eagerly"
)


class MlcError(Exception):
    """The base of every error that names a cause in the user's input or set-up."""


class OptionError(MlcError, ValueError):
    """An unknown option, value, pass or level."""


class InvalidIRError(MlcError):
    """IR that does not parse or verify."""


class UnsupportedError(MlcError):
    """An operator or a construct that mlc cannot compile."""


class ArgumentError(MlcError, ValueError):
    """Arguments that do not fit the program's signature."""


class KernelError(MlcError, RuntimeError):
    """A kernel that failed to compile, load or run."""


class PluginError(MlcError):
    """A plugin that failed to load or to register."""


class PassError(MlcError):
    """A pass that crashed, or that left invalid IR."""


class MissingDependencyError(MlcError):
    """A compiler or library that is not installed."""

    def __init__(self, what: str, command: str) -> None:
        super().__init__(f"{what} is not installed. Install it with: {command}")


def placed(error: Exception, file: object) -> str:
    """A message for an exception in the user's code, with the last line that ran in `file`."""
    frames = traceback.extract_tb(error.__traceback__)
    lines = [f"{file}:{frame.lineno}: " for frame in frames if frame.filename == str(file)]
    return f"{''.join(lines[-1:])}{type(error).__name__}: {error}"


def unknown_name(kind: str, name: object, valid: Iterable[str]) -> str:
    """A message for a name that is not in `valid`, with the nearest one that is."""
    names = list(valid)
    nearest = get_close_matches(str(name), names, n=1, cutoff=0)
    if not nearest:
        return f"unknown {kind} {name!r}; there are none"
    listing = f" (valid: {', '.join(names)})" if len(names) <= 12 else ""
    return f"unknown {kind} {name!r}; did you mean {nearest[0]!r}?{listing}"
