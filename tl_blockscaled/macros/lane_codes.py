"""Brings a run of a row's codes to one lane's registers, and decodes it there for a 16-bit `WarpMma`."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
import torch

from ..formats import E4M3, FORMATS, NVFP4, FloatScale, Format, get_format
from ..layouts.strips import BYTES, NIBBLES
from ..tiling.decoding import Decoding
from ..toolchain.targets import VECTOR_BYTES
from . import codes, instructions
from .bits import WORD_BITS, bits_of, elements_of, load_words, variable
from .buffers import alloc_words
from .decode import PairDecoder
from .instructions import multiply_pairs, permute_bytes, select_bits, spread_half
from .source import importing

_FORMATS = [
    each
    for each in FORMATS.values()
    if each.element.bits in (4, 8) and not isinstance(each.scale, FloatScale)
]
_SIGNS = 0x80808080
_HALF_OVER_E2M1 = 2.0**14
"""The bits of an e2m1 mean this much less in a float16."""


class LaneCodes:
    """Holds `length` adjacent codes of one row in a lane's registers, and decodes them for a `WarpMma`.

    It suits a kernel that reads each code once, and so gains nothing from shared memory. Make it inside
    `T.Kernel`. The codes must fill 4, 8 or 16 bytes, and start on a multiple of their length.

    They decode exactly, to pairs of `dtype` in a uint32 each. A decoded value is element x block scale /
    `unit`, so multiply the sums by `unit`. Pairs keep their values when the next run is loaded, so that load
    can start before they are used.
    """

    def __init__(self, format: str | Format, length: int) -> None:
        format = get_format(format)
        if format not in _FORMATS:
            raise ValueError(f"LaneCodes decodes {', '.join(map(str, _FORMATS))}, not {format!r}")
        lengths = [(VECTOR_BYTES >> n) * 8 // format.element.bits for n in (2, 1, 0)]
        if length not in lengths:
            raise ValueError(f"a lane loads one of {lengths} codes of {format} at once, not {length}")
        self.dtype = torch.float16 if format == NVFP4 else torch.bfloat16
        """Only bfloat16 has the range of MX scales, and float16 takes fewer instructions."""
        self._format, self._decoder = format, PairDecoder(Decoding(format, self.dtype))
        self._words = alloc_words("codes_local", length * format.element.bits // WORD_BITS)
        self._scales = alloc_words("scales_local", max(length // format.block_size, 1))
        self.unit: float = self._decoder.decoding.unit
        self.order: tuple[int, ...] = tuple(
            i // 8 * 8 + i % 2 * 4 + i % 8 // 2 if format.element.bits == 4 else i for i in range(length)
        )
        """`pairs` gives the elements in this order, which costs the fewest instructions."""
        with importing(instructions.SOURCE, codes.SOURCE):
            self.clear()

    def load(self, first: Any, scale: Callable[[int], Any]) -> None:
        """Starts to load codes from the element `first` of a global buffer on, such as `Codes[row, byte]`.

        `scale(n)` gives the scale byte of the nth block that they reach into.
        """
        load_words("ldg", first, self._words, [0], int(self._words.shape[0]))
        for block in range(int(self._scales.shape[0])):
            T.buffer_store(self._scales, bits_of(scale(block)), [block])

    def clear(self) -> None:
        """Makes every value zero, whatever was loaded."""
        T.evaluate(T.clear(self._words))
        T.evaluate(T.clear(self._scales))

    def pairs(self) -> list[Any]:
        """Decodes the elements to pairs, in `order`, for a product that sums along the row."""
        first, *second = elements_of(self._scales)
        both = self._factors(first, *second)
        factors = [spread_half(both, half) for half in (0, 1)] if second else [both]
        return self._decoded([variable(word) for word in elements_of(self._words)], factors)

    def pairs_with(self, other: "LaneCodes") -> list[Any]:
        """Decodes each element paired with the same one of `other`, for a product that sums over rows."""
        if (other._format, other.order) != (self._format, self.order):
            raise ValueError("rows pair up only if they have the same format and length")
        selectors = (0x5410, 0x7632) if self._format.element.bits == 4 else (0x5140, 0x7362)
        words = zip(elements_of(self._words), elements_of(other._words), strict=True)
        scales = zip(elements_of(self._scales), elements_of(other._scales), strict=True)
        return self._decoded(
            [variable(permute_bytes(*both, selector)) for both in words for selector in selectors],
            [self._factors(*both) for both in scales],
        )

    def _factors(self, low: Any, high: Any = None) -> Any:
        word = (low if high is None else high) * 256 + low
        if self._format == NVFP4:
            halves = codes.widen_bytes(E4M3, word, 0)
            return variable(self._decoder.times(halves, _HALF_OVER_E2M1 / self.unit))
        return variable(self._decoder.scales(word, T.uint32(0), 0, 1))

    def _decoded(self, words: list[Any], factors: list[Any]) -> list[Any]:
        scaled = [(word, factors[n * len(factors) // len(words)]) for n, word in enumerate(words)]
        if self._format == NVFP4:
            return [multiply_pairs(pair, by, self.dtype) for word, by in scaled for pair in _as_halves(word)]
        places = NIBBLES[:4] if self._format.element.bits == 4 else BYTES[:4:2]
        return [self._decoder.weights(word, bits, by) for word, by in scaled for bits in places]


def _as_halves(word: Any) -> list[Any]:
    """Makes four pairs of eight e2m1. Each fits a float16's upper byte, so four of them move at once."""
    low = variable(select_bits(_SIGNS, word << 4, word << 1))
    high = variable(select_bits(_SIGNS, word, word >> 3))
    return [each & T.uint32(0x8E008E00) for each in (low << 8, high << 8, low, high)]
