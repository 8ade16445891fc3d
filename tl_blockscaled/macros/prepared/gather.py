"""Copies listed rows of the tokens into a stage's slabs, which Hopper's TMA cannot do."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T

from ...integers import ceil_div
from ...tiling.prepared import SLAB_ROW_BYTES
from ...tiling.tile import WARPGROUP_THREADS
from ...toolchain.targets import VECTOR_BYTES
from ..instructions import copy_async

_ACROSS = SLAB_ROW_BYTES // VECTOR_BYTES
_ROWS_IN_A_LAP = WARPGROUP_THREADS // _ACROSS
_MOST_LAPS_AT_ONCE = 4


@T.macro
def gather_slabs(
    A: Any,
    row_of: Callable[[Any], Any],
    rows: Any,
    staged: Any,
    slabs: int,
    stage: Any,
    step: Any,
    thread: Any,
) -> None:
    """A warpgroup starts the copies of a tile's first `rows`, and leaves the others as they were.

    A stage has `slabs` of `staged`. Asking for the rows anew at each step spares the producers' registers.
    """
    k, (tokens, slab_k) = int(A.shape[1]), map(int, staged.shape[1:])
    laps, each = min(_MOST_LAPS_AT_ONCE, ceil_div(tokens, _ROWS_IN_A_LAP)), slab_k // _ACROSS
    sources, is_whole = T.alloc_local((laps,), "int32"), k % (slabs * slab_k) == 0
    line, within = thread % WARPGROUP_THREADS // _ACROSS, thread % _ACROSS * each
    for turn in T.unroll(ceil_div(tokens, laps * _ROWS_IN_A_LAP), unroll_factor=1):
        top = turn * laps * _ROWS_IN_A_LAP
        if top < rows:
            for lap in T.unroll(laps):
                sources[lap] = row_of(top + lap * _ROWS_IN_A_LAP + line)
            for lap in T.unroll(laps):
                row = top + lap * _ROWS_IN_A_LAP + line
                if row < rows and row < tokens:
                    for slab in T.unroll(slabs):
                        column = (step * slabs + slab) * slab_k + within
                        copy_async(
                            staged[stage * slabs + slab, row, within],
                            A[T.int64(sources[lap]), column if is_whole else T.min(column, k - each)],
                            VECTOR_BYTES,
                            VECTOR_BYTES if is_whole else T.Select(column < k, VECTOR_BYTES, 0),
                        )
