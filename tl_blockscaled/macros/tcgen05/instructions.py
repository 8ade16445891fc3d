"""Wraps the tcgen05 instructions, one in each function.

TileLang's own cover only mxf8f6f4, and free tensor memory without waiting for its readers.
"""

import re
from typing import Any

import tilelang.language as T

from ...atoms import Atom
from ...atoms.tcgen05 import SharedLayout
from ..bits import WARP_LANES
from ..buffers import named
from ..source import guarded, importing, note_archs

ALLOCATE = "bs_tcgen05_alloc"
LOAD_WIDTHS = (8, 16, 32)

_SOURCE = r"""
__device__ __forceinline__ void bs_tcgen05_alloc(const void* slot, unsigned columns) {
  asm volatile("tcgen05.alloc.cta_group::1.sync.aligned.shared::cta.b32 [%0], %1;"
      : : "r"((unsigned)__cvta_generic_to_shared(slot)), "r"(columns) : "memory");
}
__device__ __forceinline__ int bs_tcgen05_address(const void* slot) {
  return *(const int*)slot;
}
__device__ __forceinline__ void bs_tcgen05_free(unsigned address, unsigned columns) {
  asm volatile("tcgen05.dealloc.cta_group::1.sync.aligned.b32 %0, %1;"
      : : "r"(address), "r"(columns) : "memory");
}
__device__ __forceinline__ void bs_tcgen05_copy(unsigned address, unsigned long long from, int skip) {
  asm volatile("tcgen05.cp.cta_group::1.32x128b.warpx4 [%0], %1;"
      : : "r"(address), "l"(from + (skip >> 4)) : "memory");
}
__device__ __forceinline__ void bs_tcgen05_commit(const void* barrier) {
  asm volatile("tcgen05.commit.cta_group::1.mbarrier::arrive::one.shared::cluster.b64 [%0];"
      : : "r"((unsigned)__cvta_generic_to_shared(barrier)) : "memory");
}
__device__ __forceinline__ void bs_tcgen05_wait_for_loads() {
  asm volatile("tcgen05.wait::ld.sync.aligned;" : : : "memory");
}
__device__ __forceinline__ void bs_tcgen05_fence_before() {
  asm volatile("tcgen05.fence::before_thread_sync;" : : : "memory");
}
__device__ __forceinline__ void bs_tcgen05_fence_after() {
  asm volatile("tcgen05.fence::after_thread_sync;" : : : "memory");
}
__device__ __forceinline__ void bs_open_barrier(const void* barrier) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;"
      : : "r"((unsigned)__cvta_generic_to_shared(barrier)) : "memory");
}
__device__ __forceinline__ void bs_wait_for_barrier(const void* barrier) {
  for (unsigned ended = 0; !ended;)
    asm volatile("{ .reg .pred p;\n"
        "mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
        : "=r"(ended) : "r"((unsigned)__cvta_generic_to_shared(barrier)), "r"(0) : "memory");
}
__device__ __forceinline__ void bs_close_barrier(const void* barrier) {
  asm volatile("mbarrier.inval.shared::cta.b64 [%0];"
      : : "r"((unsigned)__cvta_generic_to_shared(barrier)) : "memory");
}"""

_MMA_SOURCE = r"""
__device__ __forceinline__ void {name}(
    unsigned d, unsigned long long a, int a_skip, unsigned long long b, int b_skip, unsigned descriptor,
    unsigned a_scales, unsigned b_scales, int adds) {{
  asm volatile("{{ .reg .pred p; setp.ne.b32 p, %6, 0;\n"
      "{instruction} [%0], %1, %2, %3, [%4], [%5], p; }}"
      : : "r"(d), "l"(a + (a_skip >> 4)), "l"(b + (b_skip >> 4)), "r"(descriptor), "r"(a_scales),
          "r"(b_scales), "r"(adds) : "memory");
}}"""


def _load_source(count: int) -> str:
    return f"""
__device__ __forceinline__ void bs_tcgen05_load{count}(unsigned address, float* v) {{
  asm volatile("tcgen05.ld.sync.aligned.32x32b.x{count}.b32 "
      "{{{", ".join(f"%{n}" for n in range(count))}}}, [%{count}];"
      : {", ".join(f'"=f"(v[{n}])' for n in range(count))}
      : "r"(address) : "memory");
}}"""


