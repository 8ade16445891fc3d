"""The tiles worth considering. Each geometry gets the pipeline that was fastest for its like on an H100."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache

from ...formats import E2M1
from ...kernels.gemm.small_m.quads import QuadStep
from ...kernels.gemm.small_m.tile import SmallMTile
from ...kernels.gemm.wgmma.tile import WgmmaTile
from ...layouts.strips import RECORD_K
from ...tiling.decoding import Decoding

DecodingTile = SmallMTile | WgmmaTile

_SMALL_M_TILES = (
    *(SmallMTile(tokens, strips) for tokens in (8, 16) for strips in (1, 2, 3, 4)),
    SmallMTile(8, 1, prefetch_steps=64, blocks_per_sm=2),
    SmallMTile(8, 2, warps=8, depth=4, prefetch_steps=0, blocks_per_sm=2),
    SmallMTile(16, 2, warps=8, prefetch_steps=0, blocks_per_sm=2),
)

_SMALL_M_FP8_TILES = (
    *(SmallMTile(8, strips, depth=2 if strips < 3 else 1) for strips in (1, 2, 3, 4)),
    *(SmallMTile(16, strips, depth=2 if strips < 2 else 1) for strips in (1, 2, 3)),
    SmallMTile(8, 1, depth=1, prefetch_steps=64, blocks_per_sm=2),
    *(SmallMTile(tokens, 2, warps=8, prefetch_steps=0, blocks_per_sm=2) for tokens in (8, 16)),
)

_MOST_TOKENS = 256

_SPARE_REGISTERS = 28
"""What a consumer needs beside its accumulators and operands."""
_FINISH_REGISTERS, _EXPERT_REGISTERS = 24, 24
"""With too few, ptxas waits for each wgmma before it issues the next."""


@dataclass(frozen=True)
class Shape:
    n: int
    k: int
    decoding: Decoding
    repacked: bool
    sm_count: int
    has_wgmma: bool
    granule: int | None = None
    """With a fusion, what a tile's channels must be a multiple of."""
    experts: int | None = None
    """`n` is each one's."""


@cache
def candidates(shape: Shape) -> tuple[DecodingTile, ...]:
    decoding = shape.decoding
    # Its blocks are not persistent, so each would have to walk the experts' counts.
    small = () if shape.experts and shape.has_wgmma else _small_m_tiles(decoding)
    wgmma = _wgmma_tiles(shape) if shape.has_wgmma else ()
    return (
        *(tile for tile in small if tile.channels % (shape.granule or 1) == 0),
        *(
            tile
            for tile in wgmma
            if tile.split_k == 1 or (tile.split_k * tile.k <= shape.k and not shape.experts)
        ),
    )


def _small_m_tiles(decoding: Decoding) -> tuple[SmallMTile, ...]:
    if not decoding.is_fp8:
        return _SMALL_M_TILES if decoding.format.element == E2M1 else ()
    # An MMA mixes a whole step of K, and a step has twice the registers.
    return _SMALL_M_FP8_TILES if (decoding.promotion_k or QuadStep.k) == QuadStep.k else ()


def _wgmma_tiles(shape: Shape) -> Iterator[WgmmaTile]:
    decoding, staged = shape.decoding, shape.granule is not None
    spare = _SPARE_REGISTERS + _FINISH_REGISTERS * staged + _EXPERT_REGISTERS * bool(shape.experts)
    for tokens, (consumers, fragments), split_k, blocks in itertools.product(
        (16, 32, 64, 96, 128, 176, 192, 256), ((1, 1), (2, 1), (3, 1), (2, 2)), (1, 2, 3), (1, 2)
    ):
        tile = replace(_pipelined(decoding, tokens, consumers, fragments, split_k, blocks), staged=staged)
        operands = 4 * tile.operand_buffers * tile.batch * fragments
        partial_sums = 0 if decoding.promotion_k is None else tile.accumulators // tile.passes
        fits = tile.accumulators + partial_sums + operands + spare <= tile.consumer_registers
        # ptxas refuses an instruction with more registers than a thread has at launch.
        fits &= tokens // 2 + _SPARE_REGISTERS <= tile.launch_registers
        fits &= blocks == 1 or (consumers * fragments <= 2 and tokens <= 128 and split_k <= 2)
        if fits and tile.stages(decoding) >= 3:
            yield tile


def _pipelined(
    decoding: Decoding, tokens: int, consumers: int, fragments: int, split_k: int, blocks: int
) -> WgmmaTile:
    stage_k, staggered, passes = 2 * RECORD_K, False, 1
    if decoding.promotion_k is not None:
        batch_k, passes = min(decoding.promotion_k, stage_k), 1 + (tokens == _MOST_TOKENS)
        # Several consumers hide each other's decoding, and ptxas weaves it into the promotion.
        staggered, overlap = tokens > 64 and consumers > 1, tokens > 64 and consumers == 1 and decoding.is_fp8
        stage_k = max(stage_k, 2 * batch_k) if overlap else stage_k
    elif decoding.is_fp8 and tokens == _MOST_TOKENS and consumers > 1:
        batch_k, staggered, overlap = stage_k, True, False
    else:
        batch_k = (4 if tokens <= 128 and fragments == 1 else 2) * decoding.mma_k
        overlap = tokens > 64 or fragments > 1 or not decoding.is_fp8
        stage_k = 2 * batch_k if overlap and (fragments == 1 or decoding.is_fp8) else stage_k
    records, batch = stage_k // RECORD_K, batch_k // decoding.mma_k
    return WgmmaTile(
        tokens, consumers, fragments, records, batch, split_k, blocks, overlap, staggered, passes=passes
    )
