"""`mlc-opt`: reads IR, runs passes on it, and prints the IR or the emitted source."""

import argparse
import re
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mlc import pipeline, plugins
from mlc.collector import collector_paused
from mlc.dialects.levels import LEVELS
from mlc.dialects.text import parse_module, print_module, read_text
from mlc.errors import InvalidIRError, MlcError
from mlc.pass_syntax import parse_passes
from mlc.targets import load_target, target_of
from mlc.targets.emission import emit_files
from mlc.tools import diagnostics
from mlc.tools.command_line import ArgumentParser, exit_status

_SEPARATOR = "// -----"
_SWITCHES = {
    "--split-input-file": f"treat the parts between '{_SEPARATOR}' lines as separate modules",
    "--verify-diagnostics": "check 'expected-error' comments; with none, print faults as output",
    "--print-op-generic --mlir-print-op-generic": "print ops in MLIR's generic form",
    "--print-debuginfo --mlir-print-debuginfo": "print each op's source location",
    "--print-between-passes": "add the IR before each pass to the output",
    "--print-ir-before-all --mlir-print-ir-before-all": "print the IR to stderr before each pass",
    "--print-ir-after-all --mlir-print-ir-after-all": "the same, after each pass",
    "--print-ir-after-change --mlir-print-ir-after-change": "only after a pass that changes it",
    "--time-passes --mlir-timing": "print each pass's time to stderr",
    "--emit-linalg": "print the graph level as upstream linalg on tensors",
    "--list-passes": "print the passes with their options, and the pipeline, and exit",
}


def main(argv: Sequence[str] | None = None) -> int:
    flags = _parser().parse_args(argv)
    with collector_paused():
        return exit_status("mlc-opt", lambda: _run(flags))


def _parser() -> ArgumentParser:
    parser = ArgumentParser(
        prog="mlc-opt",
        description="Runs passes on a .mlir file, and prints the IR or the emitted source.",
        example="mlc-opt examples/softmax.mlir -p simplify,fuse",
    )
    add = parser.add_argument
    add("file", metavar="FILE", nargs="?", default="-", help="the input; '-' or none for stdin")
    add("-o", "--output-file", metavar="FILE", default="-", help="the output (default: stdout)")
    add("-p", "--passes", "--pass-pipeline", metavar="LIST", default="", help="see --list-passes")
    add("--until", dest="level", choices=LEVELS, help="after the passes, lower to this level")
    add("-t", "--target", help="cuda or triton: print its source, or with --until, lower for it")
    add("--load", metavar="FILE.py", action="append", default=[], help="load a plugin")
    add("--pipeline", metavar="EDITS", help="edit the pipeline: 'insert my-pass before fuse'")
    for when in ("before", "after"):
        names = (f"--print-ir-{when}", f"--mlir-print-ir-{when}")
        add(*names, metavar="LIST", default="", help=f"print the IR to stderr {when} these passes")
    for names, description in _SWITCHES.items():
        add(*names.split(), action="store_true", help=description)
    return parser


def _run(flags: argparse.Namespace) -> None:
    for file in flags.load:
        plugins.load(file)
    edited = pipeline.edited_steps(flags.pipeline or "")
    if flags.list_passes:
        from mlc.tools.reference import list_passes

        return print(list_passes(edited))
    passes = parse_passes(re.sub(r"^builtin\.module\((.*)\)$", r"\1", flags.passes))
    printed_before, printed_after = map(_pass_names, (flags.print_ir_before, flags.print_ir_after))
    if flags.target is not None:
        load_target(flags.target)
    is_piped = flags.file == "-"
    name = "<stdin>" if is_piped else flags.file
    text = read_text(sys.stdin.fileno() if is_piped else name)
    outputs, unmet = [], []
    is_annotated = flags.verify_diagnostics and diagnostics.is_annotated(text)
    for part in _split(text) if flags.split_input_file else [text]:
        fault = None
        try:
            session = _Session(parse_module(part, name), flags, printed_before, printed_after)
            outputs.append(session.process(passes))
        except MlcError as error:
            if not flags.verify_diagnostics:
                raise
            fault = str(error)
            outputs.append("" if is_annotated else f"{error}\n")
        unmet += diagnostics.mismatches(part, name, fault) if is_annotated else ()
    if unmet:
        raise InvalidIRError("\n".join(unmet))
    # The file is opened last, so that a failure leaves it as it was.
    output = f"{_SEPARATOR}\n".join(outputs)
    if flags.output_file == "-":
        sys.stdout.write(output)
    else:
        Path(flags.output_file).write_text(output, encoding="utf-8")


def _pass_names(text: str) -> set[str]:
    return {plugins.passes[name.strip()].name for name in text.split(",") if name}


def _split(text: str) -> Iterator[str]:
    """Each part, after as many blank lines as keep its line numbers those of the file."""
    lines_before = 0
    for part in re.split(rf"(?m)^[ \t]*{_SEPARATOR}[ \t]*$", text):
        yield "\n" * lines_before + part
        lines_before += part.count("\n")


@dataclass
class _Session:
    """Takes one module through the passes, and prints what the flags ask for on the way."""

    module: ModuleOp
    flags: argparse.Namespace
    printed_before: set[str]
    printed_after: set[str]
    output: str = ""

    def process(self, passes: list[ModulePass]) -> str:
        given = {"target": self.flags.target, "pipeline": self.flags.pipeline}
        if settings := {name: value for name, value in given.items() if value is not None}:
            pipeline.configure(self.module, **settings)
        for step in passes:
            self.apply(step)
        emits = self.flags.target and not self.flags.level
        if until := "host" if emits else self.flags.level:
            self.lower_to(until)
        if self.flags.emit_linalg:
            from mlc.linalg_export import to_linalg

            return to_linalg(self.module)
        return self.output + (_sources(self.module) if emits else self.text())

    def lower_to(self, level: str) -> None:
        for step in pipeline.steps(self.module, level):
            self.apply(step.transform)
        pipeline.check_reached(self.module, level)

    def apply(self, step: ModulePass) -> None:
        if isinstance(step, pipeline.NamedPipeline):
            return self.lower_to(step.level)
        flags = self.flags
        if flags.print_between_passes:
            self.output += f"// IR before {step.name}:\n{self.text()}"
        if flags.print_ir_before_all or step.name in self.printed_before:
            self.dump("Before", step)
        unchanged = self.text() if flags.print_ir_after_change else None
        (seconds,) = pipeline.run_passes(self.module, [step], checked=True)
        if flags.time_passes:
            print(f"{step.name}: {seconds:.4f} s", file=sys.stderr)
        is_all = flags.print_ir_after_all or (
            flags.print_ir_after_change and not self.printed_after
        )
        if (is_all or step.name in self.printed_after) and self.text() != unchanged:
            self.dump("After", step)

    def text(self) -> str:
        generic, locations = self.flags.print_op_generic, self.flags.print_debuginfo
        return print_module(self.module, generic=generic, locations=locations)

    def dump(self, when: str, step: ModulePass) -> None:
        print(f"// -----// IR Dump {when} {step} //----- //\n{self.text()}", file=sys.stderr)


def _sources(module: ModuleOp) -> str:
    headers = target_of(module).support_files()
    return "\n".join(
        f"{'#' if name.endswith('.py') else '//'} {name}\n{text}"
        for name, text in emit_files(module).items()
        if name not in headers
    )


if __name__ == "__main__":
    sys.exit(main())
