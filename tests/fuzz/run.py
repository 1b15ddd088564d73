"""Long runs of the differential fuzzer. It prints each failure as a program, and goes on."""

import argparse
import faulthandler
import gc
import itertools
import logging
import multiprocessing
import os
import random
import sys
import tempfile
import time
import warnings
from collections import Counter
from contextlib import suppress
from multiprocessing.connection import wait

import torch

from tests.fuzz.checks import CHECKS, Trial, attempt, reproducer, shrunk
from tests.fuzz.generator import generate

SECONDS_FOR_A_CHECK = 300
ON_CPU = "passes cuda=0.05 triton=0.05 compile-cuda=0.05 compile-triton=0.02"
ON_GPU = "cuda=0.7 triton=0.25 compile-cuda=0.25 compile-triton=0.05"


def work(flags, seed, pipe):
    """Tells the parent what it starts, so that a crash or a hang has a reproducer too."""
    faulthandler.enable()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable()
    gc.freeze()
    choices = random.Random(seed)
    for case in generate(seed):
        names = [name for name, share in flags.checks if choices.random() < share]
        trial, counts = Trial(case, flags.device), Counter()
        for name in names:
            pipe.send(("start", reproducer(case, name, flags.device, "crashed or hung")))
            faulthandler.dump_traceback_later(SECONDS_FOR_A_CHECK, exit=True)
            outcome, fault = attempt(trial, name)
            counts[f"{name}: {outcome}"] += 1
            if fault:
                small, fault = shrunk(case, name, flags.device, fault, flags.shrink)
                pipe.send(("print", reproducer(small, name, flags.device, fault)))
                break
        if any(key.endswith(("right", "FAILED", "INACCURATE")) for key in counts):
            counts += Counter(programs=1, gradients=case.gradients) + trial.counts
        pipe.send(("count", counts))
        try:
            torch.zeros(1, device=flags.device).item()
        except RuntimeError:  # A fault on a GPU spoils the process, so another takes over.
            return


def share(text):
    name, _, part = text.partition("=")
    if name not in CHECKS:
        raise ValueError(name)
    return name, float(part or 1)


def main():
    parser = argparse.ArgumentParser("python -m tests.fuzz.run", description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="programs to check")
    parser.add_argument("--seconds", type=float, default=float("inf"), help="stop after this long")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--processes", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--shrink", type=float, default=10, help="seconds to shrink a failure")
    parser.add_argument(
        "--checks",
        nargs="+",
        type=share,
        help=f"NAME or NAME=SHARE of the programs, among {', '.join(CHECKS)}",
    )
    flags, context = parser.parse_args(), multiprocessing.get_context("spawn")
    flags.checks = flags.checks or [
        *map(share, (ON_CPU if flags.device == "cpu" else ON_GPU).split())
    ]
    if flags.device != "cpu" and "passes" in dict(flags.checks):
        parser.error("the evaluator, which checks the passes, runs on the CPU")
    seeds, start = itertools.count(1000 * flags.seed), time.monotonic()
    workers, running, counts = {}, {}, Counter()
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as cache:
        os.environ.update(MLC_CACHE_DIR=cache, TRITON_CACHE_DIR=f"{cache}/triton")
        with suppress(KeyboardInterrupt):
            while counts["programs"] < flags.count and time.monotonic() - start < flags.seconds:
                while len(workers) < flags.processes:
                    ours, theirs = context.Pipe(duplex=False)
                    workers[ours] = context.Process(
                        target=work, args=(flags, next(seeds), theirs), daemon=True
                    )
                    workers[ours].start()
                    theirs.close()
                for pipe in wait(workers, timeout=1):
                    try:
                        kind, content = pipe.recv()
                    except EOFError:
                        (worker := workers.pop(pipe)).join()
                        if worker.exitcode > 0 and pipe not in running:
                            sys.exit("a worker failed to start")
                        # Eager itself may crash on a line that the generator tries.
                        counts["workers lost between checks"] += not running.get(pipe)
                        kind, content = "print", running.get(pipe)
                    running[pipe] = content if kind == "start" else None
                    if kind == "count":
                        counts += content
                    elif kind == "print" and content:
                        counts["printed"] += 1
                        print(f"# After {counts['programs']} programs\n{content}", flush=True)
        for worker in workers.values():
            worker.kill()
    for name, count in sorted(counts.items()):
        print(f"# {count:6} {name}")
    print(f"# {time.monotonic() - start:6.0f} seconds")
    return 1 if counts["printed"] else 0


if __name__ == "__main__":
    sys.exit(main())
