"""Checks and times `mlc.export` on a GPU.

    python -m benchmarks.export                      # every part
    python -m benchmarks.export siglip compile aoti  # SigLIP from C, beside its two peers
    python -m benchmarks.export --tiny               # small models in check mode, with no GPU

Each job builds in its own process, all at once, and the others pause while one is timed.
"""

import argparse
import copy
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import mlc
from benchmarks import accuracy
from benchmarks.run import GROUPS
from benchmarks.turns import Alone, in_turns
from benchmarks.workloads import WORKLOADS, VitBlock, Workload
from mlc.runtime.tensors import flat
from mlc.runtime.timing import default_device, device_name, milliseconds
from mlc.weight_files import write_weights

PARTS = ("siglip", "compile", "aoti", "workloads", "swap")


def c_program(folder: Path, *flags: str) -> Callable[..., str]:
    """Builds export.c against the library in `folder`."""
    source, program = Path(__file__).with_suffix(".c"), folder / "program"
    library = [f"-I{folder}", f"-L{folder}", "-lmodel", f"-Wl,-rpath,{folder}", "-pthread"]
    subprocess.run(["cc", "-O1", *flags, source, *library, "-o", program], check=True)
    return lambda *words: subprocess.check_output([program, *map(str, words)], text=True)


def write_bytes(tensor: Tensor, path: Path) -> Path:
    path.write_bytes(flat(tensor).cpu().view(torch.uint8).numpy().tobytes())
    return path


def read_bytes(path: Path, like: Tensor) -> Tensor:
    values = torch.frombuffer(bytearray(path.read_bytes()), dtype=like.dtype)
    return values.to(like.device).view(-1, *like.shape[1:])


def _small(seed: int, device: torch.device) -> Workload:
    torch.manual_seed(seed)
    with device:
        model = nn.Sequential(nn.Embedding(99, 64), VitBlock(64, 2, 128), VitBlock(64, 2, 128))
        return Workload(model.half().eval(), (torch.randint(99, (3, 16)),))


def _workload(name: str, flags: argparse.Namespace) -> Workload:
    if flags.tiny:
        return _small(0, default_device())
    torch.manual_seed(0)
    return WORKLOADS[name]("cuda", None)


def _export(work: Workload, folder: Path, flags: argparse.Namespace, **more: Any) -> str:
    start = time.perf_counter()
    mlc.export(work.model, work.args, folder, check_mode=flags.tiny, freeze=flags.freeze, **more)
    seconds = time.perf_counter() - start
    workspace = json.loads((folder / "manifest.json").read_text())["workspace_bytes"]
    return f"exported in {seconds:.1f} s, workspace {workspace / 1e6:.1f} MB"


def _batches(work: Workload) -> Any:
    return ({0: torch.export.Dim("batch", min=1, max=len(work.args[0]))},)


@torch.no_grad()
def siglip(folder: Path, flags: argparse.Namespace, alone: Alone) -> str:
    work = _workload("siglip-fp16-b64", flags)
    note = _export(work, folder, flags, dynamic_shapes=_batches(work))
    run, (pixels,) = c_program(folder), work.args
    files = folder / "weights.safetensors", write_bytes(pixels, folder / "input")
    lines = {path.name: len(path.read_text().splitlines()) for path in folder.glob("host/*")}
    header, generated = len((folder / "model.h").read_text().splitlines()), lines.pop("model.cpp")
    linked = subprocess.check_output(["ldd", folder / "program"], text=True).splitlines()
    run("batches", *files, folder / "output")
    eager = work.model(pixels)
    exact = torch.cat([accuracy.in_float64(work.model, [part]) for part in pixels.split(16)])
    results = read_bytes(folder / "output", eager).split(list(range(1, len(pixels) + 1)))
    found = [accuracy.errors(x, eager[: len(x)], exact[: len(x)])[0] for x in results]
    with alone():
        ms = float(run("time", *files))
    return (
        f"{ms:.3f} ms; {note}\n  from C, batches 1 to {len(results)}: {accuracy.verdict(found)}\n"
        f"  host C++: {generated} lines generated, {sum(lines.values())} fixed; model.h {header}\n"
        f"  ldd: {' '.join(line.split()[0] for line in linked)}"
    )


