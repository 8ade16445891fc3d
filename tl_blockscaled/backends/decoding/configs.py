"""Defines the configs of the two GEMMs that decode their weights, and the resources that follow from them."""

from dataclasses import dataclass

from ...integers import ceil_div
from ...layouts import Index
from ...layouts.strips import RECORD_K, STRIP_ROWS
from ...runtime import Target
from ...specs.epilogue import staging_bytes
from ...specs.gemm import GemmSpec
from ...tiling.decoding import PROMOTION_K, Decoding
from ...tiling.prepared import GATHERED_ROWS, SLAB_ROW_BYTES, StripLoop
from ...tiling.schedule import Schedule, Work
from ...tiling.tile import MOST_STAGES, WARPGROUP_THREADS
from ..backend import Config

_SHARED_BYTES_PER_SM = 228 * 1024
_SHARED_BYTES_RESERVED = 4096
"""Each block leaves the driver's kilobyte, and room for barriers, a lookup table and their alignment."""
_REGISTERS_PER_SM = 64 * 1024


def small_m_step(decoding: Decoding) -> int:
    """Gives the K that a warp of the small-M kernel takes at a time."""
    return RECORD_K * (2 if decoding.is_fp8 else 1)


class _SharingAnSm(Config):
    blocks_per_sm: int
    split_k: int

    def __str__(self) -> str:
        return f"{self.geometry}, {self.blocks_per_sm} per SM"

    @property
    def _split(self) -> str:
        return f", K split {self.split_k} ways" if self.split_k > 1 else ""


@dataclass(frozen=True)
class SmallMConfig(_SharingAnSm):
    tokens: int = 8
    """This is a multiple of 8."""
    strips: int = 4
    warps: int = 16
    depth: int = 2
    """Each warp has this many steps of K in registers."""
    prefetch_records: int = 32
    """This many records of each strip are asked into L2 before the previous kernel has ended."""
    blocks_per_sm: int = 1
    split_k: int = 1
    """A cluster of this many blocks shares the K of each tile."""

    factory = "gemm.small_m.gemm:small_m_gemm"

    @property
    def groups(self) -> int:
        """One MMA takes a group of 8 tokens."""
        return self.tokens // 8

    @property
    def channels(self) -> int:
        return self.strips * STRIP_ROWS

    @property
    def threads(self) -> int:
        return 32 * self.warps

    @property
    def geometry(self) -> str:
        return (
            f"{self.tokens} tokens x {self.channels} channels, K shared among {self.warps} warps{self._split}"
        )

    def work(self, spec: GemmSpec, target: Target, m: Index) -> Work:
        assert spec.decoding is not None
        tile = self.tokens, self.channels, small_m_step(spec.decoding)
        schedule = Schedule.cluster(self.split_k) if self.split_k > 1 else Schedule.per_tile()
        return Work(schedule, m, spec.n, spec.k, *tile, spec.experts, alignment=(1, STRIP_ROWS))


