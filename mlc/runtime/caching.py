"""The disk cache. An entry is named by a hash of all that it depends on, and appears atomically.

It is the folder `KIND/NAME`, which holds the file or folder `NAME` and its checksum.
"""

import hashlib
import logging
import os
import shutil
import tempfile
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from mlc.errors import OptionError

_CHECKSUM = "mlc.sha256"
_PARTIAL = "mlc-partial-"
_IN_USE_SECONDS = 60
_SCRATCH_BYTES = 64 << 20

_unsaved: dict[Path, tempfile.TemporaryDirectory[str]] = {}
"""The entries that the cache could not take. They last as long as the process."""


class Entry(NamedTuple):
    last_used: float
    size: int
    folder: Path


def root() -> Path:
    if given := os.environ.get("MLC_CACHE_DIR"):
        return Path(given).expanduser().absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mlc"


def limit() -> int:
    """In bytes."""
    text = os.environ.get("MLC_CACHE_MB") or "2048"
    if not text.isdecimal():
        raise OptionError(f"MLC_CACHE_MB must be a whole number of megabytes, not {text!r}")
    return int(text) << 20


def digest(*parts: str) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:32]


def find(kind: str, name: str) -> Path | None:
    """The path of an entry, if the cache has it undamaged."""
    folder = root() / kind / name
    if (scratch := _unsaved.get(folder)) and _is_intact(kept := Path(scratch.name, name)):
        return kept / name
    try:
        _check_private(folder.parent)
    except OSError:
        return None
    if not _is_intact(folder):
        return None
    with suppress(OSError):
        os.utime(folder)
    return folder / name


def entry(kind: str, name: str, make: Callable[[Path], object]) -> Path:
    """The path of an entry. `make` creates a file or a folder at the path that it is given."""
    if found := find(kind, name):
        return found
    scratch = _scratch()
    draft, folder = Path(scratch.name, name), root() / kind / name
    try:
        draft.mkdir()
        make(draft / name)
        (draft / _CHECKSUM).write_bytes(checksum := _checksum(draft / name))
        try:
            _publish(draft, folder)
        except OSError as error:
            _warn_once(f"mlc: nothing is saved in {root()}, so later runs compile again", error)
            return Path(_unsaved.setdefault(folder, scratch).name, name, name)
        # Listing the cache is slow, so that happens about once in each 64th of the limit.
        if int(checksum, 16) % (limit() // 64 + 1) < _size(draft):
            trim(limit())
        return folder / name
    finally:
        if _unsaved.get(folder) is not scratch:
            scratch.cleanup()


def entries() -> list[Entry]:
    """The longest unused first."""
    found = []
    for checksum in root().glob(f"*/*/{_CHECKSUM}"):
        with suppress(OSError):  # Another process may be removing it.
            folder = checksum.parent
            found.append(Entry(folder.stat().st_mtime, _size(folder), folder))
    return sorted(found)


def trim(most_bytes: int, spared_seconds: float = _IN_USE_SECONDS) -> None:
    """Removes the longest unused entries, and what killed processes have left half written."""
    found, recent = entries(), time.time() - spared_seconds
    excess = sum(each.size for each in found) - most_bytes
    for last_used, size, folder in found:
        if excess > 0 and last_used <= recent:
            excess -= size
            _remove(folder)
    for partial in root().glob(f"*/{_PARTIAL}*"):
        with suppress(OSError):
            if partial.stat().st_mtime <= recent:
                shutil.rmtree(partial)


def write_files(directory: Path, files: Mapping[str, str]) -> None:
    directory.mkdir(parents=True, exist_ok=True)
    for name, text in files.items():
        (directory / name).write_text(text, encoding="utf-8")


def directory_of(files: Mapping[str, str]) -> Path:
    """A folder that holds exactly these files."""
    key = digest(*(part for item in sorted(files.items()) for part in item))
    return entry("programs", key, lambda path: write_files(path, files))


def _scratch() -> tempfile.TemporaryDirectory[str]:
    """In memory, if the disk is full."""
    is_full = shutil.disk_usage(tempfile.gettempdir()).free < _SCRATCH_BYTES
    in_memory = "/dev/shm" if is_full and os.access("/dev/shm", os.W_OK) else None
    return tempfile.TemporaryDirectory(prefix="mlc-", dir=in_memory, ignore_cleanup_errors=True)


def _check_private(kind: Path) -> None:
    """Entries hold code, so nobody else may be able to write them, or read a model from them."""
    for folder, forbidden, remedy in ((kind.parent, 0o022, "go-w"), (kind, 0o077, "700")):
        status = folder.stat()
        if status.st_uid != os.getuid():
            raise PermissionError(f"{folder} belongs to another user")
        if status.st_mode & forbidden:
            raise PermissionError(f"others have access to {folder}; run chmod {remedy} on it")


def _publish(draft: Path, folder: Path) -> None:
    for parent in (folder.parent.parent, folder.parent):
        parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    _check_private(folder.parent)
    with tempfile.TemporaryDirectory(dir=folder.parent, prefix=_PARTIAL) as partial:
        copy = shutil.copytree(draft, Path(partial, folder.name))
        if folder.exists() and not _is_intact(folder):
            _remove(folder)
        try:
            copy.rename(folder)
        except OSError:
            if not _is_intact(folder):  # Otherwise another process has made the same entry.
                raise


def _remove(folder: Path) -> None:
    """All at once, as far as other processes can tell."""
    with suppress(OSError), tempfile.TemporaryDirectory(dir=folder.parent, prefix=_PARTIAL) as bin:
        folder.rename(Path(bin, folder.name))


def _files(path: Path) -> Iterable[Path]:
    return filter(Path.is_file, sorted(path.iterdir())) if path.is_dir() else [path]


def _size(folder: Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*"))


def _checksum(path: Path) -> bytes:
    parts = (part for file in _files(path) for part in (bytes(Path(file.name)), file.read_bytes()))
    return hashlib.sha256(b"\0".join(parts)).hexdigest().encode()


def _is_intact(folder: Path) -> bool:
    try:
        return (folder / _CHECKSUM).read_bytes() == _checksum(folder / folder.name)
    except OSError:
        return False


_warned: set[str] = set()


def _warn_once(message: str, error: OSError) -> None:
    if message not in _warned:
        _warned.add(message)
        logging.getLogger("mlc").warning("%s: %s", message, error)
