"""Loads emitted files as a program."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch

from mlc.dialects.functions import BACKWARD, FORWARD, MAIN
from mlc.runtime import caching
from mlc.runtime.kernels import Kernels
from mlc.targets.python_host import FILE_NAME


class Executable:
    """`main(device, *arguments)` trusts its arguments to have the function's types."""

    def __init__(self, files: Mapping[str, str]) -> None:
        self.directory: Path = caching.directory_of(files)
        path = str(self.directory / FILE_NAME)
        names: dict[str, Any] = {"__file__": path, "__name__": "mlc_program"}
        exec(compile(files[FILE_NAME], path, "exec"), names)
        self._names = names
        self.kernels: Kernels = names["kernels"]
        self.main = self.function(next(n for n in (MAIN, FORWARD, BACKWARD) if n in names))

    def function(self, name: str) -> Callable[..., tuple[Any, ...]]:
        found = self._names[name]
        return (lambda device, *args: found(device, [*args])) if name == BACKWARD else found

    def boxed(self, name: str) -> Callable[[torch.device, list[Any]], tuple[Any, ...]]:
        """Takes its arguments as a list, and empties it."""
        found = self._names[name]

        def run(device: torch.device, arguments: list[Any]) -> tuple[Any, ...]:
            results = found(device, *arguments)
            arguments.clear()
            return results

        return found if name == BACKWARD else run
