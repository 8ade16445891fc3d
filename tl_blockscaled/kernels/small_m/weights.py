"""The two ways that the small-M kernel finds its weights: as quantized, or repacked into strips.

Either way a step is 16 rows x 64 elements, and lane (g, q) takes block q of rows 2g and 2g + 1: four words of
codes and two of scales. An MMA does not mind the order of K, so the activations follow the codes' order.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...formats import NVFP4
from ...layouts import KMAJOR_CHUNK
from ...layouts.strips import (
    NIBBLE_BITS,
    RECORD_CODE_WORDS,
    RECORD_K,
    RECORD_WORDS,
    STRIP_BITS,
    STRIP_CODES,
    STRIP_ROWS,
    STRIP_SCALES,
)
from ...macros.decode import mark_nan_scales
from ...macros.instructions import permute_bytes, prefetch_l2


@dataclass(frozen=True)
class StripWeights:
    """Records of codes and scales, [strips, steps, words]. The scales parameter is unused."""

    n: int
    k: int

    prefetch_streams = 1
    """Separate runs of memory in a strip."""

    def codes_param(self) -> Any:
        return T.Tensor((*STRIP_CODES.tiles((self.n, self.k)), RECORD_WORDS), "uint32")

    def scales_param(self) -> Any:
        return T.Tensor((1,), "float32")

    @T.inline
    def prefetch(self, W: Any, SFW: Any, strip: Any, stream: Any, step: Any, steps: Any) -> None:
        prefetch_l2(W[strip, step, 0], steps * RECORD_WORDS * 4)

    @T.inline
    def load(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, codes: Any, scales: Any, slot: Any
    ) -> None:
        code_word = STRIP_CODES.offset((2 * g, NVFP4.block_size * q), STRIP_CODES.tile) // 8
        scale_word = RECORD_CODE_WORDS + STRIP_SCALES.offset((2 * g, 0), STRIP_SCALES.tile) // 4
        codes[slot, 0:4] = T.ldg128(W[strip, step, code_word])
        scales[slot, 0:2] = T.ldg64(W[strip, step, scale_word])

    def scale_word(self, word: Any) -> Any:
        return word

    def a_register(self, mma: int, register: int) -> tuple[int, tuple[int, ...]]:
        """Which of the lane's code words, and which of its bits, make that register of that MMA."""
        return mma // 2 * 2 + register // 2, STRIP_BITS[mma % 2 * 2 + register % 2]

    def b_register(self, words: list[Any], mma: int, register: int) -> Any:
        """The matching pair from the eight words of a token's block."""
        return words[mma // 2 * 2 + mma % 2 * 4 + register]


@dataclass(frozen=True)
class RowMajorWeights:
    """A `QuantizedTensor`'s own codes and K-major scales."""

    n: int
    k: int

    prefetch_streams = STRIP_ROWS

    def codes_param(self) -> Any:
        return T.Tensor((self.n, NVFP4.code_bytes(self.k)), "uint8")

    def scales_param(self) -> Any:
        return T.Tensor((KMAJOR_CHUNK.size((self.n, NVFP4.blocks(self.k))),), "uint8")

    @T.inline
    def prefetch(self, W: Any, SFW: Any, strip: Any, stream: Any, step: Any, steps: Any) -> None:
        if self.k % RECORD_K == 0:
            row = T.min(strip * STRIP_ROWS + stream, self.n - 1)
            prefetch_l2(W[row, step * NVFP4.code_bytes(RECORD_K)], steps * NVFP4.code_bytes(RECORD_K))

    @T.inline
    def load(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, codes: Any, scales: Any, slot: Any
    ) -> None:
        blocks = NVFP4.blocks(self.k)
        first_block = step * NVFP4.blocks(RECORD_K)
        inside = None if self.k % RECORD_K == 0 else first_block + q < blocks
        for half in (0, 1):
            row = T.min(strip * STRIP_ROWS + 2 * g + half, self.n - 1)
            codes[slot, 2 * half : 2 * half + 2] = T.ldg64(
                W[row, (first_block + q) * NVFP4.block_bytes], inside
            )
            scales[slot, half] = T.ldg32(
                SFW[KMAJOR_CHUNK.offset((row, first_block), (self.n, blocks))], inside
            )

    def scale_word(self, word: Any) -> Any:
        return mark_nan_scales(word)

    def a_register(self, mma: int, register: int) -> tuple[int, tuple[int, ...]]:
        return 2 * (register % 2) + register // 2, NIBBLE_BITS[mma]

    def b_register(self, words: list[Any], mma: int, register: int) -> Any:
        # The two halves of a word of codes are four elements apart.
        first = 4 * register + mma // 2
        return permute_bytes(words[first], words[first + 2], 0x7632 if mma % 2 else 0x5410)
