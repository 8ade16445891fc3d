"""Names and checks the buffers that macros allocate or are given."""

import math
from collections.abc import Sequence
from typing import Any

import tilelang.language as T
from tvm.arith import Analyzer
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import Buffer, IntImm

from .team import current_role, current_team


def named(name: str, buffer: Any) -> Any:
    """Gives `buffer` a name that generated source will show, and returns it."""
    return IRBuilder.name(name, buffer)


def describe(buffer: Any) -> str:
    return f"{buffer.dtype} {list(buffer.shape)}"


def is_like(given: Any, wanted: Any) -> bool:
    """Tells whether a parameter has the dtype and the shape that are wanted."""
    return given.dtype == wanted.dtype and has_shape(given, wanted.shape)


def has_shape(buffer: Any, shape: Sequence[Any]) -> bool:
    return len(buffer.shape) == len(shape) and all(map(is_equal, buffer.shape, shape))


def is_equal(size: Any, other: Any) -> bool:
    return Analyzer().can_prove_equal(size, other)


def check_buffer(buffer: Any) -> None:
    if not isinstance(buffer, Buffer):
        hint = "; in `finish`, mma.read(acc) gives the sums as one" if current_role() else ""
        raise TypeError(f"expected a whole buffer, with the place in it given apart, not {buffer!r}{hint}")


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


def alloc_words(name: str, count: int) -> Any:
    return named(name, T.alloc_local((count,), "uint32"))
