"""Copies the small arguments that many kernels read, such as a mask, into the program's memory."""

from dataclasses import dataclass
from functools import partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, fused
from mlc.dialects.builder import Builder, users
from mlc.dialects.functions import own_arguments, repeated_functions
from mlc.dialects.kernel import domain_of
from mlc.dialects.types import TensorType, tensor, type_of
from mlc.transforms.definitions import Definitions

_MOST_BYTES = 64 << 10


@dataclass(frozen=True)
class StageArguments(ModulePass):
    """Gives a copy to the readers of an argument that is no weight, if it has `fewest` or more.

    Such an argument tends to be at a new address in each call. The host then patches one launch
    of the CUDA graph, and not one in every layer.
    """

    name = "stage-arguments"
    fewest: int = 8

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        definitions, sizes = Definitions(op), core.Sizes(op)
        for function in repeated_functions(op):
            for argument, weight in zip(own_arguments(function), function.weights):
                kind = argument.type
                is_shared = len(list(argument.uses)) >= max(self.fewest, 1)
                if weight or not (is_shared and isinstance(kind, TensorType)):
                    continue
                if sizes.hint(kind.span) * kind.dtype.size <= _MOST_BYTES:
                    _stage(argument, Builder(function.body.first_op or function.body), definitions)


def _stage(argument: SSAValue, build: Builder, definitions: Definitions) -> None:
    """Unless anything but a kernel's input uses it."""
    uses: list[Any] = list(argument.uses)
    for op in users(argument):
        if not isinstance(op, fused.CallOp) or argument in definitions.updated_by(op):
            return
    kind = type_of(argument)
    flat = tensor(kind.dtype, (expr.plain(kind.span),))
    callee = definitions.define(flat, partial(_copy, flat), uses[0].operation.callee)
    copy = build.add(fused.CallOp([argument], kind, callee=callee))
    for use in uses:
        use.operation.operands[use.index] = copy.result


def _copy(flat: TensorType) -> fused.KernelOp:
    body = Block(arg_types=[flat, flat])
    build, n = Builder(body), expr.symbol("n")
    value = build.add(fused.LoadOp([body.args[0]], tensor(flat.dtype), address=(n,))).result
    build.add(fused.StoreOp([body.args[1], value], address=(n,)))
    return fused.KernelOp(body=body, symbol="stage", inputs=1, domain=domain_of(1, flat.shape[0]))
