"""Holds the sums that a pipeline keeps in registers until a job's last step."""

from typing import Any

import tilelang.language as T

from ..tiling import Tile
from .buffers import named


class Accumulator:
    """Holds a thread's sums, which a pipeline gives to `multiply` and `finish`. See `BlockMma.read`."""

    is_final = False
    """It is set once all steps are done."""

    def __init__(self, tile: Tile) -> None:
        self.tile = tile
        self.values = named("acc", T.alloc_local((tile.accumulators,), tile.atom.accumulator))

    def clear(self) -> None:
        T.evaluate(T.clear(self.values))

    def settle(self) -> None:
        """Leaves the sums of all products so far in `values`."""
        self.is_final = True

    def __getitem__(self, index: Any) -> Any:
        raise TypeError(
            "a pipeline's accumulator has no elements; index the fragment that mma.read(acc) gives"
        )


def accumulator_layout(tile: Tile, swapped: bool) -> Any:
    """Gives the layout of a fragment of the tile's sums, or if `swapped` of their transpose."""
    if swapped:
        return T.Fragment((tile.n, tile.m), forward_fn=lambda i, j: tile.accumulator_owner(j, i))
    return T.Fragment((tile.m, tile.n), forward_fn=tile.accumulator_owner)
