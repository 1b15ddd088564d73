"""Ways to run a case through mlc, each compared with eager."""

import random
import re
import time
import traceback
from collections import Counter
from functools import cache
from itertools import product

import torch
from torch._subclasses import FakeTensorMode
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import mlc
from benchmarks import accuracy
from mlc import pipeline
from mlc.dialects.core import config_of
from mlc.dialects.functions import entry_function
from mlc.dialects.kernel import kernels_of
from mlc.dialects.verifier import verify
from mlc.errors import ArgumentError, UnsupportedError
from mlc.targets import target_of
from tests.fuzz.cases import Case, Input
from tests.support import assert_accurate, assert_same_but_for_rounding, at_any_size, shares_storage

__all__ = ["Case", "Input", "Trial"]

CHECKS = ("passes", "cuda", "triton", "compile-cuda", "compile-triton")
DRAWS = (1, 8, 48)
"""Eager's error on a few elements can be small by luck. So a miss is judged on more data, which
includes the data that missed."""


class Untestable(Exception):
    """PyTorch itself cannot run or trace the case."""


class Inaccurate(AssertionError):
    """Outside the contract, but by so little that rounding is the likely cause."""


class Trial:
    def __init__(self, case, device="cpu"):
        self.case, self.device, self.counts = case, device, Counter()
        self.references, self.traced = cache(self._references), cache(self._traced)

    def check(self, name):
        torch.backends.cudnn.allow_tf32 = False
        self.references(0, False)
        if name == "passes":
            self.each_pass()
        elif name.startswith("compile-"):
            self.compiled(backend="mlc", options={"target": name.removeprefix("compile-")})
        else:
            program = self.for_target(name).lower("fused")
            self.draw_schedules(program)
            self.compare(weighted(program, program.build()), 1 if self.device == "cpu" else 3)

    def each_pass(self):
        program = self.for_target(("cuda", "triton")[self.case.seed % 2])
        evaluate = weighted(program, program.evaluate)
        self.compare(evaluate)
        for step in pipeline.steps(program.module):
            before = program.module.clone()
            try:
                pipeline.run_passes(program.module, [step.transform])
                if not before.is_structurally_equivalent(program.module):
                    verify(program.module)
                    self.compare(evaluate)
                if step.transform.name == pipeline.PIPELINE["fused"][-1].name:
                    self.draw_schedules(program)
            except Exception as error:
                error.add_note(f"after {step.transform.name}")
                raise
        assert mlc.Program.parse(str(program)).emit() == program.emit()

    def for_target(self, target):
        program = self.traced().lower("graph")
        pipeline.configure(program.module, target=target)
        if self.case.seed % 3 == 0:  # Then each persistent block takes several tiles.
            pipeline.configure(program.module, multiprocessors=2)
        if self.case.seed % 4 < 2:
            edits = at_any_size(
                "split-domains", "share-windows", "prepare-masks", "stage-arguments"
            )
            pipeline.configure(program.module, pipeline=edits)
        if self.case.seed % 5 == 0 and not (
            self.case.gradients or self.case.resized or program.weights
        ):
            pipeline.configure(program.module, freeze=True)
            entry_function(program.module).weights = (None, *[*self.case.inputs][1:])
            return mlc.Program(program.module, dict.fromkeys([*self.case.inputs][1:]))
        return program

    def draw_schedules(self, program):
        choices, target = random.Random(self.case.seed), target_of(program.module)
        for kernel in kernels_of(program.module).values():
            if choices.random() < 0.75:
                kernel.schedule = choices.choice(target.schedules(kernel))

    def _traced(self):
        case, arguments = self.case, self.case.arguments(self.device)
        shapes = [
            {d: Dim.AUTO for d, n in enumerate(x.shape) if n in case.resized} for x in arguments
        ]
        options = {"dynamic_shapes": tuple(shapes) if case.resized else None}
        return mlc.lower(case.model(), arguments, backward=case.gradients, **options)

    def compiled(self, **backend):
        torch.compiler.reset()
        dynamic = bool(self.case.resized)
        with torch._dynamo.config.patch(recompile_limit=64):
            self.compare(torch.compile(self.case.model(), dynamic=dynamic, **backend))

    def compare(self, run, calls=1):
        """On a GPU, later `calls` replay a CUDA graph."""
        self.judge(run, False, calls)
        if self.case.resized:
            try:
                self.references(0, True)
                self.judge(run, True, calls)
                self.counts["at other sizes"] = 1
            except (Untestable, ArgumentError):  # Tracing may have fixed a size.
                pass
            except RuntimeError as error:
                if "the program was traced for" not in str(error):
                    raise

    def judge(self, run, resized, calls):
        rounds = []
        for draws in DRAWS:
            for draw in range(len(rounds), max(draws, calls)):
                eager, exact = self.references(draw, resized)
                ours = self.observe(run, draw, resized)
                if strides(ours[0]) != strides(eager[0]) and self.is_traced_wrongly(resized):
                    self.counts["with strides that PyTorch's tracing gets wrong"] = 1
                    ours, eager = (([x.contiguous() for x in y[0]], []) for y in (ours, eager))
                eager = [*map(without_overflow, ours[0], eager[0], exact[0])], eager[1]
                assert_same_but_for_rounding(ours[0], eager[0])
                assert ours[1] == eager[1], f"shared memory: {ours[1]}, not {eager[1]}"
                rounds.append([ours[0], eager[0], exact[0]])
            pooled = [[torch.stack(same) for same in zip(*side)] for side in zip(*rounds)]
            for number, exact in enumerate(pooled[2]):
                if exact.is_floating_point() and not (exact.abs() > 1e-11).any():
                    # Zeros have no relative error, so they are judged beside as many ones.
                    for side in pooled:
                        side[number] = torch.cat([side[number], torch.ones_like(side[number])])
            try:
                return assert_accurate(*pooled)
            except AssertionError as error:
                excess = max(mine / allowed for mine, _, allowed in accuracy.errors(*pooled))
                if draws == DRAWS[-1]:
                    raise Inaccurate(error) if excess < 16 else error from None

    def is_traced_wrongly(self, resized):
        with FakeTensorMode() as mode, torch.no_grad():
            eager = self.references(0, resized)[0][0]
            traced = self.case.model()(*map(mode.from_tensor, eager[len(self.case.results) :]))
        return strides(traced) != strides(eager[: len(traced)])

    def _references(self, draw, resized):
        try:
            # oneDNN's GELU turns an infinity into a NaN, unlike PyTorch's own kernels.
            with torch.backends.mkldnn.flags("gelu" not in str(self.case), allow_tf32=None):
                eager = self.observe(self.case.model(), draw, resized)
            torch.set_default_dtype(torch.float64)
            return eager, self.observe(self.case.model(wide=True), draw, resized, wide=True)
        except Exception as error:
            raise Untestable(f"eager: {error}") from error
        finally:
            torch.set_default_dtype(torch.float32)

    def observe(self, run, draw, resized, wide=False):
        """The results, the arguments afterwards and the gradients; then which share memory."""
        arguments = self.case.arguments(self.device, draw, resized and self.case.resized, wide)
        results = list(run(*arguments))
        if not self.case.gradients:
            pairs = product(enumerate(results), enumerate(results + arguments))
            views = [(i, j) for (i, x), (j, y) in pairs if x.numel() and shares_storage(x, y)]
            return results + arguments, views
        roots, generator = [x for x in results if x.requires_grad], torch.Generator()
        seeds = [torch.randint(-8, 9, x.shape, generator=generator).to(x) / 4 for x in roots]
        leaves = [x for x in arguments if x.requires_grad]
        gradients = torch.autograd.grad(roots, leaves, seeds, materialize_grads=True)
        return [x.detach().contiguous() for x in (*results, *arguments, *gradients)], []


