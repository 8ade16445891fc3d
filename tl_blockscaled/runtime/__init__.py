"""Says which kernel is wanted and for which GPU, and finds it or has it built once."""

from .loading import entries, load, load_all, start
from .recipe import Recipe
from .target import Target, target_of, typical_target

__all__ = ["Recipe", "Target", "entries", "load", "load_all", "start", "target_of", "typical_target"]
