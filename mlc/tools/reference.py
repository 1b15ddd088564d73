"""Prints `docs/reference.md`, from the definitions of the ops and the passes."""

import inspect
import re
import textwrap
from collections.abc import Iterator
from dataclasses import MISSING, fields
from itertools import groupby
from typing import Any

from xdsl.ir import Dialect
from xdsl.passes import ModulePass

from mlc import pipeline, plugins
from mlc.dialects import scalar
from mlc.dialects.literals import format_literal
from mlc.dialects.op import Op
from mlc.dialects.text import DIALECTS

_HEAD = """\
# Reference of passes and dialects

`python -m mlc.tools.reference` prints this page from the code. [The IR](ir.md) explains types,
expressions and levels.
"""
_SYNTAX = "`⟨...⟩` is optional, and shows the default. A word in capitals is a property's value."


def list_passes(steps: list[pipeline.Step]) -> str:
    """What `mlc-opt --list-passes` prints."""
    entries = (
        f"{_usage(kind)}\n{textwrap.indent(textwrap.fill(_summary(kind), 96), '    ')}"
        for kind in map(plugins.passes.__getitem__, plugins.passes)
    )
    levels = (f"to-{level}: {', '.join(names)}" for level, names in _by_level(steps).items())
    return "\n".join([*entries, "", *levels])


def page() -> str:
    levels = _by_level(pipeline.edited_steps(""))
    parts = [_HEAD, "## Passes\n", "| Named pipeline | Passes that it adds |\n|---|---|"]
    parts += [f"| `to-{level}` | {_listed(names)} |" for level, names in levels.items()]
    parts.append(f"\nEdits of the pipeline can remove all but {_listed(pipeline.REQUIRED)}.\n")
    for kind in pipeline.PASSES.values():
        parts.append(f"### `{_usage(kind)}`\n\n{_described(kind)}\n")
    parts.append(f"## Dialects\n\n{_SYNTAX}\n")
    for dialect in DIALECTS:
        parts += _dialect(dialect)
    parts.append("## Functions of `mlc.map`\n\n| Operands | Of type | Functions |\n|---|---|---|")
    for kind, names in groupby(sorted(scalar.FUNCTIONS, key=_kind), _kind):
        parts.append(f"| {kind[0]} | {kind[1]} | {_listed(names)} |")
    return "\n".join(parts) + "\n"


def _kind(function: str) -> tuple[int, str]:
    return scalar.FUNCTIONS[function].arity, scalar.FUNCTIONS[function].domain


def _listed(names: Any) -> str:
    return ", ".join(f"`{name}`" for name in names)


def _by_level(steps: list[pipeline.Step]) -> dict[str, list[str]]:
    groups = groupby(steps, lambda step: step.level)
    return {level: [str(step.transform) for step in group] for level, group in groups}


def _usage(kind: type[ModulePass]) -> str:
    """The name, and each option with its default."""
    options = (
        f"{field.name.replace('_', '-')}={'?' if field.default is MISSING else field.default}"
        for field in fields(kind)
    )
    return f"{kind.name}{{{' '.join(options)}}}".removesuffix("{}")


def _described(kind: type) -> str:
    """The docstrings of the class and of its bases, the most general first."""
    bases = (base for base in reversed(kind.__mro__) if base not in Op.__mro__)
    texts = [vars(base).get("__doc__") for base in bases if base not in ModulePass.__mro__]
    return "\n\n".join(inspect.cleandoc(text) for text in texts if text)


def _summary(kind: type) -> str:
    return _described(kind).partition("\n\n")[0]


def _dialect(dialect: Dialect) -> Iterator[str]:
    for kind in dialect.operations:
        assert issubclass(kind, Op)
        yield (
            f"### `{kind.name}`\n\n```\n{_syntax(kind)}\n```\n\n{_described(kind)}".rstrip() + "\n"
        )


def _syntax(kind: type[Op]) -> str:
    if kind.print is not Op.print:
        return f"{kind.name} ... {{...}}  // Its properties: {', '.join(kind._declared)}"
    text = re.sub(r"%(\$\w+)", r"%[\1]", kind.syntax)
    text = re.sub(r"[$#]\w+|(?<=@)\w+", lambda word: word[0].lstrip("$#").upper(), text)
    forms = {"%*": "%x, ...", "%?": " ⟨with(%x, ...)⟩", "%": "%x"}
    words = [kind.name, re.sub(r"%[*?]?", lambda piece: forms[piece[0]], text)]
    for name in kind._trailing:
        declared = kind._declared[name]
        if declared.default is False:
            words.append(f"⟨{name}⟩")
        elif type(declared.default) is object:
            words.append(f"{name} {name.upper()}")
        else:
            words.append(f"⟨{name} {format_literal(declared.default)}⟩")
    words.append({0: "", 1: ": T", 2: ": T, T", None: ": T, ..."}[kind.result_count])
    return " ".join(filter(None, [*words, "{...}" * kind.region_count]))


if __name__ == "__main__":
    print(page(), end="")
