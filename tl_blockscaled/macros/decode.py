"""Decodes codes exactly to pairs of 16-bit floats in registers, for tensor cores with no block scales.

Copy a narrow float's code into a 16-bit float, with its exponent at the low end of the wider one. The result
is the same value times a fixed power of two, subnormals included. The block scale is decoded alike and makes
up for most of that power, so one multiply gives the weight. What is still missing, `Decoding.unit`, is left
to the epilogue. Codes that may be NaN or infinite are converted by the hardware.
"""

import math
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import tilelang.language as T
import torch

from ..formats import E2M1, NVFP4, UE4M3, FloatScale, Minifloat
from ..layouts.strips import FOLDED_TOP
from ..tiling.decoding import Decoding
from .bits import WORD_BITS, as_bits
from .codes import decode_scale, widen, widen_bytes
from .instructions import fma_pairs, mask_or, max_pairs, multiply_pairs, permute_bytes


@dataclass(frozen=True)
class PairDecoder:
    """Makes pairs of the decoding's operand type, each pair in a uint32."""

    decoding: Decoding

    @property
    def mantissa_bits(self) -> int:
        return round(-math.log2(torch.finfo(self.decoding.operand).eps))

    @property
    def bias(self) -> int:
        return (1 << 14 - self.mantissa_bits) - 1

    def scales(self, low: Any, high: Any, first: Any, second: Any, same_row: bool = False) -> Any:
        """Turns bytes `first` and `second` of two scale words into factors for `weights`. 0xFF is NaN.

        With `same_row`, a NaN in `first` may spill into `second`, whose sums are NaN anyway.
        """
        sign_extended = permute_bytes(low, high, first * 0x11 + second * 0x1100 + 0x8080)
        if self.decoding.format == NVFP4:
            return self._minifloat_scales(sign_extended, same_row)
        exponents = sign_extended << self.mantissa_bits
        if self.decoding.folded:
            factors = exponents + self._power(self.bias - FOLDED_TOP)
            return self.times(factors, 2.0 ** (self._missing_exponent - self.bias) / self.decoding.unit)
        # As exponents, ue8m0's least value and its NaN would be zero and infinity.
        exponents &= _in_both_halves(0xFF << self.mantissa_bits)
        at_least = max_pairs(exponents, _in_both_halves(1 << self.mantissa_bits - 1), self.decoding.operand)
        return fma_pairs(exponents, T.uint32(0), at_least, self.decoding.operand)

    def elements(self, words: Any, bits: Sequence[int], factor: Any = None) -> Any:
        """Decodes the codes at `bits` of `words` to a pair.

        `factor` is from `scales`, or with zero points from `zero_points`. Float scales are left out.
        """
        if self.decoding.is_integer:
            return self.integers(_listed(words)[0], bits, factor)
        if self.decoding.has_float_scales:
            return self._converted(words, bits)
        return self.weights(words, bits, factor)

    def weights(self, words: Any, bits: Sequence[int], scales: Any, is_alone: bool = False) -> Any:
        """Gives the float at `bits` of each half of `words`, times its block scale, divided by the unit.

        `is_alone` promises that the words hold no other bits.
        """
        if self.decoding.converts:
            return multiply_pairs(self._converted(words, bits), scales, self.decoding.operand)
        lowest = self.mantissa_bits - self._element.mantissa_bits
        elements = move_bits(words, bits, (*range(lowest, lowest + len(bits) - 1), 15), is_alone)
        if self.decoding.format != NVFP4 and not self.decoding.folded:
            # Such a scale may take all of the exponent's range, which leaves none for the missing power.
            elements = self._times_power(elements, self._missing_exponent)
        return multiply_pairs(elements, scales, self.decoding.operand)

    def zero_points(self, word: Any) -> Any:
        """Turns a word with a scale and a zero point into the `offset` of `integers`."""
        return permute_bytes(word, self._power(self.mantissa_bits) | _in_both_halves(0x8000), 0x5050)

    def integers(self, word: Any, bits: Sequence[int], offset: Any = None) -> Any:
        """Decodes the integer at `bits` of each half of `word`.

        The last place of 2^mantissa_bits is one. So a code in its mantissa adds to it exactly, and adding the
        negative `offset` leaves the code less its zero point.
        """
        base = self._power(self.mantissa_bits)
        raised = mask_or(_shift(word, -bits[0]), 0x000F000F, base)
        offset = base | _in_both_halves(0x8008) if offset is None else offset
        return fma_pairs(raised, self._power(0), offset, self.decoding.operand)

    def times(self, pair: Any, power_of_two: float) -> Any:
        return self._times_power(pair, round(math.log2(power_of_two)))

    @property
    def _element(self) -> Minifloat:
        assert isinstance(self.decoding.format.element, Minifloat)
        return self.decoding.format.element

    @property
    def _missing_exponent(self) -> int:
        """An element comes out smaller by two to this power."""
        return 0 if self.decoding.converts else self.bias - self._element.bias

    def _converted(self, words: Any, bits: Sequence[int]) -> Any:
        """Converts the byte at `bits` and the next."""
        halves = widen_bytes(self._element, _listed(words)[bits[0] // WORD_BITS], bits[0] // 16 % 2)
        if self.decoding.operand == torch.float16:
            return halves
        low, high = map(as_bits, widen("float16", halves))
        return permute_bytes(low, high, 0x7632)

    def _minifloat_scales(self, sign_extended: Any, same_row: bool) -> Any:
        shift = self.mantissa_bits - UE4M3.mantissa_bits
        pair = sign_extended << shift
        if not same_row:
            pair &= _in_both_halves(0xFFFF << shift & 0xFFFF)
        missing = 2 * self.bias - UE4M3.bias - E2M1.bias - round(math.log2(self.decoding.unit))
        return self._times_power(pair, missing)

    def _times_power(self, pair: Any, exponent: int) -> Any:
        while exponent:
            step = max(min(exponent, self.bias), 1 - self.bias)
            pair, exponent = multiply_pairs(pair, self._power(step), self.decoding.operand), exponent - step
        return pair

    def _power(self, exponent: int) -> Any:
        return _in_both_halves(self.bias + exponent << self.mantissa_bits)


def float_scale(decoding: Decoding, word: Any, byte: int) -> Any:
    """Gives as a float32 the float scale that starts at byte `byte` of `word`."""
    scale = decoding.format.scale
    assert isinstance(scale, FloatScale)
    return widen(scale.name, word)[byte // 2] if scale.bits == 16 else decode_scale(scale, word)


def mark_nan_scales(word: Any) -> Any:
    """Turns each 0x7F among four ue4m3 bytes into 0xFF."""
    return word | (word + T.uint32(0x01010101)) & T.uint32(0x80808080)


def move_bits(words: Any, sources: Sequence[int], targets: Sequence[int], is_alone: bool = False) -> Any:
    """Moves bit `sources[i]` of each 16-bit half to `targets[i]` of one word, and clears all other bits.

    `words` is a word, or a list whose second has the sources from 32 on. `is_alone` promises that they hold
    no other bits, which saves an instruction.
    """
    by_word: dict[int, list[tuple[int, int]]] = defaultdict(list)
    for source, target in zip(sources, targets, strict=True):
        by_word[source // WORD_BITS].append((source % WORD_BITS, target))
    return reduce(operator.or_, (_moved(_listed(words)[n], moves, is_alone) for n, moves in by_word.items()))


def _listed(words: Any) -> Sequence[Any]:
    return words if isinstance(words, list | tuple) else [words]


def _moved(word: Any, moves: list[tuple[int, int]], is_alone: bool) -> Any:
    sources = [source for source, _ in moves]
    by_shift: dict[int, int] = defaultdict(int)
    for source, target in moves:
        by_shift[target - source] |= 1 << target
    # One multiply does several left shifts at once, if the shifted copies do not meet.
    drop = min(sources) // 8 * 8
    field = sum(0x10001 << source - drop for source in sources)
    shifts = [shift + drop for shift in by_shift]
    if len(shifts) > 1 and min(shifts) >= 0:
        factor = sum(1 << shift for shift in shifts)
        if (field * factor).bit_count() == field.bit_count() * len(shifts):
            lowered = _shift(word, -drop)
            copies = (lowered if is_alone else lowered & T.uint32(field)) * T.uint32(factor)
            return copies & _in_both_halves(sum(by_shift.values()))
    parts = (_shift(word, shift) & _in_both_halves(mask) for shift, mask in by_shift.items())
    return reduce(operator.or_, parts)


def _shift(word: Any, left: int) -> Any:
    return word if left == 0 else word << left if left > 0 else word >> -left


def _in_both_halves(half: int) -> Any:
    return T.uint32(half * 0x10001)
