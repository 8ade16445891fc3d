"""Copies listed rows of the tokens into a stage's slabs, which Hopper's TMA cannot do."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...tiling.prepared import GATHERED_ROWS, SLAB_ROW_BYTES
from ...tiling.tile import WARPGROUP_THREADS
from ...toolchain.targets import VECTOR_BYTES
from ..instructions import copy_async_if
from ..opaque import show_write

_ACROSS = SLAB_ROW_BYTES // VECTOR_BYTES


@dataclass(frozen=True)
class Gather:
    """Each thread of a warpgroup copies the same vector of every sixteenth row."""

    staged: Any
    slabs: int
    """A stage has this many of `staged`."""
    held: Any
    """These registers say where the thread's rows come from. The last counts the rows from its first on."""

    @staticmethod
    def alloc(staged: Any, slabs: int) -> "Gather":
        show_write(staged)
        laps = int(staged.shape[1]) // GATHERED_ROWS
        return Gather(staged, slabs, T.alloc_local((laps + 1,), "uint32"))

    @property
    def _laps(self) -> int:
        return int(self.held.shape[0]) - 1

    @T.inline
    def begin(self, row_of: Callable[[Any], Any], rows: Any) -> None:
        """Looks up a tile's rows. Only its first `rows` are copied, and the others stay as they were."""
        line = T.get_thread_binding() % WARPGROUP_THREADS // _ACROSS
        for lap in T.unroll(self._laps):
            self.held[lap] = row_of(lap * GATHERED_ROWS + line)
        self.held[self._laps] = T.max(rows - line, 0)

    @T.inline
    def fill(self, A: Any, stage: Any, step: Any) -> None:
        k, slab_k = int(A.shape[1]), int(self.staged.shape[2])
        thread = T.get_thread_binding() % WARPGROUP_THREADS
        each, is_whole = slab_k // _ACROSS, k % (self.slabs * slab_k) == 0
        # Unfenced, each row's address would be kept through the loop, in two registers.
        T.warpgroup_fence_operand(self.held)
        for lap in T.unroll(self._laps):
            row, within = lap * GATHERED_ROWS + thread // _ACROSS, thread % _ACROSS * each
            for slab in T.unroll(self.slabs):
                column = (step * self.slabs + slab) * slab_k + within
                copy_async_if(
                    lap * GATHERED_ROWS < self.held[self._laps],
                    self.staged[stage * self.slabs + slab, row, within],
                    A[T.int64(self.held[lap]), column if is_whole else T.min(column, k - each)],
                    VECTOR_BYTES if is_whole else T.Select(column < k, VECTOR_BYTES, 0),
                )
