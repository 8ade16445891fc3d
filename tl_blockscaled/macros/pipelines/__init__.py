"""A pipeline brings the tiles of a `BlockMma` to shared memory in time, for any schedule."""

from ...atoms.table import family_of
from ...tiling import Tile
from ...tiling.schedule import Work
from .base import Pipeline, Stage
from .copies import CopyPipeline
from .registers import RegisterPipeline
from .tma import TEAM_SIZES, TmaPipeline

__all__ = ["Pipeline", "Stage", "pipeline_for"]


def pipeline_for(tile: Tile, work: Work, is_fused: bool) -> type[Pipeline]:
    if family_of(tile.atom) == "waves":
        return RegisterPipeline
    # TileLang's pipeline gives up TMA in a kernel that stages its sums.
    keeps_tma = is_fused and tile.uses_tma(work.k) and tile.threads in TEAM_SIZES
    return TmaPipeline if work.schedule.is_persistent or keeps_tma else CopyPipeline
