"""The small-M kernel finds its weights in one of two ways: as quantized, or repacked into strips.

Either way a step is 16 rows x 64 elements, and lane (g, q) takes the q-th 16 elements of rows 2g and 2g + 1:
four words of codes, and two that hold their scales. An MMA does not mind the order of K, so the activations
follow the codes' order.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ....formats import NVFP4, Format
from ....layouts import KMAJOR_CHUNK
from ....layouts.strips import NIBBLES, RECORD_K, STRIP_ROWS, Strips
from ....macros.decode import mark_nan_scales
from ....macros.instructions import permute_bytes, prefetch_l2

LANE_K = RECORD_K // 4


@dataclass(frozen=True)
class StripWeights:
    strips: Strips
    n: int
    k: int

    prefetch_streams = 1
    """A strip lies in this many separate runs of memory."""

    def codes_param(self) -> Any:
        return T.Tensor(self.strips.shape(self.n, self.k), "uint32")

    def code_word(self, g: Any, q: Any) -> Any:
        return self.strips.codes.offset((2 * g, LANE_K * q), self.strips.codes.tile) // 8

    @T.inline
    def prefetch(self, W: Any, strip: Any, stream: Any, steps: int) -> None:
        prefetch_l2(W[strip, 0, 0], steps * self.strips.record_words * 4)

    @T.inline
    def load(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, codes: Any, scales: Any, slot: Any
    ) -> None:
        codes[slot, 0:4] = T.ldg128(W[strip, step, self.code_word(g, q)])
        word = self.strips.scale_word(step, 2 * g)[1]
        if self.strips.lane_scale_words == 2:
            scales[slot, 0:2] = T.ldg64(W[strip, step, word])
        else:
            scales[slot, 0] = T.ldg32(W[strip, step, word])

    def scales(self, low: Any, high: Any, step: Any, q: Any) -> tuple[Any, Any, Any, Any]:
        """Gives two words, and says which of their bytes are the scales of the lane's two rows."""
        first = LANE_K * q // self.strips.block
        return (
            low,
            high if self.strips.lane_scale_words == 2 else low,
            first,
            first + self.strips.row_scale_bytes,
        )

    def a_register(self, mma: int, register: int) -> tuple[int, tuple[int, ...]]:
        """Says which of the lane's code words, and which of its bits, make that register of that MMA."""
        return mma // 2 * 2 + register // 2, self.strips.bits[mma % 2 * 2 + register % 2]

    def b_register(self, words: list[Any], mma: int, register: int) -> Any:
        """Picks the pair that matches `a_register` from the eight words of a token's 16 elements."""
        return words[mma // 2 * 2 + mma % 2 * 4 + register]


@dataclass(frozen=True)
class RowMajorWeights:
    """Reads a `QuantizedTensor`'s own codes and K-major scales."""

    format: Format
    n: int
    k: int

    prefetch_streams = STRIP_ROWS

    def codes_param(self) -> Any:
        return T.Tensor((self.n, self.format.code_bytes(self.k)), "uint8")

    def scales_param(self) -> Any:
        return T.Tensor((KMAJOR_CHUNK.size((self.n, self.format.blocks(self.k))),), "uint8")

    def first_block(self, step: Any) -> Any:
        return step * self.format.blocks(RECORD_K)

    @T.inline
    def prefetch(self, W: Any, strip: Any, stream: Any, steps: int) -> None:
        if self.k % RECORD_K == 0:
            prefetch_l2(W[T.min(strip * STRIP_ROWS + stream, self.n - 1), 0], steps * RECORD_K // 2)

    @T.inline
    def load(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, codes: Any, scales: Any, slot: Any
    ) -> None:
        column, shape = step * RECORD_K + LANE_K * q, (self.n, self.format.blocks(self.k))
        inside = None if self.k % RECORD_K == 0 else column < self.format.padded(self.k)
        for half in (0, 1):
            row = T.min(strip * STRIP_ROWS + 2 * g + half, self.n - 1)
            codes[slot, 2 * half : 2 * half + 2] = T.ldg64(W[row, column // 2], inside)
            word = KMAJOR_CHUNK.offset((row, self.first_block(step) // 4 * 4), shape)
            scales[slot, half] = T.ldg32(SFW[word], inside)

    def scales(self, low: Any, high: Any, step: Any, q: Any) -> tuple[Any, Any, Any, Any]:
        if self.format == NVFP4:
            low, high = mark_nan_scales(low), mark_nan_scales(high)
        first = self.first_block(step) % 4 + LANE_K * q // self.format.block_size
        return low, high, first, first + 4

    def a_register(self, mma: int, register: int) -> tuple[int, tuple[int, ...]]:
        return 2 * (register % 2) + register // 2, NIBBLES[mma]

    def b_register(self, words: list[Any], mma: int, register: int) -> Any:
        # The two halves of a word of codes are four elements apart.
        first = 4 * register + mma // 2
        return permute_bytes(words[first], words[first + 2], 0x7632 if mma % 2 else 0x5410)
