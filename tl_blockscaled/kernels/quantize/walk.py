"""How the threads of an elementwise kernel share a matrix whose sizes are known only at launch."""

from dataclasses import astuple, dataclass
from typing import Any

import tilelang.language as T

from ...layouts import KMAJOR_CHUNK, Digit, Layout
from ...macros.bits import WARP_LANES, Operation, fold, fold_lanes

_ROWS = KMAJOR_CHUNK.tile[0]


@dataclass(frozen=True)
class Walk:
    """Covers a matrix, padded to whole chunks of scales. A thread takes `items` columns of one row."""

    run: int
    """Consecutive columns that consecutive threads take, and so the distance between a thread's items."""
    items: int
    threads: int
    width: int = 16
    """Elements in a column."""

    def __post_init__(self) -> None:
        if any(size < 1 or size & size - 1 for size in astuple(self)):
            raise ValueError(f"the sizes of a walk are powers of two, unlike those of {self}")

    @property
    def layout(self) -> Layout:
        """From a first item to its thread. Rows whose scales share a sector are neighbours."""
        digits = (
            Digit("row", _ROWS),
            Digit("col", self.run),
            Digit("row", 1, 32),
            Digit("row", 32, 4),
            Digit("col", 1, self.run),
        )
        return Layout("walk", ("row", "col"), digits)

    @property
    def blocks_per_tile(self) -> int:
        return _ROWS * self.run // self.threads

    def tiles(self, shape: tuple[Any, Any]) -> tuple[Any, Any]:
        return T.ceildiv(shape[0], _ROWS), T.ceildiv(shape[1], self.run * self.items)

    def grid(self, shape: tuple[Any, Any]) -> Any:
        """One axis, since the others end at 65,535."""
        down, across = self.tiles(shape)
        return down * across * self.blocks_per_tile


@T.macro
def first_item(walk: Walk, block: Any, shape: tuple[Any, Any]) -> Any:
    """This thread's row and first column. Either may lie beyond the matrix."""
    # As variables the two are computed once; TileLang would paste expressions into every address.
    row, col = T.alloc_var("int32"), T.alloc_var("int32")
    tile, across = T.cast(block // walk.blocks_per_tile, "uint32"), T.cast(walk.tiles(shape)[1], "uint32")
    turn = block % walk.blocks_per_tile * walk.threads + T.get_thread_binding()
    in_tile = walk.layout.index(turn, walk.layout.tile)
    row = T.cast(tile // across, "int32") * _ROWS + in_tile[0]
    col = T.cast(tile % across, "int32") * (walk.run * walk.items) + in_tile[1]
    return row, col


@T.macro
def fold_run(walk: Walk, operation: Operation, value: Any) -> Any:
    """Reduces over each `run` adjacent threads, which all get the same bits. All the block must get here."""
    total = T.alloc_var(value.dtype)
    total = fold_lanes(operation, value, min(walk.run, WARP_LANES))
    warps, thread = walk.run // WARP_LANES, T.get_thread_binding()
    if warps > 1:
        of_warp = T.alloc_shared((walk.threads // WARP_LANES,), value.dtype)
        if thread % WARP_LANES == 0:
            of_warp[thread // WARP_LANES] = total
        T.sync_threads()
        total = fold(operation, [of_warp[thread // walk.run * warps + warp] for warp in range(warps)])
    return total


def wide(index: Any) -> Any:
    """In 64 bits. Once a part of an offset has them, TileLang no longer widens the other parts itself."""
    return T.cast(index, "int64")
