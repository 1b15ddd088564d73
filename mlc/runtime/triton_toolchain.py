"""Triton source to cubins, which go through the same launcher as CUDA's."""

import json
import subprocess
from pathlib import Path
from typing import Any

from mlc.collector import collector_paused
from mlc.errors import KernelError, MissingDependencyError
from mlc.runtime import caching
from mlc.runtime.launches import TensorMap
from mlc.runtime.toolchain import Binary, CpuKernel, LaunchShape, Toolchain

try:
    import triton
    from triton import knobs
except ImportError as error:
    raise MissingDependencyError("Triton", "pip install 'triton>=3.6'") from error

_PRELUDE = Path(__file__).with_name("triton_prelude.py")
_SWIZZLE_128B = 3
"""The driver's `CU_TENSOR_MAP_SWIZZLE_128B`."""
# Without contraction, a product has the same value for each of its users. `debug` keeps asserts.
_OPTIONS = {
    "enable_fp_fusion": False,
    "enable_reflect_ftz": False,
    "debug": True,
    "sanitize_overflow": False,
}


class TritonToolchain(Toolchain):
    # A collection in the middle of `ast.parse`, which Triton calls, breaks it in other threads.
    @collector_paused()
    def compile(self, source: Path, arch: int) -> Binary:
        key = caching.digest(
            *(path.read_text() for path in (source, _PRELUDE, Path(__file__))),
            str((arch, triton.__version__)),
        )
        folder = caching.entry("cubins", key, lambda path: _compile(source, arch, path))
        facts = json.loads((folder / "launch.json").read_text())
        shape = LaunchShape(facts["threads"], facts["shared_bytes"])
        cubin = (folder / "kernel.cubin").read_bytes()
        return Binary(cubin, facts["symbol"], shape, facts["starts_early"], _machine_parameters)

    @collector_paused()
    def load_for_cpu(self, source: Path) -> CpuKernel:
        from mlc.runtime import triton_interpreter

        return triton_interpreter.load(source.name, *_read(source))


def _read(source: Path) -> tuple[Any, dict[str, Any]]:
    names: dict[str, Any] = {"__name__": f"mlc_{source.stem}"}
    exec(compile(source.read_text(), source, "exec"), names)
    return names[f"mlc_{source.stem}"], names["LAUNCH"]


def _compile(source: Path, arch: int, folder: Path) -> None:
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    function, launch = _read(source)
    kinds = list(launch["signature"].values())
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds) if kind.startswith("*")
    }
    options = {**_OPTIONS, "num_warps": launch["warps"], "num_stages": launch["stages"]}
    try:
        described = ASTSource(function, launch["signature"], attrs=aligned)
        compiled = triton.compile(described, target=GPUTarget("cuda", arch, 32), options=options)
    except triton.TritonError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        raise KernelError(f"{source} does not compile:\n{error}\n{cause}") from error
    facts: Any = compiled.metadata
    if not _has_known_descriptors(facts, count=sum("tensordesc" in kind for kind in kinds)):
        raise KernelError(
            f"{source}: this version of Triton lays out descriptors in an unknown way"
        )
    summary = {
        "symbol": facts.name,
        "threads": 32 * facts.num_warps,
        "shared_bytes": facts.shared,
        "starts_early": launch["starts_early"],
    }
    caching.write_files(folder, {"launch.json": json.dumps(summary)})
    _assemble(compiled, folder / "kernel.cubin")


def _has_known_descriptors(facts: Any, count: int) -> bool:
    """The launcher encodes them on the host, with rows of 128 bytes that are swizzled as such."""
    described = facts.tensordesc_meta or ()
    boxes = [(each["swizzle"], each["block_size"][-1] * each["elem_size"]) for each in described]
    return not facts.global_scratch_size and boxes == [(_SWIZZLE_128B, 128)] * count


def _assemble(compiled: Any, cubin: Path) -> None:
    """With many WGMMAs in a loop, ptxas 12.8 can read their descriptors before it sets them.

    Triton 3.6 uses it for Hopper, and also ships 12.9, which later versions use.
    """
    ptx, tools = compiled.asm["ptx"], knobs.nvidia
    if "wgmma" not in ptx or tools.ptxas.version != "12.8":
        cubin.write_bytes(compiled.asm["cubin"])
        return
    command = [tools.ptxas_blackwell.path, "--gpu-name=sm_90a", "--fmad=false", "-o", cubin, "-"]
    subprocess.run(command, input=ptx, text=True, check=True, capture_output=True)


def _machine_parameters(parameters: list[Any]) -> list[Any]:
    """Triton follows a descriptor with its shape and strides, and adds two scratch pointers."""
    expanded = []
    for parameter in parameters:
        expanded.append(parameter)
        if isinstance(parameter, TensorMap):
            expanded += [*reversed(parameter.shape), *reversed(parameter.strides)]
    return [*expanded, 0, 0]
