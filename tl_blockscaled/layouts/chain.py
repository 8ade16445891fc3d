"""Defines the two orders of `ChainMma`'s e4m3 weights. A row is an output channel."""

from .layout import Digit, Layout

CHAIN_STORED = Layout(
    "chain_stored",
    axes=("row", "col"),
    digits=(
        Digit("col", 32),
        Digit("row", 16),
        Digit("row", 1, 8),
        Digit("col", 2, 4),
        Digit("row", 8, 2),
        Digit("col", 8, 2),
        Digit("col", 16, 2),
        Digit("col", 1, 2),
    ),
)
"""Weights are stored in slabs of 32 along K, each of 512 bytes for every 16 rows."""

CHAIN_PREPARED = Layout(
    "chain_prepared", axes=("row", "col"), digits=(Digit("col", 16), Digit("row"), Digit("col", 1, 16))
)
"""The WMMA reads a slot of 16 bytes for each row, one chunk of K after the other."""