def weighted(program, run):
    """Passes the last arguments as the program's weights, if it freezes them."""

    def call(*arguments):
        count = len(arguments) - len(program.weights)
        program.weights.update(zip(program.weights, arguments[count:]))
        return tree_leaves(run(*arguments[:count]))

    return call if config_of(program.module).freeze else run


def without_overflow(ours, eager, exact):
    """Eager's fp16 sums can overflow on the way to a finite result, and mlc's need not."""
    if eager.dtype != torch.float16 or ours.shape != eager.shape:
        return eager
    overflowed = eager.isinf() & ours.isfinite() & exact.half().isfinite()
    return eager.clone().copy_(exact.where(overflowed, eager)) if overflowed.any() else eager


def strides(tensors):
    return [
        [step for size, step in zip(x.shape, x.stride()) if size > 1] for x in tensors if x.numel()
    ]


def attempt(trial, name):
    """The outcome, and a description if it is a failure."""
    try:
        trial.check(name)
        return "right", None
    except Untestable:
        return "untestable", None
    except UnsupportedError as error:
        return f"refused, as {str(error).splitlines()[0].rpartition(': ')[2]}", None
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        heading = f"{type(error).__name__} at {place.filename.rpartition('/')[2]}:{place.lineno}"
        fault = "\n".join([heading, str(error)[:500], *getattr(error, "__notes__", ())])
        if isinstance(error, Inaccurate):
            return "INACCURATE", fault
    try:  # What goes wrong without mlc too is PyTorch's fault.
        trial.compiled(backend="aot_eager")
    except Exception:
        return "wrong in aot_eager too", None
    return "FAILED", fault


def shrunk(case, name, device, fault, seconds):
    """A smaller case that fails at the same place, and its fault."""
    deadline = time.monotonic() + seconds
    for smaller in case.simpler():
        if len(str(smaller)) + smaller.gradients * 2 >= len(str(case)) + case.gradients * 2:
            continue
        if time.monotonic() > deadline:
            break
        _, other = attempt(Trial(smaller, device), name)
        if other and other.splitlines()[0] == fault.splitlines()[0]:
            return shrunk(smaller, name, device, other, deadline - time.monotonic())
    return case, fault


def reproducer(case, name, device, fault):
    comment = re.sub("(?m)^", "# ", re.sub(r"\n\s*\n", "\n", fault))
    imports = "from tests.fuzz.checks import Case, Input, Trial"
    return f"{comment}\n{imports}\ncase = {case}\nTrial(case, {device!r}).check({name!r})\n"
