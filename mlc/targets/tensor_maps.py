"""Descriptors for the tensor memory accelerator (TMA)."""

from typing import Any, NamedTuple

from xdsl.ir import BlockArgument, SSAValue

from mlc.dialects import expr
from mlc.dialects.core import StridedOp
from mlc.dialects.expr import Size
from mlc.dialects.kernel import Kernel
from mlc.dialects.patches import Patches
from mlc.errors import InvalidIRError

SWIZZLE_BYTES = 128


class TensorMap[B](NamedTuple):
    """A view of a kernel's buffer, in elements, with the contiguous dimension first.

    A target gives the buffer's position, and sizes as expressions. A launch holds the buffer
    itself, and integers.
    """

    buffer: B
    offset: Any
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    box: tuple[int, ...]
    corners: tuple[tuple[int, int], ...] = ()
    """For a convolution's image: the first and last positions of the filter, and their steps."""


def promoted_bytes(row_bytes: int, pitch_bytes: int) -> int:
    """How much L2 fetches at once. More pays where the next step reads it: long, aligned rows."""
    return 256 if row_bytes >= 512 and pitch_bytes % 256 == 0 else 128


def window_of(value: SSAValue) -> StridedOp:
    assert isinstance(value.owner, StridedOp)
    return value.owner


def is_column_major(value: SSAValue) -> bool:
    """Whether a matmul's operand is contiguous along its second last dimension."""
    return window_of(value).type.strides[-1] != 1


def tensor_map(value: SSAValue, batch_dims: list[int], box_rows: int) -> TensorMap:
    """Boxes of `box_rows` rows of 128 bytes. A broadcast dimension gets size 1."""
    window = window_of(value)
    shape, strides = window.type.shape, window.type.strides
    unit = 16 // window.type.dtype.size
    dims = [*((-2, -1) if is_column_major(value) else (-1, -2)), *batch_dims]
    moving = [dim for dim in dims[1:] if strides[dim] != 0 and shape[dim] != 1]
    aligned = all(size % unit == 0 for size in (window.offset, *(strides[dim] for dim in moving)))
    if strides[dims[0]] != 1 or not aligned or (dims[1] not in moving and shape[dims[1]] != 1):
        raise InvalidIRError(f"{window.type} needs contiguous rows at multiples of 16 bytes")
    buffer = window.operands[0]
    assert isinstance(buffer, BlockArgument)
    return TensorMap(
        buffer.index,
        window.offset,
        (shape[dims[0]], *(shape[dim] if dim in moving else 1 for dim in dims[1:])),
        (1, *(strides[dim] if dim in moving else unit for dim in dims[1:])),
        (SWIZZLE_BYTES // window.type.dtype.size, box_rows, *[1] * len(batch_dims)),
    )


def moving_batch_dims(definition: Kernel) -> list[int]:
    """The batch dimensions that a kernel's tensor maps have, innermost first."""
    extents = list(definition.extents.values())[:-2]
    return [dim for dim in reversed(range(len(extents))) if extents[dim] != 1]


def batch_coordinates(definition: Kernel, held: TensorMap) -> list[Size]:
    """Several heads of the queries may share one of the keys, and a broadcast shares all."""
    return [
        0 if size == 1 else expr.symbol(f"b{dim}") // (definition.extents[f"b{dim}"] // size)
        for dim, size in zip(moving_batch_dims(definition), held.shape[2:])
    ]


def image_map(value: SSAValue, patches: Patches, pixels: int) -> TensorMap:
    """Boxes of `pixels` consecutive positions of a filter, for one of its taps."""
    whole = tensor_map(value, [1, 0], pixels)
    if is_column_major(value) or whole.shape != window_of(value).type.shape[::-1]:
        raise InvalidIRError(f"the image {value.type} needs contiguous channels and no broadcast")
    lower = (-patches.padding[1], -patches.padding[0])
    upper = (patches.padding[1] - patches.reach(1), patches.padding[0] - patches.reach(0))
    return whole._replace(corners=(lower, upper, (patches.stride[1], patches.stride[0])))


def woven(held: TensorMap) -> TensorMap:
    """Boxes of 32 rows, ordered so that each thread of a product gets 8 consecutive columns."""
    (width, rows, *batch), (_, step, *steps) = held.shape, held.strides
    return held._replace(
        shape=(width, 2, rows // 8, 4, *batch),
        strides=(1, step, 8 * step, 2 * step, *steps),
        box=(held.box[0], 2, 4, 4, *held.box[2:]),
    )
