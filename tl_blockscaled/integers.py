"""Does arithmetic on counts."""

from typing import Any


def ceil_div(count: Any, size: Any) -> Any:
    """Counts the pieces of `size` that hold `count`. It takes ints, integer tensors or TIR expressions."""
    return (count + size - 1) // size


def round_up(count: Any, size: Any) -> Any:
    return ceil_div(count, size) * size
