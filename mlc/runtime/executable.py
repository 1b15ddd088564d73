"""Loads emitted files as a program."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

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
        self.main: Callable[..., tuple[Any, ...]] = names["main"]
        self.kernels: Kernels = names["kernels"]
