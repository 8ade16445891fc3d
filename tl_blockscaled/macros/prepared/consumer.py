"""Multiplies one stage of strips in a consumer warpgroup.

It decodes a batch of weights into registers, issues their wgmmas, and waits for the batch before. `StripLoop`
explains the options.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import product
from typing import Any, NamedTuple

import tilelang.language as T

from ...atoms.wgmma import DESCRIPTOR_UNIT, SWIZZLE_128B
from ...layouts.strips import RECORD_K
from ...tiling.decoding import Decoding
from ...tiling.prepared import SLAB_ROW_BYTES, Run, StripLoop
from ...tiling.tile import WARPGROUP_THREADS
from ..assembly import MMA_TYPES
from ..bits import WARP_LANES
from ..instructions import barrier_arrive, barrier_sync, store_shared
from .records import RecordReader
from .token_scales import TokenScales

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
    """This is the lookup table in shared memory, or int4's constants in registers."""
    never: Any = None
    """This condition is always false, but the compiler cannot tell. See `Consumer._pin`."""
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
    """It releases a stage before decoding the next. With few tokens, the loads are the limit."""
    token_scales: TokenScales | None = None
    token_chunk: Any = None
    """This register says which of the staged token scales go with `partial`."""
    is_narrowed: bool = False

    @classmethod
    def alloc(
        cls,
        tile: StripLoop,
        decoding: Decoding,
        frees_early: bool = False,
        token_scales: TokenScales | None = None,
    ) -> "Consumer":
        acc = T.alloc_local((tile.fragments, tile.tokens // 8, 4), "float32")
        return cls(
            tile,
            decoding,
            a=T.alloc_local((tile.operand_registers // 4, 4), "uint32"),
            acc=acc,
            partial=acc if decoding.promotion_k is None else T.alloc_local(tile.partial_shape, "float32"),
            group_scales=T.alloc_local((tile.fragments, 2), "float32"),
            descriptor=T.alloc_wgmma_desc(),
            width=tile.tokens,
            frees_early=frees_early and decoding.promotion_k is not None,
            token_scales=token_scales,
            token_chunk=token_scales and T.alloc_local((1,), "int32"),
        )

    def narrowed(self, width: int) -> "Consumer":
        """Gives a consumer of only the first `width` tokens, which has sums of its own."""
        tile, acc = self.tile, T.alloc_local((self.tile.fragments, width // 8, 4), "float32")
        shape = tile.partial_shape[0], min(width, tile.run_tokens) // 8, 4
        partial = T.alloc_local(shape, "float32") if self.promotes else acc
        a = T.alloc_local(self.a.shape, "uint32")
        return replace(self, a=a, acc=acc, partial=partial, width=width, is_narrowed=True)

    @property
    def promotes(self) -> bool:
        return self.partial is not self.acc

    @property
    def runs(self) -> list[Run]:
        return self.tile.runs(self.width)

    def point_at(self, tokens: Any, weights: Any) -> None:
        T.initialize_wgmma_descriptor(self.descriptor, tokens.access_ptr("r"), SWIZZLE_128B, 1, 64)

    @T.inline
    def start_turns(self) -> None:
        """Lets the first of the staggered consumers begin."""
        if self.tile.staggered and _warpgroup() == self.tile.consumers - 1:
            self._pass_turn()

    @T.inline
    def finish_turns(self) -> None:
        if self.tile.staggered and _warpgroup() == 0:
            self._await_turn()

    @T.inline
    def clear(self, first_stage: Any = None) -> None:
        T.clear(self.acc)
        if self.is_narrowed:
            T.clear(self.a)
        if self.token_scales is not None:
            # The zeros in `partial` need factors that are no stale NaN.
            self.token_chunk[0] = self.token_scales.chunk(first_stage, 0)
        if self.promotes:
            T.clear(self.partial)
            T.clear(self.group_scales)
        T.warpgroup_fence_operand(self.partial)

    def drain(self) -> None:
        """Waits for the last batch, and so leaves the sums in `acc`."""
        self._retire(self.runs[-1], -1)

    @T.inline
    def consume(self, stage: FullStage) -> None:
        """Multiplies one stage, and leaves its last batch in flight."""
        tile, batch_k = self.tile, self.tile.batch * self.decoding.mma_k
        reads_late = tile.reads_late(self.decoding)
        # Such operands take no work, and the promotion hides the time that they take to arrive.
        reads_first = reads_late and self.decoding.is_fp8 and not tile.overlap
        held = self._read(stage)
        for batch in tuple(range(tile.k // batch_k)):
            mmas, promotes = self._instructions(batch), self._starts_anew(batch * batch_k)
            waits_first = promotes or not tile.overlap
            if tile.overlap:
                self._decode(stage, held, mmas)
                if waits_first:
                    self._pin(stage, mmas)
            if waits_first:
                T.warpgroup_wait(0)
                self._end_operands(stage, batch)
            if reads_first:
                self._decode(stage, held, mmas)
            if promotes:
                self._promote(self.runs[-1], batch * batch_k - 1)
            if batch == 0 and self.frees_early:
                stage.release_previous()
            if not tile.overlap and not reads_first:
                self._decode(stage, held, mmas)
            if promotes:
                self._note_scales(stage, held, batch * batch_k)
            if batch == (tile.k // batch_k - 1 if reads_late else 0):
                # The reads have landed by now, so the fence that lets TMA refill the stage does not wait.
                T.fence_proxy_async()
            if batch == 0 and waits_first and not self.frees_early:
                stage.release_previous()
            self._issue_runs(stage, mmas)
            if not waits_first:
                T.warpgroup_wait(1)
                self._end_operands(stage, batch)
                if batch == 0:
                    stage.release_previous()

    def _instructions(self, batch: int) -> list[tuple[int, int]]:
        """Gives each one's place in `a`, and its first element of K in the stage."""
        size, first = self.tile.batch, batch % self.tile.operand_buffers * self.tile.batch
        return [(first + i, (batch * size + i) * self.decoding.mma_k) for i in range(size)]

    def _starts_anew(self, k: int) -> bool:
        """Tells whether the partial sums are promoted before the instruction at `k` of a stage."""
        every = self.decoding.promotion_k
        if every is not None and len(self.runs) > 1:
            every = self.tile.batch * self.decoding.mma_k
        return every is not None and k % every == 0

    def _read(self, stage: FullStage) -> Any:
        """Starts to read what the whole stage needs, and gives the registers by record and fragment."""
        tile, reader = self.tile, RecordReader(self.decoding)
        held = [[reader.alloc() for _ in range(tile.fragments)] for _ in range(tile.records)]
        for record, fragment in product(range(tile.records), range(tile.fragments)):
            place = stage.weights, stage.number, self._strip(fragment), record
            if not tile.reads_late(self.decoding):
                reader.read_codes(*place, held[record][fragment])
            reader.read_scales(*place, held[record][fragment])
        return held

    def _strip(self, fragment: int) -> Any:
        return T.get_thread_binding() // WARP_LANES * self.tile.fragments + fragment

    def _decode(self, stage: FullStage, held: Any, mmas: Any) -> None:
        tile, reader = self.tile, RecordReader(self.decoding)
        for (slot, k), fragment in product(mmas, range(tile.fragments)):
            record, within = divmod(k, RECORD_K)
            place, own = (stage.weights, stage.number, self._strip(fragment), record), held[record][fragment]
            if tile.reads_late(self.decoding) and self.decoding.is_fp8:
                reader.read_operand(*place, within, self.a[slot * tile.fragments + fragment, 0])
                continue
            if tile.reads_late(self.decoding) and within == 0:
                reader.read_codes(*place, own)
            reader.decode(own, within, stage.table, self.a, slot * tile.fragments + fragment)

    @T.inline
    def _note_scales(self, stage: FullStage, held: Any, k: int) -> None:
        """Keeps what the sums of the batch that starts at `k` are to be multiplied by."""
        if self.decoding.scales_sums:
            reader, record = RecordReader(self.decoding), held[k // RECORD_K]
            for fragment, row in tuple(product(range(self.tile.fragments), (0, 1))):
                self.group_scales[fragment, row] = reader.group_scale(record[fragment], row, k % RECORD_K)
        if self.token_scales is not None:
            self.token_chunk[0] = self.token_scales.chunk(stage.number, k)

    def _end_operands(self, stage: FullStage, batch: int) -> None:
        """Pretends to use the last stage's operands once their wgmmas have ended, or at first their zeros.

        ptxas would otherwise take them for undefined there, and keep their registers through the loops of all
        other widths.
        """
        if self.is_narrowed and batch == 0:
            self._pin(stage, self._instructions(self.tile.operand_buffers - 1))

    @T.inline
    def _pin(self, stage: FullStage, mmas: Any) -> None:
        """Uses the operands in code that never runs, so that ptxas decodes them before the next wait."""
        if stage.never:
            each = self.tile.operand_fragments
            for slot in tuple(range(mmas[0][0] * each, (mmas[-1][0] + 1) * each)):
                store_shared(stage.tokens, 16 * slot, T.view(self.a, dtype="float32")[slot, 0])

    @T.inline
    def _issue_runs(self, stage: FullStage, mmas: Any) -> None:
        """Leaves the last run in flight. Runs that alternate keep their turn from the first to the last."""
        tile, runs = self.tile, self.runs
        for turn, run in tuple(enumerate(runs)):
            if turn > 0 and not tile.alternates:
                self._retire(runs[turn - 1], mmas[0][1])
            T.warpgroup_fence_operand(
                self.a[mmas[0][0] * tile.operand_fragments, 0],
                num_regs=tile.batch * tile.operand_fragments * 4,
            )
            if tile.staggered and (turn == 0 or not tile.alternates):
                self._await_turn()
            self._issue(stage, mmas, run)
            if tile.staggered and (turn == len(runs) - 1 or not tile.alternates):
                self._pass_turn()
            if turn > 0 and tile.alternates:
                self._retire(runs[turn - 1], mmas[0][1], in_flight=1)

    def _issue(self, stage: FullStage, mmas: Any, run: Run) -> None:
        tile, mma_type = self.tile, MMA_TYPES[self.decoding.operand]
        kind = "float32", f"m64n{len(run.tokens)}k{self.decoding.mma_k}", True, mma_type, mma_type, "fp32"
        T.evaluate(T.warpgroup_arrive())
        for (slot, k), (fragment, place) in product(mmas, run.fragments.items()):
            a = self.a.data, (slot * tile.operand_fragments + fragment % tile.operand_fragments) * 4
            b = self.descriptor.data, self._in_shared(stage, k, fragment, run.tokens.start)
            c = self.partial.data, place * int(self.partial.shape[1]) * 4
            adds = 0 if self._starts_anew(k) else 1
            T.evaluate(T.ptx_wgmma_rs(*kind, *a, *b, *c, adds, 1, 1))
        T.evaluate(T.warpgroup_commit_batch())

    def _in_shared(self, stage: FullStage, k: int, fragment: int, first: int) -> Any:
        """Says how far past the descriptor's address an instruction's second operand lies."""
        slab, byte = divmod(k * self.decoding.operand.itemsize, SLAB_ROW_BYTES)
        number = stage.number if stage.tokens_at is None else stage.tokens_at
        slab += number * self.tile.stage_slabs(self.decoding)
        within = (first * SLAB_ROW_BYTES + byte) // DESCRIPTOR_UNIT
        return slab * (self.tile.slab_bytes // DESCRIPTOR_UNIT) + within

    @T.inline
    def _await_turn(self) -> None:
        barrier_sync(_FIRST_TURN_BARRIER + _warpgroup(), 2 * WARPGROUP_THREADS)

    @T.inline
    def _pass_turn(self) -> None:
        barrier_arrive(_FIRST_TURN_BARRIER + (_warpgroup() + 1) % self.tile.consumers, 2 * WARPGROUP_THREADS)

    @T.inline
    def _retire(self, run: Run, k: int, in_flight: int = 0) -> None:
        T.warpgroup_wait(in_flight)
        self._promote(run, k)

    @T.inline
    def _promote(self, run: Run, k: int) -> None:
        """Takes the sums of a run that has been waited for. `k` lies within it, counted from this stage."""
        first, quads = run.tokens.start // 8, len(run.tokens) // 8
        for place in tuple(run.fragments.values()):
            T.warpgroup_fence_operand(self.partial[place, 0, 0], num_regs=4 * self.partial.shape[1])
        if self.promotes:
            by_token = self._token_factors(run, k)
            for fragment, place in tuple(run.fragments.items()):
                for quad in T.unroll(quads):
                    for i in (0, 1, 2, 3):
                        factor = self.group_scales[fragment, i // 2] if self.decoding.scales_sums else 1
                        both = factor if by_token is None else factor * by_token[2 * quad + i % 2]
                        self.acc[fragment, first + quad, i] += self.partial[place, quad, i] * both
                # Unfenced, those sums could sink below the next wgmma, which would have to wait for them.
                T.warpgroup_fence_operand(self.acc[fragment, first, 0], num_regs=4 * quads)

    def _token_factors(self, run: Run, k: int) -> Any:
        return self.token_scales and self.token_scales.read(self.token_chunk, k, run.tokens)
