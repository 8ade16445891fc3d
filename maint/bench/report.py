"""The benchmark's figures as text."""

from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import TypedDict

FEW_TOKENS = 16


class Row(TypedDict):
    case: str
    n: int
    k: int
    m: int
    microseconds: dict[str, float]
    """By contender. One whose result was wrong has no time."""
    error: dict[str, float]


def markdown_row(cells: Sequence[str]) -> str:
    return "| " + " | ".join(f"{cell:>10}" for cell in cells) + " |"


def speedups(rows: Sequence[Row], name: str) -> list[float]:
    """That contender's time over ours, wherever both have one."""
    times = [row["microseconds"] for row in rows]
    return [each[name] / each["ours"] for each in times if name in each and "ours" in each]


def summary(rows: Sequence[Row]) -> Iterator[str]:
    for name in dict.fromkeys(name for row in rows for name in row["error"]):
        line = f"{name}: largest error {max(row['error'].get(name, 0) for row in rows):.1e}"
        if name != "ours" and (ratios := speedups(rows, name)):
            line += f"; its time over ours is {geometric_mean(ratios):.2f} in geometric mean"
            if few := speedups([row for row in rows if row["m"] <= FEW_TOKENS], name):
                line += f", {geometric_mean(few):.2f} for M up to {FEW_TOKENS}"
            line += f", {min(ratios):.2f} at least"
        yield line
