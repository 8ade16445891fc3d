"""Checks the sizes and the choices that a user gives for a tile or a kernel."""

from collections.abc import Iterable, Sequence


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


def nearest(value: int, choices: Iterable[int]) -> int:
    return min(choices, key=lambda choice: abs(choice - value))


def check_extent(axis: str, extent: int, unit: int, why: str) -> None:
    """Refuses a side of a tile that is no multiple of `unit`, and names the nearest that is."""
    if extent % unit:
        raise ValueError(
            f"a tile's {axis} must be a multiple of {unit}, {why}, not {extent}; "
            f"the nearest legal {axis} is {nearest(extent, range(unit, extent + unit, unit))}"
        )
