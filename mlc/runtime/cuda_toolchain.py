"""CUDA C++ to cubins, with NVRTC."""

import re
from collections.abc import Callable, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

from mlc.errors import KernelError, MissingDependencyError
from mlc.runtime import caching, check_mode
from mlc.runtime.toolchain import Binary, CpuKernel, LaunchShape, Toolchain

# Without contraction, a product has the same value for each of its users.
FLAGS = ("-std=c++17", "--fmad=false")


class CudaToolchain(Toolchain):
    def compile(self, source: Path, arch: int) -> Binary:
        return self.jobs([source], arch)[0]()

    def jobs(self, sources: Sequence[Path], arch: int) -> list[Callable[[], Binary]]:
        files = sorted(sources[0].parent.glob("*.cuh")) if sources else ()
        headers = {header.name: header.read_text() for header in files}
        return [_job(source, headers, arch) for source in sources]

    def load_for_cpu(self, source: Path) -> CpuKernel:
        return check_mode.load(source, _symbol(source), launch_shape(source.read_text()))


def _job(source: Path, headers: dict[str, str], arch: int) -> Callable[[], Binary]:
    text, flags = source.read_text(), (*FLAGS, "-default-device", arch_flag(arch))
    name = caching.digest(text, *headers.values(), *flags, _nvrtc()[1]) + ".cubin"
    binary = partial(
        Binary, symbol=_symbol(source), shape=launch_shape(text), starts_early=arch >= 90
    )

    def compile_and_store() -> Binary:
        cubin = _compile(source.name, text, headers, flags)
        caching.entry("cubins", name, lambda path: path.write_bytes(cubin))
        return binary(cubin)

    found = caching.find("cubins", name)
    return partial(binary, found.read_bytes()) if found else compile_and_store


def arch_flag(arch: int) -> str:
    return "-arch=sm_90a" if arch == 90 else f"-arch=sm_{arch}"


def _symbol(source: Path) -> str:
    return f"mlc_{source.stem}"


def launch_shape(text: str) -> LaunchShape:
    launch = re.search(r"// launch: (\d+) threads, (\d+) bytes", text)
    cluster = re.search(r"__cluster_dims__\((\d+)", text)
    if launch is None:
        raise KernelError("the source has lost its '// launch:' line")
    return LaunchShape(int(launch[1]), int(launch[2]), int(cluster[1]) if cluster else 1)


@cache
def _nvrtc() -> tuple[Any, str]:
    """The bindings, and NVRTC's version."""
    try:
        from cuda.bindings import nvrtc  # pyright: ignore[reportAttributeAccessIssue]

        return nvrtc, str(nvrtc.nvrtcVersion()[1:])
    except (ImportError, RuntimeError) as error:
        raise MissingDependencyError(
            "NVRTC", "pip install cuda-bindings nvidia-cuda-nvrtc"
        ) from error


def _compile(name: str, text: str, headers: dict[str, str], flags: tuple[str, ...]) -> bytes:
    nvrtc = _nvrtc()[0]
    names = [header.encode() for header in headers]
    contents = [content.encode() for content in headers.values()]
    options = [flag.encode() for flag in flags]
    _, program = nvrtc.nvrtcCreateProgram(text.encode(), name.encode(), len(names), contents, names)
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytes(nvrtc.nvrtcGetProgramLogSize(program)[1])
            nvrtc.nvrtcGetProgramLog(program, log)
            raise KernelError(f"{name} does not compile:\n{log.decode()[:4000].rstrip(chr(0))}")
        cubin = bytes(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
        return cubin
    finally:
        nvrtc.nvrtcDestroyProgram(program)
