"""Which tile a decoding GEMM takes: a pure cost model, with a table of measured winners on top."""

import math
from collections.abc import Collection
from functools import cache

from .candidates import DecodingTile, Shape, candidates
from .cost import microseconds
from .tuned import tuned_tiles

__all__ = ["ANCHORS", "DecodingTile", "Shape", "choose", "is_tuned", "menu", "microseconds", "ranked"]

ANCHORS = (1, 16, 64, 128, 256, 1024, 4096)
"""The M, per expert, that tiles are picked for. Others take the best of those, so few kernels serve all."""

_BETWEEN_ANCHORS = (32, 96, 192, 320, 384, 512, 640, 768, 1536, 2048, 3072)
_MOST_TILES = 8
_NEARLY_AS_FAST, _WORTH_A_KERNEL = 1.03, 1.15


def ranked(shape: Shape, m: int) -> list[DecodingTile]:
    """Every candidate, the least estimated time first."""
    return sorted(candidates(shape), key=lambda tile: microseconds(shape, tile, m))


@cache
def menu(shape: Shape) -> tuple[DecodingTile, ...]:
    tuned = tuned_tiles(shape)
    tiles = dict.fromkeys(tuned.values())
    anchors = (shape.experts // 2 + 1, *(m * shape.experts for m in ANCHORS)) if shape.experts else ANCHORS
    for m in reversed([m for m in anchors if m not in tuned]):
        best = ranked(shape, m)[0]
        enough = _NEARLY_AS_FAST * microseconds(shape, best, m)
        if all(microseconds(shape, tile, m) > enough for tile in tiles):
            tiles[best] = None
    while len(tiles) < _MOST_TILES and not shape.experts and (filler := _best_filler(shape, tiles)):
        tiles[filler] = None
    return tuple(tiles)


def _best_filler(shape: Shape, tiles: Collection[DecodingTile]) -> DecodingTile | None:
    """The tile that would gain most between the anchors, if that is worth compiling it."""
    times = {m: min(microseconds(shape, tile, m) for tile in tiles) for m in _BETWEEN_ANCHORS}
    gains = {
        tile: math.prod(max(1, time / microseconds(shape, tile, m)) for m, time in times.items())
        for tile in candidates(shape)
    }
    best = max(gains, key=gains.__getitem__)
    return best if gains[best] > _WORTH_A_KERNEL else None


def choose(shape: Shape, m: int) -> DecodingTile:
    return tuned_tiles(shape).get(m) or min(menu(shape), key=lambda tile: microseconds(shape, tile, m))


def is_tuned(shape: Shape, m: int) -> bool:
    return m in tuned_tiles(shape)
