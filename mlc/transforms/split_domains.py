"""Gives rows and columns to pointwise kernels that jump around in memory."""

from dataclasses import dataclass

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from mlc.dialects import core, expr, fused, kernel
from mlc.dialects.expr import Size
from mlc.targets.analysis import is_gathering

_FEWEST_COLUMNS = 16


@dataclass(frozen=True)
class SplitDomains(ModulePass):
    """Turns `n` into `m*columns + n` where an access is not contiguous.

    A tile can then be contiguous along `m` for one access and along `n` for another, as a
    transpose needs, and its rows share their index arithmetic. A kernel of fewer than `fewest`
    elements stays flat, because a few tiles would leave most of the GPU idle.
    """

    name = "split-domains"
    fewest: int = 1 << 16

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        sizes = core.Sizes(op)
        for definition in op.ops:
            if isinstance(definition, fused.KernelOp) and definition.schedule is None:
                is_flat = definition.anchor is None and definition.extents["m"] == 1
                is_large = sizes.hint(definition.extents["n"]) >= self.fewest
                if is_flat and is_large and (columns := _columns(definition, sizes)):
                    _split(definition, columns)


def _columns(definition: fused.KernelOp, sizes: core.Sizes) -> Size | None:
    """The length of a store's rows if they have gaps, or else the first jump of a load."""
    accesses = [op for op in definition.body.ops if isinstance(op, kernel.Access)]
    jumping = [op for op in accesses if is_gathering(op.offset, sizes)]
    if not jumping:
        return None
    stores, total = [op for op in accesses if not op.results], definition.extents["n"]
    for ops in (stores, jumping):
        divisors = [divisor for op in ops for divisor in _divisors(op.offset)]
        usable = [d for d in divisors if total % d == 0 and sizes.hint(d) >= _FEWEST_COLUMNS]
        if usable:
            return min(usable, key=sizes.hint)
    return None


def _divisors(value: Size) -> list[Size]:
    atoms = (atom for atom in expr.atoms(value) if atom.kind == "floordiv")
    return [atom.right for atom in atoms if atom.left == expr.symbol("n")]


def _split(definition: fused.KernelOp, columns: Size) -> None:
    rows = definition.extents["n"] // columns
    position = {"n": expr.index("m", rows) * columns + expr.index("n", columns)}
    for op in core.ops_of(definition.body):
        for name, value in op.literals_at(position).items():
            setattr(op, name, value)
    definition.domain = kernel.domain_of(rows, columns)
