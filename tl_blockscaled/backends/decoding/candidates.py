"""Lists the configs worth considering. Each gets the pipeline that was fastest for its like on Hopper."""

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from ...formats import FP8_BLOCK
from ...integers import ceil_div
from ...layouts.strips import RECORD_K
from ...runtime import Target
from ...specs.gemm import GemmSpec
from ...tiling.decoding import PROMOTION_K, SHARED_ROWS, Decoding
from .configs import SmallMConfig, WgmmaConfig, small_m_step

DecodingConfig = SmallMConfig | WgmmaConfig

_TOKENS = (16, 32, 48, 64, 96, 128, 144, 160, 176, 192, 208, 224, 256)
_MOST_TOKENS_IN_ONE_PASS = 192
_SHAPES = ((1, 1, 1), (1, 1, 2), (2, 1, 1), (2, 1, 2), (3, 1, 1), (2, 2, 1), (3, 2, 1))
"""These are a tile's consumers and fragments, and the blocks on an SM."""
_SHAPES_FOR_FEW_ROWS = ((1, 1, 2), (2, 1, 2), (3, 1, 1))
"""Where an expert has a few rows, only these kept enough of its weights on their way."""

_SMALL_M_REGISTERS = 100
"""A thread of the small-M kernel has this many for its codes, tokens and sums."""
_SPARE_REGISTERS = 28
"""A consumer needs this many registers beside its accumulators and operands."""
_STAGING_REGISTERS, _EXPERT_REGISTERS = 24, 8
"""Staged sums and experts each need this many more, or ptxas waits for each wgmma before the next."""
_MOST_LEAD = 4


@cache
def candidates(spec: GemmSpec, target: Target) -> tuple[DecodingConfig, ...]:
    decoding = spec.decoding
    assert decoding is not None
    small = _small_m_tiles(spec, decoding, target)
    wgmma = (*_wgmma_tiles(spec, decoding), *_transposed_tiles(spec, decoding)) if target.has_wgmma else ()
    return (
        *(tile for tile in small if spec.suits(tile.channels)),
        *(tile for tile in wgmma if tile.split_k == 1 or tile.split_k * tile.k <= spec.k),
    )


def _small_m_tiles(spec: GemmSpec, decoding: Decoding, target: Target) -> Iterator[SmallMConfig]:
    step_k = small_m_step(decoding)
    if decoding.is_fp8 and decoding.promotion_k not in (None, step_k):
        # An MMA mixes a whole step of K.
        return
    if spec.experts and spec.storage:
        # On prepared experts wgmma is faster, unless there are too few tiles to fill the SMs evenly.
        yield SmallMConfig(8, 2, warps=8, depth=1 if decoding.is_fp8 else 2, blocks_per_sm=2)
        return
    yield SmallMConfig(8, 1, depth=1 if decoding.is_fp8 else 2, prefetch_records=64, blocks_per_sm=2)
    for tokens, strips, (warps, blocks), split_k in itertools.product(
        (8, 16),
        range(1, 8 if target.has_wgmma else 5),
        ((16, 1), (8, 2)),
        (1, 2, 4) if target.has_wgmma and not spec.experts else (1,),
    ):
        tile = SmallMConfig(tokens, strips, warps, blocks_per_sm=blocks, split_k=split_k)
        depths = [
            depth for depth in (1, 2) if _small_m_registers(tile, depth, decoding) <= _SMALL_M_REGISTERS
        ]
        is_one_wave = ceil_div(spec.n, tile.channels) * split_k <= target.sm_count * blocks
        if depths and (split_k == 1 or (is_one_wave and split_k * warps * step_k <= spec.k)):
            is_light = (tokens, strips, warps, decoding.strips.code_bits, step_k) == (8, 2, 8, 4, RECORD_K)
            yield replace(tile, depth=4 if is_light else depths[-1], prefetch_records=32 * is_one_wave)


def _small_m_registers(tile: SmallMConfig, depth: int, decoding: Decoding) -> int:
    codes = (4 if decoding.strips.code_bits == 4 else 8) * small_m_step(decoding) // RECORD_K
    step = tile.strips * (codes + decoding.strips.lane_scale_words) + tile.tokens
    has_parts = decoding.scales_sums and not decoding.is_fp8
    partial = RECORD_K // min(decoding.format.block_size, RECORD_K) if has_parts else 0
    # Widening FP8 takes registers of its own, and so do its partial sums.
    return depth * step + tile.strips * tile.tokens // 2 * (1 + partial) + 20 * decoding.is_fp8


def _wgmma_tiles(spec: GemmSpec, decoding: Decoding) -> Iterator[WgmmaConfig]:
    traits = {"output_in_shared": not spec.epilogue.suits_registers, "has_experts": bool(spec.experts)}
    for tokens, (consumers, fragments, blocks), split_k in itertools.product(
        _TOKENS, _SHAPES, (1,) if spec.experts else (1, 2, 3, 4)
    ):
        if (blocks > 1 and tokens > 128) or not _is_worthwhile(spec, tokens, (consumers, fragments, blocks)):
            continue
        tile = WgmmaConfig(tokens, consumers, fragments, split_k=split_k, blocks_per_sm=blocks)
        tile = _pipelined(decoding, replace(tile, gathers=spec.gathers, **traits))
        for deep in _depths(spec, decoding, tile):
            if _fits(decoding, deep):
                yield _looking_ahead(spec, decoding, deep)


