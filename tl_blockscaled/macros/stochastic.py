"""Spells `reference.stochastic` as TIR, with the same bits."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tilelang.language as T
from tvm.tirx import Buffer, IntImm

from ..formats import E2M1, Element, Minifloat
from ..formats.minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS
from ..formats.philox import NOISE_BITS, PRODUCTS_WITHOUT_ROW, RUN, philox, round_keys, signed_seed
from ..layouts import Index
from .bits import WORD_BITS, as_bits, variable
from .buffers import describe
from .codes import join_fields
from .instructions import SELECT_SOURCE, select_bits
from .source import by_vendor, guarded

_AMD = r"""
template <int upper> __device__ __forceinline__ unsigned bs_add_half(unsigned to, unsigned word, int shift) {
  return to + ((upper ? word >> 16 : word & 0xFFFF) << shift);
}
template <int upper> __device__ __forceinline__ unsigned bs_product_word(unsigned a, unsigned b) {
  return (unsigned long long)a * b >> 32 * upper;
}
template <unsigned picks> __device__ __forceinline__ unsigned bs_pick_bytes(unsigned low, unsigned high) {
  constexpr unsigned pairs = (picks | picks << 8) & 0x00FF00FF;
  return __builtin_amdgcn_perm(high, low, (pairs | pairs << 4) & 0x0F0F0F0F);
}
__device__ __forceinline__ unsigned bs_kept(unsigned word) { return word; }"""
# From the plain forms, nvcc makes more instructions.
_PTX = r"""
template <int upper> __device__ __forceinline__ unsigned bs_add_half(unsigned to, unsigned word, int shift) {
  unsigned d;
  asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(word), "r"(1u << (shift + 8 * upper)), "r"(to));
  return d;
}
template <int upper> __device__ __forceinline__ unsigned bs_product_word(unsigned a, unsigned b) {
  unsigned words[2];
  asm("{ .reg .b64 product; mul.wide.u32 product, %2, %3; mov.b64 {%0, %1}, product; }"
      : "=r"(words[0]), "=r"(words[1]) : "r"(a), "r"(b));
  return words[upper];
}
template <unsigned picks> __device__ __forceinline__ unsigned bs_pick_bytes(unsigned low, unsigned high) {
  return __byte_perm(low, high, picks);
}
__device__ __forceinline__ unsigned bs_kept(unsigned word) {
  unsigned d;
  asm("mov.b32 %0, %1;" : "=r"(d) : "r"(word));
  return d;
}"""

SOURCE = SELECT_SOURCE + guarded("bs_stochastic", by_vendor(_AMD, _PTX))

Seed = Any
"""This is an int, an integer expression, or a buffer that holds one integer."""


class Noise(NamedTuple):
    """An element's random bits are the lower half of a uint32, numbered 0, or the upper."""

    word: Any
    half: int


