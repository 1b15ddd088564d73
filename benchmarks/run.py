"""Times the workloads on a GPU, and checks each inference result against the accuracy contract.

    python -m benchmarks.run bert-fp16-b2 siglip-fp16-b64 --with cuda triton inductor
    python -m benchmarks.run wide --with cuda inductor    # the twelve models of models.py

Every variant runs in its own process. Several compile at once, and pause while one is timed.
"""

import argparse
import math
import statistics
import sys
import time
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Any

import torch

import mlc
from benchmarks import accuracy, models, workloads
from benchmarks.turns import Alone, Failure, in_turns
from benchmarks.workloads import Workload
from mlc.runtime.timing import milliseconds

BEST_PEER_MS = {
    "bert-fp16-b2": 0.542,
    "bert-fp16-b64": 4.55,
    "bert-fp32-b2": 1.87,
    "bert-train-fp32-b2": 6.34,
    "bert-train-fp32-b32": 53.5,
    "residual-chain": 0.344,
    "blenderbot-train-amp": 11.56,
    "siglip-fp16-b1": 2.76,
    "siglip-fp16-b64": 101.7,
    "llama-1b-decode": 1.461,
    "hf-bert-fp16-b8": 0.719,
    "resnet50-fp16-b32": 1.449,
    "gpt2-train-amp": 11.33,
}
"""The fastest of eager and Inductor's modes on an H100 80GB HBM3, with torch 2.11."""

WORKLOADS = workloads.WORKLOADS | models.WORKLOADS
GROUPS = {
    "inference": [name for name in workloads.WORKLOADS if "train" not in name],
    "training": [name for name in workloads.WORKLOADS if "train" in name],
    "wide": list(models.WORKLOADS),
}
VARIANTS: dict[str, dict[str, Any]] = {
    "cuda": {"target": "cuda"},
    "triton": {"target": "triton"},
    "cuda-dynamic": {"target": "cuda", "dynamic": True},
    "cuda-tuned": {"target": "cuda", "autotune": True, "freeze": True},
    "triton-tuned": {"target": "triton", "autotune": True, "freeze": True},
    "cuda-frozen": {"target": "cuda", "freeze": True},
    "triton-frozen": {"target": "triton", "freeze": True},
    "cuda-fp8": {"target": "cuda", "precision": "fp8", "freeze": True},
    "inductor": {},
}


def compiled(workload: Workload, variant: str) -> Callable[..., Any]:
    if variant == "inductor":
        return torch.compile(workload.model, mode="reduce-overhead")
    return mlc.compile(workload.model, strict=True, **VARIANTS[variant])


def accuracy_text(workload: Workload, model: Callable[..., Any], is_bound: bool) -> str:
    ours, eager = workload.step(model), workload.step(workload.model)
    for module in workload.model.modules():  # The grouped matmul has no float64.
        if hasattr(getattr(module, "config", None), "num_local_experts"):
            module.config._experts_implementation = "eager"  # pyright: ignore
    found = accuracy.errors(ours, eager, accuracy.in_float64(workload.model, workload.args))
    return accuracy.verdict(found, is_bound)


def kernel_times(step: Callable[[], object], alone: Alone) -> list[str]:
    """From one kernel's end to the next one's, because a kernel may start early and wait."""
    activities = [torch.profiler.ProfilerActivity.CUDA]
    with torch.profiler.profile(activities=activities) as profile, alone():
        for _ in range(4):
            step()
        torch.cuda.synchronize()
    events = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    events.sort(key=lambda event: event.time_range.end)
    totals, counts = Counter[str](), Counter[str]()
    for before, event in zip(events[-len(events) // 2 - 1 :], events[-len(events) // 2 :]):
        totals[event.name] += event.time_range.end - max(
            before.time_range.end, event.time_range.start
        )
        counts[event.name] += 1
    return [f"{totals.total() / 2:13.1f} us in {counts.total() / 2:g} kernels"] + [
        f"{total / 2:13.1f} us = {counts[name] / 2:3g} x {total / counts[name]:7.2f}  {name[:80]}"
        for name, total in totals.most_common(40)
    ]


def measure(
    name: str, variant: str, args: argparse.Namespace, alone: Alone
) -> tuple[float, str, list[str]]:
    """The time, a note and the profile."""
    torch.manual_seed(0)
    workload = WORKLOADS[name]("cuda", args.layers)
    torch.cuda.empty_cache()
    model = compiled(workload, variant)
    step = partial(workload.step, model)
    with alone() if "tuned" in variant else nullcontext():
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        note = f"first call {time.perf_counter() - start:.1f} s"
    for _ in range(3):
        step()
    with alone():
        ms = milliseconds(step, torch.device("cuda"))
    note += f"; peak {torch.cuda.max_memory_reserved() >> 20} MB" * workload.train
    lines = kernel_times(step, alone) if args.profile else []
    if not workload.train and variant != "inductor" and name not in models.TOO_LARGE_TO_CHECK:
        with alone():  # Its long float64 kernels would run on while the process is paused.
            note += "; " + accuracy_text(workload, model, is_bound="fp8" not in variant)
    return ms, note, lines


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=f"or {', '.join(GROUPS)}")
    parser.add_argument("--with", dest="variants", nargs="+", default=["cuda"], choices=VARIANTS)
    parser.add_argument("--profile", action="store_true", help="list the time of each kernel")
    parser.add_argument("--layers", type=int, help="in place of a workload's own depth")
    parser.add_argument("--at-once", type=int, default=12, help="processes at a time")
    args = parser.parse_args()
    names = [name for word in args.workloads or ["inference"] for name in GROUPS.get(word, [word])]
    if unknown := set(names) - set(WORKLOADS):
        parser.error(f"unknown workload {unknown.pop()}; choose from {', '.join(WORKLOADS)}")
    if not torch.cuda.is_available():
        parser.error("this needs a GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    ratios, has_failed = {variant: list[float]() for variant in args.variants}, False
    jobs = [partial(measure, *job, args) for job in product(names, args.variants)]
    results = in_turns(jobs, args.at_once)
    for name in names:
        found = {variant: next(results) for variant in args.variants}
        rows = {key: row for key, row in found.items() if not isinstance(row, Failure)}
        recorded = math.inf if args.layers else BEST_PEER_MS.get(name, math.inf)
        peer = min(recorded, rows.get("inductor", [math.inf])[0])
        for variant, row in found.items():
            if isinstance(row, Failure):
                print(f"{name:26} {variant:12} {row}", flush=True)
                has_failed = True
                continue
            ms, note, lines = row
            figures = f"{ms:8.3f} ms"
            if peer < math.inf:
                ratios[variant].append(peer / ms)
                figures += f" {peer / ms:5.2f}x"
            print(f"{name:26} {variant:12} {figures}  {note}", *lines, sep="\n", flush=True)
            has_failed |= "OVER" in note
    for variant, found in ratios.items():
        if len(found) > 1:
            mean = statistics.geometric_mean(found)
            print(f"{variant}: geometric mean of {len(found)}, {mean:.2f}x")
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
