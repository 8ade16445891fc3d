"""Finds an expert's rows, and the tiles that cover them, from the counts of all experts."""

import math
from operator import add
from typing import Any, NamedTuple

import tilelang.language as T

from ..integers import ceil_div
from ..tiling.schedule import Work
from .bits import WARP_LANES, scan_lanes, variable

_ROW_GRANULE = 16
_MOST_UNROLLED = 8


class ExpertRows(NamedTuple):
    """A tile starts at `token`, and has the rows of `expert` between `first_row` and `end_row`."""

    expert: Any
    token: Any
    first_row: Any
    end_row: Any


class ExpertTiles:
    """Finds the tiles of tokens that the experts' counts ask for. Index it by the number of a tile.

    Each lane adds up a run of experts, so whole warps must make it and index it. A negative count is taken as
    zero, and every count is cut to the rows that are left.
    """

    def __init__(self, work: Work, counts: Any) -> None:
        assert work.experts is not None
        self._work, self._counts, self._experts = work, counts, work.experts
        self._run = ceil_div(work.experts, WARP_LANES)
        self._runs = ceil_div(work.experts, self._run)
        lane = T.get_thread_binding() % WARP_LANES
        rows, _ = self._sum_up(lane * self._run, 0)
        end_row = scan_lanes(self._after, rows, self._runs)
        self._first_row = variable(T.Select(lane > 0, variable(T.shfl_sync(end_row, T.max(lane - 1, 0))), 0))
        _, tiles = self._sum_up(lane * self._run, self._first_row)
        end_tile = scan_lanes(add, tiles, self._runs)
        self._first_tile = variable(end_tile - tiles)
        self.rows, self.token_tiles = (
            variable(T.shfl_sync(each, self._runs - 1)) for each in (end_row, end_tile)
        )

    def __getitem__(self, token_tile: Any) -> ExpertRows:
        """Where tiles may start on any row, those of one expert share its rows evenly."""
        run = variable(0)
        for bit in reversed(range((self._runs - 1).bit_length())):
            later = variable(T.min(run + (1 << bit), self._runs - 1))
            run = variable(T.Select(variable(T.shfl_sync(self._first_tile, later)) <= token_tile, later, run))
        expert, row, end, number = self._seek(run, token_tile)
        tokens = self._work.tokens
        granule = math.gcd(tokens, _ROW_GRANULE)
        if self._work.alignment[0] > 1 or granule == tokens:
            return ExpertRows(expert, variable(self._aligned(row) + number * tokens), row, end)
        tiles, granules = (
            T.max(self._tiles(row, end), 1),
            variable(T.truncdiv(end - row + granule - 1, granule)),
        )
        height = variable(T.truncdiv(granules + tiles - 1, tiles) * granule)
        token = variable(row + number * height)
        return ExpertRows(expert, token, token, variable(T.min(end, token + height)))

    @T.inline
    def _sum_up(self, first_expert: Any, first_row: Any) -> tuple[Any, Any]:
        """Gives the row at which a run of experts ends, and its tiles."""
        row, tiles = T.alloc_var("int32"), T.alloc_var("int32")
        row = first_row
        tiles = 0
        for i in T.unroll(self._run, unroll_factor=_MOST_UNROLLED):
            end = variable(self._after(row, self._count(first_expert + i)))
            tiles += self._tiles(row, end)
            row = end
        return row, tiles

    @T.inline
    def _seek(self, run: Any, token_tile: Any) -> tuple[Any, ...]:
        """Gives the tile's expert, where its rows start and end, and the tile's number among its own."""
        expert, row = T.alloc_var("int32"), T.alloc_var("int32")
        end, number = T.alloc_var("int32"), T.alloc_var("int32")
        expert = run * self._run
        row = T.shfl_sync(self._first_row, run)
        number = token_tile - T.shfl_sync(self._first_tile, run)
        end = self._after(row, self._count(expert))
        if self._run > 1:
            while self._tiles(row, end) <= number and expert < self._experts - 1:
                number -= self._tiles(row, end)
                expert += 1
                row = end
                end = self._after(row, self._count(expert))
        return expert, row, end, number

    def _count(self, expert: Any) -> Any:
        """Reads a count, which is one int32 word or two. One that overflows an int32 counts as M."""
        words, last = self._counts.shape[0] // self._experts, self._experts - 1
        first = variable(T.min(expert, last) * words)
        low, high = (variable(self._counts[first + i]) for i in (0, words - 1))
        is_huge = T.And(words == 2, T.Or(high > 0, low < 0))
        return T.Select(T.Or(high < 0, expert > last), 0, T.Select(is_huge, self._work.m, low))

    def _after(self, row: Any, count: Any) -> Any:
        """Gives `row + count`, but at most M, with no overflow."""
        total = T.cast(row, "uint32") + T.cast(count, "uint32")
        return T.cast(T.min(total, T.cast(self._work.m, "uint32")), "int32")

    def _aligned(self, row: Any) -> Any:
        return row - row % self._work.alignment[0]

    def _tiles(self, row: Any, end: Any) -> Any:
        tokens = self._work.tokens
        return T.Select(end > row, T.truncdiv(end - self._aligned(row) + tokens - 1, tokens), 0)
