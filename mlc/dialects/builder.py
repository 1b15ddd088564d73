"""Builds graph-level ops, working out their types."""

from collections.abc import Hashable, Sequence
from operator import attrgetter
from typing import Any

from xdsl.dialects.builtin import LocationAttr, UnknownLoc
from xdsl.ir import Block, Operation, SSAValue

from mlc.dialects import core, graph, indexing, scalar
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound, Index, Shape
from mlc.dialects.op import Op
from mlc.dialects.types import DType, TensorType, tensor, type_of

_TYPE = attrgetter("type")


class Builder:
    """Adds ops to the end of a block, or in front of an op, whose location they then take."""

    def __init__(self, place: Block | Operation) -> None:
        self.place = place
        self.location: LocationAttr = UnknownLoc() if isinstance(place, Block) else place.location

    def add[OpT: Op](self, op: OpT) -> OpT:
        op.location = self.location
        if isinstance(self.place, Block):
            self.place.add_op(op)
        else:
            assert self.place.parent is not None
            self.place.parent.insert_op_before(op, self.place)
        return op

    def like(self, op: Op, operands: Sequence[SSAValue], result: TensorType) -> SSAValue:
        """An op of the same kind and with the same properties as `op`."""
        return self.add(type(op)(operands, result, **op.literals)).result

    def constant(self, value: float, dtype: DType, shape: Shape = ()) -> SSAValue:
        number = float(value) if dtype.is_float else dtype.convert(value)
        return self.add(core.ConstantOp((), tensor(dtype, shape), value=number)).result

    def index(self, value: Size, shape: Shape = ()) -> SSAValue:
        return self.add(core.IndexOp((), tensor(DType.i64, shape), value=value)).result

    def within(self, bounds: Sequence[Bound], shape: Shape) -> SSAValue:
        if not (bounds := indexing.unproved(bounds)):
            return self.constant(True, DType.i1, shape)
        return self.add(core.WithinOp((), tensor(DType.i1, shape), bounds=bounds)).result

    def map(self, function: str, *args: SSAValue | float, dtype: DType | None = None) -> SSAValue:
        """Applies a scalar function. The result is unrounded unless `dtype` says otherwise."""
        dtypes = [type_of(arg).dtype for arg in args if isinstance(arg, SSAValue)]
        dtypes = dtypes[1:] if function == "where" else dtypes
        work = scalar.compute_type("add", dtypes or [dtype or DType.f32], dtype or DType.f32)
        operands = [a if isinstance(a, SSAValue) else self.constant(a, work) for a in args]
        shape = indexing.broadcast_shapes(type_of(operand).shape for operand in operands)
        assert shape is not None, f"cannot broadcast {[str(o.type) for o in operands]}"
        dtype = DType.i1 if scalar.FUNCTIONS[function].is_predicate else dtype or work
        return self.add(core.MapOp(operands, tensor(dtype, shape), function=function)).result

    def vendor(
        self, operator: object, types: Sequence[TensorType], *args: Any, **kwargs: Any
    ) -> list[SSAValue]:
        """Calls a kernel of PyTorch's by choice, which is no fallback."""
        operands = [arg for arg in args if isinstance(arg, SSAValue)]
        literals = [{"operand": operands.index(a)} if isinstance(a, SSAValue) else a for a in args]
        op = core.ExternOp(
            operands,
            types,
            operator=str(operator),
            args=literals,
            kwargs=kwargs or None,
            vendor=True,
        )
        return list(self.add(op).results)

    def cast(self, value: SSAValue, dtype: DType) -> SSAValue:
        return value if type_of(value).dtype is dtype else self.map("cast", value, dtype=dtype)

    def view(self, value: SSAValue, index: Index, shape: Shape) -> SSAValue:
        source = type_of(value)
        if shape == source.shape and index == indexing.identity(shape):
            return value
        return self.add(graph.ViewOp([value], tensor(source.dtype, shape), index=index)).result

    def reshape(self, value: SSAValue, shape: Shape) -> SSAValue:
        return self.view(value, indexing.reshape(type_of(value).shape, shape), shape)

    def expand(self, value: SSAValue, shape: Shape) -> SSAValue:
        index = indexing.broadcast(indexing.identity(shape), type_of(value).shape)
        return self.view(value, index, shape)

    def permute(self, value: SSAValue, dims: Sequence[int]) -> SSAValue:
        shape = tuple(type_of(value).shape[dim] for dim in dims)
        position = dict(zip(dims, indexing.identity(shape)))
        return self.view(value, tuple(position[dim] for dim in range(len(dims))), shape)

    def transpose(self, value: SSAValue) -> SSAValue:
        """Swaps the last two dimensions."""
        rank = len(type_of(value).shape)
        return self.permute(value, [*range(rank - 2), rank - 1, rank - 2])

    def pad(self, value: SSAValue, index: Index, shape: Shape, fill: float) -> SSAValue:
        dtype = type_of(value).dtype
        op = graph.PadOp([value], tensor(dtype, shape), index=index, fill=dtype.convert(fill))
        return self.add(op).result

    def concat(self, parts: Sequence[SSAValue], dim: int) -> SSAValue:
        first = type_of(parts[0])
        total = sum(type_of(part).shape[dim] for part in parts)
        result = tensor(first.dtype, (*first.shape[:dim], total, *first.shape[dim + 1 :]))
        return self.add(graph.ConcatOp(parts, result, dim=dim)).result

    def reduce(
        self, kind: str, value: SSAValue, dims: Sequence[int], dtype: DType | None = None
    ) -> SSAValue:
        source = type_of(value)
        shape = tuple(1 if dim in dims else size for dim, size in enumerate(source.shape))
        result = tensor(dtype or source.dtype.widened, shape)
        return self.add(graph.ReduceOp([value], result, kind=kind, dims=sorted(dims))).result

    def scan(self, kind: str, value: SSAValue, dim: int) -> SSAValue:
        result = tensor(type_of(value).dtype.widened, type_of(value).shape)
        return self.add(graph.ScanOp([value], result, kind=kind, dims=[dim])).result

    def matmul(self, a: SSAValue, b: SSAValue, dtype: DType) -> SSAValue:
        shape = graph.matmul_shape(type_of(a), type_of(b))
        return self.add(graph.MatmulOp([a, b], tensor(dtype, shape))).result

    def materialize(self, value: SSAValue, strides: Shape | None = None) -> SSAValue:
        source = type_of(value)
        result = tensor(source.dtype, source.shape, strides)
        return self.add(graph.MaterializeOp([value], result)).result


