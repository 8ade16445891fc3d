"""Wraps single NVIDIA instructions. Those on float16 pairs, and `select_bits`, exist for AMD too."""

from string import Template
from typing import Any

import tilelang.language as T
import torch
from tvm.ir import Op

from .amd import conversions
from .source import by_vendor, guarded

_PAIR_TYPES = {torch.bfloat16: "bf16x2", torch.float16: "f16x2"}

_PAIR_SOURCE = Template(r"""
__device__ __forceinline__ unsigned bs_mul_$type(unsigned a, unsigned b) {
  unsigned d;
  asm("mul.rn.$type %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
}
__device__ __forceinline__ unsigned bs_max_$type(unsigned a, unsigned b) {
  unsigned d;
  asm("max.$type %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
}
__device__ __forceinline__ unsigned bs_fma_$type(unsigned a, unsigned b, unsigned c) {
  unsigned d;
  asm("fma.rn.$type %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}
""")

_OTHER_SOURCE = r"""
__device__ __forceinline__ unsigned bs_prmt(unsigned low, unsigned high, unsigned selector) {
  unsigned d;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(d) : "r"(low), "r"(high), "r"(selector));
  return d;
}
__device__ __forceinline__ unsigned bs_dp4a(unsigned a, unsigned b, unsigned c) {
  unsigned d;
  asm("dp4a.u32.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}
__device__ __forceinline__ unsigned bs_load_word(const void* base, unsigned offset) {
  return *(const unsigned*)((const char*)base + offset);
}
template <unsigned mask> __device__ __forceinline__ unsigned bs_mask_or(unsigned word, unsigned set) {
  unsigned d;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(word), "r"(mask), "r"(set));
  return d;
}
template <int half> __device__ __forceinline__ unsigned bs_spread_half(unsigned pair) {
  unsigned short halves[2];
  unsigned d;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
  asm("mov.b32 %0, {%1, %1};" : "=r"(d) : "h"(halves[half]));
  return d;
}
__device__ __forceinline__ void bs_barrier_sync(unsigned id, unsigned threads) {
  asm volatile("bar.sync %0, %1;" : : "r"(id), "r"(threads) : "memory");
}
__device__ __forceinline__ void bs_barrier_arrive(unsigned id, unsigned threads) {
  asm volatile("bar.arrive %0, %1;" : : "r"(id), "r"(threads) : "memory");
}
__device__ __forceinline__ void bs_prefetch_l2(const void* address, unsigned bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" : : "l"(address), "r"(bytes));
}
__device__ __forceinline__ void bs_store_shared(const void* base, unsigned offset, const float* v) {
  asm volatile("st.shared.v4.f32 [%0], {%1, %2, %3, %4};"
      : : "r"((unsigned)__cvta_generic_to_shared(base) + offset), "f"(v[0]), "f"(v[1]), "f"(v[2]), "f"(v[3])
      : "memory");
}
__device__ __forceinline__ void bs_store_shared_pair(const float* address, float low, float high) {
  asm volatile("st.shared.v2.f32 [%0], {%1, %2};"
      : : "r"((unsigned)__cvta_generic_to_shared(address)), "f"(low), "f"(high) : "memory");
}
__device__ __forceinline__ void bs_store_words(
    const void* address, unsigned a, unsigned b, unsigned c, unsigned d) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};"
      : : "r"((unsigned)__cvta_generic_to_shared(address)), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}
template <int size>
__device__ __forceinline__ void bs_copy_async(const void* to, const void* from, int valid) {
  const unsigned address = (unsigned)__cvta_generic_to_shared(to);
  if constexpr (size == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" : : "r"(address), "l"(from), "r"(valid));
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;"
        : : "r"(address), "l"(from), "n"(size), "r"(valid));
}
__device__ __forceinline__ void bs_copy_async_if(int wanted, const void* to, const void* from, int valid) {
  asm volatile("{ .reg .pred p; setp.ne.s32 p, %3, 0; @p cp.async.cg.shared.global [%0], [%1], 16, %2; }"
      : : "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(valid), "r"(wanted));
}
__device__ __forceinline__ unsigned bs_in_block(const void* own, unsigned rank) {
  unsigned address;
  asm("mapa.shared::cluster.u32 %0, %1, %2;"
      : "=r"(address) : "r"((unsigned)__cvta_generic_to_shared(own)), "r"(rank));
  return address;
}
__device__ __forceinline__ float bs_load_cluster_float(const void* own, unsigned rank) {
  float v;
  asm volatile("ld.shared::cluster.f32 %0, [%1];" : "=f"(v) : "r"(bs_in_block(own, rank)) : "memory");
  return v;
}
__device__ __forceinline__ void bs_load_cluster(const void* base, unsigned offset, unsigned rank, float* v) {
  const unsigned address = bs_in_block(base, rank);
  asm volatile("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];"
      : "=f"(v[0]), "=f"(v[1]), "=f"(v[2]), "=f"(v[3]) : "r"(address + offset) : "memory");
}
__device__ __forceinline__ void bs_arrive_in_cluster(const void* barrier, unsigned rank) {
  asm volatile("mbarrier.arrive.release.cluster.shared::cluster.b64 _, [%0];"
      : : "r"(bs_in_block(barrier, rank)) : "memory");
}
__device__ __forceinline__ unsigned bs_try_wait_in_cluster(const void* barrier, unsigned parity) {
  unsigned ended;
  asm volatile("{ .reg .pred p;\n"
      "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;\n"
      "selp.b32 %0, 1, 0, p; }"
      : "=r"(ended) : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(parity) : "memory");
  return ended;
}
__device__ __forceinline__ void bs_send_word(
    const void* target, unsigned word, const void* barrier, unsigned rank) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
      : : "r"(bs_in_block(target, rank)), "r"(word), "r"(bs_in_block(barrier, rank)) : "memory");
}
__device__ __forceinline__ void bs_copy_async_ahead(const void* to, const void* from, int valid) {
  asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
      : : "r"((unsigned)__cvta_generic_to_shared(to)), "l"(from), "r"(valid));
}
template <bool is_signed> __device__ __forceinline__ unsigned bs_max_halves(unsigned a, unsigned b) {
  unsigned d;
  if constexpr (is_signed) asm("max.s16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  else asm("max.u16x2 %0, %1, %2;" : "=r"(d) : "r"(a), "r"(b));
  return d;
}
"""

