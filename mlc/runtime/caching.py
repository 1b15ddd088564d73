"""The disk cache. An entry is named by a hash of all that it depends on, and appears atomically."""

import atexit
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Mapping
from functools import cache
from pathlib import Path


def root() -> Path:
    if given := os.environ.get("MLC_CACHE_DIR"):
        return Path(given).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlc"


@cache
def _private_root() -> Path:
    path = Path(tempfile.mkdtemp(prefix="mlc-"))
    owner = os.getpid()
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(path, ignore_errors=True))
    return path


def digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def entry(kind: str, name: str, make: Callable[[Path], object]) -> Path:
    """The path of an entry. `make` creates a file or a folder at the path that it is given.

    If the cache cannot be written, the entry lasts as long as the process.
    """
    try:
        return _entry(root(), kind, name, make)
    except OSError:
        return _entry(_private_root(), kind, name, make)


def _entry(base: Path, kind: str, name: str, make: Callable[[Path], object]) -> Path:
    path = base / kind / name
    if path.exists():
        return path
    base.mkdir(mode=0o700, parents=True, exist_ok=True)
    path.parent.mkdir(mode=0o700, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix="partial-") as scratch:
        make(draft := Path(scratch) / name)
        try:
            draft.rename(path)
        except OSError:
            if not path.exists():  # Otherwise another process has made the same folder.
                raise
    return path


def write_files(directory: Path, files: Mapping[str, str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")


def directory_of(files: Mapping[str, str]) -> Path:
    """A folder that holds exactly these files."""
    key = digest(*(part for item in sorted(files.items()) for part in item))
    return entry("programs", key, lambda path: write_files(path, files))
