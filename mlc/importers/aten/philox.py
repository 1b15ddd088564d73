"""The two operators that `mlc.importers.random` traces every random operator as."""

from xdsl.ir import SSAValue

from mlc.dialects import core, expr, indexing
from mlc.dialects.indexing import Shape
from mlc.dialects.types import DType, tensor
from mlc.importers.aten.call import Call, aten, lowers
from mlc.importers.random import RANDOM, SEED, SEED_WORDS, per_word


@lowers(SEED)
def seed(call: Call, site: int, device: object) -> SSAValue:
    """All of a graph's seeds are drawn at once, in front of its launches.

    Each is a tensor of its own, so that layers which differ only in their seeds share a kernel.
    """
    nodes = call.node.graph.find_nodes(op="call_function", target=SEED)
    nodes = [node for node in nodes if node.meta["val"].device == call.node.meta["val"].device]
    if call.node is nodes[0]:
        start, table = call.at_start(), tensor(DType.i64, (len(nodes), SEED_WORDS))
        arguments = (2**63 - 1, table.shape)
        drawn = start.vendor(aten.randint.default, [table], *arguments, device={"device": None})
        start.vendor(aten.unbind.int, call.types * len(nodes), *drawn)
    externs = (op for op in call.block.ops if isinstance(op, core.ExternOp) and op.vendor)
    rows = next(op for op in externs if op.operator == str(aten.unbind.int))
    return rows.results[nodes.index(call.node)]


@lowers(RANDOM)
def random(call: Call, seed: SSAValue, _: object, bits: int) -> SSAValue:
    return call.reshape(random_bits(call, seed, call.shape or (1,), bits), call.shape)


def random_bits(call: Call, seed: SSAValue, shape: Shape, bits: int) -> SSAValue:
    share, (*row, column) = per_word(bits), indexing.identity(shape)
    words = (*shape[:-1], expr.ceil_div(shape[-1], share))
    counter = call.index(indexing.flatten((*row, column // share), words), shape)
    word = call.map("philox", call.view(seed, (0,), ()), counter)
    part = call.map("bitwise_right_shift", word, call.index(column % share * (64 // share), shape))
    return call.map("bitwise_and", part, 2**bits - 1)
