"""From a module at the host level to its source files."""

from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import core, expr, tiled
from mlc.dialects.expr import Size
from mlc.targets import KernelSource, python_host, target_of


def emit_files(module: ModuleOp) -> dict[str, str]:
    """The kernels, the host program, and the files that they include, by name.

    A kernel whose indices fit 32 bits for the hinted sizes, but not for all, is emitted twice. The
    host program checks the sizes, and compiles the wide twin only if it is ever needed.
    """
    target, careful = target_of(module), target_of(module)
    target.sizes = hopeful = _HopefulSizes(module)
    sources: dict[str, KernelSource] = {}
    wide: dict[str, KernelSource] = {}
    for op in module.ops:
        if isinstance(op, tiled.KernelOp):
            count = len(hopeful.limits)
            sources[op.symbol] = target.emit(op)
            if len(hopeful.limits) > count:
                twin = op.clone()
                twin.symbol += "_wide"
                wide[op.symbol] = careful.emit(twin)
    files = {source.file_name: source.text for source in (*sources.values(), *wide.values())}
    files[python_host.FILE_NAME] = python_host.print_host(module, sources, wide, hopeful.tightest())
    return files | target.support_files()


class _HopefulSizes(core.Sizes):
    """Takes a limit that holds for the hints to hold always, and notes that down."""

    def __init__(self, module: ModuleOp) -> None:
        super().__init__(module)
        self.limits: list[tuple[Size, int]] = []

    def at_most(self, size: Size, limit: int) -> bool:
        if super().at_most(size, limit):
            return True
        if holds := self.hint(size) <= limit:
            self.limits.append((size, limit))
        return holds

    def tightest(self) -> list[tuple[Size, int]]:
        """The limits, without those that others imply."""
        by_margin = {limit - size: (size, limit) for size, limit in self.limits}
        kept: list[Size] = []
        for margin in sorted(by_margin, key=self.hint):
            if not any(expr.non_negative(margin - other) for other in kept):
                kept.append(margin)
        return [by_margin[margin] for margin in kept]
