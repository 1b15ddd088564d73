"""linalg's ops. Each is a nest of loops, an index map for each operand, and a scalar body."""

import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import Operation, SSAValue
from xdsl.ir.affine import AffineConstantExpr, AffineDimExpr, AffineMap, AffineSymExpr

from mlc.dialects import core, expr, indexing, scalar
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.types import DType, type_of
from mlc.dialects.upstream.contractions import Access, contraction
from mlc.dialects.upstream.scalars import FUNCTIONS, Folder, Unsupported

PRODUCTS = {
    "matmul": "mk,kn,mn",
    "batch_matmul": "bmk,bkn,bmn",
    "matvec": "mk,k,m",
    "vecmat": "k,kn,n",
    "dot": "k,k,",
    "batch_matvec": "bmk,bk,bm",
    "matmul_transpose_a": "km,kn,mn",
    "matmul_transpose_b": "mk,nk,mn",
    "batch_matmul_transpose_b": "bmk,bnk,bmn",
    "contract": ",,",
}
WINDOWED = re.compile(r"(depthwise_conv_\dd|conv_\dd|pooling)_([ngcdhw]+)_([gfcdhwm]+|sum|max|min)")
ELEMENTWISE = {
    **{name: f"math.{name}" for name in ("exp", "log", "sqrt", "rsqrt", "tanh", "erf", "powf")},
    **{name: f"arith.{name}f arith.{name}i" for name in ("add", "sub", "mul")},
    **{name: f"arith.{name}imumf arith.{name}si" for name in ("max", "min")},
    **{"div": "arith.divf arith.divsi", "abs": "math.absf", "negf": "arith.negf"},
    "select": "arith.select",
}
"""Named ops that are one scalar op: for floats, and if that differs, for integers."""
COPIES = ("copy", "fill", "transpose", "broadcast")
_KINDS = {f: kind for kind, f in scalar.REDUCTIONS.items()}
_KINDS |= {"arith.maxnumf": "max", "arith.minnumf": "min"}


class Term(NamedTuple):
    """What a body gives an output: a value, or with a `combiner`, one to reduce into it."""

    value: SSAValue | None
    combiner: str | None = None


