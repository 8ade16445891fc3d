"""Moves values by C++ calls that TileLang's passes cannot see into, and tells them only what they need."""

import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T

from .buffers import named
from .source import by_vendor, guarded, importing
from .team import current_team

_MOVE_REGISTER = guarded(
    "bs_move_register",
    by_vendor("")
    + """__device__ __forceinline__ void bs_move_register(void* to, const void* from, int index) {
  ((float*)to)[index] = ((const float*)from)[index];
}""",
)
_ADD_REGISTER = guarded(
    "bs_add_register",
    """
__device__ __forceinline__ void bs_add_register(void* to, int index, float value) {
  ((float*)to)[index] += value;
}""",
)
STORE_SOURCE = guarded(
    "bs_store_if",
    by_vendor("")
    + """template <class Item>
__device__ __forceinline__ void bs_store_if(bool wanted, const void* first, int item, Item value) {
  if (wanted) ((Item*)first)[item] = value;
}""",
)


def keep(fragment: Any) -> None:
    """Pretends to read a fragment. Warp specialisation gives one that nobody reads to the producers."""
    with T.Parallel(*fragment.shape) as index:
        T.evaluate(T.call_extern("handle", "(void)", fragment[tuple(index)]))


def show_write(*buffers: Any) -> None:
    """Pretends to write buffers that only hidden copies fill, so that TileLang does not warn of them."""
    for buffer in buffers:
        if buffer is not None:
            T.evaluate(T.call_extern("handle", "(void)", buffer.access_ptr("w")))


def store_shared_if(wanted: Any, first: Any, item: Any, value: Any, is_shown: bool) -> None:
    """Stores `value` as item number `item` from the shared element `first` on, if it is `wanted`.

    TileLang sees no branch here, and sees a write only if `is_shown`. It may put a barrier before any write
    that it sees, and takes time to compare each with every read.
    """
    place = T.access_ptr(first, "w" if is_shown else "r", max(1, 32 // first.dtype.bits))
    T.evaluate(T.call_extern("handle", "bs_store_if", wanted, place, item, value))


def move_registers(source: Any, target: Any, count: int) -> None:
    """Copies a thread's floats in their order, between a local and a fragment whose layout is known."""
    with importing(_MOVE_REGISTER), T.unroll(count) as index:
        T.evaluate(T.call_extern("handle", "bs_move_register", target.data, source.data, index))


def add_registers(source: Any, target: Any, first: int) -> None:
    """Adds a local's floats to those that a thread holds of `target`, from its register `first` on."""
    with importing(_ADD_REGISTER), T.unroll(source.shape[0]) as index:
        T.evaluate(T.call_extern("handle", "bs_add_register", target.data, first + index, source[index]))


def laid_out(name: str, layout: Any, value: Callable[..., Any]) -> Any:
    """Gives a float32 local with this thread's share of a matrix whose elements are `value(i, j)`."""
    shape = tuple(map(int, layout.get_input_shape()))
    fragment = named(f"{name}_fragment", T.alloc_fragment(shape, "float32"))
    with T.Parallel(*shape, loop_layout=layout) as index:
        T.buffer_store(fragment, T.cast(value(*index), "float32"), index)
    keep(fragment)
    local = named(name, T.alloc_local((math.prod(shape) // current_team().threads,), "float32"))
    move_registers(fragment, local, int(local.shape[0]))
    return local
