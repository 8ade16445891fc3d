"""Takes the steps of the fused quantizers in plain PyTorch. Each gives float32."""

import torch

from ..formats import MIN_TENSOR_SCALE
from ..formats.quantizer import ROTATION_SIGNS
from .rules import divide


def rms_norm(x: torch.Tensor, weight: torch.Tensor, eps: float) -> torch.Tensor:
    x = x.float()
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight.float()


def silu_mul(gate: torch.Tensor, up: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.silu(gate.float()) * up.float()


def hadamard(x: torch.Tensor, size: int) -> torch.Tensor:
    """Multiplies each run of `size` elements by Sylvester's matrix over sqrt(size), neighbours first."""
    rotated = x.float()
    for distance in (1 << bit for bit in range(size.bit_length() - 1)):
        low, high = rotated.reshape(x.numel() // (2 * distance), 2, distance).unbind(1)
        rotated = torch.stack((low + high, low - high), 1)
    return rotated.reshape(x.shape) * size**-0.5


def rotated(x: torch.Tensor) -> torch.Tensor:
    """Pads rows with zeros to whole runs of the rotation's signs, and gives `hadamard` of the signed runs."""
    size = len(ROTATION_SIGNS)
    padded = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % size))
    return hadamard(padded * padded.new_tensor(ROTATION_SIGNS).repeat(padded.shape[-1] // size), size)


def token_scales(x: torch.Tensor, target: float) -> torch.Tensor:
    """Gives each row the tensor scale that puts its largest finite magnitude on `target`."""
    magnitudes = torch.nn.functional.pad(x.float().abs().nan_to_num(0.0, 0.0), (0, 1))
    return divide(magnitudes.amax(-1), target).clamp(min=MIN_TENSOR_SCALE)


def step(
    x: torch.Tensor, other: torch.Tensor | None, weight: torch.Tensor | None, eps: float, size: int
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """Takes the step that these arguments ask for. Gives its values, and the sum with any residual."""
    if weight is not None:
        total = None if other is None else (x + other).contiguous()
        return rms_norm(x if total is None else total, weight, eps), total
    if other is not None:
        return silu_mul(x, other), None
    return hadamard(x, size) if size else x, None
