"""Fills and releases the stages of the wgmma GEMM. Each holds slabs of tokens and records of weights."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from ....atoms.operand import REGISTER_BYTES
from ....backends.decoding.configs import WgmmaConfig
from ....layouts.strips import STRIP_ROWS
from ....macros.bits import WARP_LANES, variable
from ....macros.instructions import prefetch_l2
from ....macros.jobs import Job, Jobs
from ....macros.prepared.gather import Gather
from ....macros.prepared.token_scales import TokenScales, alloc_token_scales
from ....macros.prepared.weights import in_boxes
from ....macros.ring import Crew, RegisterBudget, Ring, alloc_ring
from ....macros.swizzled import start_box
from ....tiling.decoding import Decoding
from ....tiling.prepared import SLAB_ROW_BYTES
from ....tiling.tile import WARPGROUP_THREADS


@dataclass(frozen=True)
class Stages:
    ring: Ring
    tile: WgmmaConfig
    slabs: int
    """A stage holds this many slabs."""
    tokens: Any
    weights: Any
    token_scales: TokenScales | None
    crew: Crew
    order: Any
    """This lists the rows of the activations, where they are gathered."""
    gather: Gather | None

    def begin(self, job: Job) -> None:
        if self.gather is not None:
            self.gather.begin(partial(self._source, job), job.end_row - job.token)

    @T.inline
    def prefetch(self, W: Any, jobs: Jobs) -> None:
        """Starts the first weights on their way to L2. That is safe while the previous kernel still runs."""
        tile, thread = self.tile, T.get_thread_binding() - self.crew.first_producer
        if tile.prefetch_records > 0 and jobs.count > 0:
            job = jobs[0]
            strip, record = job.channel // STRIP_ROWS + thread, job.first_step * tile.records
            records = T.min(T.min(job.end_step * tile.records, W.shape[1]) - record, tile.prefetch_records)
            if thread < tile.strips and strip < W.shape[0] and records > 0:
                prefetch_l2(W[T.int64(strip), record, 0], records * W.shape[2] * REGISTER_BYTES)

    @T.inline
    def fill(self, A: Any, SFA: Any, W: Any, stage: Any, job: Job, step: Any) -> None:
        """Starts the copies to one stage. All producers call it."""
        thread = T.get_thread_binding() - self.crew.first_producer
        if self.crew.producers == WARP_LANES or thread < WARP_LANES:
            self._start_boxes(A, in_boxes(W), stage, job, step)
        if self.gather is not None:
            self.gather.fill(A, stage, step)
        if self.token_scales is not None:
            self.token_scales.fill(SFA, A.shape, stage, partial(self._source, job), step, thread)

    def release_previous(self) -> None:
        """Frees the last stage. With token scales all lanes arrive, or compute-sanitizer sees a race."""
        self.ring.release_previous(every_lane=self.token_scales is not None)

    def _source(self, job: Job, line: Any) -> Any:
        return job.row(line) if self.order is None else self.order[variable(job.row(line))]

    @T.inline
    def _start_boxes(self, A: Any, W: Any, stage: Any, job: Job, step: Any) -> None:
        weights, rows = in_boxes(self.weights), job.end_row - job.token
        strip, record = job.channel // STRIP_ROWS, step * weights.shape[-2]
        start_box(self.ring.full[stage], W[strip, record, 0], weights, (stage,))
        if self.order is None:
            self._start_tokens(A, stage, job, step, rows)

    @T.inline
    def _start_tokens(self, A: Any, stage: Any, job: Job, step: Any, rows: Any) -> None:
        """TMA reads zeros beyond a tensor. It is slow at that, so few rows go in small boxes."""
        tile = self.tile
        if tile.most_rows_in_boxes == 0 or rows > tile.most_rows_in_boxes:
            self._start_rows(A, stage, job, step, 0, tile.tokens)
        else:
            for box in T.unroll(T.ceildiv(rows, tile.box_rows), unroll_factor=1):
                T.assume(box < tile.most_rows_in_boxes // tile.box_rows)
                self._start_rows(A, stage, job, step, box * tile.box_rows, tile.box_rows)

    @T.inline
    def _start_rows(self, A: Any, stage: Any, job: Job, step: Any, first: Any, count: int) -> None:
        slab_k = self.tile.k // self.slabs
        for slab in T.unroll(self.slabs):
            row, k = job.token + first, step * self.tile.k + slab * slab_k
            T.tma_copy(
                A[row : row + count, k : k + slab_k],
                self.tokens[stage * self.slabs + slab, first : first + count, :],
                barrier=self.ring.full[stage],
                leader_scope_threads=WARP_LANES,
            )


@T.macro
def alloc_stages(tile: WgmmaConfig, decoding: Decoding, order: Any) -> Stages:
    count, slab_k = tile.stages(decoding), SLAB_ROW_BYTES // decoding.operand.itemsize
    tokens = T.alloc_shared((tile.slabs(decoding, count), tile.tokens, slab_k), decoding.token_dtype)
    weights = T.alloc_shared((count, tile.strips, tile.records, decoding.strips.record_words), "uint32")
    T.annotate_layout({tokens: make_swizzled_layout(tokens)})
    chunks, format = tile.token_chunks(decoding), decoding.token_format
    scales = alloc_token_scales(format, count, chunks, tile.tokens) if format is not None else None
    registers = RegisterBudget(tile.producer_registers(decoding), tile.consumer_registers(decoding))
    crew = Crew(tile.consumer_threads, registers, WARPGROUP_THREADS if chunks or tile.gathers else WARP_LANES)
    ring = alloc_ring(count, tile.consumer_threads // (1 if chunks else WARP_LANES), crew)
    gather = None if order is None else Gather.alloc(tokens, tile.stage_slabs(decoding))
    return Stages(ring, tile, tile.stage_slabs(decoding), tokens, weights, scales, crew, order, gather)
