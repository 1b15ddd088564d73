"""Finds attention that a model spells out as matmul, softmax, matmul."""

from dataclasses import dataclass
from typing import TypeGuard

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, SSAValue
from xdsl.passes import ModulePass

from mlc.dialects import core, graph, indexing
from mlc.dialects.builder import Builder, users
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.op import Op
from mlc.dialects.types import tensor, type_of
from mlc.targets import target_of
from mlc.transforms.rewriting import map_operands, operands_at, rewrite, through_views

_LONGEST_MODIFIER = 32


@dataclass(frozen=True)
class RaiseAttention(ModulePass):
    """Turns `softmax(f(q @ k)) @ v` into one op, for any elementwise `f`.

    It acts only where the target has a kernel for the result and nothing else uses the scores.
    """

    name = "raise-attention"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        target = target_of(op)

        def raised(op: Op, build: Builder) -> SSAValue | None:
            attention = _attention(op, build) if _is_plain_matmul(op) else None
            if attention is None or not target.has_kernel(attention):
                return None
            return build.reshape(attention.result, op.type.shape)

        rewrite(op, raised)


def _is_plain_matmul(op: object) -> TypeGuard[graph.MatmulOp]:
    return isinstance(op, graph.MatmulOp) and op.patches is None


def _attention(product: graph.MatmulOp, build: Builder) -> graph.AttentionOp | None:
    weights, v = product.operands
    softmax = _softmax_of(weights) if product.type.dtype is type_of(v).dtype else None
    if softmax is None:
        return None
    scores, softmax_users = softmax
    shape = type_of(scores).shape
    if shape[-2:] != type_of(weights).shape[-2:] or set(users(scores)) != set(softmax_users):
        return None
    chain = _chain_from_matmul(scores)
    if chain is None:
        return None
    q, k = chain[0].operands
    inner = {*chain, *softmax_users}
    is_private = all(inner.issuperset(users(op.result)) for op in chain)
    if type_of(q).dtype is not type_of(v).dtype or not is_private:
        return None
    modifier = _Modifier(chain, scores, build)
    if not modifier.is_elementwise:
        return None
    batch = shape[:-2] or (1,)
    q, k, v = (build.reshape(x, (*batch, *type_of(x).shape[-2:])) for x in (q, k, v))
    result = tensor(product.type.dtype, (*batch, *product.type.shape[-2:]))
    operands = [q, build.transpose(k), v, *modifier.extras]
    return build.add(graph.AttentionOp(operands, result, modifier.block))


def _is_reshape(index: Index, source: Shape, shape: Shape) -> bool:
    return source[-2:] == shape[-2:] and indexing.keeps_order(index, source, shape)


def _is_row_reduction(value: SSAValue, kind: str, source: SSAValue) -> bool:
    op = value.owner
    if not (isinstance(op, graph.ReduceOp) and op.kind == kind and op.is_along_rows):
        return False
    return op.operands[0] is source and value.has_one_use()


def _softmax_of(weights: SSAValue) -> tuple[SSAValue, list[object]] | None:
    """The scores that `weights` is the softmax of, and the softmax's ops that read them."""
    while True:
        source, index = through_views(weights)
        is_reshape = _is_reshape(index, type_of(source).shape, type_of(weights).shape)
        if not (is_reshape and weights.has_one_use() and source.has_one_use()):
            return None
        if not type_of(source).dtype.is_float:
            return None
        if not (uncast := map_operands(source, "cast")):
            break
        (weights,) = uncast
    match map_operands(source, "div"):
        case [powers, total] if _is_row_reduction(total, "sum", powers):
            shifted = map_operands(powers, "exp")
        case _:
            return None
    if not shifted or len(users(powers)) != 2:
        return None
    match map_operands(shifted[0], "sub"):
        case [scores, top] if _is_row_reduction(top, "max", scores):
            return scores, [shifted[0].owner, top.owner]
    return None


def _chain_from_matmul(scores: SSAValue) -> list[Op] | None:
    """The elementwise ops between `scores` and the nearest matmul of its size, which is first."""
    size = type_of(scores).numel
    reached, between = [scores.owner], []
    for op in reached:
        if isinstance(op, graph.MatmulOp) or len(between) == _LONGEST_MODIFIER:
            break
        if isinstance(op, core.MapOp | graph.ViewOp) and op not in between:
            between.append(op)
            reached += [x.owner for x in op.operands if type_of(x).numel == size]
    else:
        return None
    if not _is_plain_matmul(op):
        return None
    chain: list[Op] = [op]
    for step in chain:
        if step is not scores.owner:
            chain += [user for user in between if user in users(step.result) and user not in chain]
    return chain


class _Modifier:
    """The chain from the first matmul to the softmax, as a region on one score."""

    def __init__(self, chain: list[Op], scores: SSAValue, outside: Builder) -> None:
        self.chain, self.shape, self.outside = chain, type_of(scores).shape, outside
        self.block = Block(arg_types=[tensor(chain[0].type.dtype.widened)])
        self.build = Builder(self.block)
        self.build.location = outside.location
        self.extras: list[SSAValue] = []
        self.values: dict[tuple[SSAValue, Index], SSAValue] = {}
        self.is_elementwise = True
        score = self.scalar(scores, indexing.identity(self.shape))
        self.build.add(core.ReturnOp([score]))

    def scalar(self, value: SSAValue, index: Index) -> SSAValue:
        if (value, index) not in self.values:
            self.values[value, index] = self.compute(value, index)
        return self.values[value, index]

    def compute(self, value: SSAValue, index: Index) -> SSAValue:
        op, dtype = value.owner, type_of(value).dtype
        if isinstance(op, core.ConstantOp):
            return self.build.constant(op.value, dtype)
        if op not in self.chain:
            self.extras.append(self.outside.view(value, index, self.shape))
            return self.block.insert_arg(tensor(dtype), len(self.extras))
        assert isinstance(op, Op)
        if isinstance(op, graph.MatmulOp):
            self.is_elementwise &= _is_reshape(index, op.type.shape, self.shape)
            return self.build.cast(self.block.args[0], dtype)
        operands = [self.scalar(x, at) for x, at, _ in operands_at(op, index)]
        if isinstance(op, graph.ViewOp):
            return operands[0]
        return self.build.like(op, operands, tensor(dtype))
