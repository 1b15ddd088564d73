"""The ATen operators that mlc knows, each lowered by a short function."""

from mlc.importers.aten import creation, linear, lookups, pointwise, reductions, views
from mlc.importers.aten.call import LOWERINGS

__all__ = ["LOWERINGS", "creation", "linear", "lookups", "pointwise", "reductions", "views"]
