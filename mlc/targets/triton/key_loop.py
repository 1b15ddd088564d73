"""What kernels that walk over keys share. A head is cut into powers of two: 72 becomes 64 + 16."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import SSAValue

from mlc.dialects import expr, graph, indexing, kernel
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Bound
from mlc.dialects.types import DType, type_of
from mlc.errors import InvalidIRError
from mlc.targets.integers import next_power_of_two
from mlc.targets.tensor_maps import window_of
from mlc.targets.triton import spelling
from mlc.targets.triton.tile_code import TileCode


def pieces(window: SSAValue) -> list[tuple[int, int]]:
    """The start and the width of at most two pieces that cover the head."""
    width = type_of(window).shape[-1]
    assert isinstance(width, int)
    whole = max(next_power_of_two(width), 16)
    rest = max(next_power_of_two(width - whole // 2), 16)
    # The products of fp32 have two accumulators, and those of a wide head would not fit at once.
    is_cut = rest < whole // 2 or (type_of(window).dtype is DType.f32 and whole > 64)
    return [(0, whole // 2), (whole // 2, rest)] if is_cut else [(0, whole)]


def padded_width(window: SSAValue) -> int:
    return sum(pieces(window)[-1])


class KeyLoopCode:
    """Starts a tile. `summed` are the matrices whose rows the results are weighted sums of."""

    def __init__(self, code: TileCode, summed: Sequence[SSAValue]) -> None:
        self.code, self.summed, definition = code, summed, code.kernel
        self.op = kernel.main_loop(definition, graph.KeyLoop)
        self.rows, self.step = definition.tile["m"], definition.tile["k"]
        self.dtype = type_of(summed[0]).dtype
        self.dot = spelling.dot(self.dtype)
        self.visible: list[str] = []
        """The conditions under which a row sees a key."""
        if definition.tile["n"] != padded_width(summed[0]):
            raise InvalidIRError(f"@{definition.symbol}: tile.n must be {padded_width(summed[0])}")
        counts = definition.tile_counts
        batch = {name: count for name, count in counts.items() if name not in ("m", "n")}
        code.split("block", {**batch, "tile_m": counts["m"]})
        code.span("m", f"tile_m * {self.rows}", self.rows, is_column=False)
        for pair, left in enumerate(self.op.operands[: 2 * self.op.scores : 2]):
            for number, piece in enumerate(pieces(left)):
                loaded = _load(code, left, "m", self.rows, piece)
                code.lines.append(f"left{pair}_{number} = {loaded}")
        for result, matrix in enumerate(summed):
            for number, (_, width) in enumerate(pieces(matrix)):
                code.lines.append(f"sum{result}_{number} = {spelling.zeros(self.rows, width)}")

    @contextmanager
    def walk(self, triangle: str | None, scale: float = 1.0) -> Iterator[list[str]]:
        """Opens the loop and runs the region. Gives what that returns."""
        code, op, rows, step = self.code, self.op, self.rows, self.step
        keys = spelling.index(op.keys)
        first, end, steps = "0", keys, op.steps
        if triangle == "lower":
            end = f"tl.minimum({keys}, (tile_m + 1) * {rows})"
            self.visible.append("(k <= m)")
        elif triangle == "upper":
            first = f"tile_m * {rows} // {step} * {step}"
            self.visible.append("(k >= m)")
        if op.keys % step != 0:
            self.visible.append(f"(k < {keys})")
        if isinstance(op, kernel.Attention) and op.skips:
            code.add(op.steps_for(op.skipped))
            # A row past the end loads 0, and must not count.
            is_row = f"m < {spelling.index(op.score_shape[-2])}"
            front, back = (
                f"tl.min(tl.where({is_row}, {code.names[x]}, {keys}))" for x in op.skipped
            )
            first = f"tl.maximum({front}, 0) // {step} * {step}"
            end, steps = f"tl.minimum({end}, {keys} - {back})", op.steps_for(op.returned)
        with code.block(f"for start in range({first}, {end}, {step}):"):
            code.span("key", f"tl.cast(start, {code.index_type})", step, is_column=False)
            code.span("k", f"tl.cast(start, {code.index_type})", step, is_column=True)
            for pair, (right, argument) in enumerate(zip(op.operands[1::2], op.body.args)):
                scores = code.define(argument, spelling.zeros(rows, step))
                for number, piece in enumerate(pieces(right)):
                    left, loaded = f"left{pair}_{number}", _load(code, right, "key", step, piece)
                    code.lines.append(f"{scores} = {self.dot}({left}, {loaded}.T, {scores})")
                if scale != 1:
                    code.lines.append(f"{scores} *= {scale!r}")
            code.add(steps)
            yield [f"tl.broadcast_to({code.names[x]}, [{rows}, {step}])" for x in op.returned]

    def hidden(self, value: str, fill: str) -> str:
        """`value`, with `fill` for the keys that a row does not see."""
        return f"tl.where({' & '.join(self.visible)}, {value}, {fill})" if self.visible else value

    def add_weighted(self, result: int, weights: str, shrink: str = "") -> None:
        code, matrix = self.code, self.summed[result]
        code.lines.append(f"weights = ({weights}).to({spelling.type_name(self.dtype)})")
        for number, piece in enumerate(pieces(matrix)):
            total, loaded = f"sum{result}_{number}", _load(code, matrix, "key", self.step, piece)
            code.lines.append(f"{total} = {self.dot}(weights, {loaded}, {total}{shrink})")

    def finish(self, factor: str = "") -> None:
        """Runs the epilogue on each piece of the head."""
        code = self.code
        for number, (start, width) in enumerate(pieces(self.summed[0])):
            code.span("n", f"tl.cast({start}, {code.index_type})", width, is_column=True)
            for result in range(len(self.summed)):
                code.define(self.op.results[result], f"sum{result}_{number}{factor}")
            code.add(kernel.epilogue_of(code.kernel))


def _load(code: TileCode, value: SSAValue, row: str, rows: int, piece: tuple[int, int]) -> str:
    """A `[rows, width]` tile of q, k or v."""
    window, (start, width) = window_of(value), piece
    *batch, length, head = window.type.shape
    names = list(code.kernel.extents.items())[:-2]
    position: list[Size] = [
        expr.index(name, n) // (n // own) for (name, n), own in zip(names, batch)
    ]
    corner = window.offset + indexing.offset(
        (*position, expr.symbol(row), start), window.type.strides
    )
    columns = f"tl.arange(0, {width})[None, :]"
    tests = spelling.conditions([Bound(expr.symbol(row), length)]) if length % rows != 0 else []
    if not expr.non_negative(head - start - width):
        tests.append(f"({columns} < {head - start})")
    pointers = f"{code.names[window.operands[0]]} + {spelling.operand(corner)} + {columns}"
    mask = f", mask={' & '.join(tests)}, other=0" if tests else ""
    return f"tl.load(tl.broadcast_to({pointers}, [{rows}, {width}]){mask})"
