"""What the `fused` and `tiled` dialects have in common: kernels and their accesses to memory.

A kernel's arguments are flat buffers. Its indices are `m` (rows), `n` (columns), `b0, b1, ...`
(the batch of a matmul or an attention) and, in an attention's region, `k` (keys).
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from typing import Self

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, SSAValue
from xdsl.irdl import traits_def
from xdsl.parser import Parser
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, NoTerminator

from mlc.dialects import expr, graph
from mlc.dialects.core import StridedOp, ops_of
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.literals import Record, format_literal, parse_literal, symbols_in
from mlc.dialects.op import Op, Property, parse_arguments, print_arguments, print_body, require
from mlc.dialects.types import DType, tensor, type_of

RUN = 32
"""How many neighbouring columns a matmul's epilogue can reduce."""
MOST_BUFFERS = 400
"""Keeps a kernel's parameters under 4 KB."""


class Kernel(Op):
    """`@name(inputs) -> (outputs) over [m < 256, n < 768]`, with one body for every point."""

    syntax = "@symbol $inputs $domain"
    result_count = 0
    region_count = 1
    traits = traits_def(IsolatedFromAbove(), NoTerminator())
    symbol = Property[str]()
    inputs = Property[int]()
    """How many of the arguments are read. The rest are written."""
    domain = Property[tuple[Bound, ...]]()
    schedule = Property[Record | None](None)

    @property
    def outputs(self) -> Sequence[BlockArgument]:
        return self.body.args[self.inputs :]

    @property
    def extents(self) -> dict[str, Size]:
        return {str(name): extent for name, extent in self.domain}

    @property
    def anchor(self) -> Matmul | graph.KeyLoop | graph.Reduction | None:
        """The op that decides what kind of kernel this is."""
        kinds = (Matmul, graph.KeyLoop, graph.Reduction)
        return next((op for op in self.body.walk() if isinstance(op, kinds)), None)

    @property
    def reduces_runs(self) -> bool:
        return any(isinstance(op, RunReduce) for op in self.body.ops)

    def size_symbols(self) -> list[str]:
        """The symbolic sizes that the kernel takes after its buffers."""
        names: set[str] = set()
        for op in self.walk():
            assert isinstance(op, Op)
            names |= op.symbols_used
            for kind in map(type_of, op.results):
                names |= symbols_in(kind.shape + kind.strides)
        return sorted(name for name in names if name.startswith("s"))

    def check(self) -> None:
        require(self.symbol.isidentifier() and self.symbol.isascii(), "needs an ASCII identifier")
        require(0 <= self.inputs < len(self.body.args), "needs at least one output")
        require(all(len(type_of(arg).shape) == 1 for arg in self.body.args), "buffers are flat")
        tiled = [op for op in self.body.walk() if isinstance(op, Matmul | graph.KeyLoop)]
        reductions = any(isinstance(op, graph.Reduction) for op in self.body.walk())
        require(len(tiled) + reductions <= 1, "has more than one anchor")
        require(tiled or len(self.domain) == 2, "only a matmul or an attention has a batch")

    def check_domain(self) -> None:
        names = [str(name) for name, _ in self.domain]
        require(names == index_names(len(names)), "the domain must be [b0 < ..., m < ..., n < ...]")
        used = symbols_in(tuple(self.extents.values()))
        require(used.isdisjoint(names), "an extent cannot depend on an index")

    def print(self, printer: Printer) -> None:
        printer.print_string(f" @{self.symbol}")
        print_arguments(printer, self.body.args[: self.inputs])
        printer.print_string(" -> ")
        print_arguments(printer, self.outputs)
        with printer.indented(2):
            printer.print_string(f"\nover {format_literal(self.domain)}")
        self.print_trailing(printer)
        print_body(printer, self.regions[0])

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = parser.parse_symbol_name().data
        inputs = parse_arguments(parser)
        parser.parse_punctuation("->")
        outputs = parse_arguments(parser)
        parser.parse_keyword("over")
        domain = parse_literal(parser)
        op = cls(symbol=symbol, inputs=len(inputs), domain=domain, **cls.parse_trailing(parser))
        op.add_region(parser.parse_region(inputs + outputs))
        return op


