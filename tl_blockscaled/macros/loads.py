"""Turns each way to ask for a tile into a `Window`, which TMA, cp.async or plain loads can then carry."""

import math
import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import tilelang.language as T

from ..layouts import KMAJOR_CHUNK, Index
from ..toolchain.targets import VECTOR_BYTES
from .bits import variable
from .buffers import multiple_of, simplified
from .pieces import StoredMatrix

Axes = Index | Sequence[Index]


@dataclass(frozen=True)
class Window:
    """Describes the part of a matrix that one load stages."""

    matrix: StoredMatrix
    """Its rows are those of all batches, heads or pages, end to end."""
    codes: Any
    scales: Any
    row_of: Callable[[Index], tuple[Index, Any]]
    """This gives the matrix's row for a row of the tile, and whether there is one. It is never negative."""
    k_tile: Index
    end: Index = None
    """The columns from this one on count as zero."""
    corner: tuple[Index, ...] | None = None
    """If the tile is a rectangle that only the edges of `codes` cut, this indexes its first row there."""
    block: Index = None
    """If it also starts where its chunks of scales do, this is its number among the tiles of all rows."""
    starts_on_a_tile: bool = False
    """It is set where no `first_row` has shifted the tile."""

    @property
    def column(self) -> Index:
        return self.k_tile * self.matrix.tile.stored_shape[1]

    @property
    def flat_codes(self) -> Any:
        is_flat = len(self.codes.shape) == 2
        return self.codes if is_flat else T.Tensor(self.matrix.codes_shape, self.codes.dtype, self.codes.data)

    @property
    def can_be_copied(self) -> bool:
        """Tells whether words of it can go to shared memory as they are."""
        has_chunks = not self.matrix.tile.has_scales or self.matrix.scale_layout == KMAJOR_CHUNK
        return self.end is None and has_chunks and self.matrix.row_alignment >= 4

    @property
    def is_box(self) -> bool:
        """Tells whether it is a rectangle that `T.copy` or TMA can bring, together with its scales."""
        if not self.can_be_copied or self.corner is None:
            return False
        if not self.matrix.tile.has_scales:
            return True
        blocks = self.matrix.scales_shape[1]
        ends_known = isinstance(blocks, int) or multiple_of(blocks) % KMAJOR_CHUNK.tile[1] == 0
        return self.block is not None and ends_known

    @property
    def suits_tma(self) -> bool:
        return self.is_box and self.matrix.row_alignment == VECTOR_BYTES


