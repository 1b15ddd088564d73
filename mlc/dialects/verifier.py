"""Verification of a whole module: each op, where it stands, and the names and values it uses."""

from collections.abc import Callable

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.utils.exceptions import VerifyException

from mlc import plugins
from mlc.dialects import core, fused, graph, host, kernel, tiled
from mlc.dialects.indexing import dim_names
from mlc.dialects.literals import symbols_in
from mlc.dialects.op import Op, require
from mlc.dialects.types import SizeType, TensorType, type_of
from mlc.errors import InvalidIRError

MOST_DIMENSIONS = 64
_SCALAR = (core.ConstantOp, core.MapOp)
_ELEMENTWISE = (*core.GENERATED, core.MapOp)
_IN_FUNCTION = (core.SizeOp, core.StridedOp, core.ExternOp, core.ReturnOp, fused.CallOp)
_IN_FUSED = tuple(op for op in fused.FUSED.operations if op not in (fused.KernelOp, fused.CallOp))
_IN_TILED = tuple(op for op in tiled.TILED.operations if op is not tiled.KernelOp)

CHILDREN: dict[type[Operation], tuple[type[Operation], ...]] = {
    ModuleOp: (core.ConfigOp, core.SymbolOp, core.FuncOp, kernel.Kernel),
    core.FuncOp: (*_ELEMENTWISE, *_IN_FUNCTION, *graph.GRAPH.operations, *host.HOST.operations),
    graph.AttentionOp: (*_SCALAR, core.ReturnOp),
    graph.ChainOp: (*_SCALAR, core.ReturnOp),
    fused.KernelOp: (*_ELEMENTWISE, core.StridedOp, *_IN_FUSED),
    fused.AttentionOp: (*_ELEMENTWISE, fused.LoadOp, core.ReturnOp),
    fused.ChainOp: (*_ELEMENTWISE, fused.LoadOp, core.ReturnOp),
    tiled.KernelOp: (*_ELEMENTWISE, core.StridedOp, *_IN_TILED),
    tiled.LoopOp: (*_ELEMENTWISE, tiled.LoadOp, tiled.StoreOp, tiled.ScanOp, core.ReturnOp),
    tiled.AttentionOp: (*_ELEMENTWISE, tiled.LoadOp, core.ReturnOp),
    tiled.ChainOp: (*_ELEMENTWISE, tiled.LoadOp, core.ReturnOp),
}
"""The ops that each op's region may hold. A plugin's may stand in any, and hold scalar code."""


def verify(
    module: ModuleOp,
    locate: Callable[[Operation], str | None] = lambda op: core.source_line(op.location),
) -> None:
    """Raises `InvalidIRError` for the first fault, at the place that `locate` gives."""
    verifier = _Verifier(locate)
    # Declarations come first, so that what refers to them can be checked.
    order = {core.SymbolOp: 0, core.FuncOp: 2}
    for op in sorted(module.ops, key=lambda op: order.get(type(op), 1)):
        verifier.visit(op, set())


