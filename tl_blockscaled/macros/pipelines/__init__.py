"""A pipeline brings the tiles of a `BlockMma` to shared memory in time, for any schedule."""

from .pipeline import Pipeline
from .program import Stage

__all__ = ["Pipeline", "Stage"]
