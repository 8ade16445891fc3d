"""Makes a quantized model run in fewer kernels, and keeps its modules, their names and its state.

Pickled models name the classes here, so none can move.
"""

from .model import fuse_model, unfuse

__all__ = ["fuse_model", "unfuse"]
