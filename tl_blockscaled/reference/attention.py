"""Computes prefill attention in plain PyTorch. It rounds Q, K, V and P where the kernels do."""

import math

import torch
from torch.nn.functional import pad

from ..formats import Format, Minifloat
from ..formats.attention import TILE, UNIT_BINADES, probability_scale, score_rule
from ..formats.minifloat import FLOAT32_MANTISSA_BITS
from ..integers import round_up
from .chunks import row_chunks
from .rules import scale_blocks


def attention(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, format: Format, scale: float, reach: int
) -> tuple[torch.Tensor, torch.Tensor]:
    """Takes [batch, heads, tokens, size], and gives the output and the scores' log-sum-exp.

    Query i sees the keys up to i + reach.
    """
    out = q.new_zeros((*q.shape[:-1], v.shape[-1]))
    lse = q.new_full(q.shape[:-1], -math.inf, dtype=torch.float32)
    if lse.numel() and k.shape[-2]:
        group = q.shape[1] // k.shape[1]
        for sequence, head in ((b, h) for b in range(len(k)) for h in range(k.shape[1])):
            own = sequence, slice(head * group, (head + 1) * group)
            _one_group(q[own], k[sequence, head], v[sequence, head], format, scale, reach, out[own], lse[own])
    return out, lse


def _one_group(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    format: Format,
    scale: float,
    reach: int,
    out: torch.Tensor,
    lse: torch.Tensor,
) -> None:
    """Fills `out` and `lse` for the query heads that share one head of K and V."""
    key_mean = _mean(k)
    centred = k.float() - key_mean
    keys = torch.cat([_rounded_tile(tile, format) for tile in centred.split(TILE)])
    units = _unit(_finite(v).abs().amax(0))
    values = _rounded((v.float() / units).T, format, format.rules[0]).T
    for first in range(0, q.shape[1], TILE):
        rows = slice(first, min(first + TILE, q.shape[1]))
        if (seen := min(len(k), round_up(rows.stop + reach, TILE))) <= 0:
            continue
        last_keys = torch.arange(rows.start, rows.stop, device=q.device)[:, None] + reach
        hidden = torch.arange(seen, device=q.device) > last_keys
        for heads in row_chunks(len(q), TILE * seen):
            tile = q[heads, rows].float()
            mean = _mean(tile)
            scores = _rounded_tile(tile - mean, format) @ keys[:seen].T + mean @ centred[:seen].T
            weights, top, total = _softmax(scores.mul_(scale).masked_fill_(hidden, -math.inf), format)
            out[heads, rows] = (weights @ values[:seen] / total * units).masked_fill_(total == 0, 0)
            lse[heads, rows] = (top + total.log() + tile @ key_mean.T * scale)[..., 0]


def _softmax(scores: torch.Tensor, format: Format) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """Gives the rounded weights, the largest score, and the sum of the weights before their rounding.

    Each step's weights are rounded under the largest score so far.
    """
    count = scores.shape[-1]
    steps = pad(scores, (0, -count % TILE), value=-math.inf).unflatten(-1, (-1, TILE))
    so_far = steps.amax(-1, keepdim=True).cummax(-2).values.clamp_(min=torch.finfo(torch.float32).min)
    top = so_far[..., -1:, :]
    weights, fading = (steps - so_far).exp_(), (so_far - top).exp_()
    total = (weights.sum(-1, keepdim=True) * fading).sum(-2)
    rounded = _rounded(weights, format, format.rules[0], probability_scale(format) or 1.0)
    return rounded.mul_(fading).flatten(-2)[..., :count], top[..., 0], total


def _rounded_tile(tile: torch.Tensor, format: Format) -> torch.Tensor:
    """Rounds each [tokens, size] of Q or K."""
    unit = _unit(_finite(tile).abs().amax((-2, -1), keepdim=True))
    exact = tile / unit
    rounded = _rounded(exact, format, rule := score_rule(format))
    if rule == "search":
        # The scales of least error shrink a tile a little, which would flatten the softmax.
        usable = exact.where(rounded.isfinite(), 0)
        energy, kept = ((usable * _finite(each)).sum((-2, -1), keepdim=True) for each in (exact, rounded))
        unit = unit * (energy / kept).where(kept > 0, 1)
    return rounded * unit


def _rounded(x: torch.Tensor, format: Format, rule: str, tensor_scale: float = 1.0) -> torch.Tensor:
    """Gives what quantizing and then dequantizing would, without packing any codes."""
    assert isinstance(format.element, Minifloat)
    k = x.shape[-1]
    blocks = pad(x, (0, format.padded(k) - k)).reshape(-1, format.blocks(k), format.block_size)
    given = x.new_full((1, 1), tensor_scale) if format.has_tensor_scale else None
    scales, elements, empty = scale_blocks(blocks, format, rule, given)
    elements = format.element.round_magnitude(elements.abs()).copysign_(elements)
    values = elements.masked_fill_(empty[..., None], 0).mul_(format.scale.decode(scales)[..., None])
    return values.mul_(tensor_scale).reshape(*x.shape[:-1], -1)[..., :k]


def _unit(largest: torch.Tensor) -> torch.Tensor:
    """Gives the power of two that values up to `largest` are divided by before they are rounded."""
    binade = (largest.view(torch.int32) >> FLOAT32_MANTISSA_BITS) - UNIT_BINADES
    return (binade.clamp_(min=1) << FLOAT32_MANTISSA_BITS).view(torch.float32)


def _mean(x: torch.Tensor) -> torch.Tensor:
    return _finite(x).sum(-2, keepdim=True) / x.shape[-2]


def _finite(x: torch.Tensor) -> torch.Tensor:
    """NaN and Inf count as zero in what tokens share, so that they spoil only the rows that see them."""
    return x.float().nan_to_num(0.0, 0.0, 0.0)
