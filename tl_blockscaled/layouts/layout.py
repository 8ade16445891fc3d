"""Defines a layout as named axes that are split into digits, which are then put in another order."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

Index = Any
"""This is an int, an integer tensor or a TIR expression. Layouts need only `+ * // %` of it."""


Order = Literal["row_major", "col_major"]


@dataclass(frozen=True)
class Digit:
    """Stands for `axis // step % size`. With no size it is all that is left of the axis, `axis // step`."""

    axis: str
    step: int = 1
    size: int | None = None

    def of(self, coordinate: Index) -> Index:
        quotient = coordinate if self.step == 1 else coordinate // self.step
        return quotient if self.size is None else quotient % self.size


@dataclass(frozen=True, repr=False)
class Layout:
    """Maps the indices of a padded array to flat offsets, and back.

    An offset is the mixed-radix number made of `digits`, most significant first. So a row-major matrix has
    the digits `(Digit("row"), Digit("col"))`. Each axis has one digit without a size, which lets a layout
    serve every shape; shapes are padded to whole tiles. A shape and an index may hold ints, tensors or TIR
    expressions, so the host and the kernel use the same object.
    """

    name: str
    axes: tuple[str, ...]
    digits: tuple[Digit, ...]

    def __post_init__(self) -> None:
        if len(set(self.axes)) != len(self.axes):
            raise ValueError(f"layout {self.name} names an axis twice: {self.axes}")
        for digit in self.digits:
            if digit.axis not in self.axes:
                raise ValueError(f"layout {self.name} has a digit of {digit.axis!r}, not one of {self.axes}")
        for axis in self.axes:
            self._check_digits_cover(axis)

    def __repr__(self) -> str:
        return f"Layout({self.name!r})"

    @property
    def tile(self) -> tuple[int, ...]:
        """Gives the multiple to which each axis is padded."""
        return tuple(self._digits_of(axis)[0].step for axis in self.axes)

    def tiles(self, shape: Sequence[Index]) -> tuple[Index, ...]:
        """Counts the tiles along each axis of an array of `shape`, a partial one included."""
        self._check_rank(shape, "shape")
        return tuple((extent + (tile - 1)) // tile for extent, tile in zip(shape, self.tile, strict=True))

    def padded_shape(self, shape: Sequence[Index]) -> tuple[Index, ...]:
        """Rounds `shape` up to whole tiles."""
        return tuple(count * tile for count, tile in zip(self.tiles(shape), self.tile, strict=True))

    def size(self, shape: Sequence[Index]) -> Index:
        """Counts the elements of storage for an array of `shape`, padding included."""
        return math.prod(self.padded_shape(shape))

    def offset(self, index: Sequence[Index], shape: Sequence[Index]) -> Index:
        """Says where `index` lies in the storage of an array of `shape`."""
        self._check_rank(index, "index")
        coordinates = dict(zip(self.axes, index, strict=True))
        terms = zip(self.digits, self._strides(shape), strict=True)
        return sum(digit.of(coordinates[digit.axis]) * stride for digit, stride in terms)

    def index(self, offset: Index, shape: Sequence[Index]) -> tuple[Index, ...]:
        """Undoes `offset`. An offset in the padding gives an index beyond `shape`."""
        coordinates: dict[str, Index] = dict.fromkeys(self.axes, 0)
        remainder = offset
        for digit, radix in zip(self.digits[:0:-1], self._radices(shape)[:0:-1], strict=True):
            coordinates[digit.axis] = coordinates[digit.axis] + remainder % radix * digit.step
            remainder = remainder // radix
        leading = self.digits[0]
        coordinates[leading.axis] = coordinates[leading.axis] + remainder * leading.step
        return tuple(coordinates.values())

    def pack(self, array: torch.Tensor) -> torch.Tensor:
        """Copies `array` to flat storage in this layout, with zeros in the padding."""
        padded = array.new_zeros(self.padded_shape(array.shape))
        padded[tuple(slice(extent) for extent in array.shape)] = array
        radices, by_axis = self._radices(array.shape), self._positions_by_axis()
        split = padded.view([radices[position] for position in by_axis])
        return split.permute([by_axis.index(position) for position in range(len(by_axis))]).reshape(-1)

    def unpack(self, storage: torch.Tensor, shape: Sequence[int]) -> torch.Tensor:
        """Undoes `pack`, and gives a contiguous array of `shape`."""
        if storage.numel() != self.size(shape):
            raise ValueError(
                f"shape {tuple(shape)} takes {self.size(shape)} elements in layout {self.name}, "
                f"not {storage.numel()}"
            )
        split = storage.reshape(self._radices(shape)).permute(self._positions_by_axis())
        padded = split.reshape(self.padded_shape(shape))
        return padded[tuple(slice(extent) for extent in shape)].contiguous()

    def index_map(self, *shape: Index) -> Any:
        """Gives `offset` as a TVM IndexMap, from one index per axis to one offset."""
        return _index_map(self.axes, lambda *index: [self.offset(index, shape)])

    def inverse_index_map(self, *shape: Index) -> Any:
        """Gives `index` as a TVM IndexMap, from one offset to one index per axis."""
        return _index_map(("offset",), lambda offset: list(self.index(offset, shape)))

    def _digits_of(self, axis: str) -> list[Digit]:
        """Lists the digits of one axis, most significant first."""
        own = (digit for digit in self.digits if digit.axis == axis)
        return sorted(own, key=lambda digit: (digit.size is not None, -digit.step))

    def _positions_by_axis(self) -> list[int]:
        """Lists the positions in `digits`, in the order that a row-major array has them."""
        # torch.compile cannot compare the digits themselves.
        places = [(digit.axis, digit.step) for digit in self.digits]
        return [places.index((axis, digit.step)) for axis in self.axes for digit in self._digits_of(axis)]

    def _radices(self, shape: Sequence[Index]) -> list[Index]:
        tiles = dict(zip(self.axes, self.tiles(shape), strict=True))
        return [tiles[digit.axis] if digit.size is None else digit.size for digit in self.digits]

    def _strides(self, shape: Sequence[Index]) -> list[Index]:
        radices = self._radices(shape)
        return [math.prod(radices[position + 1 :]) for position in range(len(radices))]

    def _check_rank(self, values: Sequence[Index], what: str) -> None:
        if len(values) != len(self.axes):
            raise ValueError(f"layout {self.name} has the axes {self.axes}; got the {what} {tuple(values)}")

    def _check_digits_cover(self, axis: str) -> None:
        digits = self._digits_of(axis)
        if sum(digit.size is None for digit in digits) != 1:
            raise ValueError(f"layout {self.name}: axis {axis!r} needs exactly one digit without a size")
        covered = 1
        for digit in reversed(digits):
            if digit.size is not None and digit.size < 2:
                raise ValueError(f"layout {self.name}: {digit} needs a size of at least 2")
            if digit.step != covered:
                raise ValueError(
                    f"layout {self.name}: the digits of {axis!r} overlap or leave a gap; "
                    f"the next needs step {covered}, not {digit.step}"
                )
            covered *= digit.size or 1


def _index_map(names: Sequence[str], function: Callable[..., list[Index]]) -> Any:
    import tilelang  # noqa: F401  - It brings TVM with it, which takes a second.
    from tvm.tirx import IndexMap

    # TVM names a map's variables after the function's parameters.
    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in names]
    function.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return IndexMap.from_func(function)
