"""Decodes a piece two elements at a time, with NVIDIA's instructions on pairs of 16-bit floats.

It gives what `pieces.operand_words` gives, in about half the instructions.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T
import torch

from ...atoms import AtomOperand
from ...atoms.decoding import holds_product
from ...formats import E2M1, Integer, Minifloat
from ...tiling.decoding import Decoding
from ...toolchain import get_arch
from .. import instructions
from ..bits import WORD_BITS, as_bits, variable
from ..codes import decode_scale, widen, widen_bytes
from ..decode import PairDecoder, move_bits
from ..instructions import multiply_pairs, permute_bytes
from ..pieces import pack_pair, spread
from ..source import guarded

_FROM_E2M1 = r"""
__device__ __forceinline__ unsigned bs_widen_e2m1x2_BYTE(unsigned word) {
  unsigned halves;
  asm("{ .reg .b8 b0, b1, b2, b3;\n"
      "mov.b32 {b0, b1, b2, b3}, %1;\n"
      "cvt.rn.f16x2.e2m1x2 %0, bBYTE; }"
      : "=r"(halves) : "r"(word));
  return halves;
}"""
_TO_E4M3 = r"""
__device__ __forceinline__ unsigned bs_narrow_e4m3x4(unsigned first, unsigned second) {
  unsigned word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.e4m3x2.f16x2 low, %1;\n"
      "cvt.rn.satfinite.e4m3x2.f16x2 high, %2;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word) : "r"(first), "r"(second));
  return word;
}"""

_BYTES = "0123"

SOURCE = instructions.SOURCE + guarded(
    "bs_pairs", "".join(_FROM_E2M1.replace("BYTE", byte) for byte in _BYTES) + _TO_E4M3
)

_SIGN_BIT, _UPPER_HALVES = 15, 0x7632


def decode_in_pairs(
    side: AtomOperand, arch: str, words: Sequence[Any], scales: Sequence[Any]
) -> Sequence[Any]:
    format, type = side.decoded, side.type
    if format is None or format.element.name == type.name:
        return words
    # Integers become e4m3 by way of float16.
    dtype = getattr(torch, type.dtype) if type.bits == 16 else torch.float16
    decoder = PairDecoder(Decoding(format, dtype))
    if isinstance(format.element, Integer):
        codes = _code_pairs(words, format.element.bits)
        points = [variable(decoder.zero_points(each)) for each in scales if format.has_zero_points]
        offsets = spread(points or [None], len(codes))
        pairs = [decoder.integers(pair, [0], offset) for pair, offset in zip(codes, offsets, strict=True)]
    else:
        pairs = _minifloats(decoder, format.element, words, arch)
    if type.bits == 8:
        fours = zip(pairs[::2], pairs[1::2], strict=True)
        return [T.call_pure_extern("uint32", "bs_narrow_e4m3x4", *each) for each in fours]
    if not holds_product(type, format):
        return pairs
    values = (variable(decode_scale(format.scale, scale)) for scale in scales)
    factors = [variable(pack_pair(type.dtype, value, value, on_amd=False)) for value in values]
    return [multiply_pairs(*each, dtype) for each in zip(pairs, spread(factors, len(pairs)), strict=True)]


def _minifloats(decoder: PairDecoder, kind: Minifloat, words: Sequence[Any], arch: str) -> list[Any]:
    """Gives the bare elements. Unlike `PairDecoder.weights`, it leaves no unit to an epilogue."""
    if kind.bits == 8:
        halves = [widen_bytes(kind, word, half) for word in words for half in (0, 1)]
    elif kind == E2M1 and get_arch(arch).converts_e2m1:
        halves = [
            T.call_pure_extern("uint32", f"bs_widen_e2m1x2_{n}", word) for word in words for n in _BYTES
        ]
    else:
        lowest = decoder.mantissa_bits - kind.mantissa_bits
        targets = *range(lowest, lowest + kind.magnitude_bits), _SIGN_BIT
        tiny = (move_bits(pair, range(kind.bits), targets) for pair in _code_pairs(words, kind.bits))
        return [decoder.times(pair, 2.0 ** (decoder.bias - kind.bias)) for pair in tiny]
    if decoder.decoding.operand == torch.float16:
        return halves
    # No instruction turns float16 pairs into bfloat16 ones.
    floats = (widen("float16", variable(pair)) for pair in halves)
    return [permute_bytes(as_bits(low), as_bits(high), _UPPER_HALVES) for low, high in floats]


def _code_pairs(words: Sequence[Any], bits: int) -> list[Any]:
    """Puts each two codes at the bottom of a word's halves, with anything above them."""
    windows: dict[tuple[int, int], Any] = {}

    def locate(code: int) -> tuple[Any, int]:
        """Gives a word in which the code starts a byte, and that byte. Codes share these words."""
        word, bit = divmod(code * bits, WORD_BITS)
        byte, shift = divmod(bit, 8)
        if (word, shift) not in windows:
            above = words[word + 1] << WORD_BITS - shift if shift + bits > 8 and word + 1 < len(words) else 0
            windows[word, shift] = variable(words[word] >> shift | above)
        return windows[word, shift], byte

    places = [locate(code) for code in range(len(words) * WORD_BITS // bits)]
    return [
        variable(permute_bytes(low, high, first | 4 + second << 8))
        for (low, first), (high, second) in zip(places[::2], places[1::2], strict=True)
    ]
