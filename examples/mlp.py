"""A small model for the command line: `mlc run examples/mlp.py:build --check`."""

import torch
from torch import Tensor, nn


def build() -> tuple[nn.Module, tuple[Tensor]]:
    model = nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128), nn.LayerNorm(128))
    return model.half().eval(), (torch.randn(64, 128, dtype=torch.float16),)
