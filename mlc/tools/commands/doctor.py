"""`mlc doctor`: what is installed, and whether a small kernel builds and runs with it."""

import platform
from argparse import Namespace
from functools import partial
from importlib import metadata

import torch

from mlc.errors import KernelError, MlcError
from mlc.program import BuiltProgram, Program
from mlc.runtime import caching, timing
from mlc.targets import target_names
from mlc.tools import progress

_PACKAGES = ("mlc", "torch", "xdsl", "cuda-bindings", "nvidia-cuda-nvrtc", "triton", "transformers")
_DOUBLING = """mlc.config target "{}"
mlc.func @main(%x: f32[8]) {{
  %y = mlc.map add(%x, %x) : f32[8]
  mlc.return %y
}}"""


def main(flags: Namespace) -> None:
    device, works = timing.default_device(), set[str]()
    _say("Python", platform.python_version())
    for package in _PACKAGES:
        versions = (found.version for found in metadata.distributions(name=package))
        _say(package, next(versions, "not installed"))
    absence = "PyTorch sees none" if torch.version.cuda else "this PyTorch is built without CUDA"
    _say("GPU", timing.device_name(device) if device.type == "cuda" else f"missing: {absence}")
    is_kept = caching.root() in caching.directory_of({"doctor": ""}).parents
    _say("cache", f"{caching.root()}{'' if is_kept else ' cannot be written; set MLC_CACHE_DIR'}")
    for target in target_names():
        trials = {f"{target}: compile for sm_90a": lambda built: built.cubins()}
        trials |= {f"{target}: run on {d}": partial(_run, d) for d in ("cpu", device.type)}
        for name, trial in trials.items():
            progress.doing(name)
            try:
                trial(Program.parse(_DOUBLING.format(target)).build())
                works.add(name)
                _say(name, "works")
            except Exception as error:
                _say(name, f"fails: {error}")
    if f"cuda: run on {device.type}" not in works:
        raise MlcError(f"the default target cannot run on {timing.device_name(device)}")


def _run(device: str, built: BuiltProgram) -> None:
    x = torch.arange(8.0, device=device)
    if not built(x).equal(2 * x):
        raise KernelError("the result is wrong")


def _say(subject: str, finding: str) -> None:
    print(f"{subject:<28} {finding}", flush=True)
