"""Fills and releases the stages of the wgmma GEMM. Each holds slabs of tokens and records of weights."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from ....backends.decoding.configs import WgmmaConfig
from ....layouts.strips import RECORD_K, STRIP_ROWS
from ....macros.bits import WARP_LANES
from ....macros.jobs import Job
from ....macros.prepared.decoding import TOKEN_TYPES
from ....macros.ring import Ring, alloc_ring
from ....tiling.decoding import Decoding
from ....tiling.prepared import SLAB_ROW_BYTES


@dataclass(frozen=True)
class Stages:
    ring: Ring
    tile: WgmmaConfig
    slabs: int
    """A stage holds this many slabs."""
    tokens: Any
    weights: Any

    @T.inline
    def fill(self, A: Any, W: Any, stage: Any, job: Job, step: Any) -> None:
        """One whole warp calls this. TMA reads zeros beyond either tensor."""
        tile, slab_k = self.tile, self.tile.k // self.slabs
        strip, record = job.channel // STRIP_ROWS, step * tile.records
        T.tma_copy(
            W[strip : strip + tile.strips, record : record + tile.records, :],
            self.weights[stage, :, :, :],
            barrier=self.ring.full[stage],
            leader_scope_threads=WARP_LANES,
        )
        for slab in T.unroll(self.slabs):
            k = record * RECORD_K + slab * slab_k
            T.tma_copy(
                A[job.token : job.token + tile.tokens, k : k + slab_k],
                self.tokens[stage * self.slabs + slab, :, :],
                barrier=self.ring.full[stage],
                leader_scope_threads=WARP_LANES,
            )


@T.macro
def alloc_stages(tile: WgmmaConfig, decoding: Decoding) -> Stages:
    count, slab_k = tile.stages(decoding), SLAB_ROW_BYTES // decoding.operand.itemsize
    tokens = T.alloc_shared((tile.slabs(decoding, count), tile.tokens, slab_k), TOKEN_TYPES[decoding.operand])
    weights = T.alloc_shared((count, tile.strips, tile.records, decoding.strips.record_words), "uint32")
    T.annotate_layout({tokens: make_swizzled_layout(tokens)})
    return Stages(
        alloc_ring(count, releases=4 * tile.consumers), tile, tile.stage_slabs(decoding), tokens, weights
    )
