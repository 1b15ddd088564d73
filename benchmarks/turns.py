"""Runs jobs in several processes, and pauses all the others while one of them measures."""

import multiprocessing
import os
import signal
import traceback
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from multiprocessing.connection import wait
from typing import Any

import torch

Alone = Callable[[], AbstractContextManager[None]]
"""Inside its block, the job has the machine to itself."""


class Failure(str):
    """In place of a job's result."""


def _work(pipe: Any) -> None:
    @contextmanager
    def alone() -> Iterator[None]:
        pipe.send(())
        pipe.recv()
        try:
            yield
        finally:
            pipe.send(())

    os.setpgrp()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    while True:
        job = pipe.recv()
        try:
            pipe.send((job(alone),))
        except Exception:
            pipe.send((Failure("\n".join(["FAILED", *traceback.format_exc().splitlines()[-12:]])),))


def _signal(process: Any, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(process.pid, number)
        os.killpg(process.pid, number)  # Once it has a group, that has Inductor's workers too.


def in_turns[Result](
    jobs: Sequence[Callable[[Alone], Result]], at_once: int, jobs_each: int = 1
) -> Iterator[Result | Failure]:
    """The results in order. A process is replaced after `jobs_each` jobs, or a failure."""
    context, waiting = multiprocessing.get_context("forkserver"), deque(range(len(jobs)))
    context.set_forkserver_preload(["torch._dynamo", "mlc"])
    processes: dict[Any, Any] = {}
    given: dict[Any, list[int]] = {}
    results: dict[int, Result | Failure] = {}

    def assign(pipe: Any) -> None:
        given.setdefault(pipe, []).append(waiting.popleft())
        pipe.send(jobs[given[pipe][-1]])

    def start() -> None:
        pipe, theirs = context.Pipe()
        processes[pipe] = context.Process(target=_work, args=(theirs,))
        processes[pipe].start()
        theirs.close()
        assign(pipe)

    def listen(pipe: Any) -> None:
        try:
            if not (message := pipe.recv()):
                for other in processes.keys() - {pipe}:
                    _signal(processes[other], signal.SIGSTOP)
                pipe.send(())
                pipe.recv()
                return
        except (EOFError, OSError):
            message = (Failure("FAILED: the process died"),)
        finally:
            for process in processes.values():
                _signal(process, signal.SIGCONT)
        results[given[pipe][-1]] = result = message[0]
        if waiting and len(given[pipe]) < jobs_each and not isinstance(result, Failure):
            return assign(pipe)
        _signal(process := processes.pop(pipe), signal.SIGKILL)
        process.join()

    try:
        for number in range(len(jobs)):
            while number not in results:
                while waiting and len(processes) < at_once:
                    start()
                listen(wait(list(processes))[0])
            yield results.pop(number)
    finally:
        for process in processes.values():
            _signal(process, signal.SIGKILL)
