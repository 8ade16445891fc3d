"""On each stage, a consumer warpgroup decodes a batch, issues it, and retires the batch before."""

from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T

from ....backends.decoding.configs import SLAB_ROW_BYTES, WgmmaConfig
from ....layouts.strips import RECORD_K
from ....macros.instructions import barrier_arrive, barrier_sync, store_shared
from ....tiling.decoding import Decoding
from ....tiling.tile import WARPGROUP_THREADS
from ..decoding import MMA_TYPES
from .records import RecordReader
from .stages import Stages

_SWIZZLE_128B = 1
_DESCRIPTOR_UNIT = 16
_CONSUMER_BARRIER, _FIRST_TURN_BARRIER, FIRST_FREE_BARRIER = 1, 2, 8


@T.macro
def sync_consumers(tile: WgmmaConfig) -> None:
    barrier_sync(_CONSUMER_BARRIER, tile.consumer_threads)


def _warpgroup() -> Any:
    return T.get_thread_binding() // WARPGROUP_THREADS


@dataclass(frozen=True)
class Consumer:
    """Holds one thread's registers. Where sums are promoted, the tensor cores write `partial`, not `acc`."""

    tile: WgmmaConfig
    decoding: Decoding
    stages: Stages
    a: Any
    acc: Any
    partial: Any
    group_scales: Any
    descriptor: Any
    width: int
    """The consumer multiplies this many of the tile's tokens."""

    @staticmethod
    def alloc(tile: WgmmaConfig, decoding: Decoding, stages: Stages) -> "Consumer":
        acc = T.alloc_local((tile.fragments, tile.tokens // 8, 4), "float32")
        run_shape = (tile.fragments, tile.run_tokens // 8, 4)
        return Consumer(
            tile,
            decoding,
            stages,
            a=T.alloc_local((tile.operand_buffers * tile.batch * tile.fragments, 4), "uint32"),
            acc=acc,
            partial=acc if decoding.promotion_k is None else T.alloc_local(run_shape, "float32"),
            group_scales=T.alloc_local((tile.fragments, 2), "float32"),
            descriptor=T.alloc_wgmma_desc(),
            width=tile.tokens,
        )

    @property
    def promotes(self) -> bool:
        return self.partial is not self.acc

    @property
    def runs(self) -> list[range]:
        return self.tile.runs(self.width)

    @T.inline
    def start(self) -> None:
        T.initialize_wgmma_descriptor(
            self.descriptor, self.stages.tokens.access_ptr("r"), _SWIZZLE_128B, 1, 64
        )
        if self.tile.staggered and _warpgroup() == self.tile.consumers - 1:
            self._pass_turn()

    @T.inline
    def finish(self) -> None:
        if self.tile.staggered and _warpgroup() == 0:
            self._await_turn()

    @T.inline
    def multiply(self, first_step: Any, last_step: Any, table: Any) -> None:
        """Leaves one tile's sums in `acc`. The caller must release the last stage."""
        T.clear(self.acc)
        if self.promotes:
            T.clear(self.partial)
            T.clear(self.group_scales)
        T.warpgroup_fence_operand(self.partial)
        for step in T.serial(first_step, last_step):
            self._consume_stage(step == first_step, table)
        self._retire(self.runs[-1])

    @T.inline
    def multiply_rows(self, rows: Any, steps: int, table: Any, widths: list[int]) -> None:
        """Multiplies `rows` tokens over all of K, at the first of `widths` that covers them, or the last."""
        if len(widths) == 1 or rows <= widths[0]:
            replace(self, width=widths[0]).multiply(0, steps, table)
        else:
            self.multiply_rows(rows, steps, table, widths[1:])

    @T.inline
    def _consume_stage(self, is_first: Any, table: Any) -> None:
        tile, mma_k, reader = self.tile, self.decoding.mma_k, RecordReader(self.decoding)
        held = [[reader.alloc() for _ in range(tile.fragments)] for _ in range(tile.records)]
        waits_first = self.promotes or not tile.overlap
        # A cluster's few tokens wait for memory, which should not wait for the decoding of promoted sums.
        frees_early = self.promotes and tile.split_k > 1
        stage = self.stages.ring.wait_until_full()
        self._read(stage, held)
        for batch in tuple(range(tile.k // (tile.batch * mma_k))):
            # Each instruction's place in `a`, and its first element of K in the stage.
            first_slot = batch % tile.operand_buffers * tile.batch
            mmas = [(first_slot + i, (batch * tile.batch + i) * mma_k) for i in range(tile.batch)]
            if tile.overlap:
                self._decode(held, mmas, table)
                if waits_first:
                    self._pin(mmas)
            if waits_first:
                self._retire(self.runs[-1])
            if batch == 0 and frees_early and not is_first:
                self.stages.release_previous()
            if not tile.overlap:
                self._decode(held, mmas, table)
            if self.decoding.scales_sums:
                record, k = divmod(mmas[0][1], RECORD_K)
                for fragment in tuple(range(tile.fragments)):
                    for row in (0, 1):
                        self.group_scales[fragment, row] = reader.group_scale(held[record][fragment], row, k)
            if batch == 0:
                # The reads have landed by now, so the fence that lets TMA refill the stage does not wait.
                T.fence_proxy_async()
                if waits_first and not frees_early and not is_first:
                    self.stages.release_previous()
            for run in self.runs[:-1]:
                self._issue(stage, mmas, run)
                self._retire(run)
            self._issue(stage, mmas, self.runs[-1])
            if not waits_first:
                T.warpgroup_wait(1)
                if batch == 0 and not is_first:
                    self.stages.release_previous()
        self.stages.ring.advance()

    @T.inline
    def _read(self, stage: Any, held: Any) -> None:
        thread, fragments = T.get_thread_binding(), self.tile.fragments
        for record in tuple(range(self.tile.records)):
            for fragment in tuple(range(fragments)):
                strip = thread // 32 * fragments + fragment
                RecordReader(self.decoding).read(
                    self.stages.weights, stage, strip, record, thread % 32, held[record][fragment]
                )

    @T.inline
    def _decode(self, held: Any, mmas: Any, table: Any) -> None:
        fragments = self.tile.fragments
        for slot, k in mmas:
            for fragment in tuple(range(fragments)):
                RecordReader(self.decoding).decode(
                    held[k // RECORD_K][fragment], k % RECORD_K, table, self.a, slot * fragments + fragment
                )

    @T.inline
    def _pin(self, mmas: Any) -> None:
        """Uses the decoded operands in code that never runs, or ptxas would decode after the next wait."""
        if self.stages.ring.cursor[0] > self.stages.ring.stages:
            for slot in tuple(
                range(mmas[0][0] * self.tile.fragments, (mmas[-1][0] + 1) * self.tile.fragments)
            ):
                store_shared(self.stages.tokens, 16 * slot, T.view(self.a, dtype="float32")[slot, 0])

    @T.inline
    def _issue(self, stage: Any, mmas: Any, run: range) -> None:
        tile, mma_type = self.tile, MMA_TYPES[self.decoding.operand]
        T.warpgroup_fence_operand(
            self.a[mmas[0][0] * tile.fragments, 0], num_regs=tile.batch * tile.fragments * 4
        )
        if tile.staggered:
            self._await_turn()
        T.warpgroup_arrive()
        for slot, k in mmas:
            slab, byte = divmod(k * self.decoding.operand.itemsize, SLAB_ROW_BYTES)
            for fragment in T.unroll(tile.fragments):
                T.ptx_wgmma_rs(
                    "float32",
                    f"m64n{len(run)}k{self.decoding.mma_k}",
                    True,
                    mma_type,
                    mma_type,
                    "fp32",
                    self.a.data,
                    (slot * tile.fragments + fragment) * 4,
                    self.descriptor.data,
                    (stage * self.stages.slabs + slab) * (tile.slab_bytes // _DESCRIPTOR_UNIT)
                    + (run.start * SLAB_ROW_BYTES + byte) // _DESCRIPTOR_UNIT,
                    self.partial.data,
                    fragment * tile.run_tokens // 2,
                    0 if self.promotes and slot == mmas[0][0] else 1,
                    1,
                    1,
                )
        T.warpgroup_commit_batch()
        if tile.staggered:
            self._pass_turn()

    @T.inline
    def _await_turn(self) -> None:
        barrier_sync(_FIRST_TURN_BARRIER + _warpgroup(), 2 * WARPGROUP_THREADS)

    @T.inline
    def _pass_turn(self) -> None:
        barrier_arrive(_FIRST_TURN_BARRIER + (_warpgroup() + 1) % self.tile.consumers, 2 * WARPGROUP_THREADS)

    @T.inline
    def _retire(self, run: range) -> None:
        first = run.start // 8
        T.warpgroup_wait(0)
        T.warpgroup_fence_operand(self.partial)
        if self.promotes:
            for fragment in T.unroll(self.tile.fragments):
                for quad in T.unroll(len(run) // 8):
                    for i in (0, 1, 2, 3):
                        factor = self.group_scales[fragment, i // 2] if self.decoding.scales_sums else 1
                        self.acc[fragment, first + quad, i] += self.partial[fragment, quad, i] * factor
            # Unfenced, those sums could sink below the next wgmma, which would have to wait for them.
            T.warpgroup_fence_operand(self.acc, num_regs=self.tile.accumulators)
