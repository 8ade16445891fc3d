"""Says where an index goes in memory. One layout packs tensors on the host and indexes them in a kernel."""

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
