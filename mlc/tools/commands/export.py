"""`mlc export`: writes a standalone library, and describes its interface."""

import json
from argparse import Namespace

from mlc.exporter import manifest
from mlc.exporter.writing import export
from mlc.tools import progress
from mlc.tools.models import kind_of, load_model


def main(flags: Namespace) -> None:
    flags.strict = True
    # A .mlir file gets its weights along with its arguments.
    program = load_model(flags, runs=kind_of(flags.model) == ".mlir").program
    progress.doing("compiling")
    folder = export(program, (), flags.output, check_mode=flags.check_mode)
    facts = json.loads((folder / manifest.FILE_NAME).read_bytes())
    for role in ("input", "output"):
        for x in facts[f"{role}s"]:
            print(f"{role} {x['name']}: {x['dtype']}[{', '.join(map(str, x['shape']))}]")
    for name, (lowest, highest) in facts["sizes"].items():
        print(f"{name} is from {lowest} to {highest}")
    machine = "the CPU (check mode)" if flags.check_mode else f"sm_{facts['arch']}"
    print(f"Wrote to {flags.output} a library for {machine}:", end=" ")
    print(f"{len(facts['constants'])} constants, {facts['workspace_bytes']:,} bytes of workspace")