class SharingBuilder(Builder):
    """Builds a kernel's body, in which equal ops would compute the same value twice."""

    def __init__(self, block: Block) -> None:
        super().__init__(block)
        self._added: dict[Hashable, Op] = {}

    def add_once(self, op: Op) -> Op:
        """The op, or an equal one that this method has added before."""
        key = identity_key(op)
        if key in self._added:
            op.drop_all_references()
        else:
            self._added[key] = self.add(op)
        return self._added[key]


def identity_key(op: Op) -> Hashable:
    """Equal for ops that compute the same. Text keeps 0.0 apart from -0.0 and from 0."""
    return type(op), *op.operands, *map(_TYPE, op.results), op.literals_text


def add_argument_like(block: Block, old: SSAValue) -> SSAValue:
    """A new last argument of the block, with the type and the name of `old`."""
    new = block.insert_arg(old.type, len(block.args))
    new.name_hint = old.name_hint
    return new


def block_like(arguments: Sequence[SSAValue]) -> tuple[Block, dict[SSAValue, SSAValue]]:
    """An empty block that takes arguments like these, and its own for each of them."""
    block = Block()
    return block, {old: add_argument_like(block, old) for old in arguments}


def replace(op: Operation, *values: SSAValue) -> None:
    """Gives the op's users `values` instead, and erases it."""
    for result, value in zip(op.results, values, strict=True):
        result.replace_all_uses_with(value)
    erase(op)


def erase(op: Operation) -> None:
    op.detach()
    op.drop_all_references()


def move_before(ops: Sequence[Operation], place: Operation) -> None:
    assert place.parent is not None
    for op in ops:
        op.detach()
    place.parent.insert_ops_before(ops, place)


def users(value: SSAValue) -> list[Operation]:
    return list(dict.fromkeys(use.operation for use in value.uses))
