"""Quantizes one block that one thread holds, with the arithmetic of `reference.quantize`, bit for bit."""

from collections.abc import Callable, Sequence
from typing import Any

import tilelang.language as T

from ..formats import E2M1, MIN_TENSOR_SCALE, Format
from .minifloat import (
    SOURCE,
    WORD_BITS,
    decode_finite,
    encode_e2m1_word,
    encode_normal,
    encode_up,
    max_or_nan,
    nan,
)

__all__ = ["SOURCE", "hold_tensor_scale", "largest_finite", "quantize_block", "tensor_scale_for"]

_WORD_ENCODERS = {E2M1: encode_e2m1_word}

_MODERATE = 2.0**60
"""Quotients and remainders of numbers between this and its reciprocal stay within float32's range."""


@T.macro
def hold_tensor_scale(value: Any) -> Any:
    """A tensor scale as `quantize_block` takes it: a local of the value and its reciprocal, or of NaN."""
    held = T.alloc_local((2,), "float32")
    held[0] = T.Select(_is_finite(value) & (value >= T.float32(MIN_TENSOR_SCALE)), value, nan())
    held[1] = T.ieee_frcp(held[0])
    return held


@T.macro
def quantize_block(format: Format, rule: str, arch: str, values: Any, tensor_scale: Any, words: Any) -> Any:
    """Packs the codes of the float32 local `values` into the uint32 local `words`. Gives the scale's code.

    It overwrites `values`. A block with NaN or Inf in it, or with an unusable tensor scale, gets the NaN
    scale and zero codes.
    """
    code, keep = T.alloc_var("uint32"), T.alloc_var("uint32")
    largest = _fold(max_or_nan, _magnitudes(values))
    wanted = T.ieee_fdiv(T.ieee_fdiv(largest, T.float32(format.element.max)), tensor_scale[0])
    capped = T.min(wanted, T.float32(format.scale.max))
    if rule == "nearest":
        code = encode_normal(format.scale, T.max(capped, T.float32(format.scale.min_normal)), "nearest")
        factor = T.ieee_fdiv(tensor_scale[1], decode_finite(format.scale, code))
        for i in T.unroll(format.block_size):
            values[i] = T.ieee_mul(values[i], factor)
        nonzero = largest != 0
    else:
        code = encode_up(format.scale, capped)
        _divide(values, largest, T.ieee_mul(decode_finite(format.scale, code), tensor_scale[0]))
        nonzero = code != 0
    usable = _is_finite(largest) & _is_finite(tensor_scale[0])
    # A mask, since the compiler would turn a choice into a branch around each word.
    keep = T.Select(usable & nonzero, T.uint32(0xFFFFFFFF), T.uint32(0))
    _store_codes(format, arch, values, keep, words)
    return T.Select(usable, code, T.uint32(format.scale.nan_code))


def largest_finite(values: Any) -> Any:
    """The largest magnitude in a float32 local that is neither NaN nor Inf."""
    return _fold(T.max, [T.Select(_is_finite(each), each, T.float32(0)) for each in _magnitudes(values)])


def tensor_scale_for(format: Format, largest: Any) -> Any:
    """The scale that puts the magnitude `largest` on the format's largest value."""
    return T.max(T.ieee_fdiv(largest, T.float32(format.max)), T.float32(MIN_TENSOR_SCALE))


@T.macro
def _divide(values: Any, largest: Any, divisor: Any) -> None:
    """Divides in place, giving the codes that IEEE division gives at a third of its instructions."""
    if divisor > 1 / _MODERATE and T.max(divisor, largest) < _MODERATE:
        reciprocal = T.ieee_frcp(divisor)
        for i in T.unroll(values.shape[0]):
            estimate = T.ieee_mul(values[i], reciprocal)
            # In this order of signs, -0 stays -0.
            excess = T.ieee_fmaf(estimate, divisor, -values[i])
            values[i] = T.ieee_fmaf(excess, -reciprocal, estimate)
    else:
        for i in T.unroll(values.shape[0]):
            values[i] = T.ieee_fdiv(values[i], divisor)


def _store_codes(format: Format, arch: str, values: Any, mask: Any, words: Any) -> None:
    per_word, encode = WORD_BITS // format.element.bits, _WORD_ENCODERS[format.element]
    for word in range(format.block_size // per_word):
        codes = encode([values[word * per_word + i] for i in range(per_word)], arch)
        T.buffer_store(words, codes & mask, [word])


def _magnitudes(values: Any) -> list[Any]:
    return [T.abs(values[i]) for i in range(int(values.shape[0]))]


def _is_finite(magnitude: Any) -> Any:
    return magnitude < T.infinity("float32")


def _fold(function: Callable[[Any, Any], Any], values: Sequence[Any]) -> Any:
    """Reduces as a tree, which keeps the chain of dependent instructions short."""
    half = len(values) // 2
    return function(_fold(function, values[:half]), _fold(function, values[half:])) if half else values[0]
