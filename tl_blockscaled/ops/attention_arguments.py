"""Checks the arguments that prefill attention, the KV cache and decoding attention have in common."""

import math
from numbers import Real

import torch
from torch.autograd import forward_ad

from ..formats import MXFP8, NVFP4, Format, get_format


def attention_format(format: str | Format, name: str = "format") -> Format:
    if (found := get_format(format)) not in (NVFP4, MXFP8):
        raise ValueError(f"{name} must be 'nvfp4' or 'mxfp8', not {found}{found.variant}")
    return found


def score_scale(scale: float | None, head_size: int) -> float:
    """Gives the number that multiplies the scores."""
    if scale is None:
        return 1 / math.sqrt(head_size)
    if not isinstance(scale, int | float | Real):
        raise TypeError(f"scale must be a number or None, not {type(scale).__name__}")
    if not -math.inf < scale < math.inf:
        raise ValueError(f"scale must be finite, not {scale}")
    return float(scale)


def refuse_gradient(x: torch.Tensor, name: str, op: str) -> None:
    has_tangent = forward_ad._current_level >= 0 and forward_ad.unpack_dual(x).tangent is not None
    if has_tangent or (x.requires_grad and torch.is_grad_enabled()):
        raise RuntimeError(
            f"{op} has no gradient, and {name} asks for one; call it under torch.no_grad(), or "
            "train with PyTorch's scaled_dot_product_attention"
        )
