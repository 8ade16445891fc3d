"""Copies listed rows of the tokens into a stage's slabs, which Hopper's TMA cannot do."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...integers import ceil_div
from ...tiling.prepared import SLAB_ROW_BYTES
from ...tiling.tile import WARPGROUP_THREADS
from ...toolchain.targets import VECTOR_BYTES
from ..buffers import show_write
from ..instructions import copy_async
from ..jobs import Job

_ACROSS = SLAB_ROW_BYTES // VECTOR_BYTES
_ROWS_AT_ONCE = WARPGROUP_THREADS // _ACROSS


@dataclass(frozen=True)
class Gather:
    """A thread copies the same vector of every sixteenth row, and holds those rows' numbers for a job."""

    order: Any
    held: Any
    slabs: int
    """A stage has this many."""

    @staticmethod
    def alloc(order: Any, staged: Any, slabs: int) -> "Gather":
        show_write(staged)
        return Gather(order, T.alloc_local((ceil_div(int(staged.shape[1]), _ROWS_AT_ONCE),), "int32"), slabs)

    def source(self, job: Job, line: Any) -> Any:
        return self.order[job.row(line)]

    @T.inline
    def fill(self, A: Any, staged: Any, stage: Any, job: Job, step: Any, thread: Any) -> None:
        """Leaves the rows past the job's as they were, since nothing of their sums is stored."""
        k, slab_k, line = int(A.shape[1]), int(staged.shape[2]), thread // _ACROSS
        each = slab_k // _ACROSS
        if step == job.first_step:
            for lap in T.unroll(self.held.shape[0]):
                self.held[lap] = self.source(job, lap * _ROWS_AT_ONCE + line)
        for lap in T.unroll(self.held.shape[0]):
            if lap * _ROWS_AT_ONCE + line < job.end_row - job.token:
                for slab in T.unroll(self.slabs):
                    column = (step * self.slabs + slab) * slab_k + thread % _ACROSS * each
                    is_whole = k % (self.slabs * slab_k) == 0
                    copy_async(
                        staged[
                            stage * self.slabs + slab, lap * _ROWS_AT_ONCE + line, thread % _ACROSS * each
                        ],
                        A[T.int64(self.held[lap]), column if is_whole else T.min(column, k - each)],
                        VECTOR_BYTES,
                        VECTOR_BYTES if is_whole else T.Select(column < k, VECTOR_BYTES, 0),
                    )
