"""The `host` dialect: buffers, and launches that write into them."""

from xdsl.ir import Dialect

from mlc.dialects import expr, kernel
from mlc.dialects.expr import Size
from mlc.dialects.op import Op, Property, require
from mlc.dialects.types import TensorType

ALIGNMENT = 256
"""Of every buffer in the arena, in bytes."""


class AllocOp(Op):
    """A new, uninitialised tensor from PyTorch's allocator."""

    name = "host.alloc"
    syntax = ""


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


def arena_bytes(buffer: TensorType) -> Size:
    return expr.round_up(buffer.span * buffer.dtype.size, ALIGNMENT)


HOST = Dialect("host", [AllocOp, TemporaryOp, LaunchOp])
