"""The codecs of `formats.Minifloat` as TIR expressions. Codes are uint32, and values float32."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from ..formats import Minifloat
from ..formats.minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS, Rounding
from ..toolchain import get_arch

SOURCE = r"""
__device__ __forceinline__ float bs_max_or_nan(float a, float b) {
  float d;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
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
}
// 16 * word + the e2m1 code of x + the bits of 2^23. Against magnitude, the codes lie on three lines that
// flatten, so the lowest line is the right one. Adding 2^23 rounds each to an integer, ties to even.
__device__ __forceinline__ unsigned bs_append_e2m1(unsigned word, float x) {
  const float magnitude = fabsf(x), whole = 0x1p23f;
  const unsigned halves = __float_as_uint(__fmaf_rn(magnitude, 2.0f, whole));
  const unsigned ones = __float_as_uint(__fadd_rn(magnitude, whole + 2.0f));
  const unsigned twos = __float_as_uint(__fadd_rn(__saturatef(magnitude * 0.5f - 2.0f), whole + 6.0f));
  return __funnelshift_l(__float_as_uint(x), word, 1) * 8 + __vimin3_u32(halves, ones, twos);
}
"""
"""A kernel that uses this module passes this to `T.import_source`."""

WORD_BITS = 32

_BITS_OF_2_TO_23 = FLOAT32_BIAS + FLOAT32_MANTISSA_BITS << FLOAT32_MANTISSA_BITS


def nan() -> Any:
    return _as_float(T.uint32(0x7FFFFFFF))


def max_or_nan(a: Any, b: Any) -> Any:
    """The larger, or NaN if either is. `T.max` drops a NaN."""
    return T.call_pure_extern("float32", "bs_max_or_nan", a, b)


def decode(kind: Minifloat, code: Any) -> Any:
    """The value of `code`. For a signed type, bits above the code are ignored."""
    if kind.nan_code is None:
        return decode_finite(kind, code)
    return T.Select(_magnitude_code(kind, code) > kind.max_code, nan(), decode_finite(kind, code))


def decode_finite(kind: Minifloat, code: Any) -> Any:
    """`decode`, for a code that is known not to be NaN."""
    # At the bottom of float32's exponent, a code is its value times a power of two, subnormals included.
    bits = _magnitude_code(kind, code) << FLOAT32_MANTISSA_BITS - kind.mantissa_bits
    if kind.signed:
        bits |= code << WORD_BITS - kind.bits & T.uint32(1 << WORD_BITS - 1)
    return T.ieee_mul(_as_float(bits), T.float32(2.0 ** (FLOAT32_BIAS - kind.bias)))


def encode_normal(kind: Minifloat, magnitude: Any, rounding: Rounding) -> Any:
    """The code of a value from `kind.min_normal` to `kind.max`."""
    dropped, bits = FLOAT32_MANTISSA_BITS - kind.mantissa_bits, _as_bits(magnitude)
    carry = (1 << dropped - 1) - 1 + (bits >> dropped & 1) if rounding == "nearest" else (1 << dropped) - 1
    return (bits + carry >> dropped) - (FLOAT32_BIAS - kind.bias << kind.mantissa_bits)


def encode_up(kind: Minifloat, magnitude: Any) -> Any:
    """The least code that is no smaller than a value from 0 to `kind.max`."""
    steps = T.cast(T.ceil(magnitude * T.float32(1 / kind.values[1])), "uint32")
    return T.Select(magnitude < kind.min_normal, steps, encode_normal(kind, magnitude, "ceil"))


def encode_e2m1_word(values: Sequence[Any], arch: str) -> Any:
    """Eight values that are not NaN as e2m1, from the low nibble up: ties to even, saturating."""
    if get_arch(arch).converts_e2m1:
        return T.call_pure_extern("uint32", "bs_cvt_e2m1x8", *values)
    word, surplus = T.uint32(0), 0
    for value in reversed(values):
        word = T.call_pure_extern("uint32", "bs_append_e2m1", word, value)
        surplus = (16 * surplus + _BITS_OF_2_TO_23) % (1 << WORD_BITS)
    return word - T.uint32(surplus)


def _magnitude_code(kind: Minifloat, code: Any) -> Any:
    return code & T.uint32((1 << kind.magnitude_bits) - 1) if kind.signed else code


def _as_float(bits: Any) -> Any:
    return T.reinterpret(bits, "float32")


def _as_bits(value: Any) -> Any:
    return T.reinterpret(value, "uint32")
