"""Spells the codecs of `formats.Minifloat` as TIR expressions. Codes are uint32, and values are float32."""

from typing import Any

import tilelang.language as T

from ..formats import Minifloat
from ..formats.minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS, Rounding
from .bits import WORD_BITS, as_bits, as_float, nan, variable

_EXPONENT_FIELD = 0xFF << FLOAT32_MANTISSA_BITS


def decode(kind: Minifloat, code: Any) -> Any:
    """Gives the value of `code`, or NaN if it is not finite. A signed type ignores bits above the code."""
    if kind.nan_code is None:
        return decode_finite(kind, code)
    return T.Select(_magnitude_code(kind, code) > kind.max_code, nan(), decode_finite(kind, code))


def decode_finite(kind: Minifloat, code: Any) -> Any:
    """Does as `decode` does, for a code that is known not to be NaN."""
    # At the bottom of float32's exponent, a code is its value times a power of two, subnormals included.
    bits = _magnitude_code(kind, code) << FLOAT32_MANTISSA_BITS - kind.mantissa_bits
    if kind.signed:
        bits |= code << WORD_BITS - kind.bits & T.uint32(1 << WORD_BITS - 1)
    return T.ieee_mul(as_float(bits), T.float32(2.0 ** (FLOAT32_BIAS - kind.bias)))


def decode_normal(kind: Minifloat, code: Any) -> Any:
    """Undoes `encode_normal`."""
    biased = code + (FLOAT32_BIAS - kind.bias << kind.mantissa_bits)
    return as_float(biased << FLOAT32_MANTISSA_BITS - kind.mantissa_bits)


def encode_normal(kind: Minifloat, magnitude: Any, rounding: Rounding) -> Any:
    """Gives the code of a value that lies between `kind.min_normal` and `kind.max`."""
    dropped, bits = FLOAT32_MANTISSA_BITS - kind.mantissa_bits, as_bits(magnitude)
    carry = (1 << dropped - 1) - 1 + (bits >> dropped & 1) if rounding == "nearest" else (1 << dropped) - 1
    return (bits + carry >> dropped) - (FLOAT32_BIAS - kind.bias << kind.mantissa_bits)


def encode_up(kind: Minifloat, magnitude: Any) -> Any:
    """Gives the least code whose value is no smaller than `magnitude`, which is from 0 to `kind.max`."""
    steps = T.cast(T.ceil(magnitude * T.float32(1 / kind.values[1])), "uint32")
    return T.Select(magnitude < kind.min_normal, steps, encode_normal(kind, magnitude, "ceil"))


def round_magnitude(kind: Minifloat, magnitude: Any) -> Any:
    """Rounds to the nearest value of `kind`, with ties to even, and saturates."""
    capped = variable(T.min(magnitude, T.float32(kind.max)))
    binade = variable(as_float(as_bits(T.max(capped, T.float32(kind.min_normal))) & _EXPONENT_FIELD))
    # Beside a number this much larger, float32 has room for just the bits that `kind` keeps.
    larger = 2.0 ** (FLOAT32_MANTISSA_BITS - kind.mantissa_bits)
    return T.ieee_fmaf(binade, T.float32(-larger), T.ieee_fmaf(binade, T.float32(larger), capped))


def _magnitude_code(kind: Minifloat, code: Any) -> Any:
    return code & T.uint32((1 << kind.magnitude_bits) - 1) if kind.signed else code
