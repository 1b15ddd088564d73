"""The `host` dialect: buffers, and launches that write into them."""

from collections.abc import Hashable, Iterable

from xdsl.ir import Dialect

from mlc.dialects import expr, kernel
from mlc.dialects.expr import Size
from mlc.dialects.op import Op, Property, require
from mlc.dialects.types import TensorType, type_of
from mlc.errors import unknown_name

ALIGNMENT = 256
"""Of every buffer in the arena, in bytes."""
BLOCK_BYTES = 20 << 20
"""PyTorch's allocator takes memory in pieces of this size, so a freed block suits other tensors."""
ORDERS = ("alone", "leads", "follows")


class AllocOp(Op):
    """A new, uninitialised tensor from PyTorch's allocator."""

    name = "host.alloc"
    syntax = ""


class ReuseOp(AllocOp):
    """As `host.alloc`, but in its operand's memory if nothing outside the function holds that."""

    name = "host.reuse"
    syntax = "%"

    def check(self) -> None:
        old = type_of(self.operands[0])
        require((old.dtype, old.span) == (self.type.dtype, self.type.span), "needs a like buffer")


class KeepOp(Op):
    """Does nothing, but its operand is not freed before it."""

    name = "host.keep"
    syntax = "%"
    result_count = 0


class TemporaryOp(Op):
    """A buffer at `offset` bytes into the arena. It does not survive an extern call."""

    name = "host.temporary"
    syntax = "at $offset"
    offset = Property[Size]()

    def check(self) -> None:
        require(self.offset % ALIGNMENT == 0, f"the offset must be a multiple of {ALIGNMENT}")


class LaunchOp(kernel.Invocation):
    """Starts `blocks` thread blocks of a kernel on its input and output buffers."""

    name = "host.launch"
    syntax = "@callee(%*) blocks $blocks"
    result_count = 0
    blocks = Property[Size]()
    order = Property[str]("alone")
    """One that `"follows"` may run beside those before it, back to the one that `"leads"`."""

    def check(self) -> None:
        require(self.order in ORDERS, unknown_name("order", self.order, ORDERS))


def arena_bytes(buffer: TensorType) -> Size:
    return expr.round_up(buffer.span * buffer.dtype.size, ALIGNMENT)


def blocks_of[Item](items: Iterable[tuple[Item, Hashable, int]]) -> list[list[Item]]:
    """Each item has a kind and a size in bytes. Those of a kind fill one block after another."""
    blocks: list[list[Item]] = []
    filling: dict[Hashable, tuple[list[Item], int]] = {}
    for item, kind, size in items:
        members, filled = filling.get(kind, (None, 0))
        if members is None or filled + size > BLOCK_BYTES:
            members, filled = [], 0
            blocks.append(members)
        members.append(item)
        filling[kind] = members, filled + size
    return blocks


HOST = Dialect("host", [AllocOp, ReuseOp, KeepOp, TemporaryOp, LaunchOp])
