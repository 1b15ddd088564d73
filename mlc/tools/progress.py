"""Says on stderr what a command is doing, if that takes long."""

import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

INTERVAL_SECONDS = 2.0
_INTERVALS_BEFORE_REPEATING = 5
_doing = "starting"


def doing(what: str) -> None:
    global _doing
    _doing = what


def counted[T](what: str, items: Sequence[T]) -> Iterator[T]:
    for number, item in enumerate(items, 1):
        doing(f"{what} {number} of {len(items)}")
        yield item


@contextmanager
def shown() -> Iterator[None]:
    """A thread does the talking, because tracing and compiling are single long calls."""
    start, finished = time.monotonic(), threading.Event()

    def talk() -> None:
        said, quiet = None, 0
        while not finished.wait(INTERVAL_SECONDS):
            quiet += 1
            if said != _doing or quiet == _INTERVALS_BEFORE_REPEATING:
                said, quiet = _doing, 0
                print(f"mlc: {time.monotonic() - start:.0f} s: {said}", file=sys.stderr)

    doing("importing PyTorch")
    (thread := threading.Thread(target=talk, daemon=True)).start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
