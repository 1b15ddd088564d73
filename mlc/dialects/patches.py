"""A convolution as a matmul whose left operand is read through an index map."""

from typing import NamedTuple, Self

from mlc.dialects import expr
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Shape
from mlc.dialects.literals import Record
from mlc.dialects.op import require


def window_count(size: Size, taps: Size, stride: int, padding: int, dilation: int) -> Size:
    """How many positions a filter takes along one dimension of an image."""
    return (size + 2 * padding - dilation * (taps - 1) - 1) // stride + 1


class Patches(NamedTuple):
    """Each entry is `(down, across)`.

    The left operand is an image `[N, H, W, C]`, and row `m` of the product is output pixel `m`.
    The right operand is `[taps, C, columns]`: a matrix for each position in the filter.
    """

    filter: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]
    dilation: tuple[int, int]

    @classmethod
    def of(cls, record: Record) -> Self:
        require(set(record) == set(cls._fields), f"patches must have {', '.join(cls._fields)}")
        for name, pair in record.items():
            is_pair = type(pair) is tuple and [type(n) for n in pair] == [int, int]
            least = 0 if name == "padding" else 1
            require(is_pair and min(pair) >= least, f"{name} must be two sizes")
        return cls(**record)

    @property
    def taps(self) -> int:
        return self.filter[0] * self.filter[1]

    def reach(self, axis: int) -> int:
        """How far the filter's last tap is from its first."""
        return (self.filter[axis] - 1) * self.dilation[axis]

    def pixels(self, image: Shape) -> Shape:
        """`[N, P, Q]`, the positions of the filter."""
        steps = (self.stride, self.padding, self.dilation)
        return image[0], *map(window_count, image[1:3], self.filter, *steps)

    def rows(self, image: Shape) -> Size:
        return expr.product(self.pixels(image))

    def source(self, axis: int, pixel: Size, tap: Size) -> Size:
        """The image's row (`axis` 0) or column that a tap reads. It may lie in the padding."""
        return pixel * self.stride[axis] + tap * self.dilation[axis] - self.padding[axis]
