"""Holds the scale rules in plain PyTorch, one for each type of scale. They use float32 unless they say."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch

from ..formats import UE4M3, UE8M0, FloatScale, Format, Integer, Minifloat, ScaleAndZero
from ..formats.minifloat import FLOAT32_MANTISSA_BITS
from ..formats.rules import MODERATE, NUDGE, SHIFT, exponent_carry, float_scale_target, search_offsets


class ScaledBlocks(NamedTuple):
    scales: torch.Tensor
    """These are [rows, blocks], as they are stored."""
    elements: torch.Tensor
    """These are [rows, blocks, block size], and have yet to be rounded."""
    empty: torch.Tensor
    """These blocks get zero codes, whatever `elements` says."""


def scale_blocks(
    blocks: torch.Tensor,
    format: Format,
    rule: str,
    tensor_scale: torch.Tensor | None,
    given: torch.Tensor | None = None,
    is_stochastic: bool = False,
) -> ScaledBlocks:
    """Chooses a scale for each of [rows, blocks, block size]. A tensor scale is [rows, 1].

    Scales that are `given` are float32 [rows, blocks].
    """
    largest = blocks.abs().amax(-1)
    largest.masked_fill_(largest.isinf(), math.nan)
    if isinstance(format.scale, ScaleAndZero):
        return _with_zero_points(blocks, largest, format, format.scale, rule, given)
    if given is not None:
        return _by_given(blocks, largest, format, given, tensor_scale)
    if tensor_scale is not None:
        return _under_tensor_scale(blocks, largest, format, rule, tensor_scale, is_stochastic)
    if isinstance(format.scale, FloatScale):
        return _by_floats(blocks, largest, format, rule)
    return _by_powers_of_two(blocks, largest, format, rule)


def divide(x: torch.Tensor, divisor: float) -> torch.Tensor:
    # On a GPU, PyTorch multiplies by the reciprocal of a Python number, which rounds twice.
    return x / x.new_full((), divisor)


def _under_tensor_scale(
    blocks: torch.Tensor,
    largest: torch.Tensor,
    format: Format,
    rule: str,
    tensor_scale: torch.Tensor,
    is_stochastic: bool,
) -> ScaledBlocks:
    wanted = divide(largest, format.element.max) / tensor_scale
    if rule == "ceil":
        scales = UE4M3.encode(wanted, "ceil")
        divisor = (UE4M3.decode(scales) * tensor_scale)[..., None]
        elements = _nudged_quotient(blocks, divisor) if is_stochastic else blocks / divisor
    else:
        scales, inverse = UE4M3.encode(wanted.clamp(min=UE4M3.min_normal)), tensor_scale.reciprocal()
        if rule == "search":
            best = _search(blocks * inverse[..., None], format, scales, UE4M3.max_code, UE4M3.decode)
            scales = scales.where(largest.isnan(), best)
        elements = blocks * (inverse / UE4M3.decode(scales))[..., None]
    return ScaledBlocks(scales, elements, ~(largest > 0) | (scales == 0))


def _nudged_quotient(x: torch.Tensor, divisor: torch.Tensor) -> torch.Tensor:
    shift = torch.ones_like(divisor).masked_fill_(divisor < 1 / MODERATE, SHIFT)
    shift.masked_fill_(divisor > MODERATE, 1 / SHIFT)
    return x * shift * ((divisor * shift).reciprocal() * NUDGE)


def _by_powers_of_two(blocks: torch.Tensor, largest: torch.Tensor, format: Format, rule: str) -> ScaledBlocks:
    assert isinstance(format.element, Minifloat)
    bits = largest.nan_to_num(0.0).view(torch.int32) + exponent_carry(format.element, rule)
    scales = ((bits >> FLOAT32_MANTISSA_BITS) - format.element.max_exponent).clamp_(min=0).byte()
    if rule == "search":
        # In units of the first guess, no squared error leaves float32's range.
        unit = UE8M0.decode(scales)
        scales = _search(
            blocks / unit[..., None], format, scales, UE8M0.max_code, lambda codes: UE8M0.decode(codes) / unit
        )
    scales.masked_fill_(largest.isnan(), UE8M0.nan_code)
    return ScaledBlocks(scales, blocks / UE8M0.decode(scales)[..., None], ~(largest > 0))


def _by_given(
    blocks: torch.Tensor,
    largest: torch.Tensor,
    format: Format,
    given: torch.Tensor,
    tensor_scale: torch.Tensor | None,
) -> ScaledBlocks:
    kind = format.scale
    usable = given.isfinite() & ~largest.isnan()
    if not isinstance(kind, FloatScale):
        usable &= given >= 0
    scales = kind.encode(given.where(usable, math.nan), "ceil")
    divisor = kind.decode(scales) if tensor_scale is None else kind.decode(scales) * tensor_scale
    empty = ~usable | (given == 0) | (largest == 0) | divisor.isinf()
    return ScaledBlocks(scales, blocks / divisor[..., None], empty)


def _by_floats(blocks: torch.Tensor, largest: torch.Tensor, format: Format, rule: str) -> ScaledBlocks:
    kind, wanted = format.scale, divide(largest, float_scale_target(format, rule))
    if isinstance(format.element, Integer) and rule != "ceil":
        # Only the negative side reaches `max`. Where both signs have the largest magnitude, plus gets it.
        wanted = wanted.where(blocks.amax(-1) < largest, -wanted)
    scales = kind.encode(wanted, "ceil" if rule == "ceil" else "nearest")
    vanished = scales == 0
    scales.masked_fill_(vanished, 1)
    return ScaledBlocks(scales, blocks / kind.decode(scales)[..., None], vanished | largest.isnan())


def _with_zero_points(
    blocks: torch.Tensor,
    largest: torch.Tensor,
    format: Format,
    kind: ScaleAndZero,
    rule: str,
    given: torch.Tensor | None,
) -> ScaledBlocks:
    """The codes span the block's least and greatest values, and zero. `elements` has the zero point added."""
    above, below = blocks.amax(-1).clamp_(min=0), blocks.amin(-1).clamp_(max=0).abs_()
    if given is None:
        # Unlike the two ends themselves, their halves cannot overflow in a sum.
        wanted = divide(above * 0.5 + below * 0.5, float_scale_target(format, rule))
    else:
        wanted = given.where(given.isfinite() & (given >= 0), math.nan).abs()
    scales = kind.encode(wanted.where(~largest.isnan(), math.nan), "nearest" if rule == "nearest" else "ceil")
    empty = (scales == 0) | (scales == kind.nan_code)
    if given is None:
        scales = scales.where(scales != 0, kind.encode(wanted.new_ones(())))
    steps = below / kind.decode(scales)
    zero_points = (steps.ceil_() if rule == "ceil" else steps.round_()).clamp_(max=format.element.max)
    zero_points.masked_fill_(empty, 0)
    # In float64 the sum is exact wherever it could be a tie, so it is rounded only once.
    elements = (blocks / kind.decode(scales)[..., None]).double().add_(zero_points[..., None])
    return ScaledBlocks(scales | zero_points.int(), elements, empty)


def _search(
    blocks: torch.Tensor,
    format: Format,
    first: torch.Tensor,
    max_code: int,
    scale_of: Callable[[torch.Tensor], torch.Tensor],
) -> torch.Tensor:
    """Gives the code near `first` whose scale leaves the least squared error, and of equals the least."""
    assert isinstance(format.element, Minifloat)
    magnitudes, least = blocks.abs(), blocks.new_full(first.shape, math.inf)
    best = first
    for offset in search_offsets(format):
        codes = (first.int() + offset).clamp_(0, max_code).byte()
        scale = scale_of(codes)[..., None]
        rounded = format.element.round_magnitude(magnitudes * scale.reciprocal())
        error = rounded.mul_(scale).sub_(magnitudes).square_().sum(-1)
        best, least = codes.where(error < least, best), error.fmin(least)
    return best