_SELECT = r"""
template <unsigned mask> __device__ __forceinline__ unsigned bs_select_bits(unsigned a, unsigned b)"""
_SELECT_PTX = r""" {
  unsigned d;
  asm("lop3.b32 %0, %1, %2, %3, 0xe4;" : "=r"(d) : "r"(a), "r"(b), "r"(mask));
  return d;
}"""
SELECT_SOURCE = guarded(
    "bs_select_bits", by_vendor(_SELECT + " { return (a & mask) | (b & ~mask); }", _SELECT + _SELECT_PTX)
)

SOURCE = SELECT_SOURCE + guarded(
    "bs_instructions",
    by_vendor(
        conversions.HALF_PAIRS,
        _OTHER_SOURCE + "".join(_PAIR_SOURCE.substitute(type=name) for name in _PAIR_TYPES.values()),
    ),
)
"""A kernel that uses this module passes this to `T.import_source`."""


def permute_bytes(low: Any, high: Any, selector: Any) -> Any:
    """Picks four of eight bytes, one per nibble of `selector`. A nibble's bit 3 spreads its byte's sign."""
    return T.call_pure_extern("uint32", "bs_prmt", low, high, selector)


def byte_times(word: Any, byte: Any, factor: int, plus: Any = 0) -> Any:
    """Multiplies a byte of `word` by a factor below 256, in one dot product that spares the logic pipe."""
    factors = T.uint32(factor) << T.cast(8 * byte, "uint32")
    return T.call_pure_extern("uint32", "bs_dp4a", word, factors, T.cast(plus, "uint32"))


def load_word(buffer: Any, offset: Any) -> Any:
    """Loads from a byte offset in shared memory. TileLang would widen an index that it cannot bound."""
    return T.call_extern("uint32", "bs_load_word", buffer.access_ptr("r"), offset)


def mask_or(word: Any, mask: int, bits: Any) -> Any:
    """Computes `word & mask | bits`. With two constants, the compiler would spend an instruction on each."""
    return T.call_pure_extern("uint32", f"bs_mask_or<{mask}>", word, bits)


def select_bits(mask: int, under: Any, elsewhere: Any) -> Any:
    """Joins two words in one instruction, which the compiler cannot spread over the masks that follow."""
    return T.call_pure_extern("uint32", f"bs_select_bits<{mask}u>", under, elsewhere)


def multiply_pairs(a: Any, b: Any, dtype: torch.dtype) -> Any:
    """Multiplies two pairs of 16-bit floats, subnormals included."""
    return T.call_pure_extern("uint32", f"bs_mul_{_PAIR_TYPES[dtype]}", a, b)


def fma_pairs(a: Any, b: Any, c: Any, dtype: torch.dtype) -> Any:
    return T.call_pure_extern("uint32", f"bs_fma_{_PAIR_TYPES[dtype]}", a, b, c)


def max_pairs(a: Any, b: Any, dtype: torch.dtype) -> Any:
    return T.call_pure_extern("uint32", f"bs_max_{_PAIR_TYPES[dtype]}", a, b)


def spread_half(pair: Any, half: int) -> Any:
    """Copies one half of a word to both halves. As an operand of `multiply_pairs` it costs no instruction."""
    return T.call_pure_extern("uint32", f"bs_spread_half<{half}>", pair)


def barrier_sync(barrier: Any, threads: int) -> Any:
    """Waits at a named barrier, whose number need not be a constant, until `threads` have come to it."""
    return T.call_extern("handle", "bs_barrier_sync", barrier, threads)


