"""From a module at the host level to its source files."""

from xdsl.dialects.builtin import ModuleOp

from mlc.dialects import tiled
from mlc.targets import python_host, target_of


def emit_files(module: ModuleOp) -> dict[str, str]:
    """The kernels, the host program, and the files that they include, by name."""
    target = target_of(module)
    sources = {op.symbol: target.emit(op) for op in module.ops if isinstance(op, tiled.KernelOp)}
    files = {source.file_name: source.text for source in sources.values()}
    files[python_host.FILE_NAME] = python_host.print_host(module, sources)
    return files | target.support_files()