class _Verifier:
    def __init__(self, locate: Callable[[Operation], str | None]) -> None:
        self.locate = locate
        self.declared: dict[str, Op] = {}

    def visit(self, op: Operation, defined: set[SSAValue]) -> None:
        try:
            parent = op.parent_op()
            assert parent is not None
            if not isinstance(op, CHILDREN.get(type(parent), CHILDREN[graph.AttentionOp])):
                require(op.dialect_name() in plugins.dialects, f"cannot stand in {parent.name}")
                require(isinstance(op, Op), "must be a subclass of mlc.dialects.op.Op")
            assert isinstance(op, Op)
            require(defined.issuperset(op.operands), "uses a value that is not defined before it")
            require(op.next_op is None or not isinstance(op, core.ReturnOp), "must come last")
            op.check_structure()
            if isinstance(op, kernel.Kernel):  # The ops of its body are checked against these.
                op.check_domain()
            if isinstance(op, tiled.KernelOp):
                tiled.check_tile(op)
            for region in op.regions:
                self.visit_block(region.block, defined)
            self.check_names(op)
            _check_memory_is_loaded(op)
            op.check()
            self.check_symbol(op)
        except VerifyException as error:
            where = self.locate(op)
            raise InvalidIRError(f"{where + ': ' if where else ''}{op.name}: {error}") from None

    def visit_block(self, block: Block, outer: set[SSAValue]) -> None:
        defined: set[SSAValue] = {*outer, *block.args}
        match owner := block.parent_op():
            case graph.AttentionOp() | graph.ChainOp():
                defined = {*block.args}
            case graph.KeyLoop():  # A score has another layout than the values around it.
                defined = {*block.args, *kernel.kernel_of(owner).body.args}
        for op in block.ops:
            self.visit(op, defined)
            defined.update(op.results)

    def check_names(self, op: Op) -> None:
        arguments = [arg for region in op.regions for arg in region.block.args]
        for value in (*op.results, *arguments):
            if isinstance(value.type, SizeType):
                self.require_declared(value.type.data, [])
            else:
                tensor = type_of(value)
                self.require_declared(tensor.shape + tensor.strides, [])
                _check_limits(tensor)
        self.require_declared(tuple(op.literals.values()), _indices(op))

    def require_declared(self, literal: object, indices: list[str]) -> None:
        for name in sorted(symbols_in(literal).difference(indices)):
            declared = isinstance(self.declared.get(name), core.SymbolOp)
            require(declared, f"'{name}' is neither an index here nor an mlc.symbol")

    def check_symbol(self, op: Op) -> None:
        if isinstance(op, core.SymbolOp | core.FuncOp | kernel.Kernel):
            is_name = op.symbol.isidentifier() and op.symbol.isascii()
            require(is_name, "its name must be an ASCII identifier")
            require(
                self.declared.setdefault(op.symbol, op) is op, f"'{op.symbol}' is defined twice"
            )
        elif isinstance(op, kernel.Invocation):
            callee = self.declared.get(op.callee)
            require(isinstance(callee, kernel.Kernel), f"there is no kernel @{op.callee}")
            assert isinstance(callee, kernel.Kernel)
            op.check_against(callee)


def _check_memory_is_loaded(op: Op) -> None:
    """In a kernel, a buffer or a strided window onto one is not a value to compute with."""
    if isinstance(op, core.StridedOp | kernel.Matmul | graph.KeyLoop):
        return
    for operand in op.operands[1:] if isinstance(op, kernel.Access) else op.operands:
        if isinstance(operand.owner, Block | core.StridedOp):
            is_memory = isinstance(operand.owner.parent_op(), kernel.Kernel)
            require(not is_memory, "takes a buffer as a value; load from it first")


def _check_limits(tensor: TensorType) -> None:
    require(len(tensor.shape) <= MOST_DIMENSIONS, f"a rank can be {MOST_DIMENSIONS} at most")
    counts = (*tensor.shape, *tensor.strides, tensor.numel)
    require(all(n < 2**63 for n in counts if isinstance(n, int)), "sizes must be below 2**63")


def _indices(op: Op) -> list[str]:
    """The names, other than sizes, that the op's expressions may use."""
    lookups = [f"i{number}" for number in range(len(op.operands))]
    parent = op.parent_op()
    if isinstance(op, kernel.Kernel):
        return list(op.extents)
    if isinstance(parent, core.FuncOp):
        if isinstance(op, graph.ScatterOp):
            return dim_names(len(type_of(op.operands[1]).shape)) + lookups[:-2]
        is_indexed = isinstance(op, graph.IndexedOp | core.IndexOp | core.WithinOp)
        return dim_names(len(op.type.shape)) + lookups[:-1] if is_indexed else []
    if not isinstance(op, kernel.Access | core.IndexOp | core.WithinOp):
        return []
    names = list(kernel.kernel_of(op).extents)
    if isinstance(parent, graph.KeyLoop):
        names[-1:] = ["k"]
    return names + lookups[: len(op.checks)] if isinstance(op, kernel.Access) else names
