"""Functions of a gate and an up projection, for `gated_linear` and `grouped_linear`."""

import torch

_GPT_OSS_LIMIT, _GPT_OSS_SLOPE = 7.0, 1.702


def swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """`silu(gate) * up`."""
    return torch.nn.functional.silu(gate) * up


def clamped_swiglu(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    """gpt-oss's form."""
    gate, up = gate.clamp(max=_GPT_OSS_LIMIT), up.clamp(-_GPT_OSS_LIMIT, _GPT_OSS_LIMIT)
    return (up + 1) * gate * torch.sigmoid(_GPT_OSS_SLOPE * gate)
