"""`mlc explain`: one page that follows a model from its source lines to its kernels."""

import linecache
import math
import re
from argparse import Namespace
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import replace
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

import jinja2
import torch
from xdsl.dialects.builtin import FileLineColLoc, ModuleOp
from xdsl.ir import Operation
from xdsl.printer import Printer

from mlc import compilation, pipeline
from mlc.dialects import core, host, work
from mlc.dialects.functions import repeated_ops
from mlc.dialects.kernel import Invocation, Kernel, kernels_of
from mlc.dialects.levels import LEVELS, level_of
from mlc.dialects.literals import format_literal
from mlc.dialects.op import Op
from mlc.runtime import timing
from mlc.runtime.arguments import Signature
from mlc.targets import python_host
from mlc.targets.emission import emit_files
from mlc.tools import progress
from mlc.tools.commands import profile
from mlc.tools.models import load_model, refuse_to_overwrite
from mlc.tools.provenance import Origins, Provenance
from mlc.transforms.fusion import Fuse

_Refusals = dict[tuple[str, ...], list[Origins]]
"""Each place where two neighbours stay apart, by their names and lines and the reason."""
_CONTEXT_LINES = 3
_TOKENS = re.compile(
    r"""("[^"]*"|'[^']*'|(?:\# |//\s).*)|((?<![%\w])(?:mlc|graph|fused|tiled|host|tl)\.\w+|@\w+)"""
    r"|\b((?:b?f|[iu])(?:1|8|16|32|64)\b(?:\[[^\]]*\])?)"
)
"""Its groups are strings and comments, names of ops and kernels, and types."""


class Section(NamedTuple):
    title: str
    origins: Origins
    lines: list[tuple[int, str, Origins]]


def main(flags: Namespace) -> None:
    model = load_model(flags, runs=_can_time(timing.default_device()))
    refuse_to_overwrite(model, flags, flags.output)
    given = model.program.module
    provenance = Provenance(given)
    module, panes = given.clone(), dict[str, list[Section]]()
    unfused: _Refusals = {}
    for level in LEVELS[LEVELS.index(level_of(module)) + 1 :]:
        progress.doing(f"lowering to the {level} level")
        if level == "fused":
            unfused = _fuse(module, provenance)
        else:
            compilation.lower_to(module, level)
        panes[level] = _listing(module, provenance)
    provenance.absorb(given, module)
    panes = {
        "source": _source(given, provenance),
        level_of(given): _listing(given, provenance),
        **panes,
    }
    origins = provenance.kernels(module)
    panes["emitted"] = _emitted(emit_files(module), origins)
    timed, roofs, sizes = [], None, core.Sizes(module)
    if _can_time(model.device):
        timed = profile.measure(replace(model, program=replace(model.program, module=module)))
        roofs = timing.roofs(model.device)
        sizes.hints |= dict(Signature(module).sizes(model.flat_arguments()))
    ops = repeated_ops(module)
    externs = [op for op in ops if isinstance(op, core.ExternOp)]
    report = compilation.Report.of(module)
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("mlc.tools"), autoescape=True, trim_blocks=True
    )
    environment.filters |= {"log": math.log10, "tokens": _TOKENS.split}
    page = environment.get_template("explain.html.j2").render(
        model=flags.model,
        config=core.config_of(module),
        report=report,
        panes={name: sections for name, sections in panes.items() if sections},
        kernels=_kernels(kernels_of(module), ops, sizes, origins, timed),
        unfused=unfused,
        externs=[(op, _line(op), provenance.of([op])) for op in externs],
        arena=_arena(ops, sizes, provenance),
        roofs=roofs,
    )
    flags.output.write_text(page, encoding="utf-8", errors="replace")
    print(f"{report}\nWrote {flags.output}")


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda"


def _name(op: Op) -> str:
    """Of the kernel or the operator that it calls."""
    return op.literals.get("callee") or op.literals["operator"]


def _line(op: Operation) -> str:
    return Path(core.source_line(op.location) or "").name


