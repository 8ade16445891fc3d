"""Which tile a decoding GEMM takes: a pure cost model, with a table of measured winners on top."""

from functools import cache

from .candidates import DecodingTile, Shape, candidates
from .cost import microseconds
from .tuned import tuned_tiles

__all__ = ["ANCHORS", "DecodingTile", "Shape", "choose", "is_tuned", "menu", "microseconds", "ranked"]

ANCHORS = (1, 16, 64, 128, 256, 1024, 4096)
"""The M, per expert, that tiles are picked for. Others take the best of those, so few kernels serve all."""

_NEARLY_AS_FAST = 1.03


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
    return tuple(tiles)


def choose(shape: Shape, m: int) -> DecodingTile:
    return tuned_tiles(shape).get(m) or min(menu(shape), key=lambda tile: microseconds(shape, tile, m))


def is_tuned(shape: Shape, m: int) -> bool:
    return m in tuned_tiles(shape)
