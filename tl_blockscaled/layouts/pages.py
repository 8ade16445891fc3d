"""Says where a page of a KV cache holds each token's codes and scales. It is vLLM's layout for NVFP4."""

from dataclasses import dataclass

from ..integers import ceil_div
from .layout import Digit, Index, Layout

KEYS, VALUES = 0, 1
"""These number the two halves of a page."""

INTERLEAVED_TOKENS = 4

_HALF_ALIGNMENT = 16
_AXES = ("token", "head", "col")


@dataclass(frozen=True)
class PageLayout:
    """A page holds the codes and then the scales of its keys, and then those of its values."""

    tokens: int
    heads: int
    code_bytes: int
    blocks: int
    """One head of one token has this many bytes of codes, and this many scales."""
    order: str = "HND"
    """With "HND" a head's tokens are adjacent, and with "NHD" a token's heads."""
    interleaves_v_scales: bool = False
    """The values' scales of each four tokens lie side by side, block by block."""

    @property
    def half_bytes(self) -> int:
        """Counts the bytes of the keys, or of the values, padded to a multiple of 16."""
        filled = self.tokens * self.heads * (self.code_bytes + self.blocks)
        return ceil_div(filled, _HALF_ALIGNMENT) * _HALF_ALIGNMENT

    @property
    def nbytes(self) -> int:
        return 2 * self.half_bytes

    def code(self, half: int, token: Index, head: Index, byte: Index) -> Index:
        """Gives the place in a page of one byte of codes."""
        shape = self.tokens, self.heads, self.code_bytes
        return half * self.half_bytes + self._plain.offset((token, head, byte), shape)

    def scale(self, half: int, token: Index, head: Index, block: Index) -> Index:
        """Gives the place in a page of one scale."""
        layout = self._interleaved if half == VALUES and self.interleaves_v_scales else self._plain
        first = half * self.half_bytes + self.tokens * self.heads * self.code_bytes
        return first + layout.offset((token, head, block), (self.tokens, self.heads, self.blocks))

    @property
    def _plain(self) -> Layout:
        outer = Digit("token"), Digit("head")
        return Layout(self.order, _AXES, (*(outer if self.order == "NHD" else outer[::-1]), Digit("col")))

    @property
    def _interleaved(self) -> Layout:
        """The scales of four tokens fill the four rows that they would have had."""
        in_row = self.blocks // INTERLEAVED_TOKENS
        rows = Digit("token", INTERLEAVED_TOKENS), Digit("col", in_row)
        outer = (*rows, Digit("head")) if self.order == "NHD" else (Digit("head"), *rows)
        inner = [Digit("col", 1, in_row)] if in_row > 1 else []
        return Layout("interleaved", _AXES, (*outer, *inner, Digit("token", 1, INTERLEAVED_TOKENS)))
