"""Writes a library's sources, and compiles them."""

import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import core, tiled
from mlc.dialects.functions import runnable_functions
from mlc.exporter.arena import plan_arena
from mlc.runtime import caching, check_mode, cuda_toolchain
from mlc.runtime.host_compiler import compiler, run_compiler
from mlc.runtime.kernels import Kernels
from mlc.targets import cpp_host, target_of
from mlc.targets.templates import render

LIBRARY = "libmodel.so"
_RUNTIME = Path(__file__).with_name("library")
_render = partial(render, "mlc.exporter")
_COMMON = ["-fPIC", "-fvisibility=hidden"]
_LINK = ["-Wl,-Bsymbolic"]
_HOST = ["-std=c++17", "-O1"]
# The emulator checks the kernels' accesses itself, and switches stacks behind a sanitizer's back.
_EMULATED = [*check_mode.FLAGS, "-fno-sanitize=all"]


def _folders(is_emulated: bool) -> dict[str, list[str]]:
    """The flags for the sources of each folder."""
    if is_emulated:
        return {"host": _HOST, "kernels": [*_EMULATED, "-O1"], "emulator": [*_EMULATED, "-O3"]}
    return {"host": _HOST, "kernels": []}


def write_sources(module: ModuleOp, folder: Path, is_emulated: bool) -> int:
    """Gives the size of the workspace in bytes."""
    arenas = {f.symbol: plan_arena(f, core.Sizes(module)) for f in runnable_functions(module)}
    compiled = _write_kernels(module, folder / "kernels", is_emulated)
    host = {path.name: path.read_text() for path in _RUNTIME.iterdir()}
    host["model.cpp"] = cpp_host.print_host(module, compiled, arenas)
    if is_emulated:
        del host["driver.cpp"]
        caching.write_files(folder / "emulator", check_mode.support_files())
    recipe = _render(
        "CMakeLists.txt.j2",
        check_mode=is_emulated,
        folders=_folders(is_emulated),
        common=_COMMON,
        link=_LINK,
        nvcc=[*cuda_toolchain.FLAGS, cuda_toolchain.arch_flag(core.config_of(module).arch)],
    )
    caching.write_files(folder, {"model.h": host.pop("model.h"), "CMakeLists.txt": recipe})
    caching.write_files(folder / "host", host)
    return arenas["main"]


def _write_kernels(
    module: ModuleOp, folder: Path, is_emulated: bool
) -> dict[str, cpp_host.Compiled]:
    target = target_of(module)
    kernels = {op.symbol: op for op in module.ops if isinstance(op, tiled.KernelOp)}
    sources = {name: target.emit(kernel) for name, kernel in kernels.items()}
    files = {source.file_name: source.text for source in sources.values()}
    caching.write_files(folder, files | target.support_files())
    if is_emulated:
        entries = {f"{n}.cpp": _render("emulated.cpp.j2", name=n) for n in kernels}
        caching.write_files(folder, entries)
        shapes = {name: cuda_toolchain.launch_shape(x.text) for name, x in sources.items()}
        return {name: cpp_host.Compiled(sources[name], shapes[name]) for name in kernels}

    compiled = {}
    caching.write_files(folder, {"cubins.S": _render("cubins.S.j2", names=kernels)})
    binaries = Kernels(str(folder / LIBRARY), target.name, list(files)).binaries(target.config.arch)
    for name, binary in binaries.items():
        (folder / f"{name}.cubin").write_bytes(binary.cubin)
        compiled[name] = cpp_host.Compiled(
            sources[name], binary.shape, binary.starts_early, binary.adapt
        )
    return compiled


def compile_library(folder: Path, is_emulated: bool) -> None:
    """Does what CMakeLists.txt does, but needs no CMake."""
    objects = object_files(folder, is_emulated).values()
    flags = [*_LINK, f"-Wl,-soname,{LIBRARY}", "-ldl", "-pthread"]
    run_compiler(LIBRARY, ["-shared", *objects, *flags, "-o", folder / LIBRARY])


def object_files(folder: Path, is_emulated: bool) -> dict[Path, Path]:
    """For each source, an entry of the cache."""
    folders = _folders(is_emulated)
    common = [*_COMMON, "-I.", *(f"-I{name}" for name in folders), '-DFOLDER="kernels"']
    headers = [path.read_text() for path in sorted(folder.rglob("*.h"))]

    def compiled(source: Path) -> Path:
        flags, included = [*common, *folders[source.parent.name]], []
        if source.parent.name != "host":
            own = ["*.cuh", f"{source.stem}.cu"]
            if source.suffix == ".S":
                own.append("*.cubin")
            paths = (path for pattern in own for path in (folder / "kernels").glob(pattern))
            included = [path.read_text("latin-1") for path in sorted(paths)]
        key = caching.digest(compiler(), *flags, source.read_text(), *headers, *included)

        def make(output: Path) -> None:
            arguments = [*flags, "-c", source.relative_to(folder), "-o", output]
            run_compiler(source.name, arguments, folder=folder)

        return caching.entry("objects", f"{key}.o", make)

    sources = sorted([*folder.glob("*/*.cpp"), *folder.glob("*/*.S")])
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(zip(sources, pool.map(compiled, sources)))
