"""The reference evaluator: what a module means at each level, in plain PyTorch."""

from mlc.evaluator.functions import evaluate

__all__ = ["evaluate"]