def affine(map: AffineMap, operands: Sequence[Any]) -> tuple[Any, ...]:
    def walk(node: Any) -> Size:
        if isinstance(node, AffineConstantExpr):
            return node.value
        if isinstance(node, AffineDimExpr):
            return operands[node.position]
        if isinstance(node, AffineSymExpr):
            return operands[map.num_dims + node.position]
        a, b, kind = walk(node.lhs), walk(node.rhs), node.kind.name
        if kind in ("Add", "Mul"):
            return a + b if kind == "Add" else a * b
        if not (isinstance(b, int) and b > 0):
            raise Unsupported(f"the divisor {b}")
        return {"Mod": a % b, "FloorDiv": a // b, "CeilDiv": expr.ceil_div(a, b)}[kind]

    return tuple(walk(node) for node in map.results)


def setting(op: Operation, name: str) -> Any:
    return op.properties.get(name, op.attributes.get(name))


def integers(attribute: Any) -> list[int]:
    """Custom and generic syntax hold these in different ways."""
    if hasattr(attribute, "get_values"):
        return list(attribute.get_values())
    return [item.value.data for item in attribute.data]


def index_maps(op: Operation, ranks: list[int]) -> list[Index]:
    """For each operand, its element at the point `d0, d1, ...` of the op's loops."""
    name = op.name.removeprefix("linalg.")
    loops = list(map(expr.symbol, indexing.dim_names(max(*ranks, 16))))
    if given := setting(op, "indexing_maps"):
        symbols = list(map(expr.symbol, indexing.dim_names(given.data[0].data.num_dims)))
        return [affine(each.data, symbols) for each in given]
    if name in PRODUCTS:
        parts = PRODUCTS[name].split(",")
        letters = dict(zip(dict.fromkeys(parts[2] + "k"), loops))
        return [tuple(letters[letter] for letter in part) for part in parts]
    if found := WINDOWED.fullmatch(name):
        return _window_maps(op, found[1], found[2], found[3], loops)
    maps: list[Index] = [(*loops[:rank],) for rank in ranks]
    if name == "transpose":
        maps[1] = tuple(loops[dim] for dim in integers(setting(op, "permutation")))
    elif name in ("broadcast", "reduce"):
        dims = integers(setting(op, "dimensions"))
        kept = tuple(loops[dim] for dim in range(max(ranks)) if dim not in dims)
        maps = [whole if len(whole) == max(ranks) else kept for whole in maps]
    return maps


def _window_maps(
    op: Operation, kind: str, image: str, weight: str, loops: list[Any]
) -> list[Index]:
    """The name gives the layouts. A capital is the tap of a spatial dimension."""
    spatial = [letter for letter in image if letter in "dhw"]
    weight = "".join(spatial) if kind == "pooling" else weight
    multiplier = "m" if "m" in weight else ""
    result = image.replace("c", "f") if "f" in weight else image + multiplier
    weight = "".join(letter.upper() if letter in spatial else letter for letter in weight)
    at = dict(zip(dict.fromkeys(result + weight), loops))
    steps = (setting(op, key) for key in ("strides", "dilations"))
    strides, dilations = ([1] * len(spatial) if x is None else integers(x) for x in steps)
    windows = {x: s * at[x] + d * at[x.upper()] for x, s, d in zip(spatial, strides, dilations)}
    layouts = ((image, at | windows), (weight, at), (result, at))
    return [tuple(positions[letter] for letter in layout) for layout, positions in layouts]


def named_body(build: Folder, op: Operation, args: list[SSAValue]) -> Term:
    """For an op whose name, or whose `{ arith.addf }`, says what it computes."""
    name, inputs, dtype = op.name.removeprefix("linalg."), args[:-1], type_of(args[-1]).dtype
    if "unsigned" in str(setting(op, "cast")):
        raise Unsupported("unsigned casts")
    if name == "elementwise":
        name = re.findall(r"<(\w+?)(?:_signed)?>", str(setting(op, "kind")))[0]
        if name not in ELEMENTWISE:
            raise Unsupported(str(setting(op, "kind")))

    def chosen(key: str) -> str:
        if key == "add" and dtype is DType.i1:
            return "arith.ori"
        return ELEMENTWISE[key].split()[0 if dtype.is_float else -1]

    if name in ("reduce", "map"):
        (payload,) = (key for key in op.attributes if key != "dimensions")
        if name == "reduce":
            return Term(inputs[0], payload)
        return Term(build.scalar(payload, inputs, dtype, False))
    if name in ELEMENTWISE:
        return Term(build.scalar(chosen(name), inputs, dtype, False))
    inputs = [build.cast(x if dtype is DType.i1 else build.signed(x), dtype) for x in inputs]
    if name in COPIES:
        return Term(inputs[0])
    if name.startswith("pooling"):
        return Term(inputs[0], chosen(name[-3:].replace("sum", "add")))
    return Term(build.scalar(chosen("mul"), inputs, dtype, False), chosen("add"))


class Nest:
    """The loops of one op. `equate` is told of each two sizes that have to be the same."""

    def __init__(
        self, build: Folder, op: Operation, operands: list[SSAValue], equate: Callable[..., None]
    ) -> None:
        maps = index_maps(op, [len(type_of(x).shape) for x in operands])
        self.build, self.accesses = build, [Access(*x) for x in zip(operands, maps, strict=True)]
        sizes: dict[int, Size] = {}
        for value, at in self.accesses:
            for position, size in zip(at, type_of(value).shape, strict=True):
                if (atom := expr.as_atom(position)) and atom.kind == "symbol":
                    equate(sizes.setdefault(int(atom.text[1:]), size), size)
        count = 1 + max((n for access in self.accesses for n in access.loops), default=-1)
        self.domain: Shape = tuple(sizes[loop] for loop in range(count))
        self.args = [self.spread(access) for access in self.accesses]
        """The operands as values that broadcast to the domain."""

    def spread(self, access: Access) -> SSAValue:
        groups = [[loop] if loop in access.loops else [] for loop in range(len(self.domain))]
        return access.over(self.build, self.domain, groups)

    def result(self, number: int, term: Term) -> SSAValue:
        """The new value of the operand at `number`, which is an output."""
        build, output = self.build, self.accesses[number]
        reduced = {n for n in range(len(self.domain)) if n not in output.loops}
        value, combiner = term
        if value is None or (not combiner and any(self.domain[loop] != 1 for loop in reduced)):
            raise Unsupported("a reduction whose body does not combine the total with one term")
        if combiner:
            value = self.reduce(value, combiner, reduced, self.args[number])
        shape = type_of(output.value).shape
        if len(output.loops) != sum(i != 0 or size != 1 for i, size in zip(output.at, shape)):
            raise Unsupported("an output that is only partly written")
        point = dict(zip(output.at, indexing.identity(shape)))
        names = map(expr.symbol, indexing.dim_names(len(self.domain)))
        index = tuple(0 if n in reduced else point[name] for n, name in enumerate(names))
        return build.view(value, indexing.broadcast(index, type_of(value).shape), shape)

    def reduce(self, term: SSAValue, combiner: str, loops: set[int], start: SSAValue) -> SSAValue:
        build, dtype = self.build, type_of(start).dtype
        kind = _KINDS.get(FUNCTIONS.get(combiner, combiner))
        if dtype is DType.i1:
            kind = {"arith.ori": "max", "arith.andi": "min"}.get(combiner)
        if kind is None or combiner.endswith("ui"):
            raise Unsupported(f"a reduction by {combiner}")

        def folded(kind: str, terms: SSAValue) -> SSAValue:
            terms = build.expand(terms, self.domain)
            return build.reduce(kind, terms, list(loops), type_of(terms).dtype)

        neutral = scalar.reduction_identity(kind, dtype)
        if combiner.endswith("numf"):  # These skip NaNs, and give one only if there is no number.
            total = folded(kind, build.map("where", build.is_nan(term), neutral, term, dtype=dtype))
            total = build.map("where", folded("min", build.is_nan(term)), start, total, dtype=dtype)
        else:
            factors = self.factors(term) if kind == "sum" else None
            product = factors and contraction(build, *factors, self.domain, loops, dtype)
            total = product or folded(kind, term)
            if core.constant_of(start) == neutral:
                return total
        return build.scalar(combiner, [start, total], dtype, False)

    def factors(self, term: SSAValue) -> tuple[Access, Access] | None:
        """The two operands that `term` is the product of, perhaps after they are widened."""
        if not (isinstance(op := term.owner, core.MapOp) and op.function == "mul"):
            return None
        found = []
        for x in op.operands:
            is_cast = isinstance(x.owner, core.MapOp) and x.owner.function == "cast"
            source = x.owner.operands[0] if is_cast and x not in self.args else x  # pyright: ignore
            found += [access for access, arg in zip(self.accesses, self.args) if arg is source][:1]
        return (found[0], found[1]) if len(found) == 2 else None


def softmax(build: Folder, x: SSAValue, dim: int) -> SSAValue:
    powers = build.map("exp", build.map("sub", x, build.reduce("max", x, [dim])))
    return build.map("div", powers, build.reduce("sum", powers, [dim]), dtype=type_of(x).dtype)
