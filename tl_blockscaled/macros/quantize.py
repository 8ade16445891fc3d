"""Quantizes values that threads hold in registers, to any format, with the bytes of `reference.quantize`.

`quantize_block` does it all for a block that lies in one warp. For a longer one, call `peaks_of` on each
part, `choose_scale` on the largest peaks, and `encode_values` on each part.
"""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T

from ..formats import MIN_TENSOR_SCALE, Element, Format, Quantizer
from ..formats.rules import NUDGE
from . import codes, rules, stochastic
from .bits import WARP_LANES, as_bits, elements_of, fold, fold_lanes, is_finite, nan, variable
from .rules import BlockScale, choose_scale, peak_of, peaks_of

__all__ = [
    "SOURCE",
    "choose_scale",
    "encode_values",
    "hold_tensor_scale",
    "largest_finite",
    "peak_of",
    "peaks_of",
    "quantize_block",
    "tensor_scale_for",
]

SOURCE = codes.SOURCE + rules.SOURCE + stochastic.SOURCE
"""A kernel that uses this module passes this to `T.import_source`."""

_SATURATING = 2.0**20
"""A quotient of this size is past the end of every element type."""


def quantize_block(
    format: Format | Quantizer,
    rule: str | Quantizer | None,
    arch: str,
    values: Any,
    tensor_scale: Any,
    words: Any,
    *,
    noise: Sequence[Any] | None = None,
    block_scale: Any = None,
    peaks: list[Any] | None = None,
) -> Any:
    """Packs the codes of the float32 local `values` into the uint32 local `words`. Gives the scale's bits.

    If `values` is shorter than a block, adjacent lanes hold the rest, and the whole warp must get here.
    It overwrites `values`. `tensor_scale` comes from `hold_tensor_scale`, or is None if the format has none.
    A block with NaN or Inf in it, or with an unusable tensor scale, gets the NaN scale and zero codes.

    A `Quantizer` may need the values' `stochastic.noise`, a float32 `block_scale`, or the `peaks` of all the
    rows that share the scale. Those are joined here across the lanes.
    """
    quantizer, held = Quantizer.of(format, rule), int(values.shape[0])
    quantizer.check_inputs(None, noise, block_scale)
    format = quantizer.format
    lanes, rest = divmod(format.block_size, held)
    if rest or not lanes or WARP_LANES % lanes:
        raise ValueError(
            f"the lanes of one warp cannot hold a block of {format!r} at {held} values each; hold a number "
            "that divides the block by a power of two, or use peak_of, choose_scale and encode_values"
        )
    if peaks is None and quantizer.block_rows > 1:
        raise ValueError(
            f"{quantizer.block_rows} rows share each scale, and this call sees only one of them; quantize a "
            "whole tile, as QuantizedMatrix.quantize does"
        )
    joined = [fold_lanes(T.max, peak, lanes) for peak in peaks or peaks_of(format, values)]
    scale = choose_scale(format, quantizer.rule, joined, values, tensor_scale, lanes, block_scale)
    encode_values(format, arch, values, scale, words, noise)
    return scale.code


def encode_values(
    format: Format, arch: str, values: Any, scale: BlockScale, words: Any, noise: Sequence[Any] | None = None
) -> None:
    """Scales the float32 local `values` in place, and packs their codes into the uint32 local `words`.

    They round to nearest, or with `noise` stochastically.
    """
    kind = format.element
    packed = _round_at_random(kind, values, scale, noise) if noise else _round(kind, arch, values, scale)
    zeros = codes.repeated(kind.zero_code, kind.bits)
    for position, word in enumerate(packed):
        T.buffer_store(words, word & scale.keep | zeros & ~scale.keep, [position])


@T.macro
def hold_tensor_scale(value: Any) -> Any:
    """Holds a tensor scale for `quantize_block`, in a local of the value and its reciprocal, or of NaN."""
    held = T.alloc_local((2,), "float32")
    held[0] = T.Select(is_finite(value) & (value >= T.float32(MIN_TENSOR_SCALE)), value, nan())
    held[1] = T.ieee_frcp(held[0])
    return held


@T.macro
def largest_finite(*pieces: Any, peak: Any = None) -> Any:
    """Gives the largest magnitude in some float32 locals that is neither NaN nor Inf.

    That is nearly always the largest of all. Pass it as `peak` if it is known already.
    """
    magnitudes = [T.abs(value) for values in pieces for value in elements_of(values)]
    largest = T.alloc_var("float32")
    largest = fold(T.max, magnitudes) if peak is None else peak
    # TileLang would turn the negation of a comparison of floats into another, which is false for NaN.
    if as_bits(largest) >= as_bits(T.infinity("float32")):
        largest = fold(T.max, [T.Select(is_finite(each), each, T.float32(0)) for each in magnitudes])
    return largest


def tensor_scale_for(largest: Any, target: float) -> Any:
    """Gives the scale that puts `largest` on `target`. See `formats.rules.tensor_scale_target`."""
    return T.max(T.ieee_fdiv(largest, T.float32(target)), T.float32(MIN_TENSOR_SCALE))


def _round(kind: Element, arch: str, values: Any, scale: BlockScale) -> list[Any]:
    _apply(scale, values)
    bound = None if scale.reach is None else codes.saturation_bound(kind, arch)
    if bound is not None:
        _saturate(values, kind.max, scale.reach >= bound)
    return codes.encode_words(kind, elements_of(values), arch, bound is None, scale.zero_point)


def _round_at_random(kind: Element, values: Any, scale: BlockScale, noise: Sequence[Any]) -> list[Any]:
    if scale.may_multiply:
        _moderate(scale, values, kind.max)
        factor = variable(T.ieee_mul(scale.factor, T.float32(NUDGE)))
        scaled = [T.ieee_mul(value, factor) for value in elements_of(values)]
        return stochastic.encode_words(kind, scaled, noise, saturating=False)
    _apply(scale, values)
    scaled = elements_of(values)
    if scale.zero_point is not None:
        zero_point = variable(codes.decode_zero_point(scale.zero_point))
        scaled = [T.ieee_add(value, zero_point) for value in scaled]
    return stochastic.encode_words(kind, scaled, noise, scale.may_clip)


@T.macro
def _saturate(values: Any, most: float, is_needed: Any) -> None:
    """A branch that is seldom taken costs less than a cap on every value."""
    if is_needed:
        for i in T.unroll(values.shape[0]):
            values[i] = T.min(T.max(values[i], T.float32(-most)), T.float32(most))


@T.macro
def _moderate(scale: BlockScale, values: Any, most: float) -> None:
    """Shifts an extreme block as its divisor was shifted, and caps its quotients at `most`."""
    if scale.is_extreme:
        bound = variable(T.abs(scale.divisor) * most)
        for i in T.unroll(values.shape[0]):
            values[i] = T.min(T.max(T.ieee_mul(values[i], scale.shift), -bound), bound)


@T.macro
def _apply(scale: BlockScale, values: Any) -> None:
    if scale.divisor is None:
        for i in T.unroll(values.shape[0]):
            values[i] = T.ieee_mul(values[i], scale.factor)
    else:
        _moderate(scale, values, _SATURATING)
        for i in T.unroll(values.shape[0]):
            values[i] = rules.quotient(values[i], scale.divisor, scale.factor)