def declare_tcgen05(atom: Atom) -> Any:
    """Gives a context that brings all of this module's instructions. It must hold a kept statement."""
    common = guarded("bs_tcgen05", _SOURCE + "".join(map(_load_source, LOAD_WIDTHS)))
    name = _mma_name(atom.instruction)
    return importing(
        note_archs(atom), common, guarded(name, _MMA_SOURCE.format(name=name, instruction=atom.instruction))
    )


def allocate(slot: Any, columns: int) -> None:
    """One whole warp calls this. It waits for the columns, and leaves their address in a shared word."""
    _call(ALLOCATE, slot.access_ptr("w"), columns)


def allocated_address(slot: Any) -> Any:
    """Reads that word. The caller places the barrier."""
    return T.call_extern("int32", "bs_tcgen05_address", slot.access_ptr("r"))


def free(address: Any, columns: int) -> None:
    _call("bs_tcgen05_free", address, columns)


def describe(name: str, first: Any, size: int, layout: SharedLayout) -> Any:
    """Gives the descriptor of `size` elements from `first` on. TileLang aligns a buffer that it describes."""
    descriptor = named(name, T.alloc_tcgen05_smem_desc())
    start = T.access_ptr(first, "r", size)
    T.initialize_tcgen05_descriptor(
        descriptor, start, layout.leading, layout.stride, 0, False, layout.swizzle
    )
    return descriptor[0]


def copy_chunk(address: Any, scales: Any, skip: int) -> None:
    """Starts the chunk that lies `skip` bytes past a descriptor's address on its way to tensor memory."""
    _call("bs_tcgen05_copy", address, scales, skip)


def multiply(
    instruction: str,
    sums: Any,
    codes: tuple[Any, int, Any, int],
    descriptor: int,
    scales: tuple[Any, Any],
    adds: Any,
) -> None:
    """Starts one MMA. `codes` has A's descriptor and the bytes to skip from its address, and then B's."""
    _call(_mma_name(instruction), sums, *codes, descriptor, *scales, T.cast(adds, "int32"))


def commit(barrier: Any) -> None:
    """One whole warp calls this. The barrier gets an arrival once all that the warp started is done."""
    _commit(T.address_of(barrier))


def load(address: Any, into: Any, count: int) -> None:
    """Starts to load `count` columns of each thread's own lane, to the elements from `into` on."""
    _call(f"bs_tcgen05_load{count}", address, T.access_ptr(into, "w", count))


def wait_for_loads() -> None:
    _call("bs_tcgen05_wait_for_loads")


def fence_before() -> None:
    """This goes between a thread's use of tensor memory and its signal to another thread."""
    _call("bs_tcgen05_fence_before")


def fence_after() -> None:
    """This goes between a wait for such a signal and the use of tensor memory."""
    _call("bs_tcgen05_fence_after")


class OneArrival:
    """An mbarrier that serves once each time it is opened. `T.Pipelined` would rewrite one that it knew."""

    def __init__(self) -> None:
        self._word = named("done", T.alloc_shared((1,), "uint64"))

    def open(self) -> None:
        """One thread calls this, and a barrier of the caller's follows."""
        _call("bs_open_barrier", self._word.access_ptr("w"))

    def commit(self) -> None:
        _commit(self._word.access_ptr("r"))

    def wait(self) -> None:
        # Warp specialisation cannot place a `T.While`, so the wrapper spins.
        _call("bs_wait_for_barrier", self._word.access_ptr("r"))

    def close(self) -> None:
        """One thread calls this once all have waited."""
        _call("bs_close_barrier", self._word.access_ptr("w"))


def _commit(barrier: Any) -> None:
    # Every election picks the same lane, and a commit tracks only what its own thread started.
    with T.If(T.shuffle_elect(WARP_LANES)), T.Then():
        _call("bs_tcgen05_commit", barrier)


def _call(name: str, *arguments: Any) -> None:
    T.evaluate(T.call_extern("handle", name, *arguments))


def _mma_name(instruction: str) -> str:
    kind, block = re.findall(r"kind::(\w+)\.block_scale\.(\w+)", instruction)[0]
    return f"bs_tcgen05_mma_{kind}_{block}"
