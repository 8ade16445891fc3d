"""Says which kernel is wanted and for which GPU, and builds it once."""

from .recipe import Recipe, load, load_all
from .target import Target, target_of, typical_target

__all__ = ["Recipe", "Target", "load", "load_all", "target_of", "typical_target"]
