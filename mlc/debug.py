"""`MLC_DEBUG`, the one debug dial. Each level adds to those below it."""

import os
import sys

from mlc.errors import OptionError

SUMMARY = 1
"""A line for each compiled graph."""
TIMES = 2
"""The time of each pass and of each kernel's compilation."""
VERIFY = 3
"""The IR is verified after every pass."""
SOURCES = 4
"""The emitted source is printed."""


def level() -> int:
    text = os.environ.get("MLC_DEBUG") or "0"
    if not text.isdecimal():
        raise OptionError(f"MLC_DEBUG must be a number from 0 to {SOURCES}, not {text!r}")
    return int(text)


def log(needed: int, message: str) -> None:
    if level() >= needed:
        print(f"mlc: {message}", file=sys.stderr)
