"""The small-M kernel finds its weights in one of two ways: as quantized, or repacked into strips.

Either way a step is 16 rows x 64 elements, and lane (g, q) takes the q-th 16 elements of rows 2g and 2g + 1:
their words of codes, and those that hold their scales. An MMA does not mind the order of K, so the
activations follow the codes' order.
"""

import math
import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ....atoms.operand import REGISTER_BYTES
from ....formats import NVFP4, FloatScale, Format
from ....layouts import KMAJOR_CHUNK
from ....layouts.strips import BYTE_PAIRS, NIBBLES, RECORD_K, STRIP_ROWS, Strips
from ....macros.bits import bits_of, fold, load_words, variable
from ....macros.decode import mark_nan_scales
from ....macros.instructions import permute_bytes, prefetch_l2
from ....macros.stores import scale_dtype
from ....tensor import scale_layout
from ....tiling.decoding import Decoding
from ....toolchain.targets import VECTOR_BYTES

LANE_K = RECORD_K // 4

Codes = tuple[Sequence[Any], Sequence[int]]
"""These are words, and the bits of their lower halves that hold one code."""


def groups_in_step(format: Format) -> int:
    """Counts the float scales that one row has in a step."""
    return max(1, RECORD_K // (format.block_size or RECORD_K))


@dataclass(frozen=True)
class StripWeights:
    strips: Strips
    n: int
    k: int

    prefetch_streams = 1
    """A strip lies in this many separate runs of memory."""

    @property
    def code_words(self) -> int:
        return 4 if self.strips.code_bits == 4 else 8

    @property
    def scale_words(self) -> int:
        return max(self.strips.lane_scale_words, 1)

    def codes_param(self) -> Any:
        return T.Tensor(self.strips.shape(self.n, self.k), "uint32")

    def first_octet(self, g: Any, q: Any) -> Any:
        return self.strips.codes.offset((2 * g, LANE_K * q), self.strips.codes.tile) // 8

    @T.inline
    def prefetch(self, W: Any, strip: Any, stream: Any, first: Any, records: int) -> None:
        prefetch_l2(W[strip, first, 0], records * self.strips.record_words * 4)

    def load(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, codes: Any, scales: Any, slot: Any
    ) -> None:
        strips = self.strips
        load_words("ldg", W[strip, step, self.first_octet(g, q)], codes, [slot, 0], 4)
        if strips.code_bits > 4:
            load_words("ldg", W[strip, step, strips.second_word(32 * q)[0] + 4 * g], codes, [slot, 4], 4)
        if strips.block:
            load_words("ldg", W[strip, *strips.scale_word(step, 2 * g)], scales, [slot, 0], self.scale_words)

    def scales(self, words: Sequence[Any], step: Any, q: Any) -> tuple[Any, Any, Any, Any]:
        """Gives two words, and says which of their bytes are the scales of the lane's two rows."""
        first = LANE_K * q // self.strips.block
        return words[0], words[-1], first, first + self.strips.row_scale_bytes

    def group_scale(self, words: Sequence[Any], row: int, group: int) -> tuple[Any, int]:
        """Gives the word that holds a float scale, and the scale's first byte in it."""
        word, byte = self.strips.scale_byte(row, group * self.strips.block)
        return words[word], byte

    def a_register(self, words: Sequence[Any], q: Any, mma: int, register: int) -> Codes:
        """Says where among the lane's code words that register of that MMA lies."""
        octet, bits = mma // 2 * 2 + register // 2, self.strips.bits[mma % 2 * 2 + register % 2]
        if self.strips.code_bits == 4:
            return [words[octet]], bits
        return [words[octet], words[4 + octet] >> T.uint32(self.strips.second_word(32 * q)[1])], bits

    def b_register(self, words: list[Any], mma: int, register: int) -> Any:
        """Picks the pair that matches `a_register` from the eight words of a token's 16 elements."""
        return words[mma // 2 * 2 + mma % 2 * 4 + register]


@dataclass(frozen=True)
class RowMajorWeights:
    """Reads a `QuantizedTensor`'s own codes and scales."""

    format: Format
    n: int
    k: int

    prefetch_streams = STRIP_ROWS

    @property
    def code_words(self) -> int:
        return self.format.element.bits

    @property
    def scale_words(self) -> int:
        return 2 * groups_in_step(self.format) if isinstance(self.format.scale, FloatScale) else 2

    @property
    def reads_scales(self) -> bool:
        return not self.format.per_row or self.format.has_zero_points

    def codes_param(self) -> Any:
        return T.Tensor((self.n, self.format.code_bytes(self.k)), "uint8")

    def scales_param(self) -> Any:
        size = scale_layout(self.format).size(self._scales_shape) if self.reads_scales else 1
        return T.Tensor((size,), scale_dtype(self.format))

    def first_block(self, step: Any) -> Any:
        return 0 if self.format.per_row else step * RECORD_K // self.format.block_size

    @T.inline
    def prefetch(self, W: Any, strip: Any, stream: Any, first: Any, records: int) -> None:
        if self.k % RECORD_K == 0:
            size = RECORD_K * self.format.element.bits // 8
            prefetch_l2(W[T.min(strip * STRIP_ROWS + stream, self.n - 1), first * size], records * size)

    def load(
        self, W: Any, SFW: Any, strip: Any, step: Any, g: Any, q: Any, codes: Any, scales: Any, slot: Any
    ) -> None:
        for half in (0, 1):
            row = T.min(strip * STRIP_ROWS + 2 * g + half, self.n - 1)
            self._load_codes(W, row, 4 * step + q, codes, slot, half * self.code_words // 2)
            if self.reads_scales:
                self._load_scales(SFW, row, step, q, scales, slot, half * self.scale_words // 2)

    def scales(self, words: Sequence[Any], step: Any, q: Any) -> tuple[Any, Any, Any, Any]:
        low, high = map(mark_nan_scales, words) if self.format == NVFP4 else words
        first = self.first_block(step) % 4 + LANE_K * q // self.format.block_size
        return low, high, first, first + 4

    def group_scale(self, words: Sequence[Any], row: int, group: int) -> tuple[Any, int]:
        return words[row * groups_in_step(self.format) + group], 0

    def a_register(self, words: Sequence[Any], q: Any, mma: int, register: int) -> Codes:
        """Eight elements give a register to each MMA. Narrow codes pair up with those four further on."""
        bits, half = self.format.element.bits, register // 2
        row = words[register % 2 * bits // 2 :]
        if bits == 4:
            return [row[half]], NIBBLES[mma]
        if bits == 8:
            return row[2 * half : 2 * half + 2], BYTE_PAIRS[mma]
        # Four codes are three bytes, and two bytes hold the first two codes or the last two.
        pairs = permute_bytes(row[half], row[half + 1], 0x4310 + 0x1111 * (2 * half + mma // 2))
        first = 6 * mma - 8 * (mma // 2)
        return [pairs], range(first, first + 6)

    def b_register(self, words: list[Any], mma: int, register: int) -> Any:
        if self.format.element.bits == 8:
            return words[4 * register + mma]
        first = 4 * register + mma // 2
        return permute_bytes(words[first], words[first + 2], 0x7632 if mma % 2 else 0x5410)

    @property
    def _records(self) -> int:
        return Decoding(self.format).strips.shape(self.n, self.k)[1]

    @property
    def _scales_shape(self) -> tuple[int, int]:
        return self.n, self.format.blocks(self.k)

    def _load_codes(self, W: Any, row: Any, piece: Any, codes: Any, slot: Any, first: int) -> None:
        """Takes the widest loads on whose boundaries all rows start. Bytes past the row's end are zero."""
        length, size = self.format.code_bytes(self.k), LANE_K * self.format.element.bits // 8
        width, is_whole = math.gcd(length, size, VECTOR_BYTES), length == 4 * size * self._records
        for start in range(0, size, max(width, REGISTER_BYTES)):
            byte, place = piece * size + start, [slot, first + start // REGISTER_BYTES]
            if width >= REGISTER_BYTES:
                inside = None if is_whole else byte < length
                load_words("ldg", W[row, byte], codes, place, width // REGISTER_BYTES, inside)
            else:
                parts = [_item(W, row, byte + n, length) << 8 * n for n in range(REGISTER_BYTES)]
                T.buffer_store(codes, fold(operator.or_, parts), place)

    def _load_scales(self, SFW: Any, row: Any, step: Any, q: Any, scales: Any, slot: Any, first: int) -> None:
        format, (_, blocks) = self.format, self._scales_shape
        if not isinstance(format.scale, FloatScale):
            word = KMAJOR_CHUNK.offset((row, self.first_block(step) // 4 * 4), self._scales_shape)
            inside = None if self.k % RECORD_K == 0 else step * RECORD_K + LANE_K * q < format.padded(self.k)
            load_words("ldg", SFW[word], scales, [slot, first], 1, inside)
            return
        by_row = T.view(SFW, self._scales_shape)
        for group in range(groups_in_step(format)):
            word = _item(by_row, T.int64(row), self.first_block(step) + group, blocks if group else None)
            T.buffer_store(scales, word, [slot, first + group])


def _item(matrix: Any, row: Any, column: Any, end: int | None) -> Any:
    """Gives the bits of an item, or zero from column `end` on."""
    if end is None:
        return bits_of(matrix[row, column])
    # Within the choice, TileLang would drop the clamp and yet load on both sides.
    return T.Select(column < end, variable(bits_of(matrix[row, T.min(column, end - 1)])), T.uint32(0))
