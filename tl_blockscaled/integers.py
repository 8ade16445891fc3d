"""Arithmetic on counts."""

from typing import Any


def ceil_div(count: Any, size: Any) -> Any:
    """The pieces of `size` that hold `count`. Each is an int, an integer tensor or a TIR expression."""
    return (count + size - 1) // size


def round_up(count: Any, size: Any) -> Any:
    return ceil_div(count, size) * size