@torch.no_grad()
def peer(kind: str, folder: Path, flags: argparse.Namespace, alone: Alone) -> str:
    work, start = _workload("siglip-fp16-b64", flags), time.perf_counter()
    if kind == "compile":
        model = mlc.compile(work.model, strict=True, freeze=flags.freeze)
    else:
        program = torch.export.export(work.model, work.args, dynamic_shapes=_batches(work))
        path = torch._inductor.aoti_compile_and_package(program, package_path=f"{folder}.pt2")
        model = torch._inductor.aoti_load_package(path)
    result, seconds = model(*work.args), time.perf_counter() - start
    difference = accuracy.relative_error(result, work.model(*work.args))
    with alone():
        ms = milliseconds(partial(model, *work.args), default_device())
    return f"{ms:.3f} ms; built in {seconds:.1f} s, differs from eager by {difference:.2e}"


@torch.no_grad()
def workload(name: str, folder: Path, flags: argparse.Namespace, alone: Alone) -> str:
    work = _workload(name, flags)
    note = _export(work, folder, flags)
    model = mlc.load(folder)
    results = [model(*work.args) for _ in range(3)]  # The last is a graph with a new output.
    exact = accuracy.in_float64(work.model, work.args)
    found = accuracy.errors(results[-1], work.model(*work.args), exact)
    with alone():
        ms = milliseconds(partial(model, *work.args), default_device(), 0.03)
    return f"{note}; {accuracy.verdict(found)}; {ms:.3f} ms through mlc.load"


def swap_report(work: Workload, other: nn.Module, folder: Path, run: Any, calls: int) -> Any:
    """What export.c counts while it swaps two models' weights, and the errors of its results."""
    write_weights(folder / "other", other.state_dict())
    files = folder / "weights.safetensors", write_bytes(work.args[0], folder / "input")
    counts = json.loads(run("swap", *files, folder / "output", folder / "other", calls))
    eager = [model(*work.args) for model in (work.model, other)]
    exact = [accuracy.in_float64(model, work.args) for model in (work.model, other)]
    return counts, accuracy.errors(read_bytes(folder / "output", eager[0]).chunk(2), eager, exact)


@torch.no_grad()
def swap(folder: Path, flags: argparse.Namespace, alone: Alone) -> str:
    work, other, flags = _small(0, default_device()), _small(1, default_device()), copy.copy(flags)
    flags.freeze = True
    _export(work, folder, flags)
    run = c_program(folder)
    with alone():
        counts, found = swap_report(work, other.model, folder, run, 40 if flags.tiny else 10_000)
    is_bad = counts["wrong"] or counts["more_allocations"] or not counts["first"] * counts["second"]
    return f"{counts}; {accuracy.verdict(found)}{'; FAILED' * bool(is_bad)}"


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("parts", nargs="*", help=f"{', '.join(PARTS)}, or a workload's name")
    parser.add_argument("--freeze", action="store_true", help="for mlc's exports and compile")
    parser.add_argument("--tiny", action="store_true", help="small models, in check mode")
    flags = parser.parse_args()
    if flags.tiny == torch.cuda.is_available():
        parser.error("pass --tiny if there is no GPU, and only then")
    known = {"siglip": siglip, "swap": swap} | {kind: partial(peer, kind) for kind in PARTS[1:3]}
    known |= {name: partial(workload, name) for name in GROUPS["inference"]}
    groups = {"workloads": GROUPS["inference"][: 1 if flags.tiny else None]}
    names = [name for part in flags.parts or PARTS for name in groups.get(part, [part])]
    if unknown := set(names) - set(known):
        parser.error(f"unknown part {unknown.pop()}")

    print(f"{device_name(default_device())}, torch {torch.__version__}, {len(names)} at once")
    has_failed = False
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["MLC_CACHE_DIR"] = f"{scratch}/cache"
        jobs = [partial(known[name], Path(scratch, name), flags) for name in names]
        for name, report in zip(names, in_turns(jobs, len(jobs))):
            print(f"{name}: {report}", flush=True)
            has_failed |= "FAILED" in report or "OVER" in report
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
