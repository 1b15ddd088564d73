"""Where the values that are in memory lie."""

from typing import NamedTuple

from xdsl.ir import SSAValue

from mlc.dialects import indexing
from mlc.dialects.expr import Size
from mlc.dialects.indexing import Index, Shape
from mlc.dialects.types import TensorType, tensor, type_of
from mlc.transforms.rewriting import through_views


class Place(NamedTuple):
    """Where a value lies: in the memory of `root`."""

    root: SSAValue
    strides: Shape
    start: Size = 0

    def address(self, index: Index) -> Size:
        return self.start + indexing.offset(index, self.strides)


class Places(dict[SSAValue, Place]):
    def window(self, value: SSAValue) -> Place | None:
        """The place of a value in memory, or of a view of one if strides can express that."""
        if value in self:
            return self[value]
        source, index = through_views(value)
        if (place := self.get(source)) is None:
            return None
        strided = indexing.as_strides(place.address(index), type_of(value).shape)
        return Place(place.root, *strided) if strided else None

    def of_operand(self, value: SSAValue) -> Place:
        """As `window`, once `Nodes` has copied the operands that have none."""
        place = self.window(value)
        assert place is not None
        return place

    def buffer_type(self, root: SSAValue) -> TensorType:
        return tensor(type_of(root).dtype, type_of(root).shape, self[root].strides)