class Access(Op):
    """A load or a store of the element `address` of a buffer, where all `guards` hold.

    The last operands, one for each entry of `checks`, are `i0, i1, ...` in the address. It is an
    error for one to be negative, or not below its entry.
    """

    address = Property[tuple[Size, ...]]()
    guards = Property[tuple[Bound, ...]](())
    checks = Property[tuple[Size, ...]](())

    @property
    def offset(self) -> Size:
        return self.address[0]

    @property
    def buffer(self) -> SSAValue:
        return self.operands[0]

    @property
    def lookups(self) -> Sequence[SSAValue]:
        return self.operands[len(self.operands) - len(self.checks) :]

    def check(self) -> None:
        kernel, is_store = kernel_of(self), not self.results
        require(len(self.address) == 1, "a buffer takes one index")
        allowed = kernel.outputs if is_store else kernel.body.args[: kernel.inputs]
        require(self.buffer in allowed, f"needs an {'output' if is_store else 'input'} buffer")
        require(len(self.operands) == 1 + is_store + len(self.checks), "needs a check per index")
        require(all(type_of(i).dtype is DType.i64 for i in self.lookups), "indices must be i64")
        value = type_of(self.operands[1] if is_store else self.result)
        require(value.dtype is type_of(self.buffer).dtype, "the dtype is not the buffer's")


class Load(Access):
    """Gives 0 where a guard fails."""

    syntax = "%$address%?"


class Store(Access):
    """With `combine`, each point of the domain reduces its value into the element, atomically."""

    syntax = "%$address = %%?"
    result_count = 0
    combine = Property[str | None](None)

    def check(self) -> None:
        super().check()
        graph.check_atomic(self.combine, type_of(self.buffer).dtype)
        require(not (self.combine and kernel_of(self).anchor), "can combine only without an anchor")


class RunReduce(Op):
    """In a matmul's epilogue: for each element, the reduction of its aligned run of 32 columns."""

    syntax = "#kind %"
    kind = Property[str]()

    def check(self) -> None:
        graph.check_reduction(self.kind, self)
        kernel = kernel_of(self)
        require(isinstance(kernel.anchor, Matmul), "must follow a matmul")
        require(kernel.extents["n"] % RUN == 0, f"needs a multiple of {RUN} columns")


class Matmul(graph.Product):
    """The main loop: one left operand times each right operand, as fp32 accumulators.

    Right operands in f32 are rounded to a left one's f16 or bf16. Then each may have a window of
    an output, after all of them, into which it is written as rounded.
    """

    syntax = "%, %*"
    result_count = None

    @property
    def rights(self) -> Sequence[SSAValue]:
        return self.operands[1 : 1 + len(self.results)]

    @property
    def copies(self) -> Sequence[SSAValue]:
        return self.operands[1 + len(self.results) :]

    @property
    def rounds(self) -> bool:
        left, right = (type_of(x).dtype for x in self.operands[:2])
        return left.is_half and right is DType.f32

    def check(self) -> None:
        kernel, a = kernel_of(self), type_of(windows(self.operands)[0])
        is_complete = 0 < len(self.rights) == len(self.results)
        if is_complete and self.copies:
            is_complete = self.rounds and len(self.copies) == len(self.rights)
        require(is_complete, "gives one result per right operand")
        extents, rights = tuple(kernel.extents.values()), [*map(type_of, self.rights)]
        if self.rounds:
            require(len(extents) == 2 and not self.patches, "can round only plain matrices")
            require(all(b.dtype is DType.f32 for b in rights), "must round all or none")
            rights = [tensor(a.dtype, b.shape, b.strides) for b in rights]
        for b, result in zip(rights, self.results):
            require(self.product_shape(a, b) == extents, "the product is not the kernel's domain")
            require(type_of(result).dtype is DType.f32, "accumulators are f32")
        for b, copy in zip(rights, self.copies):
            buffer = copy.owner.operands[0]  # pyright: ignore
            is_whole = buffer in kernel.outputs and type_of(buffer).span == b.span == b.numel
            require(is_whole and copy.type == b, f"a copy must be a whole output, as {b}")


