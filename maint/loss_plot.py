"""Draws the held-out losses of `maint.train_lm`, and beside them how far each lies over bf16's."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

WIDE = "bf16"

_COLOURS = {WIDE: "#444", "nvfp4": "#d55e00", "mxfp8": "#0072b2"}
_WIDTH, _HEIGHT, _TOP, _MARGIN = 300, 190, 30, 56


def draw(runs: Mapping[str, Any]) -> str:
    steps, wide = runs[WIDE]["steps"], runs[WIDE]["losses"]
    losses = {name: run["losses"] for name, run in runs.items()}
    excess = {
        name: [100 * (a / b - 1) for a, b in zip(own, wide, strict=True)] for name, own in losses.items()
    }
    size = f'width="{2 * (_WIDTH + _MARGIN) + 24}" height="{_TOP + _HEIGHT + 40}"'
    names = (
        f'<text x="{_MARGIN + _WIDTH - 48}" y="{_TOP + 18 + 16 * line}" fill="{_COLOURS[name]}">{name}</text>'
        for line, name in enumerate(runs)
    )
    lines = (
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12">',
        f'<rect {size} fill="white"/>',
        *_panel(_MARGIN, "Held-out loss, in nats per byte", steps, losses),
        *_panel(2 * _MARGIN + _WIDTH, "Percent over bf16", steps, excess),
        *names,
        "</svg>\n",
    )
    return "\n".join(lines)


def _panel(
    left: int, title: str, steps: Sequence[int], curves: Mapping[str, Sequence[float]]
) -> Iterator[str]:
    finite = [value for curve in curves.values() for value in curve if math.isfinite(value)] or [0.0]
    across, up = _ticks(0, steps[-1]), _ticks(min(finite), max(finite))

    def x(step: float) -> str:
        return f"{left + _WIDTH * step / across[-1]:.1f}"

    def y(value: float) -> str:
        return f"{_TOP + _HEIGHT * (up[-1] - value) / (up[-1] - up[0]):.1f}"

    yield f'<text x="{left}" y="{_TOP - 12}">{title}</text>'
    yield f'<text x="{left + _WIDTH // 2}" y="{_TOP + _HEIGHT + 34}" text-anchor="middle">Steps</text>'
    for value in up:
        yield f'<path d="M{left} {y(value)}h{_WIDTH}" stroke="#ddd"/>'
        yield f'<text x="{left - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:g}</text>'
    for step in across:
        yield f'<text x="{x(step)}" y="{_TOP + _HEIGHT + 18}" text-anchor="middle">{step:g}</text>'
    for name, curve in curves.items():
        pairs = zip(steps, curve, strict=True)
        points = " ".join(f"{x(step)},{y(value)}" for step, value in pairs if math.isfinite(value))
        yield f'<polyline points="{points}" fill="none" stroke="{_COLOURS[name]}" stroke-width="1.5"/>'


def _ticks(least: float, most: float) -> list[float]:
    """Gives a few round numbers, from `least` or below to `most` or above."""
    most = max(most, least + 1e-3)
    power = 10 ** math.floor(math.log10((most - least) / 5))
    step = next(each * power for each in (1, 2, 5, 10) if 5 * each * power >= most - least)
    return [n * step for n in range(math.floor(least / step), math.ceil(most / step) + 1)]
