"""From a thread's finished sums to the output matrix: directly, or through a `Finish`."""

from functools import partial
from typing import Any

import tilelang.language as T

from ....layouts.strips import STRIP_ROWS
from ....macros.bits import variable
from ....macros.instructions import barrier_sync, store_shared_pair
from ...finish import ROW_PADDING, Finish
from .consumer import FIRST_FREE_BARRIER
from .share import Share
from .tile import WARPGROUP


@T.macro
def _store_pair(pair: Any, Y: Any, row: Any, column: Any, inside: Any, channels: int) -> None:
    n = int(Y.shape[1])
    if n % 2:
        for j in T.unroll(2):
            if inside and column + j < n:
                Y[row, column + j] = pair[j]
    elif Y.dtype == "float32":
        T.stg64(
            Y[row, column], T.reinterpret(pair[0:2], "uint32x2"), inside and (n % channels == 0 or column < n)
        )
    else:
        T.stg32(
            Y[row, column], T.reinterpret(pair[0:2], "uint32"), inside and (n % channels == 0 or column < n)
        )


@T.macro
def store_directly(share: Share, sums: Any, Y: Any) -> None:
    tile, pair = share.tile, T.alloc_local((2,), Y.dtype)
    first = variable(share.row(T.get_thread_binding() % 4 * 2))
    left = variable(T.min(share.at.token + tile.tokens, share.at.end_row) - first)
    row, column = variable(T.int64(first)), variable(T.int64(share.at.channel + share.channel(0)))
    for quad in T.unroll(share.quads):
        for token in T.unroll(2):
            for fragment in T.unroll(tile.fragments):
                for j in T.unroll(2):
                    pair[j] = sums[fragment, quad, 2 * j + token]
                down = 8 * tile.split_k * quad + token
                _store_pair(pair, Y, row + down, column + fragment * STRIP_ROWS, down < left, tile.channels)


@T.macro
def store_staged(share: Share, sums: Any, finish: Finish) -> None:
    """Each warpgroup stages its own channels, some tokens at a time."""
    tile, thread, warpgroup = (
        share.tile,
        T.get_thread_binding() % WARPGROUP,
        T.get_thread_binding() // WARPGROUP,
    )
    width, each = tile.channels // tile.consumers, min(tile.staged_tokens, 8 * share.quads)
    staged = T.alloc_shared((tile.consumers * each, width + ROW_PADDING), "float32")
    own, lines = share.at._replace(column=share.at.column + warpgroup * width), variable(share.lines())
    # The loop is not unrolled, so that there is one copy of the finish.
    for chunk in T.unroll(-(-8 * share.quads // each), unroll_factor=1):
        if chunk * each < lines:
            pieces = finish.begin(
                staged, each, lines - chunk * each, partial(_row, share, chunk * each), own, thread, WARPGROUP
            )
            barrier_sync(FIRST_FREE_BARRIER + warpgroup, WARPGROUP)
            for first in tuple(range(0, share.quads, each // 8)):
                if chunk * each == 8 * first:
                    for quad in T.unroll(min(each // 8, share.quads - first)):
                        for fragment in T.unroll(tile.fragments):
                            for token in (0, 1):
                                line = warpgroup * each + 8 * quad + thread % 4 * 2 + token
                                pair = [sums[fragment, first + quad, token + j] for j in (0, 2)]
                                store_shared_pair(staged[line, share.channel(fragment) % width], *pair)
            barrier_sync(FIRST_FREE_BARRIER + warpgroup, WARPGROUP)
            finish.store(staged, warpgroup * each, pieces)


def _row(share: Share, first: Any, line: Any) -> Any:
    return share.row(first + line)
