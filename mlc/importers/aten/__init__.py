"""The ATen operators that mlc knows, each lowered by a short function."""

from importlib import import_module
from pkgutil import iter_modules

from mlc.importers.aten.call import LOWERINGS

__all__ = ["LOWERINGS"]

for _module in iter_modules(__path__):
    import_module(f"{__name__}.{_module.name}")
