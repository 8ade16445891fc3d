"""Names and checks the buffers that macros allocate or are given."""

import math
from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tvm.arith import Analyzer
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Buffer, IntImm

from .source import by_vendor, guarded, importing
from .team import current_role, current_team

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


def named(name: str, buffer: Any) -> Any:
    """Gives `buffer` a name that generated source will show, and returns it."""
    return IRBuilder.name(name, buffer)


def describe(buffer: Any) -> str:
    return f"{buffer.dtype} {list(buffer.shape)}"


def is_like(given: Any, wanted: Any) -> bool:
    """Tells whether a parameter has the dtype and the shape that are wanted."""
    same_kind = (given.dtype, len(given.shape)) == (wanted.dtype, len(wanted.shape))
    return same_kind and all(map(Analyzer().can_prove_equal, given.shape, wanted.shape))


def check_buffer(buffer: Any) -> None:
    if not isinstance(buffer, Buffer):
        raise TypeError(f"expected a whole buffer, with the place in it given apart, not {buffer!r}")


def check_matrix(buffer: Any, dtype: str | None = None) -> None:
    check_buffer(buffer)
    if len(buffer.shape) != 2 or (dtype is not None and buffer.dtype != dtype):
        wanted = "a matrix" if dtype is None else f"a matrix of {dtype}"
        raise TypeError(f"{buffer.name} must be {wanted}, not {describe(buffer)}")


def multiple_of(extent: Any) -> int:
    """Gives the largest number that is known to divide a size, which may be dynamic."""
    if isinstance(extent, int | IntImm):
        return int(extent)
    known = Analyzer().modular_set(extent)
    return math.gcd(int(known.coeff), int(known.base))


def simplified(extent: Any) -> Any:
    """Gives an int where it can. TileLang can only bind a dynamic size that a shape holds times a number."""
    extent = extent if isinstance(extent, int) else Analyzer().simplify(extent)
    return int(extent) if isinstance(extent, IntImm) else extent


def check_threads(what: str, needed: int) -> None:
    threads = current_team().threads
    if threads != needed and current_role():
        raise ValueError(f"{what} needs {needed} threads, and the pipeline's tile has {threads}")
    if threads != needed:
        raise ValueError(f"{what} needs T.Kernel(..., threads={needed}), not {threads}")


def alloc_fragment(name: str, dtype: str, layout: Any) -> Any:
    """Allocates a fragment of zeros, which `layout` deals out to the threads."""
    shape = tuple(map(int, layout.get_input_shape()))
    fragment = named(name, T.alloc_fragment(shape, dtype))
    # The loop's layout becomes the fragment's. One from T.annotate_layout would stay on the first
    # threads when warp specialisation moves the consumers, and every loop over it would vanish.
    with T.Parallel(*shape, loop_layout=layout) as index:
        T.buffer_store(fragment, T.cast(0, dtype), index)
    return fragment


def keep(fragment: Any) -> None:
    """Shows a read to warp specialisation, which gives what nobody seems to read to the producers."""
    with T.Parallel(*fragment.shape) as index:
        T.evaluate(T.call_extern("handle", "(void)", fragment[tuple(index)]))


def store_shared_if(wanted: Any, first: Any, item: Any, value: Any, is_shown: bool) -> None:
    """Stores the `item`th value from an element on, with no branch that TileLang can see.

    TileLang may put a barrier before any store that it is shown, and compares each with every read.
    """
    place = T.access_ptr(first, "w" if is_shown else "r", max(1, 32 // first.dtype.bits))
    T.evaluate(T.call_extern("handle", "bs_store_if", wanted, place, item, value))


def show_write(*buffers: Any) -> None:
    """Keeps TileLang from warning of buffers that only copies which it cannot see will fill."""
    for buffer in buffers:
        if buffer is not None:
            T.evaluate(T.call_extern("handle", "(void)", buffer.access_ptr("w")))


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


def alloc_words(name: str, count: int) -> Any:
    return named(name, T.alloc_local((count,), "uint32"))
