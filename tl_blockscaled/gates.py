"""Offers functions of a gate and an up projection, for `gated_linear`, `grouped_linear` and `moe`."""

import torch

_GPT_OSS_LIMIT, _GPT_OSS_SLOPE = 7.0, 1.702


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Computes `silu(gate) * up`."""
    return torch.nn.functional.silu(gate) * up


def clamped_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """Computes gpt-oss's `(up + 1) * gate * sigmoid(1.702 * gate)`, with `gate` and `|up|` cut to 7."""
    gate, up = gate.clamp(max=_GPT_OSS_LIMIT), up.clamp(-_GPT_OSS_LIMIT, _GPT_OSS_LIMIT)
    return (up + 1) * gate * torch.sigmoid(_GPT_OSS_SLOPE * gate)
