"""Weights in the order that kernels which decode in registers read them: strips of 16 rows.

A strip is a run of records along K. A record is 16 rows x 64 elements: 512 bytes of codes, then 64 of scales.
"""

from .layout import Digit, Layout

STRIP_CODES = Layout(
    "strip_codes",
    axes=("row", "k"),
    digits=(
        Digit("row", 16),
        Digit("k", 64),
        Digit("k", 16, 4),
        Digit("row", 2, 8),
        Digit("k", 2, 4),
        Digit("k", 1, 2),
        Digit("k", 8, 2),
        Digit("row", 1, 2),
    ),
)
"""4-bit codes. Each word is one lane's A fragment of a 16x16 MMA tile, and each 32 words are a whole tile.

A lane holds the tile's rows g and g + 8. They stand for the adjacent rows 2g and 2g + 1, so that the lane's
results are adjacent too.
"""

STRIP_SCALES = Layout(
    "strip_scales",
    axes=("row", "col"),
    digits=(Digit("row", 16), Digit("col", 4), Digit("row", 1, 16), Digit("col", 1, 4)),
)
"""Scale bytes. Each word is one row's four scales in a record.

A NaN scale has its sign bit set too, which a byte permute can spread over a wider exponent.
"""

STRIP_ROWS, RECORD_K = STRIP_CODES.tile
RECORD_CODE_WORDS = STRIP_CODES.size(STRIP_CODES.tile) // 8
RECORD_WORDS = RECORD_CODE_WORDS + STRIP_SCALES.size(STRIP_SCALES.tile) // 4

CodeBits = tuple[tuple[int, int, int, int], ...]
"""For each of the four codes in 16 bits, where its bits lie: mantissa, low exponent, high exponent, sign."""

NIBBLE_BITS: CodeBits = ((0, 1, 2, 3), (4, 5, 6, 7), (8, 9, 10, 11), (12, 13, 14, 15))

STRIP_BITS: CodeBits = ((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))
"""Three codes lie one shift from their place in a bfloat16. The fourth takes the bits that are left."""
