"""A pipeline brings the tiles of a `BlockMma` to shared memory in time, for any schedule."""

from ...atoms.table import family_of
from ...tiling import Tile
from ...tiling.schedule import Schedule
from .base import Pipeline, Stage
from .copies import CopyPipeline
from .registers import RegisterPipeline
from .tma import TmaPipeline

__all__ = ["Pipeline", "Stage", "pipeline_for"]


def pipeline_for(tile: Tile, schedule: Schedule) -> type[Pipeline]:
    if family_of(tile.atom) == "waves":
        return RegisterPipeline
    return TmaPipeline if schedule.is_persistent else CopyPipeline
