"""NVFP4 to 16-bit floats in registers, exactly, for tensor cores that have no block scales.

An e2m1 code's bits, dropped into the low end of a wider exponent, are already that float's encoding of the
same value times a power of two, subnormals included. The block scale is decoded alike, carries most of the
missing power, and one multiply joins the two. The rest, `DECODED_UNIT`, is left to the epilogue.
"""

import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import tilelang.language as T

from ..formats import E2M1, UE4M3
from .instructions import multiply_pairs, permute_bytes

DECODED_UNIT = 2.0**7
"""What a decoded weight must be multiplied by. Folding it into a scale of 448 would overflow."""


@dataclass(frozen=True)
class Decoder:
    """Makes pairs of `dtype`, each pair in a uint32."""

    dtype: str
    mantissa_bits: int

    @property
    def bias(self) -> int:
        return (1 << 14 - self.mantissa_bits) - 1

    def elements(self, word: Any, bits: Sequence[int]) -> Any:
        """The code at `bits` of each half of `word`, before its scale."""
        lowest = self.mantissa_bits - E2M1.mantissa_bits
        return move_bits(word, bits, (lowest, lowest + 1, lowest + 2, 15))

    def scales(self, low: Any, high: Any, first: Any, second: Any, same_row: bool = False) -> Any:
        """Bytes `first` and `second` of two scale words, as factors for `elements`. NaN is byte 0xFF.

        A NaN in `first` spills into `second`. Within one row that is harmless, as its sums are NaN anyway.
        """
        sign_extended = permute_bytes(low, high, first * 0x11 + second * 0x1100 + 0x8080)
        shift = self.mantissa_bits - UE4M3.mantissa_bits
        pair = sign_extended << shift
        if not same_row:
            pair &= _in_both_halves(0xFFFF << shift & 0xFFFF)
        missing = (self.bias - UE4M3.bias) + (self.bias - E2M1.bias) - 7
        while missing:
            power = min(missing, self.bias)
            pair = multiply_pairs(pair, _in_both_halves(self.bias + power << self.mantissa_bits), self.dtype)
            missing -= power
        return pair

    def weights(self, word: Any, bits: Sequence[int], scales: Any) -> Any:
        """element x block scale / DECODED_UNIT."""
        return multiply_pairs(self.elements(word, bits), scales, self.dtype)


DECODERS = {decoder.dtype: decoder for decoder in (Decoder("bfloat16", 7), Decoder("float16", 10))}


def mark_nan_scales(word: Any) -> Any:
    """Four ue4m3 bytes, with each 0x7F turned into 0xFF."""
    return word | (word + T.uint32(0x01010101)) & T.uint32(0x80808080)


def move_bits(word: Any, sources: Sequence[int], targets: Sequence[int]) -> Any:
    """Bit `sources[i]` of each 16-bit half of `word` at `targets[i]`, and zeros elsewhere."""
    by_shift: dict[int, int] = defaultdict(int)
    for source, target in zip(sources, targets, strict=True):
        by_shift[target - source] |= 1 << target
    # One multiply does several left shifts at once, if the shifted copies do not meet.
    drop = min(sources) // 8 * 8
    field = sum(0x10001 << source - drop for source in sources)
    shifts = [shift + drop for shift in by_shift]
    if len(shifts) > 1 and min(shifts) >= 0:
        factor = sum(1 << shift for shift in shifts)
        if (field * factor).bit_count() == field.bit_count() * len(shifts):
            copies = (_shift(word, -drop) & T.uint32(field)) * T.uint32(factor)
            return copies & _in_both_halves(sum(by_shift.values()))
    parts = (_shift(word, shift) & _in_both_halves(mask) for shift, mask in by_shift.items())
    return reduce(operator.or_, parts)


def _shift(word: Any, left: int) -> Any:
    return word if left == 0 else word << left if left > 0 else word >> -left


def _in_both_halves(half: int) -> Any:
    return T.uint32(half * 0x10001)
