"""Says which lane of a warp holds which element of a matrix."""

import math
from dataclasses import dataclass
from functools import cached_property

from ..layouts import Digit, Index, Layout

_AXES = ("row", "col")


@dataclass(frozen=True)
class LaneMap:
    """Deals a matrix out to the lanes of a warp, each element to exactly one.

    `lane` and `element` are mixed-radix numbers made of digits of "row" and "col", most significant first.
    Elements count through a lane's registers from the least significant bits. The methods take ints, tensors
    or TIR expressions.
    """

    lane: tuple[Digit, ...]
    element: tuple[Digit, ...]

    def __post_init__(self) -> None:
        self._layout.size(self.shape)  # Building the layout refuses digits that overlap or leave a gap.

    @cached_property
    def shape(self) -> tuple[int, ...]:
        digits = self.lane + self.element
        return tuple(_count(tuple(digit for digit in digits if digit.axis == axis)) for axis in _AXES)

    @property
    def lanes(self) -> int:
        return _count(self.lane)

    @property
    def elements(self) -> int:
        """Counts the elements in each lane."""
        return _count(self.element)

    @property
    def vector_width(self) -> int:
        """Gives the length of the runs of a lane's elements that lie side by side in a row."""
        width = 1
        for digit in reversed(self.element):
            if (digit.axis, digit.step) != ("col", width):
                break
            width *= digit.size or 1
        return width

    def position(self, lane: Index, element: Index) -> tuple[Index, ...]:
        """Gives the row and column of a lane's nth element."""
        return self._layout.index(lane * self.elements + element, self.shape)

    def owner(self, row: Index, col: Index) -> tuple[Index, Index]:
        """Gives the lane that holds [row, col], and which of its elements that is. It undoes `position`."""
        offset = self._layout.offset((row, col), self.shape)
        return offset // self.elements, offset % self.elements

    @cached_property
    def _layout(self) -> Layout:
        whole = tuple(Digit(axis, extent) for axis, extent in zip(_AXES, self.shape, strict=True))
        return Layout("lane map", _AXES, whole + self.lane + self.element)


def _count(digits: tuple[Digit, ...]) -> int:
    return math.prod(digit.size or 1 for digit in digits)
