"""Where an index goes. One layout object packs on the host, indexes in a kernel and yields an IndexMap."""

from .chain import CHAIN_PREPARED, CHAIN_STORED
from .layout import Digit, Index, Layout
from .scales import KMAJOR_CHUNK, MFMA_GROUP, STAGED_CHUNK

__all__ = [
    "CHAIN_PREPARED",
    "CHAIN_STORED",
    "KMAJOR_CHUNK",
    "MFMA_GROUP",
    "STAGED_CHUNK",
    "Digit",
    "Layout",
]
