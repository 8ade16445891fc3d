"""Takes a kernel's threads along a `Walk`."""

from typing import Any

import tilelang.language as T

from ...macros.bits import WARP_LANES, Operation, fold, fold_lanes
from ...tiling.walk import TILE_ROWS, Walk


@T.macro
def first_item(walk: Walk, block: Any, shape: tuple[Any, Any]) -> Any:
    """Gives this thread's row and first column. Either may lie beyond the matrix."""
    # As variables the two are computed once; TileLang would paste expressions into every address.
    row, col = T.alloc_var("int32"), T.alloc_var("int32")
    tile, across = T.cast(block // walk.blocks_per_tile, "uint32"), T.cast(walk.tiles(shape)[1], "uint32")
    turn = block % walk.blocks_per_tile * walk.threads + T.get_thread_binding()
    in_tile = walk.layout.index(turn, walk.layout.tile)
    row = T.cast(tile // across, "int32") * TILE_ROWS + in_tile[0]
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
    """Casts to 64 bits. Once a part of an offset has them, TileLang no longer widens the other parts."""
    return T.cast(index, "int64")
