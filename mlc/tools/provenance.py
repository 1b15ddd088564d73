"""Follows ops through the passes, to tell which of the first ones each later op stands for."""

import copy
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from xdsl.dialects.builtin import LocationAttr, ModuleOp
from xdsl.ir import Operation

from mlc.dialects.builder import users
from mlc.dialects.kernel import Invocation, Store, kernels_of
from mlc.transforms.fusion import Decision

Origins = set[int]
"""Numbers of ops in the module as given. Two things on the page are linked if they share one."""


class Provenance:
    """Each op gets a location object of its own, which passes hand on to what they make of it."""

    def __init__(self, module: ModuleOp) -> None:
        self._origins: dict[int, tuple[LocationAttr, Origins]] = {}
        for number, op in enumerate(module.walk()):
            self._set(op, {number})

    def _set(self, op: Operation, origins: Origins) -> None:
        op.location = copy.copy(op.location)
        self._origins[id(op.location)] = op.location, origins

    def of(self, ops: Iterable[Any]) -> Origins:
        return {n for op in ops for n in self._origins.get(id(op.location), (None, ()))[1]}

    def follow(self, module: ModuleOp, decisions: Sequence[Decision]) -> None:
        """A call stands for its whole body, and an op of a kernel for that op in every call."""
        kernels, merged = kernels_of(module), defaultdict[Operation, Origins](set)
        for call, body, _ in decisions:
            if isinstance(call, Invocation):
                for kept, own in zip(kernels[call.callee].walk(), body.walk()):
                    # A store may have the location of the later op that it lays the value out for.
                    origins = self.of([own.operands[1].owner if isinstance(own, Store) else own])
                    merged[kept] |= origins
                    merged[call] |= origins
        for op, origins in merged.items():
            self._set(op, origins)

    def absorb(self, given: ModuleOp, lowered: ModuleOp) -> None:
        """An op of which nothing is left, such as a view, has become a part of its users."""
        left = self.of(lowered.walk())
        for op in given.walk(reverse=True):
            if left.isdisjoint(self.of([op])):
                self._set(op, self.of([op, *(user for x in op.results for user in users(x))]))

    def kernels(self, module: ModuleOp) -> dict[str, Origins]:
        found = {name: self.of(kernel.walk()) for name, kernel in kernels_of(module).items()}
        for op in module.walk():
            if isinstance(op, Invocation):
                found[op.callee] |= self.of([op])
        return found
