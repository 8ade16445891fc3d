"""Holds the constants of prefill attention's rounding, which the reference and the kernels share."""

from .format import Format

TILE = 128
"""This many queries share a mean. This many queries or keys share a unit, and a softmax step takes them."""

UNIT_BINADES = 9
"""A unit is a power of two. It puts a largest magnitude this many binades above one, within NVFP4's range."""


def score_rule(format: Format) -> str:
    """Gives the scale rule of Q and K, whose errors the exponential magnifies."""
    return "search" if format.has_tensor_scale else format.rules[0]


def probability_scale(format: Format) -> float | None:
    """Gives P's tensor scale. P is at most one, and this puts that at the top of NVFP4's range."""
    return 1 / format.max if format.has_tensor_scale else None
