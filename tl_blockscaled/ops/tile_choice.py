from dataclasses import dataclass

from ..kernels.hopper.tile import WgmmaTile
from ..kernels.small_m.tile import SmallMTile


@dataclass(frozen=True)
class Shape:
    n: int
    k: int
    sm_count: int
    has_wgmma: bool
    repacked: bool


def menu(shape):
    return (
        SmallMTile(),
        SmallMTile(16),
        *([WgmmaTile(64, 2, 1, 2, 4, 2), WgmmaTile()] if shape.has_wgmma else []),
    )


def choose(shape, m):
    tiles = menu(shape)
    return next((t for t in tiles if t.tokens >= m), tiles[-1])
