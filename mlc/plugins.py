"""What others add to mlc: dialects, passes, operator importers, cost models and targets.

Each kind has a registry, filled by an installed package's entry points or by calls of `register`.
"""

from __future__ import annotations

import hashlib
import inspect
import sys
import sysconfig
import time
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from importlib.metadata import EntryPoint, distributions
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any, ClassVar

from xdsl.ir import Dialect
from xdsl.passes import ModulePass

from mlc.errors import OptionError, PluginError, placed, unknown_name

if TYPE_CHECKING:
    from mlc.dialects.core import Sizes
    from mlc.dialects.fused import KernelOp
    from mlc.dialects.literals import Record
    from mlc.dialects.op import Op
    from mlc.targets import Target

_STARTED = time.time()


class CostModel:
    """The choices of `fuse` and `schedule` that change only speed. These are mlc's own answers."""

    name: ClassVar[str] = "default"

    def __init__(self, sizes: Sizes) -> None:
        self.sizes = sizes

    def stores(self, op: Op, by_default: bool) -> bool:
        """Whether an elementwise result is computed once, and not again inside each user."""
        return by_default

    def merges(self, first: Iterable[Op], second: Iterable[Op]) -> bool:
        """Whether two groups of such results, which can share a kernel, do."""
        return True

    def choose(self, kernel: KernelOp, schedules: Sequence[Record]) -> Record:
        """One of the target's schedules, which come with the most promising first."""
        return schedules[0]


class Registry[T]:
    """Things of one kind by name. One from an entry point is imported when it is first used."""

    def __init__(self, kind: str, group: str) -> None:
        self.kind, self.group = kind, group
        self._items: dict[str, T] = {}
        self._watchers: list[Callable[[str, T], None]] = []

    def register(self, item: Any, name: str | None = None) -> Any:
        """Adds `item` under its `name`, and returns it, so that this can decorate a class."""
        name = name or vars(item).get("name") or getattr(item, "_name", None)
        if not isinstance(name, str):
            raise PluginError(f"the {self.kind} {item!r} needs a name of its own")
        home, rival = _home(item), self._home_of(name)
        # A package may name in its entry point what one of its modules registers.
        if rival and rival.partition(".")[0] != home.partition(".")[0]:
            raise PluginError(f"{rival} already has a {self.kind} called {name!r}")
        for watcher in self._watchers:
            watcher(name, item)
        self._items[name] = item
        if not _is_own(home):
            _sources[self.group, name] = _digest_of_imports(home)
        return item

    def watch(self, watcher: Callable[[str, T], None]) -> None:
        """Tells `watcher` of every item, now and as more are registered."""
        for name in self:
            watcher(name, self[name])
        self._watchers.append(watcher)

    def __iter__(self) -> Iterator[str]:
        return iter(sorted({*self._items, *self._entries()}))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and (name in self._items or name in self._entries())

    def __getitem__(self, name: str) -> T:
        if name not in self:
            raise OptionError(unknown_name(self.kind, name, self))
        if name not in self._items:
            entry = self._entries()[name]
            try:
                self._items[name] = entry.load()
            except Exception as error:
                raise PluginError(f"the {self.kind} {entry.value} failed: {error!r}") from error
        return self._items[name]

    def _home_of(self, name: str) -> str | None:
        """The module that has the name, without importing it."""
        if name in self._items:
            return _home(self._items[name])
        entry = self._entries().get(name)
        return entry.module if entry else None

    def _entries(self) -> dict[str, EntryPoint]:
        return {entry.name: entry for entry in reversed(_installed()) if entry.group == self.group}


dialects = Registry[Dialect]("dialect", "mlc.dialects")
passes = Registry[type[ModulePass]]("pass", "mlc.passes")
operators = Registry[Callable[..., Any]]("operator importer", "mlc.operators")
cost_models = Registry[type[CostModel]]("cost model", "mlc.cost_models")
targets: Registry[type[Target]] = Registry("target", "mlc.targets")

