"""On each stage, a consumer warpgroup decodes a batch, issues it, and retires the batch before."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tilelang.language as T

from ...layouts.strips import RECORD_K
from ...tiling.decoding import Decoding
from ...tiling.prepared import SLAB_ROW_BYTES, StripLoop
from ...tiling.tile import WARPGROUP_THREADS
from ..bits import as_float
from ..instructions import barrier_arrive, barrier_sync, store_shared
from .decoding import MMA_TYPES
from .records import RecordReader
from .token_scales import TokenScales

_SWIZZLE_128B = 1
_DESCRIPTOR_UNIT = 16
_FIRST_TURN_BARRIER = 2


def _warpgroup() -> Any:
    return T.get_thread_binding() // WARPGROUP_THREADS


class FullStage(NamedTuple):
    """Says where a consumer finds one step's operands."""

    tokens: Any
    weights: Any
    """These two buffers hold all stages."""
    number: Any
    release_previous: Callable[[], None]
    """The consumer calls this once no wgmma reads the stage before."""
    table: Any = None
    never: Any = None
    """This condition is false, and the compiler cannot tell."""
    tokens_at: Any = None
    """The tokens are this tile of their buffer, if not the stage's own."""


@dataclass(frozen=True)
class Consumer:
    """Holds one thread's registers. Where sums are promoted, the tensor cores write `partial`, not `acc`."""

    tile: StripLoop
    decoding: Decoding
    a: Any
    acc: Any
    partial: Any
    group_scales: Any
    descriptor: Any
    width: int
    """The consumer multiplies this many of the tile's tokens."""
    frees_early: bool = False
    """Few tokens wait for memory, which should not wait for the decoding of promoted sums."""
    token_scales: TokenScales | None = None
    token_chunk: Any = None
    """This register says which of the staged token scales go with `partial`."""

    @staticmethod
    def alloc(
        tile: StripLoop, decoding: Decoding, frees_early: bool = False, token_scales: TokenScales | None = None
    ) -> "Consumer":
        acc = T.alloc_local((tile.fragments, tile.tokens // 8, 4), "float32")
        run_shape = (tile.fragments, tile.run_tokens // 8, 4)
        return Consumer(
            tile,
            decoding,
            a=T.alloc_local((tile.operand_registers // 4, 4), "uint32"),
            acc=acc,
            partial=acc if decoding.promotion_k is None else T.alloc_local(run_shape, "float32"),
            group_scales=T.alloc_local((tile.fragments, 2), "float32"),
            descriptor=T.alloc_wgmma_desc(),
            width=tile.tokens,
            frees_early=frees_early and decoding.promotion_k is not None,
            token_scales=token_scales,
            token_chunk=token_scales and T.alloc_local((1,), "int32"),
        )

    @property
    def promotes(self) -> bool:
        return self.partial is not self.acc

    @property
    def runs(self) -> list[range]:
        return self.tile.runs(self.width)

    def point_at(self, tokens: Any) -> None:
        T.initialize_wgmma_descriptor(self.descriptor, tokens.access_ptr("r"), _SWIZZLE_128B, 1, 64)

    @T.inline
    def start_turns(self) -> None:
        if self.tile.staggered and _warpgroup() == self.tile.consumers - 1:
            self._pass_turn()

    @T.inline
    def finish_turns(self) -> None:
        if self.tile.staggered and _warpgroup() == 0:
            self._await_turn()

    @T.inline
    def clear(self, first_stage: Any = None) -> None:
        T.clear(self.acc)
        if self.token_scales is not None:
            # The zeros in `partial` need factors that are no stale NaN.
            self.token_chunk[0] = self.token_scales.chunk(first_stage, 0)
        if self.promotes:
            T.clear(self.partial)
            T.clear(self.group_scales)
        T.warpgroup_fence_operand(self.partial)

    def drain(self) -> None:
        """Waits for the last batch, and so leaves the sums in `acc`."""
        self._retire(self.runs[-1])

    @T.inline
    def consume(self, stage: FullStage) -> None:
        """Multiplies one stage, and leaves its last batch in flight."""
        tile, mma_k, reader = self.tile, self.decoding.mma_k, RecordReader(self.decoding)
        held = [[reader.alloc() for _ in range(tile.fragments)] for _ in range(tile.records)]
        waits_first, table = self.promotes or not tile.overlap, stage.table
        self._read(stage, held)
        for batch in tuple(range(tile.k // (tile.batch * mma_k))):
            # Each instruction's place in `a`, and its first element of K in the stage.
            first_slot = batch % tile.operand_buffers * tile.batch
            mmas = [(first_slot + i, (batch * tile.batch + i) * mma_k) for i in range(tile.batch)]
            if tile.overlap:
                self._decode(held, mmas, table)
                if waits_first:
                    self._pin(stage, mmas)
            if waits_first:
                self._retire(self.runs[-1])
            if batch == 0 and self.frees_early:
                stage.release_previous()
            if not tile.overlap:
                self._decode(held, mmas, table)
            if self.decoding.scales_sums:
                record, k = divmod(mmas[0][1], RECORD_K)
                for fragment in tuple(range(tile.fragments)):
                    for row in (0, 1):
                        self.group_scales[fragment, row] = reader.group_scale(held[record][fragment], row, k)
            if self.token_scales is not None:
                self.token_chunk[0] = self.token_scales.chunk(stage.number, mmas[0][1])
            if batch == 0:
                # The reads have landed by now, so the fence that lets TMA refill the stage does not wait.
                T.fence_proxy_async()
                if waits_first and not self.frees_early:
                    stage.release_previous()
            for run in self.runs[:-1]:
                self._issue(stage, mmas, run)
                self._retire(run)
            self._issue(stage, mmas, self.runs[-1])
            if not waits_first:
                T.warpgroup_wait(1)
                if batch == 0:
                    stage.release_previous()

    @T.inline
    def _read(self, stage: FullStage, held: Any) -> None:
        thread, fragments = T.get_thread_binding(), self.tile.fragments
        for record in tuple(range(self.tile.records)):
            for fragment in tuple(range(fragments)):
                strip = thread // 32 * fragments + fragment
                RecordReader(self.decoding).read(
                    stage.weights, stage.number, strip, record, thread % 32, held[record][fragment]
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
    def _pin(self, stage: FullStage, mmas: Any) -> None:
        """Uses the decoded operands in code that never runs, or ptxas would decode after the next wait."""
        if stage.never:
            for slot in tuple(
                range(mmas[0][0] * self.tile.fragments, (mmas[-1][0] + 1) * self.tile.fragments)
            ):
                store_shared(stage.tokens, 16 * slot, T.view(self.a, dtype="float32")[slot, 0])

    @T.inline
    def _issue(self, stage: FullStage, mmas: Any, run: range) -> None:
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
                    (
                        (stage.number if stage.tokens_at is None else stage.tokens_at)
                        * tile.stage_slabs(self.decoding)
                        + slab
                    )
                    * (tile.slab_bytes // _DESCRIPTOR_UNIT)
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
        T.warpgroup_wait(0)
        T.warpgroup_fence_operand(self.partial)
        if self.promotes:
            self._promote(run)
            # Unfenced, those sums could sink below the next wgmma, which would have to wait for them.
            T.warpgroup_fence_operand(self.acc, num_regs=self.tile.accumulators)

    @T.inline
    def _promote(self, run: range) -> None:
        by_token = None if self.token_scales is None else self.token_scales.read(self.token_chunk[0], run)
        for fragment in T.unroll(self.tile.fragments):
            for quad in T.unroll(len(run) // 8):
                for i in (0, 1, 2, 3):
                    factor = self.group_scales[fragment, i // 2] if self.decoding.scales_sums else 1
                    both = factor if self.token_scales is None else factor * as_float(by_token[2 * quad + i % 2])
                    self.acc[fragment, run.start // 8 + quad, i] += self.partial[fragment, quad, i] * both
