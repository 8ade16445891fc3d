"""Orders weights for the kernels that decode them in registers, in strips of 16 rows.

A strip is a run of records along K. A record is 16 rows x 64 elements, or 128 octets of eight codes. It holds
one word of each octet, then the rest of any codes that are wider than four bits, and then the scales. In an
MMA, the lanes of quad g hold rows g and g + 8. Here those stand for the adjacent rows 2g and 2g + 1 of the
strip, so that a lane's results are adjacent too.
"""

from dataclasses import dataclass

from ..integers import round_up
from .layout import Digit, Index, Layout

STRIP_ROWS, RECORD_K = 16, 64
RECORD_OCTETS = STRIP_ROWS * RECORD_K // 8

FOLDED_TOP = 30
"""Folded MX scales are relative to their row's largest, which gets this byte. Blocks of zeros get 0."""

_RECORD = (Digit("row", STRIP_ROWS), Digit("k", RECORD_K))
_LANE_ROWS, _OWN_ROWS = Digit("row", 2, 8), Digit("row", 1, 2)

PAIR_CODES = Layout(
    "pair_codes",
    axes=("row", "k"),
    digits=(
        *_RECORD,
        Digit("k", 16, 4),
        _LANE_ROWS,
        Digit("k", 2, 4),
        Digit("k", 1, 2),
        Digit("k", 8, 2),
        _OWN_ROWS,
    ),
)
"""For 16-bit MMAs, each octet is one lane's A fragment of a 16x16 tile, and 32 octets are a whole tile."""

QUAD_CODES = Layout(
    "quad_codes",
    axes=("row", "k"),
    digits=(
        *_RECORD,
        Digit("k", 32, 2),
        _OWN_ROWS,
        _LANE_ROWS,
        Digit("k", 4, 4),
        Digit("k", 16, 2),
        Digit("k", 1, 4),
    ),
)
"""For 8-bit MMAs, each octet is what a lane holds of one row of a 16x32 tile."""

CodeBits = tuple[tuple[int, ...], ...]
"""This lists where the bits of each code of an octet lie, lowest first. From 32 on they are in a second word.
"""

NIBBLES: CodeBits = tuple(tuple(range(4 * code, 4 * code + 4)) for code in range(8))

BYTES: CodeBits = tuple(tuple(range(8 * code, 8 * code + 8)) for code in range(8))

BYTE_PAIRS: CodeBits = (*BYTES[0::2], *BYTES[1::2])
"""The two codes of a 16-bit MMA's register are adjacent, as a conversion takes them."""


def _in_both_halves(*codes: tuple[int, ...]) -> CodeBits:
    return tuple(tuple(half + bit for bit in bits) for half in (0, 16) for bits in codes)


INTERLEAVED = _in_both_halves((6, 7, 8, 15), (3, 4, 5, 12), (0, 1, 2, 9), (13, 14, 10, 11))
"""In each half, three e2m1 codes lie one shift from their place in a bfloat16. The fourth takes the rest."""

E3M2_INTERLEAVED = _in_both_halves(
    (5, 6, 7, 8, 9, 15), (0, 1, 2, 3, 4, 10), (33, 34, 35, 36, 37, 38), (11, 12, 13, 14, 39, 32)
)
E2M3_INTERLEAVED = _in_both_halves(
    (4, 5, 6, 7, 8, 15), (0, 1, 2, 3, 32, 11), (33, 34, 35, 36, 37, 38), (9, 10, 12, 13, 14, 39)
)
"""Six-bit codes likewise lie few shifts from their places. They take the second word's bytes 0 and 2."""

_TWO_E4M3 = (4, 5, 6, 7, 8, 9, 10, 15), (0, 1, 2, 3, 12, 13, 14, 11)
E4M3_INTERLEAVED = _in_both_halves(*_TWO_E4M3, *(tuple(32 + bit for bit in bits) for bits in _TWO_E4M3))
"""This serves only codes that are known not to be NaN."""

SIGNS_BY_BYTE: CodeBits = tuple(
    (*bits[:3], 8 * (code % 4) + (7 if code < 4 else 3)) for code, bits in enumerate(NIBBLES)
)
"""e2m1 magnitudes are a byte permute's selectors. Signs lie in the byte that their code becomes."""


@dataclass(frozen=True)
class Strips:
    """Describes repacked weights, which are stored as uint32 [strips, records, `record_words`]."""

    codes: Layout
    bits: CodeBits
    block: int
    """This many elements of a row share a scale. It is 0 where the strips hold no scales."""
    scale_size: int = 1
    """A scale has this many bytes."""

    @property
    def code_bits(self) -> int:
        return len(self.bits[0])

    @property
    def code_words(self) -> int:
        """Counts the words of codes in one record."""
        return RECORD_OCTETS * self.code_bits // 4

    @property
    def span(self) -> int:
        """Counts the records that share their scales. Each of them holds an equal part of those."""
        return max(1, self.block // RECORD_K)

    @property
    def row_scale_bytes(self) -> int:
        """Counts the bytes of scales that one row has in one span."""
        return self.span * RECORD_K // self.block * self.scale_size if self.block else 0

    @property
    def lane_scale_words(self) -> int:
        return 2 * self.row_scale_bytes // 4

    @property
    def record_words(self) -> int:
        return self.code_words + STRIP_ROWS * self.row_scale_bytes // 4 // self.span

    @property
    def scales(self) -> Layout:
        """Gives the order of the scale bytes, which follow the codes of each record."""
        within = (Digit("row", 1, STRIP_ROWS), Digit("byte", 1, self.row_scale_bytes))
        return Layout(
            "strip_scales", ("row", "byte"), (_RECORD[0], Digit("byte", self.row_scale_bytes), *within)
        )

    def shape(self, n: int, k: int) -> tuple[int, int, int]:
        strips, records = self.codes.tiles((n, k))
        return strips, round_up(records, self.span), self.record_words

    def second_word(self, octet: Index) -> tuple[Index, Index]:
        """Gives the word that holds the rest of an octet of wide codes, and how many bits up in it that lies.

        Two octets of 6-bit codes, which are one lane's in adjacent tiles, share a word.
        """
        if self.code_bits == 8:
            return RECORD_OCTETS + octet, 0
        return RECORD_OCTETS + octet // 64 * 32 + octet % 32, octet // 32 % 2 * 8

    def scale_word(self, record: Index, row: Index) -> tuple[Index, Index]:
        """Gives the record and word where the scales of `row` in `record` start. The next row's follow."""
        word = self.scales.offset((row, 0), self.scales.tile) // 4
        if self.span == 1:
            return record, self.code_words + word
        each = self.record_words - self.code_words
        return record - record % self.span + word // each, self.code_words + word % each

    def scale_byte(self, row: int, k: int) -> tuple[int, int]:
        """Gives the word among a lane's scales, and its byte, where the scale at `k` of row 0 or 1 starts."""
        return divmod(row * self.row_scale_bytes + k // self.block * self.scale_size, 4)