def _fuse(module: ModuleOp, provenance: Provenance) -> _Refusals:
    """Lowers to the fused level."""
    rows: _Refusals = defaultdict(list)
    for _, transform in pipeline.steps(module, "fused"):
        if type(transform) is not Fuse:
            pipeline.run_passes(module, [transform])
            continue
        decisions = transform.decide(module)
        provenance.follow(module, decisions)
        for second, _, refusals in decisions:
            for first, reason in refusals.items():
                key = (_name(first), _line(first), _name(second), _line(second), reason)
                rows[key].append(provenance.of([first, second]))
    return rows


def _source(module: ModuleOp, provenance: Provenance) -> list[Section]:
    files: dict[str, dict[int, Origins]] = defaultdict(lambda: defaultdict(set))
    for op in module.walk():
        if isinstance(where := op.location, FileLineColLoc):
            files[where.filename.data][where.line.data] |= provenance.of([op])
    sections = []
    for file, used in files.items():
        # A `.mlir` file can name any path, and the page may be passed on.
        text = linecache.getlines(file) if file.endswith(".py") else []
        near = {n + d for n in used for d in range(-_CONTEXT_LINES, _CONTEXT_LINES + 1)}
        shown = sorted({n for n in near if 0 < n <= len(text)} | used.keys())
        lines = [(n, "".join(text[n - 1 : n]).rstrip(), used.get(n, set())) for n in shown]
        sections.append(Section(file, set(), lines))
    return sections


def _listing(module: ModuleOp, provenance: Provenance) -> list[Section]:
    kernels, stream, starts = provenance.kernels(module), StringIO(), dict[int, Origins]()
    whole = {kernel: kernels[name] for name, kernel in kernels_of(module).items()}

    class Noting(Printer):
        def print_op(self, op: Operation) -> None:
            starts[self._current_line] = whole.get(op) or provenance.of([op])  # pyright: ignore
            super().print_op(op)

    Noting(stream).print_op(module)
    lines = enumerate(stream.getvalue().split("\n"))
    return [Section("", set(), [(n + 1, text, starts.get(n, set())) for n, text in lines])]


def _emitted(files: dict[str, str], kernels: dict[str, Origins]) -> list[Section]:
    """A kernel's file is linked as a whole, and a line by the kernels that it names."""

    def named(line: str) -> Origins:
        return {n for word in re.findall(r"(?:mlc_)?(\w+)", line) for n in kernels.get(word, ())}

    return [
        Section(name, own, [(n, x, named(x)) for n, x in enumerate(text.splitlines(), 1)])
        for name, text in files.items()
        if (own := kernels.get(Path(name).stem, set())) or name == python_host.FILE_NAME
    ]


def _kernels(
    kernels: dict[str, Kernel],
    ops: Sequence[Operation],
    sizes: core.Sizes,
    origins: dict[str, Origins],
    timed: list[profile.Row],
) -> list[dict[str, Any]]:
    launches = Counter(op.callee for op in ops if isinstance(op, Invocation))
    times = {row["name"]: row["ms"] / row["launches"] for row in timed}
    return [
        {
            "name": name,
            "launches": count,
            "bytes": work.bytes_moved(kernels[name], sizes),
            "flops": work.flops(kernels[name], sizes),
            "ms": times.get(f"mlc_{name}"),
            "schedule": format_literal(kernels[name].schedule),
            "origins": origins[name],
        }
        for name, count in launches.items()
    ]


def _arena(
    ops: Sequence[Operation], sizes: core.Sizes, provenance: Provenance
) -> list[dict[str, Any]]:
    """Each temporary, with the numbers of the first and the last launch that use it."""
    buffers: dict[Operation, dict[str, Any]] = {}
    for number, launch in enumerate(op for op in ops if isinstance(op, host.LaunchOp)):
        for op in (x.owner for x in launch.operands if isinstance(x.owner, host.TemporaryOp)):
            start, size = map(sizes.hint, (op.offset, host.arena_bytes(op.type)))
            place = {"start": start, "end": start + size, "first": number, "writer": launch.callee}
            buffers.setdefault(op, place | {"type": op.type, "origins": provenance.of([op])})
            buffers[op]["last"] = number
    return list(buffers.values())
