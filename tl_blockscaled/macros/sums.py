"""Describes the float32 sums that one thread holds in its registers, together with their places in a tile."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ..tiling import Tile
from .bits import variable
from .instructions import barrier_sync


@dataclass(frozen=True)
class Team:
    """A team is the threads that hold one tile. A block has `count` teams, and this one is number `index`."""

    threads: int
    count: int = 1
    index: Any = 0
    barrier: Any = None
    """The team meets at this named barrier, unless it is the whole block."""

    @property
    def thread(self) -> Any:
        return T.get_thread_binding() % self.threads

    def sync(self) -> None:
        T.evaluate(T.sync_threads() if self.barrier is None else barrier_sync(self.barrier, self.threads))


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
    """Each run of this many columns, one or two, is adjacent channels."""
    tile: tuple[int, int]
    team: Team

    @staticmethod
    def of_accumulator(tile: Tile, acc: Any, team: Team, swapped: bool) -> "Sums":
        """Describes the registers of `BlockMma.alloc_registers`. If `swapped`, the tile's N is the tokens."""
        c, order = tile.atom.c, slice(None, None, -1 if swapped else 1)
        wide = len({c.position(0, element)[1] for element in range(c.elements)})
        tall = c.elements // wide

        def register(*index: Any) -> Any:
            i, j = index[order]
            return (i // tall * tile.b.atoms + j // wide) * c.elements + i % tall * wide + j % wide

        def offset(*index: Any) -> Any:
            return tile.accumulator_position(0, register(*index))[order]

        shape: Any = (tile.a.atoms * tall, tile.b.atoms * wide)[order]
        first: Any = tile.accumulator_position(team.thread, 0)[order]
        sides: Any = (tile.m, tile.n)[order]
        return Sums(acc, shape, register, first, offset, 1 if swapped else wide, sides, team)

    @T.inline
    def store(self, matrix: Any, top: Any, left: Any, rows: Any) -> None:
        """Rounds the tile's first `rows` into `matrix` from [top, left] on, up to its last column."""
        n = int(matrix.shape[1])
        run = 1 if n % 2 else self.run
        held = T.alloc_local((run,), matrix.dtype)
        remaining = variable(T.min(rows, self.tile[0]) - self.first[0])
        row, column = variable(T.int64(top) + self.first[0]), variable(T.int64(left + self.first[1]))
        for i in T.unroll(self.shape[0]):
            for j in T.unroll(self.shape[1] // run):
                for each in T.unroll(run):
                    held[each] = self.values[self.register(i, run * j + each)]
                down, across = self.offset(i, run * j)
                inside = down < remaining and (n % self.tile[1] == 0 or column + across < n)
                if run == 1:
                    if inside:
                        matrix[row + down, column + across] = held[0]
                elif matrix.dtype == "float32":
                    T.stg64(matrix[row + down, column + across], T.reinterpret(held[0:2], "uint32x2"), inside)
                else:
                    T.stg32(matrix[row + down, column + across], T.reinterpret(held[0:2], "uint32"), inside)
