"""Spells the scale rules of `reference.rules` as TIR, with the same arithmetic bit for bit."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any

import tilelang.language as T

from ..formats import U4, UE4M3, FloatScale, Format, Integer, Minifloat, Scale, ScaleAndZero
from ..formats.format import check_for_kernels
from ..formats.minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS
from ..formats.rules import MODERATE, SHIFT, exponent_carry, float_scale_target, search_offsets
from .amd import conversions
from .bits import WORD_BITS, as_bits, as_float, elements_of, fold, fold_lanes, is_finite, variable
from .codes import decode_scale, round_to_code
from .minifloat import decode_finite, decode_normal, encode_normal, encode_up, round_magnitude
from .source import by_vendor, guarded

_MAX_OR_NAN = r"""
__device__ __forceinline__ float bs_max_or_nan(float a, float b) {
  float d;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(d) : "f"(a), "f"(b));
  return d;
}
"""

_RECIPROCAL = r"""
// This is __frcp_rn for moderate numbers, without its test for the others.
__device__ __forceinline__ float bs_moderate_reciprocal(float x) {
  float estimate;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(estimate) : "f"(x));
  return __fmaf_rn(estimate, -__fmaf_rn(x, estimate, -1.0f), estimate);
}
"""
_AMD_RECIPROCAL = r"""
__device__ __forceinline__ float bs_moderate_reciprocal(float x) { return 1.0f / x; }"""

SOURCE = guarded("bs_rules", by_vendor(conversions.MAX_OR_NAN + _AMD_RECIPROCAL, _MAX_OR_NAN + _RECIPROCAL))

_SCALE_RANGE = 2.0**12
"""No normal block scale, nor its product with an element, is further from 1 than this."""


@dataclass(frozen=True)
class BlockScale:
    """Holds a block's scale, and says how it turns the block's values into elements."""

    code: Any
    """These are the scale's bits, in a uint32."""
    keep: Any
    """This mask is all ones, or zero for a block of zero codes. A choice would become a branch per word."""
    factor: Any
    """This multiplies the values. Where the rule divides them, it is the reciprocal of `divisor`."""
    divisor: Any = None
    is_extreme: Any = None
    shift: Any = None
    """Extreme values take this power of two before they are divided. `divisor` has taken it already."""
    zero_point: Any = None
    """This uint32 is added to the scaled values, if the format has one."""
    reach: Any = None
    """This is the largest scaled magnitude, under a rule that seldom takes that far past the last element."""
    may_clip: bool = True
    """This tells whether a scaled value may pass the last element by more than a few roundings."""
    may_multiply: bool = False
    """This tells whether stochastic rounding spares the division. Then only extreme blocks may clip."""


def peak_of(format: Format, values: Any) -> Any:
    """Gives all that a rule but `search` needs of a float32 local, as a uint32. `T.max` joins two peaks.

    A peak is the bits of the largest magnitude or of NaN. For integers, a last bit says if it is positive.
    """
    if not isinstance(format.element, Integer):
        return as_bits(variable(fold(_max_or_nan, [T.abs(value) for value in elements_of(values)])))
    above, below = _ends(values)
    return T.max(above << 1 | 1, below << 1)


def peaks_of(format: Format, values: Any) -> list[Any]:
    """Lists the peaks that the format's rules need of a float32 local. Each is joined with its like."""
    return _ends(values) if format.has_zero_points else [peak_of(format, values)]


def _ends(values: Any) -> list[Any]:
    """Gives the bits of the largest magnitude of each sign, or of zero. A NaN is the largest of its sign.

    As integers, positive floats are the greatest if signed and negative ones if not, and Hopper compares
    three integers in one instruction.
    """
    sign = T.uint32(1 << WORD_BITS - 1)
    above = reduce(T.max, [T.reinterpret(value, "int32") for value in elements_of(values)], T.int32(0))
    below = reduce(T.max, map(as_bits, elements_of(values)), sign)
    return [T.cast(variable(above), "uint32"), variable(below) & ~sign]


