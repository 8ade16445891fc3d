"""The ring of stages in shared memory between the producer and the consumers."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from ....layouts.strips import RECORD_K
from ....tiling.decoding import Decoding
from ... import ring
from ..decoding import TOKEN_TYPES
from .tile import SLAB_ROW_BYTES, WgmmaTile


@dataclass(frozen=True)
class Ring(ring.Ring):
    tile: WgmmaTile
    stage_slabs: int
    tokens: Any
    weights: Any

    @T.inline
    def fill(self, A: Any, W: Any, token: Any, strip: Any, step: Any) -> None:
        """For one whole warp. TMA reads zeros beyond either tensor."""
        tile, slab_k = self.tile, self.tile.k // self.stage_slabs
        stage, record = self.wait_until_empty(), step * tile.records
        T.tma_copy(
            W[strip : strip + tile.strips, record : record + tile.records, :],
            self.weights[stage, :, :, :],
            barrier=self.full[stage],
            leader_scope_threads=32,
        )
        for slab in T.unroll(self.stage_slabs):
            k = record * RECORD_K + slab * slab_k
            T.tma_copy(
                A[token : token + tile.tokens, k : k + slab_k],
                self.tokens[stage * self.stage_slabs + slab, :, :],
                barrier=self.full[stage],
                leader_scope_threads=32,
            )
        self.publish(stage)

    @T.inline
    def release_previous(self) -> None:
        if T.get_thread_binding() % 32 == 0:
            T.mbarrier_arrive(self.empty[T.Select(self.cursor[0] == 0, self.stages - 1, self.cursor[0] - 1)])


@T.macro
def alloc_ring(tile: WgmmaTile, decoding: Decoding) -> Ring:
    stages, slab_k = tile.stages(decoding), SLAB_ROW_BYTES // decoding.operand.itemsize
    tokens = T.alloc_shared(
        (tile.slabs(decoding, stages), tile.tokens, slab_k), TOKEN_TYPES[decoding.operand]
    )
    weights = T.alloc_shared((stages, tile.strips, tile.records, decoding.strips.record_words), "uint32")
    T.annotate_layout({tokens: make_swizzled_layout(tokens)})
    full, empty, cursor = ring.alloc_barriers(stages, releases=4 * tile.consumers)
    return Ring(stages, full, empty, cursor, tile, tile.stage_slabs(decoding), tokens, weights)
