"""Where an index goes. One layout object packs on the host, indexes in a kernel and yields an IndexMap."""

from .layout import Digit, Index, Layout
from .scales import KMAJOR_CHUNK, STAGED_CHUNK

__all__ = ["KMAJOR_CHUNK", "STAGED_CHUNK", "Digit", "Index", "Layout"]
