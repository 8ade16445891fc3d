"""The microseconds that a tile should take. The constants are fitted to `maint.tune`'s times on an H100."""

import math
from statistics import fmean
from typing import NamedTuple

from ...integers import ceil_div
from ...kernels.gemm.small_m.tile import SmallMTile
from ...kernels.gemm.wgmma.tile import WgmmaTile
from ...layouts.strips import RECORD_K
from .candidates import DecodingTile, Shape

_BYTES_PER_US = 3.1e6
_L2_BYTES_PER_US_AND_SM = 81e3
_CROWDING = 1.5


class _Demand(NamedTuple):
    matrices: int
    """Of weights that are read."""
    token_tiles: int
    width: float
    """The tokens that each tile multiplies."""


def microseconds(shape: Shape, tile: DecodingTile, m: int) -> float:
    one_matrix = 4 * math.prod(shape.decoding.strips.shape(shape.n, shape.k)) / _BYTES_PER_US
    demand = _demand(shape, tile, m)
    reading, tiles = demand.matrices * one_matrix, demand.token_tiles * ceil_div(shape.n, tile.channels)
    if isinstance(tile, SmallMTile):
        return 2.2 + (1.0 if shape.repacked else 1.2) * _overlapped(reading, _small_m(shape, tile, m, tiles))
    repacking = 0.0 if shape.repacked else 2.0 + 2 * one_matrix * (shape.experts or 1)
    main_loops, stores = _wgmma(shape, tile, m, demand, tiles)
    crowding = _CROWDING if may_crowd(shape, tile, m) else 1
    return repacking + 2.0 + 0.6 * (tile.split_k > 1) + _overlapped(reading, crowding * main_loops) + stores


def may_crowd(shape: Shape, tile: DecodingTile, m: int) -> bool:
    """Launched while another kernel drains, blocks that could each have an SM share the first free ones."""
    if not isinstance(tile, WgmmaTile) or tile.blocks_per_sm == 1:
        return False
    blocks = _demand(shape, tile, m).token_tiles * ceil_div(shape.n, tile.channels) * tile.split_k
    return blocks <= shape.sm_count


def _demand(shape: Shape, tile: DecodingTile, m: int) -> _Demand:
    if shape.experts is None:
        return _Demand(1, ceil_div(m, tile.tokens), tile.tokens)
    # Counts are not known on the host, so rows are taken to choose their experts at random.
    used = round(shape.experts * (1 - (1 - 1 / shape.experts) ** m))
    counts = [max(1, round(m / used + spread * math.sqrt(m / used))) for spread in (-1.6, -0.6, 0, 0.6, 1.6)]
    tiles = round(used * fmean(ceil_div(count, tile.tokens) for count in counts))
    return _Demand(used, tiles, min(tile.tokens, m / tiles + 12))


def _small_m(shape: Shape, tile: SmallMTile, m: int, tiles: int) -> float:
    records = ceil_div(shape.k, RECORD_K * tile.warps) * tile.warps
    loading_tokens = 0.00014 * min(m, tile.tokens) * shape.decoding.operand.itemsize
    record = tile.strips * (0.012 + 0.0012 * tile.tokens) + loading_tokens
    later_waves = ceil_div(tiles, shape.sm_count * tile.blocks_per_sm) - 1
    # Each block walks the experts' counts anew.
    start = 1.6 + 0.03 * (shape.experts or 0)
    return ceil_div(tiles, shape.sm_count) * records * record + later_waves * start / tile.blocks_per_sm**2


def _wgmma(shape: Shape, tile: WgmmaTile, m: int, demand: _Demand, tiles: int) -> tuple[float, float]:
    """The busiest SM's main loops, and its stores."""
    decoding, size = shape.decoding, shape.decoding.operand.itemsize
    # A cluster lies within one GPC, and larger ones leave some of its SMs over.
    sms = shape.sm_count if tile.split_k <= 2 else int(0.85 * shape.sm_count)
    turns = ceil_div(tiles, max(1, sms // tile.split_k))

    promoting = 0.01 + 0.00012 * demand.width if decoding.promotion_k else 0
    fragment = _overlapped(0.08 if decoding.is_fp8 else 0.098, 0.00056 * size * demand.width + promoting)
    multiplying = tile.consumers * tile.fragments * fragment + 0.045 / min(turns, tile.blocks_per_sm)

    busy = tiles * tile.split_k / (shape.sm_count * turns)
    loading = busy * RECORD_K * (tile.tokens * size + 0.56 * tile.channels) / _L2_BYTES_PER_US_AND_SM
    # TMA takes longer to fill a row with zeros than to load one.
    loading += 0.00095 * size * (-m % tile.tokens) / min(turns, demand.token_tiles)

    records = ceil_div(shape.k, tile.k * tile.split_k) * tile.records
    later_waves = (ceil_div(turns, tile.blocks_per_sm) - 1) * (3.7 if tile.split_k > 1 else 0)
    stores = 1e-4 * turns * demand.width * tile.channels
    return turns * records * _overlapped(multiplying, loading) + later_waves, stores


def _overlapped(first: float, second: float) -> float:
    """Two things at once take a little longer than the slower."""
    return (first**8 + second**8) ** (1 / 8)
