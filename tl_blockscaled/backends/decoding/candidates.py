"""Lists the configs worth considering. Each gets the pipeline that was fastest for its like on an H100."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from ...layouts.strips import RECORD_K
from ...runtime import Target
from ...specs.gemm import GemmSpec
from ...tiling.decoding import PROMOTION_K, Decoding
from .configs import SmallMConfig, WgmmaConfig

DecodingConfig = SmallMConfig | WgmmaConfig

_SMALL_M_TILES = (
    *(SmallMConfig(tokens, strips) for tokens in (8, 16) for strips in (1, 2, 3, 4)),
    SmallMConfig(8, 1, prefetch_steps=64, blocks_per_sm=2),
    SmallMConfig(8, 2, warps=8, depth=4, prefetch_steps=0, blocks_per_sm=2),
    SmallMConfig(16, 2, warps=8, prefetch_steps=0, blocks_per_sm=2),
)

_SMALL_M_FP8_TILES = (
    *(SmallMConfig(8, strips, depth=2 if strips < 3 else 1) for strips in (1, 2, 3, 4)),
    *(SmallMConfig(16, strips, depth=2 if strips < 2 else 1) for strips in (1, 2, 3)),
    SmallMConfig(8, 1, depth=1, prefetch_steps=64, blocks_per_sm=2),
    *(SmallMConfig(tokens, 2, warps=8, prefetch_steps=0, blocks_per_sm=2) for tokens in (8, 16)),
)

_MOST_TOKENS = 256

_SPARE_REGISTERS = 28
"""A consumer needs this many registers beside its accumulators and operands."""
_FINISH_REGISTERS, _EXPERT_REGISTERS = 24, 24
"""Fusion and experts each need this many more. With too few, ptxas waits for each wgmma before the next."""


@cache
def candidates(spec: GemmSpec, target: Target) -> tuple[DecodingConfig, ...]:
    assert spec.decoding is not None
    # Its blocks are not persistent, so each would have to walk the experts' counts.
    small = () if spec.experts and target.has_wgmma else _small_m_tiles(spec.decoding)
    wgmma = _wgmma_tiles(spec, spec.decoding) if target.has_wgmma else ()
    return (
        *(tile for tile in small if spec.suits(tile.channels)),
        *(
            tile
            for tile in wgmma
            if tile.split_k == 1 or (tile.split_k * tile.k <= spec.k and not spec.experts)
        ),
    )


def _small_m_tiles(decoding: Decoding) -> tuple[SmallMConfig, ...]:
    if not decoding.is_fp8:
        return _SMALL_M_TILES
    # An MMA mixes a whole step of K, and a step has twice the registers.
    return _SMALL_M_FP8_TILES if decoding.promotion_k in (None, PROMOTION_K) else ()


def _wgmma_tiles(spec: GemmSpec, decoding: Decoding) -> Iterator[WgmmaConfig]:
    spare = _SPARE_REGISTERS + _FINISH_REGISTERS * spec.is_fused + _EXPERT_REGISTERS * bool(spec.experts)
    spare += 8 * bool(decoding.token_format)
    for tokens, (consumers, fragments), split_k, blocks in itertools.product(
        (16, 32, 64, 96, 128, 176, 192, 256), ((1, 1), (2, 1), (3, 1), (2, 2)), (1, 2, 3), (1, 2)
    ):
        tile = _pipelined(decoding, tokens, consumers, fragments, split_k, blocks)
        tile = replace(tile, output_in_shared=spec.is_fused)
        fits = tile.held_registers(decoding) + spare <= tile.consumer_registers(decoding)
        # ptxas refuses an instruction with more registers than a thread has at launch.
        fits &= tokens // 2 + _SPARE_REGISTERS <= tile.launch_registers
        fits &= blocks == 1 or (consumers * fragments <= 2 and tokens <= 128 and split_k <= 2)
        if fits and tile.stages(decoding) >= 3:
            yield tile


def _pipelined(
    decoding: Decoding, tokens: int, consumers: int, fragments: int, split_k: int, blocks: int
) -> WgmmaConfig:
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
    return WgmmaConfig(
        tokens, consumers, fragments, records, batch, overlap, staggered, passes, split_k, blocks
    )
