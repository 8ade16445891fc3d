"""Carries a window's codes to shared memory as they are, by cp.async."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from ..integers import ceil_div
from ..layouts import Index
from . import instructions
from .loads import Window


@T.macro
def copy_codes(
    window: Window, place_of: Callable[[Index, Index], Any], size: int, thread: Index, threads: int
) -> None:
    """Copies `size` bytes at a time to the shared element `place_of(row, item)`, and zeros past any edge."""
    tile, item_bits = window.matrix.tile, window.codes.dtype.bits
    rows, items = tile.stored_shape[0], tile.stored_shape[1] * tile.stored_bits // item_bits
    each = size * 8 // item_bits
    across, end = items // each, window.matrix.codes_shape[1]
    for lap in T.unroll(ceil_div(rows * across, threads), unroll_factor=4):
        row, item = (lap * threads + thread) // across, (lap * threads + thread) % across * each
        if row < rows:
            (source, real), column = window.row_of(row), window.k_tile * items + item
            first = window.flat_codes[
                T.int64(T.min(source, window.matrix.rows - 1)), T.min(column, end - each)
            ]
            valid = T.Select(T.And(real, column < end), size, 0)
            instructions.copy_async(place_of(row, item), first, size, valid)
