"""Holds the constants of the scale rules, which the reference and the kernels share."""

from .format import Format
from .integer import Integer
from .minifloat import FLOAT32_MANTISSA_BITS, Minifloat

MODERATE = 2.0**60
"""Quotients and remainders of numbers between this and its reciprocal stay within float32's range."""
SHIFT = 2.0**90
"""This or its reciprocal makes any other float32 moderate."""

NUDGE = 1 + 2.0**-21
"""Ahead of stochastic rounding, NVFP4's `ceil` multiplies by the scale's reciprocal times this.

That outweighs all the roundings and is less than the least noise, so a value that the format holds stays.
"""

_SEARCH_TOP_SCALE = 256.0
"""This leaves the largest block room for the codes that `search` tries above it."""


def peak_count(format: Format) -> int:
    """Counts the numbers that the rules need to know of a block's values. A zero point needs both ends."""
    return 2 if format.has_zero_points else 1


def search_offsets(format: Format) -> range:
    """Lists the scale codes that `search` tries, as offsets from NVFP4's `nearest` or MX's `floor`."""
    return range(-2, 7) if format.has_tensor_scale else range(-1, 2)


def tensor_scale_target(format: Format, rule: str) -> float:
    """A computed tensor scale brings the tensor's largest magnitude to this value."""
    return format.element.max * _SEARCH_TOP_SCALE if rule == "search" else format.max


def float_scale_target(format: Format, rule: str) -> float:
    """A float scale brings its block's largest magnitude to this. Under `ceil`, both signs can reach it."""
    if format.has_zero_points:
        # That is half the distance between the block's ends. Rounding a zero point up costs one step.
        return (format.element.max - (rule == "ceil")) / 2
    is_lopsided = isinstance(format.element, Integer)
    return format.element.values[-1] if is_lopsided and rule == "ceil" else format.element.max


def exponent_carry(element: Minifloat, rule: str) -> int:
    """An MX rule adds this to the bits of a block's largest float32, and a carry doubles the scale."""
    binade = 1 << FLOAT32_MANTISSA_BITS
    if rule == "ceil":
        return 2 * binade - 1 - int(element.max / 2**element.max_exponent * binade)
    return binade >> element.mantissa_bits + 1 if rule == "even" else 0
