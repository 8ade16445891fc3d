"""Offers small expressions in plain TileLang: bit casts, reductions over lanes and vector loads."""

from collections.abc import Callable, Sequence
from typing import Any

import tilelang.language as T

WORD_BITS = 32
WORD_BYTES = WORD_BITS // 8
WARP_LANES = 32

Operation = Callable[[Any, Any], Any]


@T.macro
def variable(value: Any) -> Any:
    """Computes `value` here and once, and gives a variable that holds it.

    TileLang would otherwise paste the expression into each of its uses. That repeats any load or shuffle in
    it, may move those into a branch, and slows TileLang's proofs about indices.
    """
    held = T.alloc_var("int32" if isinstance(value, int) else value.dtype)
    held = value
    return held


def as_float(bits: Any) -> Any:
    return T.reinterpret(bits, "float32")


def as_bits(value: Any) -> Any:
    return T.reinterpret(value, "uint32")


def bits_of(value: Any) -> Any:
    """Gives the bits of a value of any width, in a uint32."""
    return T.cast(T.reinterpret(value, f"uint{value.dtype.bits}"), "uint32")


def nan() -> Any:
    return as_float(T.uint32(0x7FFFFFFF))


def is_finite(magnitude: Any) -> Any:
    return magnitude < T.infinity("float32")


def elements_of(local: Any) -> list[Any]:
    return [local[i] for i in range(int(local.shape[0]))]


def read_code(matrix: Any, row: Any, k: Any, bits: int) -> Any:
    """Gives field `k` of a row as a uint32. The fields of `bits` lie end to end, whatever the dtype."""
    size = matrix.dtype.bits
    first, last = (bits_of(matrix[row, (k * bits + end) // size]) for end in (0, bits - 1))
    shift = T.cast(k * bits % size, "uint32")
    window = first >> shift | last << 1 << size - 1 - shift if size % bits else first >> shift
    return window & T.uint32((1 << bits) - 1)


def fold(operation: Operation, values: Sequence[Any]) -> Any:
    """Reduces as a tree, which keeps the chain of dependent instructions short."""
    half = len(values) // 2
    return operation(fold(operation, values[:half]), fold(operation, values[half:])) if half else values[0]


def fold_lanes(operation: Operation, value: Any, lanes: int, apart: int = 1) -> Any:
    """Reduces over each group of `lanes` lanes that lie `apart` from each other. The whole warp calls it."""
    value = variable(value)
    for step in range(lanes.bit_length() - 1):
        value = variable(operation(value, variable(T.shfl_xor(value, apart << step))))
    return value


def scan_lanes(operation: Operation, value: Any, lanes: int = WARP_LANES) -> Any:
    """Gives each of the first `lanes` the fold of the values up to its own. The whole warp must get here."""
    value, lane = variable(value), T.get_thread_binding() % WARP_LANES
    for step in range((lanes - 1).bit_length()):
        before = variable(T.shfl_sync(value, T.max(lane - (1 << step), 0)))
        value = variable(T.Select(lane >= 1 << step, operation(before, value), value))
    return value


def span(first: Any, count: int) -> Any:
    """Gives the index of `count` neighbouring elements, which one instruction moves."""
    return T.Ramp(first, 1, count) if count > 1 else first


def load_words(kind: str, first: Any, into: Any, at: list[Any], count: int, inside: Any = None) -> None:
    """Loads 1, 2 or 4 words by "ldg" or "lds" from the element `first` on, or zeros unless `inside`."""
    loaded = getattr(T, f"{kind}{count * WORD_BITS}")(first, *([] if inside is None else [inside]))
    T.buffer_store(into, loaded, [*at[:-1], span(at[-1], count)])
