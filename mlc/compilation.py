"""The steps from an imported graph to a loaded program, shared by every way to use mlc."""

import hashlib
import os
import tempfile
from dataclasses import asdict, dataclass
from functools import cache
from importlib.metadata import distributions
from pathlib import Path

import torch
from xdsl.dialects.builtin import ModuleOp

from mlc import autotuner, debug, pipeline
from mlc.collector import collector_paused
from mlc.dialects import core, kernel
from mlc.dialects.functions import repeated_ops
from mlc.dialects.levels import LEVELS, level_of
from mlc.dialects.text import print_module
from mlc.options import Options
from mlc.runtime import caching, timing
from mlc.runtime.executable import Executable
from mlc.runtime.kernels import arch_of
from mlc.targets.emission import emit_files

_TOOLS = ("xdsl", "triton", "nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12")


@dataclass(frozen=True)
class Report:
    """What a lowered program runs."""

    kernels: int
    """Distinct kernels, each compiled once."""
    launches: int
    vendor_calls: tuple[str, ...]
    fallbacks: tuple[str, ...]
    """The operators that PyTorch runs because mlc lacks them."""

    @classmethod
    def of(cls, module: ModuleOp) -> "Report":
        ops = repeated_ops(module)
        externs = [op for op in ops if isinstance(op, core.ExternOp)]
        return cls(
            len(kernel.kernels_of(module)),
            sum(isinstance(op, kernel.Invocation) for op in ops),
            tuple(op.operator for op in externs if op.vendor),
            tuple(op.operator for op in externs if not op.vendor),
        )

    def __str__(self) -> str:
        names = f" ({', '.join(dict.fromkeys(self.fallbacks))})" if self.fallbacks else ""
        return (
            f"{self.kernels} kernels in {self.launches} launches, "
            f"{len(self.vendor_calls)} vendor calls, {len(self.fallbacks)} fallbacks{names}"
        )


def configure(module: ModuleOp, options: Options, device: torch.device) -> None:
    """Records in the module all that passes may depend on. For the CPU, it describes an H100.

    The switches that this reads are also listed in `trace_cache`, for the key of a warm start.
    """
    settings = asdict(options)
    del settings["strict"]  # Only the importer needs it.
    # A module from a file may already ask for this.
    deterministic = core.config_of(module).deterministic
    deterministic |= torch.are_deterministic_algorithms_enabled()
    pipeline.configure(module, **settings, deterministic=deterministic)
    if device.type == "cuda":
        pipeline.configure(
            module,
            arch=arch_of(device),
            multiprocessors=torch.cuda.get_device_properties(device).multi_processor_count,
            allow_tf32=torch.backends.cuda.matmul.fp32_precision == "tf32",
            allow_tf32_convolutions=torch.backends.cudnn.conv.fp32_precision == "tf32",  # pyright: ignore
        )


def lower_to(module: ModuleOp, until: str) -> None:
    """Runs the pipeline, with the autotuner in place of the cost model if the module asks."""
    pipeline.check_level(until)
    if level_of(module) in ("graph", "fused") and until in ("tiled", "host"):
        fuse_and_tune(module)
    pipeline.lower_to(module, until)


def fuse_and_tune(module: ModuleOp) -> None:
    pipeline.lower_to(module, "fused")
    if core.config_of(module).autotune and torch.cuda.is_available():
        autotuner.tune(module, timing.default_device())


def lower_and_emit(module: ModuleOp, dump: Path | None = None) -> dict[str, str]:
    """Lowers `module` in place. `dump` gets the text of each level on the way, and the sources."""
    with collector_paused():
        for level in LEVELS[LEVELS.index(level_of(module)) :]:
            lower_to(module, level)
            if dump:
                caching.write_files(dump, {f"{level}.mlir": print_module(module, locations=True)})
        files = emit_files(module)
    if dump:
        caching.write_files(dump, files)
    return files


def build(module: ModuleOp) -> Executable:
    """Lowers `module` in place and loads it. Kernels compile when their device is known."""
    dump = None
    if folder := os.environ.get("MLC_DUMP_DIR"):
        Path(folder).mkdir(parents=True, exist_ok=True)
        dump = Path(tempfile.mkdtemp(prefix=f"graph{len(os.listdir(folder))}-", dir=folder))
    files = lower_and_emit(module, dump)
    executable = Executable(files, str(Report.of(module)))
    debug.log(debug.SUMMARY, f"{executable.summary}; sources in {dump or executable.directory}")
    for name in (*(source.name for source in executable.kernels.sources), "main.py"):
        debug.log(debug.SOURCES, f"{name}:\n{files[name]}")
    return executable


def is_watched() -> bool:
    """Whether the user has asked to see the passes at work, so that they may not be skipped."""
    return bool(os.environ.get("MLC_DUMP_DIR")) or debug.level() >= debug.TIMES


@cache
def fingerprint() -> str:
    """Changes with mlc's own files, and with the versions of the tools that it uses."""
    files = sorted(p for p in Path(__file__).parent.rglob("*.*") if p.suffix != ".pyc")
    tools = (found for name in _TOOLS for found in distributions(name=name))
    hashes = (hashlib.sha256(file.read_bytes()).hexdigest() for file in files if file.is_file())
    return caching.digest(*hashes, *(tool.version for tool in tools))