class Attention(graph.Attention):
    """The main loop of an attention, giving the normalised result in fp32."""

    syntax = "%, %, %"

    def check(self) -> None:
        super().check()
        _check_key_loop(self, type_of(self.operands[2]).shape[-1])
        for op in self.steps_for(self.skipped):
            require("k" not in op.symbols_used, "a count cannot use k")

    def steps_for(self, values: Sequence[SSAValue]) -> list[Op]:
        return needed_ops(self.steps, values)


class Chain(graph.Chain):
    syntax = "%, %, %, %"

    def check(self) -> None:
        super().check()
        _check_key_loop(self, type_of(self.operands[0]).shape[-1])


def _check_key_loop(op: graph.KeyLoop, columns: Size) -> None:
    rows, extents = type_of(windows(op.operands)[0]).shape[:-1], kernel_of(op).extents.values()
    require((*rows, columns) == tuple(extents), "the result is not the kernel's domain")
    values = (*op.results, *op.body.args)
    require(all(type_of(x).dtype is DType.f32 for x in values), "works on f32 scores")


class Invocation(Op):
    """A use of a kernel from a function."""

    syntax = "@callee(%*)"
    callee = Property[str]()

    def buffers(self, kernel: Kernel) -> Sequence[SSAValue]:
        """The values that the kernel's arguments stand for."""
        return self.operands

    def check_against(self, kernel: Kernel) -> None:
        buffers = self.buffers(kernel)
        require(len(buffers) == len(kernel.body.args), f"does not match @{kernel.symbol}")
        for value, argument in zip(map(type_of, buffers), map(type_of, kernel.body.args)):
            fits = value.dtype is argument.dtype and expr.plain(value.span) == argument.shape[0]
            require(fits, f"{value} does not fit the buffer {argument} of @{kernel.symbol}")


def windows(operands: Sequence[SSAValue]) -> Sequence[SSAValue]:
    for operand in operands:
        require(isinstance(operand.owner, StridedOp), "operands must come from mlc.strided")
        is_direct = isinstance(operand.owner.operands[0], BlockArgument)  # pyright: ignore
        require(is_direct, "an operand's mlc.strided must be of a buffer")
    return operands


def index_names(rank: int) -> list[str]:
    return [*(f"b{dim}" for dim in range(rank - 2)), "m", "n"]


def domain_of(*extents: Size) -> tuple[Bound, ...]:
    """`[b0 < ..., m < ..., n < ...]`."""
    names = index_names(len(extents))
    return tuple(Bound(expr.symbol(name), extent) for name, extent in zip(names, extents))


def kernel_of(op: Op) -> Kernel:
    parent = op.parent_op()
    while parent is not None and not isinstance(parent, Kernel):
        parent = parent.parent_op()
    require(parent is not None, "must be inside a kernel")
    assert parent is not None
    return parent


def kernels_of(module: ModuleOp) -> dict[str, Kernel]:
    return {op.symbol: op for op in module.ops if isinstance(op, Kernel)}


def buffer_names(definition: Kernel) -> dict[SSAValue, str]:
    """`in0, in1, ..., out0, ...`: what emitted source calls the buffers."""
    inputs = definition.inputs
    args = enumerate(definition.body.args)
    return {arg: f"in{n}" if n < inputs else f"out{n - inputs}" for n, arg in args}


def epilogue_of(definition: Kernel) -> list[Op]:
    """The body without the main loop and its operands."""
    return [
        op
        for op in ops_of(definition.body)
        if not isinstance(op, StridedOp | Matmul | graph.KeyLoop)
    ]


def needed_ops(
    ops: Sequence[Op], results: Iterable[SSAValue] = (), given: Container[SSAValue] = ()
) -> list[Op]:
    """The stores, and what they and `results` are computed from, back to the `given` values."""
    wanted, needed = set(results), list[Op]()
    for op in reversed(ops):
        if not op.results or any(x in wanted and x not in given for x in op.results):
            wanted.update(op.operands)
            needed.append(op)
    return needed[::-1]


def main_loop[OpT: Op](definition: Kernel, kind: type[OpT]) -> OpT:
    """The anchor of a kernel that is known to be of this kind."""
    anchor = definition.anchor
    assert isinstance(anchor, kind)
    return anchor