class Loads(ABC):
    """Offers the ways to stage a tile. In each, scales follow their rows, and what is not there is zero."""

    operand: Any

    def load(
        self,
        codes: Any,
        scales: Any,
        block: Index,
        k_tile: Index,
        *,
        batch: Axes = (),
        first_row: Index = 0,
        rows: Index = None,
        k: Index = None,
    ) -> None:
        """Stages tile [block, k_tile] of a matrix. What lies past its edges counts as zero.

        `codes` and `scales` are kernel parameters of the operand's types. `batch` indexes any leading axes,
        such as batch and head. To take only a part of the matrix, give the `rows` from `first_row` on, or the
        first `k` columns. Any of these may be known only at run time. `block` and `k_tile` are not negative.
        """
        matrix = self.operand.matrix_of(codes, scales)
        axes = self.operand.stored_axes(codes)
        index, base, count = _one_matrix(codes, axes, batch, matrix)
        height = matrix.tile.stored_shape[0]
        is_whole = isinstance(first_row, int) and first_row == 0
        top = block * height if is_whole else first_row + block * height

        def row_of(i: Index) -> tuple[Index, Any]:
            real = [top + i < count, *_all_within(index, axes)]
            real += [] if rows is None else [block * height + i < rows]
            if is_whole and not index:
                return top + i, reduce(operator.and_, real)
            return _if_real(base + top + i, [*real, top + i >= 0])

        corner = (*index, top) if rows is None else None
        starts_on_chunk = not index or multiple_of(count) % max(height, KMAJOR_CHUNK.tile[0]) == 0
        number = (base // height + block if index else block) if is_whole and starts_on_chunk else None
        self._take(Window(matrix, codes, scales, row_of, k_tile, k, corner, number, is_whole))

    def load_rows(
        self,
        codes: Any,
        scales: Any,
        row_of: Callable[[Index], Index],
        k_tile: Index,
        *,
        batch: Axes = (),
        k: Index = None,
    ) -> None:
        """Gathers row `row_of(i)` of a matrix as the tile's row i.

        A row that is negative or too large gives zeros. The other arguments are those of `load`.
        """
        _check_function("row_of", row_of, "lambda i: Order[job.row(i)]")
        matrix = self.operand.matrix_of(codes, scales)
        axes = self.operand.stored_axes(codes)
        index, base, count = _one_matrix(codes, axes, batch, matrix)

        def checked(i: Index) -> tuple[Index, Any]:
            # In an address, the expression would widen the thread's index, which ptxas then spills.
            row = _integer("row_of", row_of(variable(i)))
            return _if_real(
                base + T.cast(row, "int32"), _all_within((*index, row), (*axes[: len(index)], count))
            )

        self._take(Window(matrix, codes, scales, checked, k_tile, k))

    def load_pages(
        self,
        codes: Any,
        scales: Any,
        page_of: Callable[[Index], Index],
        block: Index,
        k_tile: Index,
        *,
        rows: Index,
        batch: Axes = (),
        k: Index = None,
    ) -> None:
        """Stages tile [block, k_tile] of a sequence of `rows` rows, which lies in pages.

        `codes` is [pages, ..., rows of a page, k], and `batch` indexes any axes in between. The sequence's
        nth page is `page_of(n)`. That is never asked for a page past the last, or past the first if there are
        no rows. A page that is negative or too large gives zeros.
        """
        _check_function("page_of", page_of, "lambda n: Table[sequence, n]")
        matrix, between = self.operand.matrix_of(codes, scales), axes_of(batch)
        if len(axes := self.operand.stored_axes(codes)) != len(between) + 2:
            raise ValueError(
                f"{codes.name} has {len(axes) + 1} axes, and needs one for pages, {len(between)} for batch, "
                "one for a page's rows and one for k; declare it as codes((pages, ..., page_rows), k)"
            )
        page_rows = axes[-1]

        def row_of(i: Index) -> tuple[Index, Any]:
            place = block * matrix.tile.stored_shape[0] + i
            page = _integer("page_of", page_of(T.max(T.min(place, rows - 1), 0) // page_rows))
            row = _flat((T.cast(page, "int32"), *between, place % page_rows), axes)
            return _if_real(row, [place < rows, *_all_within((page, *between), axes)])

        self._take(Window(matrix, codes, scales, row_of, k_tile, k))

    @abstractmethod
    def _take(self, window: Window) -> None: ...


class Loader(Loads):
    """Stands in for a tile in an author's `load`. It copies nothing, and tells the pipeline each window."""

    def __init__(self, operand: Any, take: Callable[[Window], None]) -> None:
        self.operand, self._on_window = operand, take

    def _take(self, window: Window) -> None:
        self._on_window(window)


def _one_matrix(
    codes: Any, axes: Sequence[Index], batch: Axes, matrix: StoredMatrix
) -> tuple[tuple[Index, ...], Index, Index]:
    """Gives the index of the matrix, its first row and its rows. With no index, leading axes are joined."""
    index = axes_of(batch)
    if not index:
        return (), 0, matrix.rows
    if len(index) != len(axes) - 1:
        raise ValueError(
            f"batch has {len(index)} indices, and {codes.name} has {len(axes) - 1} axes before its "
            "rows; declare it as codes((*batch, rows), k)"
        )
    return index, _flat((*index, 0), axes), simplified(axes[-1])


def axes_of(given: Axes) -> tuple[Index, ...]:
    return tuple(given) if isinstance(given, tuple | list) else (given,)


def _flat(index: Sequence[Index], shape: Sequence[Index]) -> Index:
    return sum(each * math.prod(shape[axis + 1 : len(index)]) for axis, each in enumerate(index))


def _all_within(index: Sequence[Index], shape: Sequence[Index]) -> list[Any]:
    return [test for each, size in zip(index, shape, strict=False) for test in (each >= 0, each < size)]


def _if_real(row: Index, conditions: Sequence[Any]) -> tuple[Index, Any]:
    real = variable(reduce(T.And, conditions, T.bool(True)))
    return variable(T.Select(real, T.cast(row, "int32"), 0)), real


def _integer(name: str, value: Any) -> Any:
    if not isinstance(value, int) and "int" not in str(getattr(value, "dtype", "")):
        raise TypeError(f"{name} must give an integer, not {getattr(value, 'dtype', repr(value))}")
    return variable(value)


def _check_function(name: str, given: Any, example: str) -> None:
    if not callable(given):
        raise TypeError(f"{name} must be a function, such as `{example}`, not {given!r}")