class NoiseOfColumns:
    """Draws the bits of `count` columns from `col` on, a row at a time. What all rows share is done once.

    `count` is a multiple of 8 or divides 8, and `col` is a multiple of the lesser of the two.
    `keeps_keys` spends fourteen registers to spare as many additions for each row.
    """

    def __init__(self, seed: Seed, col: Index, count: int, keeps_keys: bool = True) -> None:
        if count % RUN and RUN % count:
            raise ValueError(f"stochastic rounding takes 1, 2, 4 or a multiple of {RUN} values, not {count}")
        self._col, self._count = T.cast(col, "uint32"), count
        hold = kept if keeps_keys else variable
        self._keys = round_keys(_key(seed), lambda word, step: hold(word + T.uint32(step)))
        self._shared: list[dict[int, tuple[Any, Any]]] = [{} for _ in range(0, count, RUN)]
        for run in range(len(self._shared)):
            self._words(run, 0, rounds=max(PRODUCTS_WITHOUT_ROW) // 2 + 1)

    def of_row(self, row: Index) -> list[Noise]:
        words = [variable(word) for run in range(len(self._shared)) for word in self._words(run, row)]
        while 2 * len(words) > self._count:
            is_late, half = self._col & len(words) != 0, len(words) // 2
            if not half:
                return [Noise(variable(T.Select(is_late, words[0] >> NOISE_BITS, words[0])), 0)]
            words = [variable(T.Select(is_late, words[half + i], words[i])) for i in range(half)]
        return [Noise(word, half) for word in words for half in (0, 1)]

    def _words(self, run: int, row: Index, rounds: int | None = None) -> tuple[Any, ...]:
        shared, numbers, zero = self._shared[run], itertools.count(), T.uint32(0)

        def multiply(word: Any, factor: int) -> tuple[Any, Any]:
            if (number := next(numbers)) not in PRODUCTS_WITHOUT_ROW:
                return _multiply(word, factor)
            if number not in shared:
                high, low = map(variable, _multiply(word, factor))
                shared[number] = high, low
            return shared[number]

        return philox(
            (self._col // RUN + run, T.cast(row, "uint32"), zero, zero), self._keys[:rounds], multiply
        )


def noise(seed: Seed, row: Index, col: Index, count: int) -> list[Noise]:
    """Gives the random bits of `count` elements of a row from `col` on."""
    return NoiseOfColumns(seed, col, count, keeps_keys=False).of_row(row)


def kept(value: Any) -> Any:
    """Holds 32 bits in a register. nvcc would compute a cheap value anew at every use."""
    return variable(T.cast(T.call_pure_extern("uint32", "bs_kept", T.cast(value, "uint32")), value.dtype))


def encode_words(
    kind: Element, values: Sequence[Any], noise: Sequence[Noise], saturating: bool = True
) -> list[Any]:
    """Packs the code of one of each value's two neighbours, the nearer more often.

    Unless it is `saturating`, no magnitude may pass a minifloat's largest by more than a few roundings.
    """
    pairs = list(zip(values, noise, strict=True))
    if not isinstance(kind, Minifloat):
        return join_fields([variable(_encode_integer(kind, *pair)) for pair in pairs], kind.bits)
    carried = [variable(_carried_minifloat(kind, *pair, saturating)) for pair in pairs]
    if kind == E2M1 and len(carried) % RUN == 0:
        return [_pack_e2m1(carried[start : start + RUN]) for start in range(0, len(carried), RUN)]
    dropped, sign = FLOAT32_MANTISSA_BITS - kind.mantissa_bits, 1 << kind.magnitude_bits
    codes = (bits >> dropped & sign - 1 | bits >> WORD_BITS - kind.bits & sign for bits in carried)
    return join_fields([variable(code) for code in codes], kind.bits)


def _carried_minifloat(kind: Minifloat, value: Any, noise: Noise, saturating: bool) -> Any:
    """At the bottom of float32's exponent, a value's leading bits are its code. The sign stays on top."""
    shrink = T.float32(2.0 ** (kind.bias - FLOAT32_BIAS))
    if saturating:
        magnitude = T.ieee_mul(T.min(T.abs(value), T.float32(kind.max)), shrink)
        placed = select_bits(1 << WORD_BITS - 1, as_bits(value), as_bits(magnitude))
    else:
        placed = as_bits(T.ieee_mul(value, shrink))
    return _plus_noise(placed, FLOAT32_MANTISSA_BITS - kind.mantissa_bits, noise)


def _encode_integer(kind: Element, value: Any, noise: Noise) -> Any:
    clamped = T.min(T.max(value, T.float32(kind.values[0])), T.float32(kind.values[-1]))
    placed = T.ieee_add(clamped, T.float32(kind.zero_code + 2**kind.bits))
    dropped = FLOAT32_MANTISSA_BITS - kind.bits
    return _plus_noise(as_bits(placed), dropped, noise) >> dropped & 2**kind.bits - 1


def _pack_e2m1(carried: Sequence[Any]) -> Any:
    """Works on two upper halves at a time. Each has its sign in bit 15, and its magnitude in bits 8 to 6."""
    tops = [variable(_bytes_of(carried[i], carried[i + 4], 0x7632)) for i in range(4)]
    pairs = [variable(select_bits(0x81C081C0, tops[i + 1], tops[i] >> 4)) for i in (0, 2)]
    closed = [select_bits(0x88008800, each, each << 6) for each in pairs]
    return variable(_bytes_of(closed[0], closed[1], 0x7351))


def _plus_noise(bits: Any, dropped: int, noise: Noise) -> Any:
    """Adds the noise to the top of the `dropped` bits, in one instruction."""
    return T.call_pure_extern("uint32", f"bs_add_half<{noise.half}>", bits, noise.word, dropped - NOISE_BITS)


def _bytes_of(low: Any, high: Any, selector: int) -> Any:
    return T.call_pure_extern("uint32", f"bs_pick_bytes<{selector}>", low, high)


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
    if isinstance(word, IntImm):
        high, low = map(T.uint32, divmod(word.value * factor, 2**WORD_BITS))
    else:
        operands = variable(word), T.uint32(factor)
        high, low = (T.call_pure_extern("uint32", f"bs_product_word<{half}>", *operands) for half in (1, 0))
    return high, low
