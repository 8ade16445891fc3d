"""Small expressions that the codecs and scale rules are made of."""

from collections.abc import Callable, Sequence
from typing import Any

import tilelang.language as T

WORD_BITS = 32
WARP_LANES = 32

Operation = Callable[[Any, Any], Any]


@T.macro
def variable(value: Any) -> Any:
    """`value`, computed here and once. TileLang would paste an expression into every use."""
    held = T.alloc_var("int32" if isinstance(value, int) else value.dtype)
    held = value
    return held


def as_float(bits: Any) -> Any:
    return T.reinterpret(bits, "float32")


def as_bits(value: Any) -> Any:
    return T.reinterpret(value, "uint32")


def nan() -> Any:
    return as_float(T.uint32(0x7FFFFFFF))


def is_finite(magnitude: Any) -> Any:
    return magnitude < T.infinity("float32")


def elements_of(local: Any) -> list[Any]:
    return [local[i] for i in range(int(local.shape[0]))]


def fold(operation: Operation, values: Sequence[Any]) -> Any:
    """Reduces as a tree, which keeps the chain of dependent instructions short."""
    half = len(values) // 2
    return operation(fold(operation, values[:half]), fold(operation, values[half:])) if half else values[0]


def fold_lanes(operation: Operation, value: Any, lanes: int) -> Any:
    """Reduces over each group of `lanes` adjacent lanes. With more than one, the whole warp must get here."""
    value = variable(value)
    for step in range(lanes.bit_length() - 1):
        value = variable(operation(value, variable(T.shfl_xor(value, 1 << step))))
    return value
