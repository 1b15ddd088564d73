"""`mlc compile`: writes each level's IR, the sources and the cubins."""

from argparse import Namespace

from mlc import compilation
from mlc.dialects import core
from mlc.dialects.levels import LEVELS
from mlc.runtime import caching
from mlc.tools import progress
from mlc.tools.models import load_model


def main(flags: Namespace) -> None:
    program, folder = load_model(flags, runs=False).program, flags.output
    levels = LEVELS[LEVELS.index(program.level) :]
    progress.doing("lowering")
    if flags.kernel_files:
        caching.write_files(folder, program.kernel_files())
    compilation.lower_and_emit(program.module, dump=folder)
    built, arch = program.build(), core.config_of(program.module).arch
    progress.doing(f"compiling {built.report.kernels} kernels")
    cubins = built.cubins(arch)
    for name, cubin in cubins.items():
        (folder / f"{name}.cubin").write_bytes(cubin)
    print(built.report)
    machine = "sm_90a" if arch == 90 else f"sm_{arch}"
    print(
        f"Wrote to {folder}: the IR ({', '.join(levels)}), the sources, "
        f"and {len(cubins)} cubins for {machine}"
    )
