"""Converts float32 values to packed uint32 words of any element type and back, in hardware where it can."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from ..formats import (
    E2M1,
    E2M3,
    E3M2,
    E4M3,
    E5M2,
    Element,
    FloatScale,
    Integer,
    Minifloat,
    Scale,
    ScaleAndZero,
)
from ..formats.minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS
from ..formats.scales import ZERO_POINT_MASK
from ..integers import ceil_div
from ..toolchain import get_arch
from .amd import conversions
from .bits import WORD_BITS, as_float, nan, variable
from .minifloat import decode
from .source import by_vendor, guarded

_TO_FOUR_BYTES = r"""
__device__ __forceinline__ unsigned bs_cvt_TYPEx4(float a, float b, float c, float d) {
  unsigned word;
  asm("{ .reg .b16 low, high;\n"
      "cvt.rn.satfinite.TYPEx2.f32 low, %2, %1;\n"
      "cvt.rn.satfinite.TYPEx2.f32 high, %4, %3;\n"
      "mov.b32 %0, {low, high}; }"
      : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d));
  return word;
}"""
_FROM_TWO_BYTES = r"""
template <int half> __device__ __forceinline__ unsigned bs_widen_TYPEx2(unsigned word) {
  unsigned short pairs[2];
  unsigned halves;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(pairs[0]), "=h"(pairs[1]) : "r"(word));
  asm("cvt.rn.f16x2.TYPEx2 %0, %1;" : "=r"(halves) : "h"(pairs[half]));
  return halves;
}"""
_TO_E2M1 = r"""
__device__ __forceinline__ unsigned bs_cvt_e2m1x8(
    float a, float b, float c, float d, float e, float f, float g, float h) {
  unsigned word;
  asm("{ .reg .b8 b0, b1, b2, b3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b0, %2, %1;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b1, %4, %3;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b2, %6, %5;\n"
      "cvt.rn.satfinite.e2m1x2.f32 b3, %8, %7;\n"
      "mov.b32 %0, {b0, b1, b2, b3}; }"
      : "=r"(word) : "f"(a), "f"(b), "f"(c), "f"(d), "f"(e), "f"(f), "f"(g), "f"(h));
  return word;
}"""
_APPEND_E2M1 = r"""
// 16 * word + the e2m1 code of x + the bits of 2^23. Against magnitude, the codes lie on three lines that
// flatten, so the lowest line is the right one. Adding 2^23 rounds each to an integer, ties to even.
// Below 7, the last line needs no cap.
template <bool capped> __device__ __forceinline__ unsigned bs_append_e2m1(unsigned word, float x) {
  const float magnitude = fabsf(x), whole = 0x1p23f;
  const unsigned halves = __float_as_uint(__fmaf_rn(magnitude, 2.0f, whole));
  const unsigned ones = __float_as_uint(__fadd_rn(magnitude, whole + 2.0f));
  const unsigned twos = __float_as_uint(capped ? __fadd_rn(__saturatef(magnitude * 0.5f - 2.0f), whole + 6.0f)
                                               : __fmaf_rn(magnitude, 0.5f, whole + 4.0f));
  return __funnelshift_l(__float_as_uint(x), word, 1) * 8 + __vimin3_u32(halves, ones, twos);
}
"""

_PTX = (
    *(_TO_FOUR_BYTES.replace("TYPE", kind.name) for kind in (E2M3, E3M2, E4M3, E5M2)),
    *(_FROM_TWO_BYTES.replace("TYPE", kind.name) for kind in (E4M3, E5M2)),
    _TO_E2M1,
)

SOURCE = guarded("bs_codes", by_vendor(conversions.CODES, "".join(_PTX)) + _APPEND_E2M1)
"""A kernel that uses this module passes this to `T.import_source`."""

_SAME_MANTISSA = {E2M3: E4M3, E3M2: E5M2}

_WHOLE = 2.0**FLOAT32_MANTISSA_BITS
"""From here up, the low bits of a float32 count in ones."""
_BITS_OF_WHOLE = FLOAT32_BIAS + FLOAT32_MANTISSA_BITS << FLOAT32_MANTISSA_BITS


def encode_words(
    kind: Element, values: Sequence[Any], arch: str, saturating: bool = True, zero_point: Any = None
) -> list[Any]:
    """Packs values that are not NaN from the low bits up, with ties to even. Zeros pad the end.

    Unless it is `saturating`, every magnitude must be below `saturation_bound`. A uint32 `zero_point` is
    added to integers.
    """
    count = 8 if kind.bits == 4 else 4
    values = [*values, *[T.float32(0)] * (-len(values) % count)]
    groups = [values[start : start + count] for start in range(0, len(values), count)]
    if isinstance(kind, Integer):
        return [variable(_encode_integers(kind, group, zero_point)) for group in groups]
    return join_fields(
        [variable(_encode_group(kind, group, arch, saturating)) for group in groups], count * kind.bits
    )


def round_to_code(kind: Integer, value: Any, zero_code: Any) -> Any:
    """Rounds `value + zero_code` once, and saturates. A subnormal float32 has its count of steps for bits."""
    rounded = T.reinterpret(T.ieee_fmaf(value, as_float(T.uint32(1)), as_float(zero_code)), "int32")
    return T.cast(T.max(T.min(rounded, (1 << kind.bits) - 1), 0), "uint32")


def saturation_bound(kind: Element, arch: str) -> float | None:
    """Gives the least magnitude that would round past the last code, where saturating costs instructions."""
    return 7.0 if kind == E2M1 and not get_arch(arch).converts_e2m1 else None


def repeated(code: int, bits: int) -> Any:
    """Gives a word with `code` in each field of `bits`."""
    return T.uint32(sum(code << start for start in range(0, WORD_BITS, bits)))


def widen_bytes(kind: Element, word: Any, half: int) -> Any:
    """Widens the two e4m3 or e5m2 codes in one half of a word to a pair of float16."""
    return T.call_pure_extern("uint32", f"bs_widen_{kind.name}x2<{half}>", word)


def decode_words(kind: Element, words: Sequence[Any], count: int) -> list[Any]:
    """Gives the values of the first `count` codes."""
    if kind in (E4M3, E5M2):
        halves = (variable(widen_bytes(kind, words[pair // 2], pair % 2)) for pair in range((count + 1) // 2))
        return [value for word in halves for value in widen("float16", word)][:count]
    codes = (read_field(words, position * kind.bits, kind.bits) for position in range(count))
    if isinstance(kind, Minifloat):
        return [decode(kind, code) for code in codes]
    offset = T.float32(_WHOLE + kind.zero_code)
    return [as_float(code & (1 << kind.bits) - 1 | _BITS_OF_WHOLE) - offset for code in codes]


def widen(dtype: str, word: Any) -> list[Any]:
    """Gives the float32 values in a word of float16, bfloat16 or float32."""
    if dtype == "float16":
        halves = [T.reinterpret(T.cast(half, "uint16"), dtype) for half in (word, word >> 16)]
        return [T.cast(half, "float32") for half in halves]
    # A cast of the upper bfloat16 would take two instructions.
    parts = [word << 16, word & T.uint32(0xFFFF0000)] if dtype == "bfloat16" else [word]
    return [as_float(part) for part in parts]


def decode_scale(kind: Scale, code: Any) -> Any:
    """Gives the value of a scale, from its bits in a uint32."""
    if isinstance(kind, Minifloat):
        return decode(kind, code)
    if isinstance(kind, ScaleAndZero):
        return as_float(code & ~T.uint32(ZERO_POINT_MASK))
    if isinstance(kind, FloatScale):
        return widen(kind.name, code)[0]
    # The least power is a subnormal float32, with the top bit of the mantissa set.
    bits = T.max(code << FLOAT32_MANTISSA_BITS, T.uint32(1 << FLOAT32_MANTISSA_BITS - 1))
    return T.Select(code == kind.nan_code, nan(), as_float(bits))


def decode_zero_point(code: Any) -> Any:
    """Gives the zero point in the word of a scale, as a float32."""
    return as_float(code & ZERO_POINT_MASK | _BITS_OF_WHOLE) - T.float32(_WHOLE)


def _encode_group(kind: Minifloat, values: Sequence[Any], arch: str, saturating: bool) -> Any:
    """Packs eight codes of four bits, or four wider ones, into a word."""
    narrow_in_hardware = get_arch(arch).converts_e2m1
    if kind == E2M1:
        if narrow_in_hardware:
            return T.call_pure_extern("uint32", "bs_cvt_e2m1x8", *values)
        word = T.uint32(0)
        for value in reversed(values):
            word = T.call_pure_extern("uint32", f"bs_append_e2m1<{str(saturating).lower()}>", word, value)
        return word - _surplus(kind.bits)
    if kind.bits == 8:
        return _convert_to_bytes(kind, values)
    spaced = _convert_to_bytes(kind, values) if narrow_in_hardware else _six_bits_through_eight(kind, values)
    pairs = variable(_blend(variable(spaced), 2, repeated(0x3F, 16)))
    return _blend(pairs, 4, T.uint32(0xFFF)) & 0xFFFFFF


def _encode_integers(kind: Integer, values: Sequence[Any], zero_point: Any) -> Any:
    word, zero = T.uint32(0), T.uint32(kind.zero_code) if zero_point is None else zero_point
    for value in reversed(values):
        word = variable(word) * (1 << kind.bits) - variable(round_to_code(kind, value, zero))
    # The compiler would make two instructions of each step of a sum, and makes one of a difference.
    return ~(variable(word) + T.uint32(0xFFFFFFFF))


def _surplus(bits: int) -> Any:
    """Gives the excess in a word to which every code was added along with the bits of `_WHOLE`."""
    return T.uint32(sum(_BITS_OF_WHOLE << start for start in range(0, WORD_BITS, bits)) % (1 << WORD_BITS))


def _convert_to_bytes(kind: Minifloat, values: Sequence[Any]) -> Any:
    return T.call_pure_extern("uint32", f"bs_cvt_{kind.name}x4", *values)


def _six_bits_through_eight(kind: Minifloat, values: Sequence[Any]) -> Any:
    """Encodes via the 8-bit type of equal mantissa, scaled so that subnormals, and so codes, coincide."""
    wide = _SAME_MANTISSA[kind]
    shrink = T.float32(wide.min_normal / kind.min_normal)
    word = variable(_convert_to_bytes(wide, [T.ieee_mul(value, shrink) for value in values]))
    too_large = variable((word >> 5 | word >> 6) & repeated(1, 8))
    return (word | too_large * kind.max_code) & repeated(kind.max_code, 8) | word >> 2 & repeated(0x20, 8)


def _blend(word: Any, shift: int, mask: Any) -> Any:
    """Takes `word` under `mask`, and elsewhere `word` moved down, in a shift and a logic instruction."""
    return word & mask | word >> shift & ~mask


def join_fields(fields: Sequence[Any], bits: int) -> list[Any]:
    """Packs fields of `bits` each end to end into words."""
    words = [T.uint32(0)] * ceil_div(len(fields) * bits, WORD_BITS)
    for position, field in enumerate(fields):
        word, shift = divmod(position * bits, WORD_BITS)
        words[word] |= field << shift
        if shift + bits > WORD_BITS:
            words[word + 1] |= field >> WORD_BITS - shift
    return words


def read_field(words: Sequence[Any], start: int, bits: int) -> Any:
    """Gives the field of `bits` from bit `start` on, with whatever follows it in the bits above."""
    word, shift = divmod(start, WORD_BITS)
    low = words[word] >> shift
    return low | words[word + 1] << WORD_BITS - shift if shift + bits > WORD_BITS else low
