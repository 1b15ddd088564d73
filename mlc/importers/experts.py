"""Spells out the grouped matmul of transformers' mixtures of experts with static sizes.

Outside bf16 the library uses a custom operator, which reads the groups' sizes on the host, and
whose gradient cannot be traced.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx

_OPERATOR = "transformers.grouped_mm_fallback"
_BLOCK_ROWS = 64
_MOST_COPIED = 1 << 22
"""Each block of rows copies its expert's weights, so large experts are left to the library."""


def spell_out_experts(module: fx.GraphModule) -> None:
    """For a graph from Dynamo, before it is differentiated."""
    calls = [node for node in module.graph.nodes if str(node.target).startswith(_OPERATOR)]
    for node in calls:
        node.target, node.args = _grouped_matmul, (node.target, *node.args)
    if calls:
        module.recompile()


def _grouped_matmul(operator: Any, input: Tensor, weight: Tensor, offs: Tensor) -> Tensor:
    """The rows before `offs[0]` times `weight[0]`, and so on. Rows past the last end give 0."""
    rows, experts, ends = input.size(0), weight.size(0), offs.long()
    if weight.numel() > _MOST_COPIED:
        return operator(input, weight, offs)
    # Each group is padded to whole blocks. Rows in no group go to a spare place at the end.
    blocks = rows // _BLOCK_ROWS + experts
    spare, starts = blocks * _BLOCK_ROWS, F.pad(ends, (1, 0))
    lengths = (ends - starts[:-1] + _BLOCK_ROWS - 1) // _BLOCK_ROWS
    firsts = F.pad(lengths.cumsum(0), (1, 0))
    row, block = (torch.arange(count, device=ends.device) for count in (rows, blocks))
    group = torch.searchsorted(ends, row, right=True)
    places = (firsts[group] * _BLOCK_ROWS + row - starts[group]).where(group < experts, spare)
    owners = torch.searchsorted(firsts[1:].clone(), block, right=True).clamp(max=experts - 1)
    padded = input.new_zeros(spare + 1, input.size(1)).index_copy(0, places, input)[:spare]
    with torch.autocast(input.device.type, enabled=False):
        products = padded.unflatten(0, (blocks, _BLOCK_ROWS)) @ weight[owners]
    return F.pad(products.flatten(0, 1), (0, 0, 0, 1))[places]
