"""Checks the sizes and the choices that a user gives for a tile or a kernel."""

from collections.abc import Sequence


def is_count(value: object) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value > 0


def check_sizes(**sizes: object) -> None:
    for name, value in sizes.items():
        if not is_count(value):
            raise ValueError(f"{name} must be a positive int, not {value!r}")


def check_counts(name: str, value: object, length: int) -> None:
    if not isinstance(value, tuple) or len(value) != length or not all(map(is_count, value)):
        raise ValueError(f"{name} must be a tuple of {length} positive ints, not {value!r}")


def check_choice(name: str, value: object, choices: Sequence[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} must be one of {choices}, not {value!r}")