def _is_worthwhile(spec: GemmSpec, tokens: int, shape: tuple[int, int, int]) -> bool:
    if not spec.experts:
        # Only experts have so many channels that the widest tile leaves no SM idle.
        return shape != _SHAPES[-1]
    return shape in _SHAPES_FOR_FEW_ROWS if tokens == _TOKENS[0] else tokens <= _MOST_TOKENS_IN_ONE_PASS


def _depths(spec: GemmSpec, decoding: Decoding, tile: WgmmaConfig) -> list[WgmmaConfig]:
    """Gives a tile with the depths of stage that are worth trying.

    Few tokens gain from deeper stages, and wide tiles from more and shallower ones. The usual depth stays,
    because tuning files may name it.
    """
    other = tile
    if _is_unpromoted_pairs(decoding) and tile.fragments > 1 and tile.tokens > 128:
        other = replace(tile, records=1)
    elif tile.tokens == _TOKENS[0] and (deep := replace(tile, records=2 * tile.records)).stages(decoding) > 3:
        other = deep
    return [other] if spec.experts or other == tile else [tile, other]


def _fits(decoding: Decoding, tile: WgmmaConfig) -> bool:
    spare = (
        _SPARE_REGISTERS + _STAGING_REGISTERS * tile.output_in_shared + _EXPERT_REGISTERS * tile.has_experts
    )
    # Passes decode between their runs, into registers that the sums have just left.
    needed = tile.held_registers(decoding) + spare - 12 * (tile.passes > 1 and not decoding.is_fp8)
    fits = needed + 8 * bool(decoding.token_format) <= tile.consumer_registers(decoding)
    # ptxas refuses an instruction with more registers than a thread has at launch.
    fits &= tile.tokens // 2 + _SPARE_REGISTERS <= tile.launch_registers
    return fits and tile.can_run(decoding) and tile.stages(decoding) >= 3


def _looking_ahead(spec: GemmSpec, decoding: Decoding, tile: WgmmaConfig) -> WgmmaConfig:
    """Lets a narrow tile prefetch its weights, or one consumer of a wide tile run ahead of another."""
    if tile.tokens <= 64 and spec.knows_jobs_early:
        return replace(tile, prefetch_records=16 if spec.experts and tile.strips <= 12 else 8)
    stages = tile.stages(decoding)
    may_lead = tile.tokens > 128 and tile.consumers > 1 and tile.split_k == 1 and spec.k >= stages * tile.k
    if may_lead and _is_unpromoted_pairs(decoding):
        return replace(tile, lead=min(stages - 3, _MOST_LEAD))
    return tile


def _is_unpromoted_pairs(decoding: Decoding) -> bool:
    return decoding.promotion_k is None and not decoding.is_fp8


def _transposed_tiles(spec: GemmSpec, decoding: Decoding) -> Iterator[WgmmaConfig]:
    if decoding.shares_scales and decoding.token_format == FP8_BLOCK and not spec.experts:
        for fragments in (1,) if spec.is_fused else (1, 2):
            tile = WgmmaConfig(SHARED_ROWS, 2, fragments, records=2, batch=4, overlap=False, passes=2)
            yield replace(tile, alternates=True, transposed=True, output_in_shared=spec.is_fused)


def _pipelined(decoding: Decoding, tile: WgmmaConfig) -> WgmmaConfig:
    """Chooses a tile's records, batches and overlap."""
    tokens, stage_k = tile.tokens, 2 * RECORD_K
    if decoding.promotion_k is not None:
        batch_k, tile = _promoted(decoding, tile)
    elif decoding.is_fp8 and tokens == _TOKENS[-1] and tile.consumers > 1:
        batch_k, tile = stage_k, replace(tile, staggered=True, overlap=False)
    else:
        batch_k = (4 if tokens <= 128 and tile.fragments == 1 else 2) * decoding.mma_k
        tile = replace(tile, overlap=tokens > 64 or tile.fragments > 1 or not decoding.is_fp8)
        stage_k = 2 * batch_k if tile.overlap and (tile.fragments == 1 or decoding.is_fp8) else stage_k
    stage_k = max(stage_k, tile.operand_buffers * batch_k)
    return replace(tile, records=stage_k // RECORD_K, batch=batch_k // decoding.mma_k)


def _promoted(decoding: Decoding, tile: WgmmaConfig) -> tuple[int, WgmmaConfig]:
    """Chooses how a tile with promoted sums takes its turns. It gives the K of a batch too."""
    assert decoding.promotion_k is not None
    batch_k, is_bytes = min(decoding.promotion_k, PROMOTION_K), decoding.strips.code_bits == 8
    # Several consumers hide each other's decoding, and ptxas weaves it into the promotion.
    tile = replace(tile, overlap=False, staggered=tile.tokens > 64 and tile.consumers > 1)
    if tile.tokens > _MOST_TOKENS_IN_ONE_PASS:
        if decoding.token_format or tile.tokens % 32:
            return batch_k, replace(tile, passes=2)
        has_turns = tile.staggered and not (is_bytes and decoding.is_fp8)
        return batch_k, replace(tile, passes=4, alternates=True, staggered=has_turns)
    if 64 < tile.tokens <= 128 and not (decoding.is_fp8 or is_bytes) and batch_k == PROMOTION_K:
        return batch_k // 2, replace(tile, overlap=True, staggered=False)
    return batch_k, replace(tile, overlap=decoding.is_fp8 and tile.tokens > 64 and tile.consumers == 1)
