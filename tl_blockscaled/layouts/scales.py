"""Defines the orders in which block scales are stored. `col` counts scales along K, not elements."""

from dataclasses import replace

from .layout import Digit, Layout

KMAJOR_CHUNK = Layout(
    "kmajor_chunk",
    axes=("row", "col"),
    digits=(
        Digit("row", 128),
        Digit("col", 4),
        Digit("row", 1, 32),
        Digit("row", 32, 4),
        Digit("col", 1, 4),
    ),
)
"""cuBLAS and CUTLASS take chunks of 128 rows by 4 scales, 512 bytes each, which run along K first."""

STAGED_CHUNK = replace(KMAJOR_CHUNK, name="staged_chunk")
"""In shared memory a tile has the chunks that it touches, end to end, so one bulk copy stages them."""

MFMA_GROUP = Layout(
    "mfma_group",
    axes=("row", "col"),
    digits=(
        Digit("row", 32),
        Digit("col", 8),
        Digit("col", 1, 4),
        Digit("row", 1, 16),
        Digit("col", 4, 2),
        Digit("row", 16, 2),
    ),
)
"""gfx950 takes groups of 32 rows by 8 scales. Word `l` of a group's 256 bytes is lane `l`'s scale register.
"""
