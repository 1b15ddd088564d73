"""Reads lists of passes, and edits of the pipeline."""

import re
from collections.abc import Iterator
from dataclasses import fields
from typing import NamedTuple

from xdsl.passes import ModulePass
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from mlc import plugins
from mlc.errors import OptionError, unknown_name

_PLACE = r"(?P<place>[\w-]+)(?:#(?P<number>\d+))?"
_EDITS = (
    rf"(?P<how>remove)\s+{_PLACE}(?P<passes>)",
    rf"(?P<how>replace)\s+{_PLACE}\s+with\s+(?P<passes>.+)",
    rf"insert\s+(?P<passes>.+)\s(?P<how>before|after)\s+{_PLACE}",
)


class Edit(NamedTuple):
    text: str
    how: str
    """One of `remove`, `replace`, `before` and `after`."""
    name: str
    """The pass that it is about."""
    number: int | None
    """Which run of that pass, from 1, unless it is about all of them."""
    passes: list[ModulePass]

    def places(self, names: list[str]) -> list[int]:
        """Where it applies in a pipeline of passes with these names."""
        places = [place for place, name in enumerate(names) if name == self.name]
        if not places:
            raise OptionError(unknown_name("pass in the pipeline", self.name, dict.fromkeys(names)))
        if self.number is None:
            return places
        if not 1 <= self.number <= len(places):
            raise OptionError(
                f"there is no {self.name}#{self.number}; the last is {self.name}#{len(places)}"
            )
        return [places[self.number - 1]]

    def in_place_of(self, old: ModulePass) -> list[ModulePass]:
        if self.how == "before":
            return [*self.passes, old]
        return [old, *self.passes] if self.how == "after" else self.passes


def parse_edits(text: str) -> Iterator[Edit]:
    """Reads edits such as `remove fold-norms; insert my-pass before fuse`."""
    between_semicolons = re.findall(r'(?:"[^"]*"|[^;])+', text)
    return (_parse_edit(part.strip()) for part in between_semicolons if part.strip())


def _parse_edit(text: str) -> Edit:
    for form in _EDITS:
        if match := re.fullmatch(form, text):
            number = int(match["number"]) if match["number"] else None
            return Edit(text, match["how"], match["place"], number, parse_passes(match["passes"]))
    raise OptionError(
        f"cannot read the pipeline edit {text!r}; write 'remove PASS', 'replace PASS with "
        "PASSES', 'insert PASSES before PASS' or 'insert PASSES after PASS', joined by ';'"
    )


def parse_passes(text: str) -> list[ModulePass]:
    """Reads a list such as `simplify,fold-norms{fewest=1}`."""
    # xDSL allows no spaces around a comma.
    compact = re.sub(r'("[^"]*")|\s*(,)\s*', r"\1\2", text.strip())
    try:
        specs = list(parse_pipeline(compact))
    except ArgSpecParseError as error:
        raise OptionError(str(error).rstrip()) from None
    passes = []
    for spec in specs:
        kind = plugins.passes[spec.name]
        known = [field.name.replace("_", "-") for field in fields(kind)]
        for option in spec.parameters:
            if option.replace("_", "-") not in known:
                raise OptionError(unknown_name(f"option of {spec.name}", option, known))
        try:
            passes.append(kind.from_spec(spec))
        except (TypeError, ValueError) as error:
            raise OptionError(f"{spec}: {error}") from None
    return passes