def barrier_arrive(barrier: Any, threads: int) -> Any:
    """Counts this thread among the `threads` of a named barrier, without waiting."""
    return T.call_extern("handle", "bs_barrier_arrive", barrier, threads)


def prefetch_l2(first: Any, size: Any) -> Any:
    """Starts `size` bytes from the element `first` on their way to L2. Both are multiples of 16 bytes.

    L2 is coherent, so this is safe even while an earlier kernel may still write those bytes.
    """
    return T.call_extern("handle", "bs_prefetch_l2", T.access_ptr(first, "r"), size)


def store_shared(buffer: Any, offset: Any, values: Any) -> Any:
    """Stores four floats, from the element `values` on, at a byte offset in any shared buffer."""
    source = T.access_ptr(values, "r", 4)
    return T.call_extern("handle", "bs_store_shared", buffer.access_ptr("r"), offset, source)


def store_matrices(row: Any, *registers: Any) -> Any:
    """Emits stmatrix, the inverse of ldmatrix. `row` is the 16-bit element that this lane addresses.

    The caller places the barriers. Told of a write, TileLang would put one between any two of these.
    """
    target = T.access_ptr(row, "r", 8)
    return T.call_intrin("handle", Op.get("tl.ptx_stmatrix"), 0, len(registers), target, *registers)


def store_shared_pair(first: Any, low: Any, high: Any) -> Any:
    """Stores two floats that no TMA or wgmma reads, without the fence that follows TileLang's own stores."""
    return T.call_extern("handle", "bs_store_shared_pair", T.access_ptr(first, "r", 2), low, high)


def store_shared_words(first: Any, *words: Any) -> Any:
    """Stores four words from the shared element `first` on. The caller places the barriers and fences."""
    return T.call_extern("handle", "bs_store_words", T.access_ptr(first, "r"), *words)


def copy_async(target: Any, source: Any, size: int, valid: Any) -> Any:
    """Starts `valid` bytes from a global element on their way to a shared one, and zeros up to `size`."""
    places = T.access_ptr(target, "r"), T.access_ptr(source, "r")
    return T.call_extern("handle", f"bs_copy_async<{size}>", *places, valid)


def copy_async_if(wanted: Any, target: Any, source: Any, valid: Any) -> Any:
    """Does a `copy_async` of 16 bytes if `wanted`. In branches, copies would share no address."""
    places = T.access_ptr(target, "r"), T.access_ptr(source, "r")
    return T.call_extern("handle", "bs_copy_async_if", T.cast(wanted, "int32"), *places, valid)


def load_cluster_float(own: Any, rank: Any) -> Any:
    """Loads the shared float32 of block `rank` of this cluster that lies where `own` does in this block."""
    return T.call_extern("float32", "bs_load_cluster_float", T.access_ptr(own, "r"), rank)


def load_cluster(buffer: Any, offset: Any, rank: Any, values: Any) -> Any:
    """Loads four floats that block `rank` of this cluster wrote with `store_shared`."""
    target = T.access_ptr(values, "w", 4)
    return T.call_extern("handle", "bs_load_cluster", buffer.access_ptr("r"), offset, rank, target)


def arrive_in_cluster(barrier: Any, rank: Any) -> Any:
    """Arrives at block `rank`'s mbarrier. TileLang's own arrival orders memory only within a block."""
    return T.call_extern("handle", "bs_arrive_in_cluster", T.address_of(barrier), rank)


def send_word(target: Any, word: Any, barrier: Any, rank: Any) -> Any:
    """Starts a word on its way to block `rank`'s element `target`. That block's mbarrier counts its bytes."""
    return T.call_extern(
        "handle", "bs_send_word", T.access_ptr(target, "r"), word, T.address_of(barrier), rank
    )


def wait_in_cluster(barrier: Any, parity: Any) -> None:
    """Waits at this block's mbarrier, and then sees what other blocks wrote or sent before they arrived."""
    with T.While(T.call_extern("uint32", "bs_try_wait_in_cluster", T.address_of(barrier), parity) == 0):
        T.evaluate(0)


def copy_async_ahead(target: Any, source: Any, valid: Any) -> Any:
    """Does a `copy_async` of 16 bytes, and also brings the 128 around them to L2."""
    return T.call_extern(
        "handle", "bs_copy_async_ahead", T.access_ptr(target, "r"), T.access_ptr(source, "r"), valid
    )


def max_halves(a: Any, b: Any, signed: bool) -> Any:
    """Gives the greater of each of two pairs of 16-bit integers."""
    return T.call_pure_extern("uint32", f"bs_max_halves<{str(signed).lower()}>", a, b)


@T.macro
def wait_for_inputs(is_dependent: bool) -> None:
    """Waits for the kernel before this one, which may still be running after a dependent launch.

    A kernel calls this before it reads anything that an earlier kernel may have written.
    """
    if is_dependent:
        T.pdl_sync()
        T.pdl_trigger()
