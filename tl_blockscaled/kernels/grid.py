"""Which rows and channels each tile of a GEMM covers, with or without experts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import tilelang.language as T

from ..macros.bits import variable
from . import raster


class Place(NamedTuple):
    token: Any
    channel: Any
    """The tile's first row of activations, and of all the weights."""
    first_row: Any
    end_row: Any
    column: Any
    """Those are the rows to store, and where `channel` lies within its expert. It may be negative."""
    found: Any = True
    """False for a tile beyond those that the counts ask for."""


@dataclass(frozen=True)
class Grid:
    """Where a kernel's loads must be aligned, an expert's tiles start before it and its stores are masked."""

    m: Any
    n: int
    tokens: int
    channels: int
    experts: int | None = None
    token_alignment: int = 1
    channel_alignment: int = 1

    @property
    def channel_tiles(self) -> int:
        overhang = max(expert * self.n % self.channel_alignment for expert in range(self.experts or 1))
        return -(-(self.n + overhang) // self.channels)

    @property
    def token_tiles(self) -> Any:
        """With experts, the most that any counts can ask for."""
        whole = T.ceildiv(self.m, self.tokens)
        return whole if self.experts is None else T.min(self.m, whole + self.experts)

    @property
    def tiles(self) -> Any:
        return self.token_tiles * self.channel_tiles

    def walk(self, finish: Any) -> "Walker | ExpertWalker":
        return Walker(self) if self.experts is None else ExpertWalker(self, finish.counts)


@dataclass(frozen=True)
class Walker:
    grid: Grid

    def place(self, index: Any) -> Place:
        grid = self.grid
        token_tile, channel_tile = raster.place(index, grid.token_tiles, grid.channel_tiles, grid.tokens)
        channel = channel_tile * grid.channels
        return Place(token_tile * grid.tokens, channel, 0, grid.m, channel)

    def used_rows(self) -> Any:
        return self.grid.m


class ExpertWalker:
    """One thread's way through the counts, for indices that never fall. Counts are cut to the rows left."""

    def __init__(self, grid: Grid, counts: Any) -> None:
        self._grid, self._counts = grid, counts
        self._next, self._rows, self._tiles = (T.alloc_local((size,), "int32") for size in (1, 2, 2))
        """The next expert, and where the rows and the tiles of the one before it start and end."""
        for state in (self._next, self._rows, self._tiles):
            T.evaluate(T.clear(state))

    def place(self, index: Any) -> Place:
        grid, rows, tiles = self._grid, self._rows, self._tiles
        token_tile = variable(index // grid.channel_tiles)
        self._seek(token_tile)
        start = (self._next[0] - 1) * grid.n
        channel = variable(
            start - start % grid.channel_alignment + index % grid.channel_tiles * grid.channels
        )
        token = variable(self._first_token() + (token_tile - tiles[0]) * grid.tokens)
        return Place(token, channel, rows[0], rows[1], channel - start, token_tile < tiles[1])

    def used_rows(self) -> Any:
        """Ends the walk."""
        self._seek(self._grid.m)
        return self._rows[1]

    def _count(self, most: Any) -> Any:
        """Counts come as int32 words, one or two each, so that one kernel serves int32 and int64."""
        words = self._counts.shape[0] // self._grid.experts
        low, high = (variable(self._counts[self._next[0] * words + i]) for i in (0, words - 1))
        is_huge = T.And(words == 2, T.Or(high > 0, low < 0))
        return T.Select(high < 0, 0, T.Select(is_huge, most, T.min(low, most)))

    def _first_token(self) -> Any:
        return self._rows[0] - self._rows[0] % self._grid.token_alignment

    @T.inline
    def _seek(self, token_tile: Any) -> None:
        grid, rows, tiles = self._grid, self._rows, self._tiles
        while tiles[1] <= token_tile and self._next[0] < grid.experts:
            rows[0], tiles[0] = rows[1], tiles[1]
            rows[1] += self._count(grid.m - rows[0])
            if rows[1] > rows[0]:
                tiles[1] += T.truncdiv(rows[1] - self._first_token() + grid.tokens - 1, grid.tokens)
            self._next[0] += 1
