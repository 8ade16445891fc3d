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
from .bits import WORD_BITS, WORD_BYTES, as_bits, variable
from .buffers import describe
from .codes import join_fields
from .instructions import SELECT_SOURCE, select_bits
from .source import by_vendor, guarded

_AMD = r"""
template <int upper>
__device__ __forceinline__ unsigned bs_add_bytes(unsigned to, unsigned word, unsigned by) {
  return to + (word >> 16 * upper & 0xFF) * (by & 0xFFFF) + (word >> (16 * upper + 8) & 0xFF) * (by >> 16);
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
template <int upper>
__device__ __forceinline__ unsigned bs_add_bytes(unsigned to, unsigned word, unsigned by) {
  unsigned d;
  if (upper) asm("dp2a.hi.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(by), "r"(word), "r"(to));
  else asm("dp2a.lo.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(by), "r"(word), "r"(to));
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
    """Says which byte of a random uint32 is an element's own. See `formats.philox`."""

    word: Any
    byte: int


class NoiseOfColumns:
    """Draws the bits of `count` columns from `col` on, a row at a time. What all rows share is done once.

    Both are multiples of 16. `keeps_keys` spends fourteen registers to spare as many additions for each row.
    """

    def __init__(self, seed: Seed, col: Index, count: int, keeps_keys: bool = True) -> None:
        if count % RUN:
            raise ValueError(f"stochastic rounding takes a multiple of {RUN} values, not {count}")
        self._col = T.cast(col, "uint32")
        hold = kept if keeps_keys else variable
        self._keys = round_keys(_key(seed), lambda word, step: hold(word + T.uint32(step)))
        self._shared: list[dict[int, tuple[Any, Any]]] = [{} for _ in range(0, count, RUN)]
        for run in range(len(self._shared)):
            self._words(run, 0, rounds=max(PRODUCTS_WITHOUT_ROW) // 2 + 1)

    def of_row(self, row: Index) -> list[Noise]:
        words = [variable(word) for run in range(len(self._shared)) for word in self._words(run, row)]
        return [Noise(word, byte) for word in words for byte in range(WORD_BYTES)]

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
    if not isinstance(kind, Minifloat):
        pairs = zip(values, noise, strict=True)
        return join_fields([variable(_encode_integer(kind, *pair)) for pair in pairs], kind.bits)
    dropped, sign = FLOAT32_MANTISSA_BITS - kind.mantissa_bits, 1 << kind.magnitude_bits
    # At the bottom of float32's exponent, a value's leading bits are its code. The sign stays on top.
    shrink = T.float32(2.0 ** (kind.bias - FLOAT32_BIAS))
    if saturating:
        placed = [_capped_product(value, kind.max, shrink) for value in values]
    else:
        placed = [as_bits(T.ieee_mul(value, shrink)) for value in values]
    carried = [variable(_plus_noise(each, dropped, bits)) for each, bits in zip(placed, noise, strict=True)]
    if kind == E2M1:
        return [_pack_nibbles(carried[start : start + 8]) for start in range(0, len(carried), 8)]
    if kind.bits == 8:
        gap = WORD_BITS - kind.bits - dropped
        return [_pack_bytes(carried[start : start + 4], gap) for start in range(0, len(carried), 4)]
    codes = (bits >> dropped & sign - 1 | bits >> WORD_BITS - kind.bits & sign for bits in carried)
    return join_fields([variable(code) for code in codes], kind.bits)


def _capped_product(value: Any, most: float, factor: Any) -> Any:
    """Caps the value's magnitude at `most`, and gives the bits of its product with `factor`."""
    magnitude = T.ieee_mul(T.min(T.abs(value), T.float32(most)), factor)
    return select_bits(1 << WORD_BITS - 1, as_bits(value), as_bits(magnitude))


def _encode_integer(kind: Element, value: Any, noise: Noise) -> Any:
    clamped = T.min(T.max(value, T.float32(kind.values[0])), T.float32(kind.values[-1]))
    placed = T.ieee_add(clamped, T.float32(kind.zero_code + 2**kind.bits))
    dropped = FLOAT32_MANTISSA_BITS - kind.bits
    return _plus_noise(as_bits(placed), dropped, noise) >> dropped & 2**kind.bits - 1


def _pack_nibbles(carried: Sequence[Any]) -> Any:
    """Works on two upper halves at a time. Each has its sign in bit 15, and its magnitude in bits 8 to 6."""
    tops = [_upper_halves(carried[i], carried[i + 4]) for i in range(4)]
    pairs = [variable(select_bits(0x81C081C0, tops[i + 1], tops[i] >> 4)) for i in (0, 2)]
    return _upper_bytes(*(select_bits(0x88008800, each, each << 6) for each in pairs))


def _pack_bytes(carried: Sequence[Any], gap: int) -> Any:
    """Each value's magnitude lies `gap` bits too far below its sign."""
    tops = [_upper_halves(carried[i], carried[i + 2]) for i in range(2)]
    return _upper_bytes(*(select_bits(0x80008000, each, each << gap) for each in tops))


def _upper_halves(low: Any, high: Any) -> Any:
    return variable(_bytes_of(low, high, 0x7632))


def _upper_bytes(even: Any, odd: Any) -> Any:
    """Interleaves the upper bytes of the halves of two words."""
    return variable(_bytes_of(even, odd, 0x7351))


def _plus_noise(bits: Any, dropped: int, noise: Noise) -> Any:
    """Adds the noise to the top of the `dropped` bits, in one instruction."""
    half, is_odd = divmod(noise.byte, 2)
    own, other = 1 << dropped - 8, 1 << dropped - NOISE_BITS
    weights = own << 16 | other if is_odd else other << 16 | own
    return T.call_pure_extern("uint32", f"bs_add_bytes<{half}>", bits, noise.word, T.uint32(weights))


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