def choose_scale(
    format: Format,
    rule: str,
    peak: Any,
    values: Any = None,
    tensor_scale: Any = None,
    lanes: int = 1,
    given: Any = None,
) -> BlockScale:
    """Chooses a block's scale from its peak, or its list of peaks, unless a float32 is `given`.

    `search` also reads the `values` of each of `lanes` lanes.
    """
    check_for_kernels(format)
    if isinstance(format.scale, ScaleAndZero):
        if not isinstance(peak, list):
            raise ValueError(f"{format} needs both ends of a block; use peaks_of, not peak_of")
        return _with_zero_point(format, format.scale, rule, peak, given)
    peak, *_ = peak if isinstance(peak, list) else [peak]
    if given is not None:
        return _by_given(format, _largest(format, peak), variable(given), tensor_scale)
    if format.has_tensor_scale:
        return _under_tensor_scale(format, rule, as_float(peak), values, tensor_scale, lanes)
    if isinstance(format.scale, FloatScale):
        return _by_float(format, format.scale, rule, peak)
    return _by_power_of_two(format, rule, as_float(peak), values, lanes)


def quotient(value: Any, divisor: Any, reciprocal: Any) -> Any:
    """Gives what IEEE division does for moderate numbers, at a third of its instructions."""
    estimate = variable(T.ieee_mul(value, reciprocal))
    # In this order of signs, -0 stays -0.
    return T.ieee_fmaf(T.ieee_fmaf(estimate, divisor, -value), -reciprocal, estimate)


def _under_tensor_scale(
    format: Format, rule: str, largest: Any, values: Any, tensor_scale: Any, lanes: int
) -> BlockScale:
    scale, inverse = elements_of(tensor_scale)
    if rule == "ceil":
        return _rounded_up_under(format, largest, scale, inverse)
    capped = _wanted_under(format, largest, scale, inverse)
    usable = is_finite(largest) & is_finite(scale)
    code = variable(encode_normal(UE4M3, T.max(capped, T.float32(UE4M3.min_normal)), "nearest"))
    if rule == "search":

        def candidate(offset: Any) -> tuple[Any, Any]:
            nearby = T.cast(T.min(T.cast(code, "int32") + offset, UE4M3.max_code), "uint32")
            return nearby, decode_finite(UE4M3, nearby)

        code = _search(format, _magnitudes(values, inverse), code, candidate, lanes)
    factor = variable(T.ieee_fdiv(inverse, decode_finite(UE4M3, code)))
    reach = None if rule == "search" else T.ieee_mul(largest, factor)
    return BlockScale(*_code_and_mask(format, code, usable, largest != 0), factor, reach=reach)


def _moderate_over_both(largest: Any, most: float, scale: Any, inverse: Any) -> Any:
    return quotient(variable(quotient(largest, T.float32(most), T.float32(1 / most))), scale, inverse)


@T.macro
def _over_both(largest: Any, most: float, scale: Any, inverse: Any) -> Any:
    """Gives `largest / most / scale`."""
    wanted = T.alloc_var("float32")
    if T.max(T.max(scale, inverse), largest) < MODERATE and largest > 1 / MODERATE:
        wanted = _moderate_over_both(largest, most, scale, inverse)
    else:
        wanted = T.ieee_fdiv(T.ieee_fdiv(largest, T.float32(most)), scale)
    return wanted


def _wanted_under(format: Format, largest: Any, scale: Any, inverse: Any) -> Any:
    return variable(T.min(_over_both(largest, format.element.max, scale, inverse), T.float32(UE4M3.max)))


def _by_power_of_two(format: Format, rule: str, largest: Any, values: Any, lanes: int) -> BlockScale:
    assert isinstance(format.element, Minifloat)
    exponent = as_bits(largest) + exponent_carry(format.element, rule) >> FLOAT32_MANTISSA_BITS
    code = variable(T.max(T.cast(exponent, "int32") - format.element.max_exponent, 0))
    if rule == "search":
        # In units of the first guess, no squared error leaves float32's range.
        def candidate(offset: Any) -> tuple[Any, Any]:
            nearby = T.max(code + offset, 0)
            return nearby, _power_of_two(nearby - code)

        code = _search(
            format, _magnitudes(values, _power_of_two(FLOAT32_BIAS - code)), code, candidate, lanes
        )
    stored = _code_and_mask(format, T.cast(code, "uint32"), is_finite(largest), largest != 0)
    factor = variable(_power_of_two(FLOAT32_BIAS - code))
    reach = T.ieee_mul(largest, factor) if rule in ("even", "ceil") else None
    return BlockScale(*stored, factor, reach=reach, may_clip=rule != "ceil")


