"""Traces a plain `linear` as one operator, where PyTorch would record a product and three views.

Those views are half the operators of a transformer, and each takes as long to trace as any other.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, fx

from mlc.importers.stand_ins import define
from mlc.importers.torch_hooks.dynamo import is_inference, is_plain_inference

LINEAR = define(
    "linear",
    "(Tensor x, Tensor weight, Tensor? bias) -> Tensor",
    F.linear,
    lambda x, weight, _: x.new_empty((*x.shape[:-1], weight.size(0))),
)


def keep_linears_whole(module: fx.GraphModule) -> None:
    """For a graph from Dynamo."""
    if is_inference(module):
        for node in module.graph.find_nodes(op="call_function", target=F.linear):
            node.target = _linear
        module.recompile()


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """With other layouts or shapes, eager may round the product before it adds the bias."""
    operands = [x for x in (input, weight, bias) if x is not None]
    is_plain = (
        is_plain_inference(operands)
        and all(type(n) is int and n > 0 for x in operands for n in (*x.shape, *x.stride()))
        and all((x.dtype, x.device) == (input.dtype, input.device) for x in operands)
        and input.dtype in (torch.float16, torch.bfloat16, torch.float32)
        and input.dim() >= weight.dim() == 2
        and input.is_contiguous()
        and (bias is None or (bias.shape == weight.shape[:1] and bias.is_contiguous()))
    )
    return (LINEAR if is_plain else F.linear)(input, weight, bias)
