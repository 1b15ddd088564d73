"""Has a forward graph save its small tensors as a few blocks.

Autograd's work for each saved tensor takes the host longer than a small kernel takes the GPU.
The graphs copy into a block and out of it, and `plan-memory` removes the copies.
"""

from typing import Any

from torch import Tensor, fx
from torch._prims_common import is_non_overlapping_and_dense_or_false as is_dense

from mlc.dialects import host
from mlc.importers.aten import LOWERINGS
from mlc.importers.nodes import aten, is_view, producer, readers
from mlc.importers.saved import BLOCK_COPY, ONLY_SAVED, is_viewed_by_a_result


def save_in_blocks(forward: fx.GraphModule, backward: fx.GraphModule) -> None:
    output: Any = forward.graph.output_node()
    results = list(output.args[0])
    taken = {node.name: node for node in backward.graph.find_nodes(op="placeholder")}
    saved = (x for x in forward.graph.nodes if x.meta.get(ONLY_SAVED) and x.name in taken)
    parts = {x: x.meta["val"] for x in saved if _can_be_part(x, taken[x.name])}
    for members in host.blocks_of((x, (t.device, t.dtype), t.nbytes) for x, t in parts.items()):
        if len(members) > 1:
            block = _joined(members, output)
            results = [block if x is members[0] else x for x in results if x not in members[1:]]
            _take_apart(block, [taken[x.name] for x in members])
    output.args = (tuple(results),)
    forward.recompile()
    backward.recompile()


def _can_be_part(made: fx.Node, taken: fx.Node) -> bool:
    """Whether kernels can write and read it inside a block, with no gap after it."""
    example = made.meta.get("val")
    users = (x for x in readers(made) if x.op != "output")
    return (
        isinstance(example, Tensor)
        and all(map(_is_lowered, (producer(made), *users, *readers(taken))))
        and all(type(n) is int and n > 0 for n in (*example.shape, *example.stride()))
        and example.nbytes % host.ALIGNMENT == 0
        and is_dense(example)
        and not (is_view(made) or is_viewed_by_a_result(made))
        and not made.meta.get("saved_tensor_with_no_vc_check")  # Those come last, and are counted.
    )


def _is_lowered(node: fx.Node) -> bool:
    return node.target in LOWERINGS and node.target is not aten.convolution.default


def _joined(members: list[fx.Node], output: fx.Node) -> fx.Node:
    flat = [x.meta["val"].as_strided([x.meta["val"].numel()], [1]) for x in members]
    pairs = zip(members, flat)
    rows = [_call(output, row, aten.as_strided.default, x, [len(row)], [1]) for x, row in pairs]
    block = _call(output, flat[0].new_empty(sum(map(len, flat))), aten.cat.default, rows)
    block.meta |= {ONLY_SAVED: True, BLOCK_COPY: True}
    return block


def _take_apart(block: fx.Node, members: list[fx.Node]) -> None:
    graph, start = members[0].graph, 0
    with graph.inserting_before(members[0]):
        whole = graph.placeholder(f"{members[0].name}_block")
    whole.meta["val"] = block.meta["val"]
    first = next(node for node in graph.nodes if node.op != "placeholder")
    for member, flat in zip(members, (x.meta["val"] for x in block.all_input_nodes)):
        row = _call(first, flat, aten.slice_copy.Tensor, whole, 0, start, start + len(flat))
        row.meta[BLOCK_COPY] = True
        example = member.meta["val"]
        layout = [*example.shape], [*example.stride()]
        member.replace_all_uses_with(_call(first, example, aten.as_strided.default, row, *layout))
        graph.erase_node(member)
        start += len(flat)


def _call(before: fx.Node, example: Tensor, operator: Any, *args: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(operator, args)
    node.meta["val"] = example
    return node