def _by_given(format: Format, largest: Any, given: Any, tensor_scale: Any) -> BlockScale:
    kind, usable = format.scale, is_finite(largest) & is_finite(T.abs(given))
    code = _rounded_up(kind, variable(T.min(T.abs(given), T.float32(kind.max))))
    if isinstance(kind, FloatScale):
        code |= as_bits(given) >> WORD_BITS - 1 << kind.bits - 1
    else:
        usable &= given >= 0
    divisor = decode_scale(kind, code := variable(code))
    if format.has_tensor_scale:
        divisor, usable = T.ieee_mul(divisor, tensor_scale[0]), usable & is_finite(tensor_scale[0])
    has_codes = (given != 0) & (largest != 0) & is_finite(T.abs(divisor))
    return _dividing(_code_and_mask(format, code, usable, has_codes), divisor, largest)


def _rounded_up(kind: Scale, magnitude: Any) -> Any:
    """Gives the least code whose value is no smaller than `magnitude`, which is from 0 to `kind.max`."""
    if isinstance(kind, Minifloat):
        return encode_up(kind, magnitude)
    if isinstance(kind, FloatScale):
        nearest = variable(_float_bits(kind, magnitude))
        return nearest + T.cast(decode_scale(kind, nearest) < magnitude, "uint32")
    bits, binade = as_bits(magnitude), 1 << FLOAT32_MANTISSA_BITS
    # The least power is a subnormal float32, where the carry does not find the boundary.
    return T.Select(bits > binade // 2, bits + (binade - 1) >> FLOAT32_MANTISSA_BITS, T.uint32(0))


def _largest(format: Format, peak: Any) -> Any:
    return as_float(peak >> 1 if isinstance(format.element, Integer) else peak)


def _by_float(format: Format, kind: FloatScale, rule: str, peak: Any) -> BlockScale:
    signed, largest = isinstance(format.element, Integer) and rule != "ceil", _largest(format, peak)
    wanted = T.min(T.ieee_fdiv(largest, T.float32(float_scale_target(format, rule))), T.float32(kind.max))
    magnitude = variable(_rounded_up(kind, variable(wanted)) if rule == "ceil" else _float_bits(kind, wanted))
    code = magnitude | (peak & 1) << kind.bits - 1 if signed else magnitude
    code = variable(T.Select(magnitude != 0, code, _float_bits(kind, T.float32(1))))
    stored = _code_and_mask(format, code, is_finite(largest), magnitude != 0)
    return _dividing(stored, decode_scale(kind, code), largest)


def _with_zero_point(
    format: Format, kind: ScaleAndZero, rule: str, peaks: list[Any], given: Any
) -> BlockScale:
    (above, below), largest = map(as_float, peaks), variable(as_float(T.max(*peaks)))
    usable = is_finite(largest)
    if given is None:
        reach = T.ieee_add(*(T.ieee_mul(end, T.float32(0.5)) for end in (above, below)))
        wanted = T.ieee_fdiv(reach, T.float32(float_scale_target(format, rule)))
    else:
        wanted = variable(given)
        usable &= is_finite(wanted) & (wanted >= 0)
    capped = variable(T.min(T.abs(wanted), T.float32(kind.max)))
    half = variable(_float_bits(kind.half, capped) if rule == "nearest" else _rounded_up(kind.half, capped))
    scale = variable(T.Select(half != 0, decode_scale(kind.half, half), T.float32(given is None)))
    chosen = _dividing((None, None), scale, largest)
    if rule == "ceil":
        steps = T.ceil(T.ieee_fdiv(below, scale))
    else:
        steps = quotient(variable(T.ieee_mul(below, chosen.shift)), chosen.divisor, chosen.factor)
    # A quotient that overflows may be NaN, which `T.min` drops.
    nearest = round_to_code(U4, T.min(steps, T.float32(U4.max)), T.uint32(0))
    zero_point = variable(T.Select(half != 0, nearest, T.uint32(0)))
    code, keep = _code_and_mask(format, as_bits(scale) | zero_point, usable, half != 0)
    return replace(chosen, code=code, keep=keep, zero_point=zero_point)


@T.macro
def _search(
    format: Format, magnitudes: Sequence[Any], first: Any, candidate: Callable[[Any], Any], lanes: int
) -> Any:
    """Finds the code near `first` whose scale leaves the least squared error. Ties go to the least code."""
    best, least = T.alloc_var(first.dtype), T.alloc_var("float32")
    best = first
    least = T.infinity("float32")
    offsets = search_offsets(format)
    for turn in T.serial(len(offsets)):
        code, scale = candidate(offsets.start + turn)
        error = fold_lanes(operator.add, _squared_error(format, magnitudes, variable(scale)), lanes)
        best = T.Select(error < least, code, best)
        least = T.min(error, least)
    return best


def _squared_error(format: Format, magnitudes: Sequence[Any], scale: Any) -> Any:
    """An element times a scale is exact, so scales that give the same values give the very same error."""
    assert isinstance(format.element, Minifloat)
    reciprocal, total = variable(T.ieee_frcp(scale)), T.float32(0)
    for magnitude in magnitudes:
        rounded = round_magnitude(format.element, T.ieee_mul(magnitude, reciprocal))
        miss = variable(T.ieee_fmaf(rounded, scale, -magnitude))
        total = T.ieee_fmaf(miss, miss, total)
    return total


def _code_and_mask(format: Format, code: Any, usable: Any, nonzero: Any) -> tuple[Any, Any]:
    stored = T.Select(usable, code, T.uint32(format.scale.nan_code))
    return variable(stored), variable(T.Select(usable & nonzero, T.uint32(0xFFFFFFFF), T.uint32(0)))


def _dividing(code_and_mask: tuple[Any, Any], divisor: Any, largest: Any) -> BlockScale:
    size = T.abs(divisor := variable(divisor))
    is_small, is_large = size < 1 / MODERATE, size > MODERATE
    shift = T.Select(is_small, T.float32(SHIFT), T.Select(is_large, T.float32(1 / SHIFT), T.float32(1)))
    shifted = variable(T.ieee_mul(divisor, shift))
    is_extreme = is_small | (T.max(size, largest) > MODERATE)
    return BlockScale(*code_and_mask, variable(T.ieee_frcp(shifted)), shifted, is_extreme, shift)


def _magnitudes(values: Any, factor: Any) -> list[Any]:
    return [variable(T.ieee_mul(T.abs(value), factor)) for value in elements_of(values)]


def _power_of_two(exponent: Any) -> Any:
    return as_float(exponent + FLOAT32_BIAS << FLOAT32_MANTISSA_BITS)


def _float_bits(kind: FloatScale, value: Any) -> Any:
    return T.cast(T.reinterpret(T.cast(value, kind.name), f"uint{kind.bits}"), "uint32")


def _max_or_nan(a: Any, b: Any) -> Any:
    """Gives the larger value, or NaN if either is one. `T.max` would drop a NaN."""
    return T.call_pure_extern("float32", "bs_max_or_nan", a, b)


@T.macro
def _rounded_up_under(format: Format, largest: Any, scale: Any, inverse: Any) -> Any:
    """Most blocks get a normal scale, from moderate numbers. They skip all that the others need."""
    code, keep = T.alloc_var("uint32"), T.alloc_var("uint32")
    factor, divisor, shift = T.alloc_var("float32"), T.alloc_var("float32"), T.alloc_var("float32")
    most = format.element.max
    wanted = variable(_moderate_over_both(largest, most, scale, inverse))
    is_moderate = T.max(scale, inverse) < MODERATE / _SCALE_RANGE
    is_usual = variable(is_moderate & (wanted > UE4M3.min_normal) & (wanted <= UE4M3.max))
    if is_usual:
        code = encode_normal(UE4M3, wanted, "ceil")
        divisor = T.ieee_mul(decode_normal(UE4M3, code), scale)
        factor = T.call_pure_extern("float32", "bs_moderate_reciprocal", divisor)
        keep = T.uint32(0xFFFFFFFF)
        shift = T.float32(1)
    else:
        up = variable(encode_up(UE4M3, _wanted_under(format, largest, scale, inverse)))
        stored = _code_and_mask(format, up, is_finite(largest) & is_finite(scale), up != 0)
        chosen = _dividing(stored, T.ieee_mul(decode_finite(UE4M3, up), scale), largest)
        code = chosen.code
        divisor = chosen.divisor
        factor = chosen.factor
        keep = chosen.keep
        shift = chosen.shift
    reach = T.Select(is_usual, T.float32(most), T.infinity("float32"))
    return BlockScale(code, keep, factor, divisor, T.Not(is_usual), shift, reach=reach, may_multiply=True)