@dataclass(frozen=True)
class WgmmaConfig(StripLoop, _SharingAnSm):
    split_k: int = 1
    """A cluster of this many blocks shares the K of each tile."""
    blocks_per_sm: int = 1
    output_in_shared: bool = False
    """Shared memory keeps room for the sums of a fused GEMM."""
    gathers: bool = False
    """A whole warpgroup copies the tokens, row by row."""
    lead: int = 0
    """The first consumer runs this many steps ahead of the last, so one stores while another multiplies."""
    has_experts: bool = False
    prefetch_records: int = 0
    """This many records of each strip are asked into L2 before the previous kernel has ended."""

    factory = "gemm.wgmma.gemm:wgmma_gemm"

    def work(self, spec: GemmSpec, target: Target, m: Index) -> Work:
        persistent = Schedule.persistent(target.sm_count * self.blocks_per_sm)
        schedule = Schedule.cluster(self.split_k) if self.split_k > 1 else persistent
        tile = self.tokens, self.channels, self.k
        return Work(schedule, m, spec.n, spec.k, *tile, spec.experts, alignment=(1, STRIP_ROWS))

    @property
    def geometry(self) -> str:
        turned = ", tokens in registers" * self.transposed
        return f"{self.tokens} tokens x {self.channels} channels x {self.k}{self._split}{turned}"

    @property
    def threads(self) -> int:
        """Counts a whole warpgroup for the producer, because only that can give up its registers."""
        return self.consumer_threads + WARPGROUP_THREADS

    @property
    def launch_registers(self) -> int:
        return min(_REGISTERS_PER_SM // (self.threads * self.blocks_per_sm), 255) // 8 * 8

    def producer_registers(self, decoding: Decoding) -> int:
        if self.gathers and self.tokens > 64:
            return 40
        return 32 if self.output_in_shared or self.has_experts or decoding.token_format else 24

    def consumer_registers(self, decoding: Decoding) -> int:
        pool = self.launch_registers * (self.consumers + 1) - self.producer_registers(decoding)
        return min(pool // self.consumers // 8 * 8, 248)

    @property
    def widths(self) -> list[int]:
        """Lists the numbers of tokens for which a kernel with experts has a main loop.

        Three lie just below the tile's own, where most counts end, and three serve experts with fewer tokens.
        """
        fine = range(self.tokens, 0, -16)[:3]
        return sorted({*fine, *(16 * max(1, round(part * fine[-1] / 16)) for part in (0.2, 0.4, 0.7))})

    @property
    def box_rows(self) -> int:
        """Tokens that leave much of the tile empty are loaded in a few boxes of this many rows."""
        return 64 if self.tokens > 192 else 32 if self.tokens > 96 else 16

    @property
    def most_rows_in_boxes(self) -> int:
        return (self.tokens - 1) // self.box_rows * self.box_rows

    @property
    def staged_tokens(self) -> int:
        return min(self.tokens, 64 if self.channels <= 128 else 32) if self.output_in_shared else 0

    def token_chunks(self, decoding: Decoding) -> int:
        """Counts the block scales of one token in a stage."""
        return self.k // PROMOTION_K if decoding.token_format else 0

    def stages(self, decoding: Decoding) -> int:
        room = _SHARED_BYTES_PER_SM // self.blocks_per_sm - _SHARED_BYTES_RESERVED
        room -= self.consumers * staging_bytes(self.staged_tokens, self.channels // self.consumers)
        words = self.records * self.strips * decoding.strips.record_words
        words += self.token_chunks(decoding) * self.tokens
        for stages in range(MOST_STAGES, 0, -1):
            if 4 * stages * words + self.slabs(decoding, stages) * self.slab_bytes <= room:
                return stages
        return 0

    def slabs(self, decoding: Decoding, stages: int) -> int:
        """Counts the slabs in shared memory. Partial sums reuse them once the main loop has ended."""
        partial_sums = self.tokens * self.channels * 4 if self.split_k > 1 else 0
        return max(stages * self.stage_slabs(decoding), partial_sums // self.slab_bytes)

    def can_run(self, decoding: Decoding) -> bool:
        """Tells whether the tokens divide into these passes, which only promoted sums take."""
        is_whole = self.tokens % ((16 if decoding.token_format else 8) * self.passes) == 0
        return is_whole and (decoding.promotion_k is not None or (self.passes == 1 and not self.alternates))

    def check_for(self, spec: GemmSpec) -> None:
        """Refuses a config that cannot do what `spec` asks."""
        assert spec.decoding is not None
        if not (spec.is_fused if self.output_in_shared else spec.epilogue.suits_registers):
            raise ValueError(f"{self!r} cannot finish {spec.epilogue}; change output_in_shared")
        if self.gathers != spec.gathers or (self.gathers and self.tokens % GATHERED_ROWS):
            raise ValueError(f"{self!r} must gather only if it is asked to, {GATHERED_ROWS} tokens at a time")
        if self.split_k > 1 and (spec.experts or self.lead):
            raise ValueError(f"{self!r} cannot split K for experts, or where a consumer leads")
        if self.lead and (
            self.consumers == 1 or not self.lead < self.stages(spec.decoding) <= ceil_div(spec.k, self.k)
        ):
            raise ValueError(f"{self!r} can lead only another consumer, by less than a ring that its K fills")

    def check(self, decoding: Decoding) -> None:
        """Refuses a config that does not suit `decoding`."""
        batch_k = self.batch * decoding.mma_k
        if self.k % (self.operand_buffers * batch_k):
            raise ValueError(f"{self} is no multiple of {self.operand_buffers} batches of {batch_k}")
        if self.k * decoding.operand.itemsize % SLAB_ROW_BYTES or self.records % decoding.strips.span:
            raise ValueError(f"{self} cuts through a slab of tokens or a group of scales of {decoding}")
        if (decoding.promotion_k or batch_k) % batch_k:
            raise ValueError(f"{decoding} needs batches that divide {decoding.promotion_k}, not {batch_k}")
        if not self.can_run(decoding):
            raise ValueError(f"{self} cannot take its tokens in {self.passes} passes for {decoding}")
        if self.stages(decoding) < 2:
            raise ValueError(f"{self} leaves shared memory for fewer than two stages")