loaded_files: dict[Path, None] = {}
_sources: dict[tuple[str, str], str] = {}
"""For each registered item that is not mlc's own, a digest of the source that it came from."""


def imports[T](operator: object) -> Callable[[T], T]:
    """Decorates the function that builds IR for an operator such as `"aten.mish.default"`."""
    return lambda function: operators.register(function, str(operator))


def load(path: str | Path) -> ModuleType:
    """Runs a Python file, which registers what it defines."""
    file = Path(path).resolve()
    source = file.read_bytes()
    module = ModuleType(f"mlc_plugin_{_digest([bytes(file)])[:8]}")
    module.__file__ = str(file)
    sys.modules[module.__name__], loaded_files[file] = module, None
    try:
        # Not through `import`, whose bytecode cache can miss an edit made within a second.
        exec(compile(source, file, "exec", dont_inherit=True), vars(module))
    except Exception as error:
        raise PluginError(f"a plugin failed to load: {placed(error, file)}") from error
    return module


def fingerprint() -> str:
    """Changes with the source of any plugin, installed or registered. It is for cache keys."""
    entries = [entry for entry in _installed() if not _is_own(entry.module)]
    installed = {(e.group, e.name): e.value + _digest_of_package(e.module) for e in entries}
    return _digest([repr(sorted((_sources | installed).items())).encode()])


@cache
def _installed() -> list[EntryPoint]:
    found = (entry for package in distributions() for entry in package.entry_points)
    return [entry for entry in found if entry.group.startswith("mlc.")]


def _home(item: Any) -> str:
    """The name of the module that defines it."""
    if isinstance(item, Dialect):
        item = next(iter([*item.operations, *item.attributes]), item)
    return getattr(item, "func", item).__module__


def _is_own(module: str) -> bool:
    return module.partition(".")[0] == "mlc"


def _digest(parts: Iterable[bytes]) -> str:
    return hashlib.sha256(b"".join(hashlib.sha256(part).digest() for part in parts)).hexdigest()


def _digest_of_files(files: list[Path]) -> str:
    """A module that has changed since the process started may be in memory as it was before."""
    if any(file.stat().st_mtime > _STARTED and file not in loaded_files for file in files):
        return uuid.uuid4().hex
    return _digest(file.read_bytes() for file in files)


@cache
def _digest_of_package(module: str) -> str:
    """Covers every file of the package that holds `module`, without importing it."""
    if (spec := find_spec(module.partition(".")[0])) is None:
        return ""
    folders = map(Path, spec.submodule_search_locations or ())
    files = [file for folder in folders for file in sorted(folder.rglob("*"))]
    files = files or [Path(spec.origin or "")]  # A module outside any package.
    return _digest_of_files([file for file in files if file.is_file() and file.suffix != ".pyc"])


def _digest_of_imports(home: str) -> str:
    """Covers a module, and the user's own modules that it draws on."""
    modules = [sys.modules.get(home)]
    for module in modules:  # The list grows on the way.
        for used in _user_modules_in(module) if module else ():
            if used not in modules:
                modules.append(used)
    try:
        return _digest_of_files([Path(vars(module)["__file__"]) for module in modules])
    except (KeyError, TypeError, OSError):  # Code typed at a prompt matches no earlier run.
        return uuid.uuid4().hex


def _user_modules_in(module: ModuleType) -> Iterator[ModuleType]:
    """Those that its globals come from, other than mlc and the installed libraries."""
    libraries = tuple(map(sysconfig.get_path, ("stdlib", "purelib", "platlib")))
    for value in list(vars(module).values()):
        is_code = inspect.isclass(value) or inspect.isfunction(value) or inspect.ismodule(value)
        if is_code and (found := inspect.getmodule(value)) and not _is_own(found.__name__):
            file = vars(found).get("__file__")
            if file and not file.startswith(libraries):
                yield found


cost_models.register(CostModel)
