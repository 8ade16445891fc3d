"""The time that a tile should take. The constants are fitted to the timings of `maint.tune` on an H100."""

from ...kernels.hopper.tile import WgmmaTile
from ...kernels.small_m.tile import SmallMTile
from ...layouts.strips import RECORD_K
from .candidates import DecodingTile, Shape

_BYTES_PER_US = 3.0e6


def microseconds(shape: Shape, tile: DecodingTile, m: int) -> float:
    strips, records, words = shape.decoding.strips.shape(shape.n, shape.k)
    reading = 4 * strips * records * words / _BYTES_PER_US
    tiles = _ceil_div(m, tile.tokens) * _ceil_div(shape.n, tile.channels)
    if isinstance(tile, SmallMTile):
        slowdown = 1.0 if shape.repacked else 1.2
        return 2.2 + slowdown * max(reading, _small_m_work(shape, tile, tiles))
    repacking = 0.0 if shape.repacked else 2.0 + 2 * reading
    return repacking + 3.6 + 0.5 * (tile.split_k > 1) + max(reading, _wgmma_work(shape, tile, tiles))


def _small_m_work(shape: Shape, tile: SmallMTile, tiles: int) -> float:
    steps = _ceil_div(shape.k, RECORD_K * tile.warps) * tile.warps
    step = (
        tile.strips * (0.014 + 0.0008 * tile.tokens) + 0.00025 * tile.tokens * shape.decoding.operand.itemsize
    )
    later_waves = _ceil_div(tiles, shape.sm_count * tile.blocks_per_sm) - 1
    return _ceil_div(tiles, shape.sm_count) * steps * step + later_waves * 1.5 / tile.blocks_per_sm**2


def _wgmma_work(shape: Shape, tile: WgmmaTile, tiles: int) -> float:
    decoding = shape.decoding
    sms = shape.sm_count if tile.split_k <= 2 else int(0.85 * shape.sm_count)
    turns = _ceil_div(tiles, sms // tile.split_k)
    per_token = (0.0006 if decoding.is_fp8 else 0.00112) + (0.00015 if decoding.promotion_k else 0)
    fragment = max(0.085, per_token * tile.tokens + 0.038)
    alone = tile.consumers == 1 and min(turns, tile.blocks_per_sm) == 1
    record = tile.consumers * tile.fragments * fragment * (1.25 if alone else 1)
    records = _ceil_div(shape.k, tile.k * tile.split_k) * tile.records
    later_waves = _ceil_div(turns, tile.blocks_per_sm) - 1
    return turns * records * record + later_waves * (3.5 if tile.split_k > 1 else 0.3)


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)
