"""Spells `reference.stochastic` as TIR, with the same bits."""

from collections.abc import Sequence
from typing import Any

import tilelang.language as T
from tvm.tirx import Buffer

from ..formats import Element, Minifloat
from ..formats.minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS
from ..formats.philox import NOISE_BITS, RUN, philox, signed_seed
from ..layouts import Index
from .bits import WORD_BITS, as_bits, variable
from .buffers import describe
from .codes import join_fields

Seed = Any
"""This is an int, an integer expression, or a buffer that holds one integer."""


def noise(seed: Seed, row: Index, col: Index, count: int) -> list[Any]:
    """Gives the random bits of `count` elements of a row from `col` on, each in a uint32.

    `count` is a multiple of 8 or divides 8, and `col` is a multiple of the lesser of the two.
    """
    if count % RUN and RUN % count:
        raise ValueError(f"stochastic rounding takes 1, 2, 4 or a multiple of {RUN} values, not {count}")
    key, zero, halves = _key(seed), T.uint32(0), []
    for start in range(0, count, RUN):
        counter = T.cast(col, "uint32") // RUN + start // RUN, T.cast(row, "uint32"), zero, zero
        words = philox(counter, key, _multiply, lambda word, step: word + T.uint32(step))
        for word in map(variable, words):
            halves += [word & (1 << NOISE_BITS) - 1, word >> NOISE_BITS]
    while len(halves) > count:
        half = len(halves) // 2
        is_late = T.cast(col, "uint32") & half != 0
        halves = [variable(T.Select(is_late, halves[half + i], halves[i])) for i in range(half)]
    return halves


def encode_words(kind: Element, values: Sequence[Any], noise: Sequence[Any]) -> list[Any]:
    """Packs the code of one of each value's two neighbours, the nearer more often. It saturates."""
    codes = [variable(_encode(kind, *pair)) for pair in zip(values, noise, strict=True)]
    return join_fields(codes, kind.bits)


def _encode(kind: Element, value: Any, noise: Any) -> Any:
    if isinstance(kind, Minifloat):
        # At the bottom of float32's exponent, a value's leading bits are its code.
        capped = T.min(T.abs(value), T.float32(kind.max))
        placed = T.ieee_mul(capped, T.float32(2.0 ** (kind.bias - FLOAT32_BIAS)))
        code = _carried(placed, FLOAT32_MANTISSA_BITS - kind.mantissa_bits, noise)
        return code | as_bits(value) >> WORD_BITS - kind.bits & 1 << kind.magnitude_bits
    clamped = T.min(T.max(value, T.float32(kind.values[0])), T.float32(kind.values[-1]))
    placed = T.ieee_add(clamped, T.float32(kind.zero_code + 2**kind.bits))
    return _carried(placed, FLOAT32_MANTISSA_BITS - kind.bits, noise) & 2**kind.bits - 1


def _carried(value: Any, dropped: int, noise: Any) -> Any:
    return as_bits(value) + (noise << dropped - NOISE_BITS) >> dropped


def _key(seed: Seed) -> tuple[Any, Any]:
    if isinstance(seed, int):
        high, low = divmod(signed_seed(seed) % 2**64, 2**WORD_BITS)
        return T.uint32(low), T.uint32(high)
    if isinstance(seed, Buffer):
        if [str(size) for size in seed.shape] != ["1"]:
            raise TypeError(f"a seed is one integer, such as {seed.name}[0], not {describe(seed)}")
        seed = seed[0]
    if "int" not in str(kind := getattr(seed, "dtype", type(seed).__name__)):
        raise TypeError(f"a seed is an integer, not {kind}")
    whole = variable(T.cast(seed, "int64"))
    return variable(T.cast(whole, "uint32")), variable(T.cast(whole >> WORD_BITS, "uint32"))


def _multiply(word: Any, factor: int) -> tuple[Any, Any]:
    product = variable(T.cast(variable(word), "uint64") * T.uint64(factor))
    return T.cast(product >> WORD_BITS, "uint32"), T.cast(product, "uint32")
