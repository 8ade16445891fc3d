"""Describes the float32 sums that one thread holds in its registers, together with their places in a tile."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ..tiling import Tile
from ..toolchain.targets import VECTOR_BYTES
from .bits import variable
from .team import Team


@dataclass(frozen=True)
class Sums:
    """A thread's sums are a small matrix: some of the tile's tokens by some of its channels."""

    values: Any
    shape: tuple[int, int]
    register: Callable[[Any, Any], Any]
    """This maps a row and column of that matrix to an index of `values`."""
    first: tuple[Any, Any]
    """The thread's first sum is this token and channel of the tile."""
    offset: Callable[[Any, Any], tuple[Any, Any]]
    """This maps a row and column to their distance from `first`, in tokens and channels."""
    run: int
    """Each run of this many columns, a power of two, is adjacent channels."""
    tile: tuple[int, int]
    team: Team
    is_row: bool = False
    """It is set where each lane of a warp has a token of its own, and all have the same adjacent channels."""

    @staticmethod
    def of_accumulator(tile: Tile, values: Any, team: Team, swapped: bool) -> "Sums":
        """Describes a thread's registers of a tile. If `swapped`, the tile's N is the tokens."""
        grid = tile.grid
        c, order = grid.atom.c, slice(None, None, -1 if swapped != tile.is_transposed else 1)
        wide = len({c.position(0, element)[1] for element in range(c.elements)})
        tall = c.elements // wide

        def register(*index: Any) -> Any:
            i, j = index[order]
            return grid.first_accumulator(i // tall, j // wide) + i % tall * wide + j % wide

        def offset(*index: Any) -> Any:
            return grid.c_position(0, register(*index))[order]

        shape: Any = (grid.atoms[0] * tall, grid.atoms[1] * wide)[order]
        first: Any = grid.c_position(team.thread, 0)[order]
        sides: Any = grid.shape[:2][order]
        are_adjacent = shape[1] > 1 and offset(0, 1)[1] == 1
        run = 1 if not are_adjacent else wide if tile.by_warpgroups else 2
        return Sums(
            values, shape, register, first, offset, run, sides, team, are_adjacent and wide == c.shape[1]
        )

    def every(self, count: int) -> "Sums":
        """Describes the first of every `count` adjacent channels, as a tile that many times narrower."""

        def offset(i: Any, j: Any) -> tuple[Any, Any]:
            down, across = self.offset(i, count * j)
            return down, across // count

        def narrow(pair: tuple[Any, Any]) -> tuple[Any, Any]:
            return pair[0], pair[1] // count

        return Sums(
            self.values,
            narrow(self.shape),
            lambda i, j: self.register(i, count * j),
            narrow(self.first),
            offset,
            self.run // count,
            narrow(self.tile),
            self.team,
        )

    @T.inline
    def store(self, matrix: Any, top: Any, left: Any, rows: Any, skipped: Any = None) -> None:
        """Rounds the tile's first `rows` into `matrix` from [top, left] on, up to its last column.

        With `skipped`, it leaves out so many first rows, and the tile may also overhang the first column.
        """
        n = int(matrix.shape[1])
        run = math.gcd(n, self.run, 8 * VECTOR_BYTES // matrix.dtype.bits)
        held = T.alloc_local((run,), matrix.dtype)
        remaining = variable(T.min(rows, self.tile[0]) - self.first[0])
        row, column = variable(T.int64(top) + self.first[0]), variable(T.int64(left + self.first[1]))
        for i in T.unroll(self.shape[0]):
            for j in T.unroll(self.shape[1] // run):
                for each in T.unroll(run):
                    held[each] = self.values[self.register(i, run * j + each)]
                down, across = self.offset(i, run * j)
                within = down < remaining and (n % self.tile[1] == 0 or column + across < n)
                inside = within and (
                    skipped is None or (self.first[0] + down >= skipped and column + across >= 0)
                )
                if run == 1:
                    if inside:
                        matrix[row + down, column + across] = held[0]
                else:
                    _store_vector(matrix[row + down, column + across], held, inside)


def _store_vector(first: Any, values: Any, inside: Any) -> None:
    count = int(values.shape[0])
    bits = count * values.dtype.bits
    words = T.reinterpret(values[T.Ramp(0, 1, count)], "uint32" if bits == 32 else f"uint32x{bits // 32}")
    T.evaluate(getattr(T, f"stg{bits}")(first, words, inside))
