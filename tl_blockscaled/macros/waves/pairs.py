"""Decodes a piece two elements at a time, with NVIDIA's instructions on pairs of 16-bit floats.

It gives what `pieces.operand_words` gives, in about half the instructions.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T
import torch

from ...atoms import AtomOperand
from ...atoms.decoding import holds_product
from ...formats import E2M1, Format, Integer, Minifloat
from ...formats.scales import ZERO_POINT_MASK
from ...toolchain import get_arch
from .. import instructions
from ..bits import WORD_BITS, as_bits, variable
from ..codes import decode_scale, repeated, widen, widen_bytes
from ..decode import move_bits
from ..instructions import fma_pairs, mask_or, multiply_pairs, permute_bytes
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

_HALVES = {
    torch.float16: Minifloat("float16", exponent_bits=5, mantissa_bits=10),
    torch.bfloat16: Minifloat("bfloat16", exponent_bits=8, mantissa_bits=7),
}
_HALF_BITS = 16
_UPPER_HALVES = 0x7632


def decode_in_pairs(
    side: AtomOperand, arch: str, words: Sequence[Any], scales: Sequence[Any]
) -> Sequence[Any]:
    format, type = side.decoded, side.type
    if format is None or format.element.name == type.name:
        return words
    if type.bits == 8:
        return _integer_bytes(format, words, scales)
    dtype = getattr(torch, type.dtype)
    if isinstance(format.element, Integer):
        return _integers(format, words, scales, dtype)
    pairs = _minifloats(format.element, words, dtype, arch)
    if not holds_product(type, format):
        return pairs
    values = (variable(decode_scale(format.scale, scale)) for scale in scales)
    factors = [variable(pack_pair(type.dtype, value, value, on_amd=False)) for value in values]
    return [multiply_pairs(*each, dtype) for each in zip(pairs, spread(factors, len(pairs)), strict=True)]


def _integer_bytes(format: Format, words: Sequence[Any], scales: Sequence[Any]) -> list[Any]:
    pairs = _integers(format, words, scales, torch.float16)
    return [
        T.call_pure_extern("uint32", "bs_narrow_e4m3x4", *pairs[n : n + 2]) for n in range(0, len(pairs), 2)
    ]


def _integers(format: Format, words: Sequence[Any], scales: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """From 2^mantissa_bits on, a mantissa counts ones. So does that of the zero which is taken away."""
    bits, base = format.element.bits, _power(_HALVES[dtype].mantissa_bits, dtype)
    zeros = (
        [each & ZERO_POINT_MASK for each in scales] if format.has_zero_points else [format.element.zero_code]
    )
    offsets = [
        variable(zero * repeated(1, _HALF_BITS) | base | repeated(0x8000, _HALF_BITS)) for zero in zeros
    ]
    raised = [mask_or(pair, ((1 << bits) - 1) * 0x10001, base) for pair in _code_pairs(words, bits)]
    return [
        fma_pairs(pair, _power(0, dtype), offset, dtype)
        for pair, offset in zip(raised, spread(offsets, len(raised)), strict=True)
    ]


def _minifloats(kind: Minifloat, words: Sequence[Any], dtype: torch.dtype, arch: str) -> list[Any]:
    if kind.bits == 8:
        halves = [widen_bytes(kind, word, half) for word in words for half in (0, 1)]
    elif kind == E2M1 and get_arch(arch).converts_e2m1:
        halves = [
            T.call_pure_extern("uint32", f"bs_widen_e2m1x2_{n}", word) for word in words for n in _BYTES
        ]
    else:
        # At the bottom of a wider exponent, a code is its value times a power of two, subnormals included.
        wide = _HALVES[dtype]
        lowest = wide.mantissa_bits - kind.mantissa_bits
        targets = *range(lowest, lowest + kind.magnitude_bits), _HALF_BITS - 1
        tiny = (move_bits(pair, range(kind.bits), targets) for pair in _code_pairs(words, kind.bits))
        return [multiply_pairs(pair, _power(wide.bias - kind.bias, dtype), dtype) for pair in tiny]
    if dtype == torch.float16:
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


def _power(exponent: int, dtype: torch.dtype) -> Any:
    half = _HALVES[dtype]
    return repeated(half.bias + exponent << half.mantissa_bits, _HALF_BITS)
