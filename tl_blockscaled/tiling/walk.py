"""Says how the threads of an elementwise kernel share a matrix whose sizes are known only at launch."""

from dataclasses import astuple, dataclass

from ..integers import ceil_div
from ..layouts import KMAJOR_CHUNK, Digit, Index, Layout

TILE_ROWS = KMAJOR_CHUNK.tile[0]

PIECE = 16
"""A thread takes at most this many elements of a row at a time."""


@dataclass(frozen=True)
class Walk:
    """Covers a matrix, padded to whole chunks of scales. A thread takes `items` columns of one row."""

    run: int
    """Consecutive threads take this many consecutive columns, so a thread's items lie this far apart."""
    items: int
    threads: int
    width: int = PIECE
    """A column has this many elements."""

    def __post_init__(self) -> None:
        if any(size < 1 or size & size - 1 for size in astuple(self)):
            raise ValueError(f"the sizes of a walk are powers of two, unlike those of {self}")

    @property
    def layout(self) -> Layout:
        """Maps a thread's first item to that thread. Rows whose scales share a sector are neighbours."""
        digits = (
            Digit("row", TILE_ROWS),
            Digit("col", self.run),
            Digit("row", 1, 32),
            Digit("row", 32, 4),
            Digit("col", 1, self.run),
        )
        return Layout("walk", ("row", "col"), digits)

    @property
    def blocks_per_tile(self) -> int:
        return TILE_ROWS * self.run // self.threads

    def tiles(self, shape: tuple[Index, Index]) -> tuple[Index, Index]:
        return ceil_div(shape[0], TILE_ROWS), ceil_div(shape[1], self.run * self.items)

    def grid(self, shape: tuple[Index, Index]) -> Index:
        """Gives the size of the grid. It has one axis, because the others end at 65,535."""
        down, across = self.tiles(shape)
        return down * across * self.blocks_per_tile


@dataclass(frozen=True)
class Panel:
    """A cluster holds a few whole rows of a transposed matrix in shared memory."""

    rows: int
    blocks: int
    lines: int
    """Each block of the cluster holds this many elements of each row."""
    per_sm: int
    """An SM is to have room for this many blocks, so that some load while others encode."""
