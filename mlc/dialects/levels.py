"""The four levels of the IR."""

from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import core, fused, host, tiled

LEVELS = ("graph", "fused", "tiled", "host")


def level_of(module: ModuleOp) -> str:
    """The level that the module has reached. One that computes nothing is at the first."""
    ops = [op for function in core.functions(module) for op in function.body.ops]
    if any(isinstance(op, host.LaunchOp) for op in ops):
        return "host"
    if any(isinstance(op, fused.KernelOp) for op in module.ops):
        return "fused"
    return "tiled" if any(isinstance(op, tiled.KernelOp) for op in module.ops) else "graph"
