"""Computes `a @ w.T + bias` in plain PyTorch, a chunk of rows at a time."""

import math

import torch

from ..formats import FLOAT32
from ..tensor import QuantizedTensor
from .chunks import row_chunks
from .dequantize import BlockScaledRows, row_scales

_ACTIVATION_CHUNK_ELEMENTS = 1 << 24
_WEIGHT_CHUNK_ELEMENTS = 1 << 21


def linear(
    a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, out_dtype: torch.dtype
) -> torch.Tensor:
    """Sums exact operands in float32, applies tensor scales and bias in float32, and rounds once.

    Where block scales put an operand beyond float32, the sums are float64: the product may yet be finite.
    """
    (n, k), m = w.shape, math.prod(a.shape[:-1])
    dtype = torch.float64 if _may_overflow(a) or _may_overflow(w) else torch.float32
    activations = BlockScaledRows(a, dtype) if isinstance(a, QuantizedTensor) else a.detach().reshape(m, k)
    token_scales = row_scales(a) if isinstance(a, QuantizedTensor) else None
    weights, channel_scales = BlockScaledRows(w, dtype), row_scales(w)
    out = torch.empty((m, n), dtype=out_dtype, device=w.device)
    # Under autocast the product would drop to 16 bits.
    with torch.autocast(w.device.type, enabled=False):
        for tokens in row_chunks(m, max(k, n), _ACTIVATION_CHUNK_ELEMENTS):
            rows = activations[tokens].to(dtype)
            for channels in row_chunks(n, max(k, 1), _WEIGHT_CHUNK_ELEMENTS):
                # Selective checkpointing keeps the product, so that must not change in place.
                sums = (rows @ weights[channels].T) * channel_scales[channels]
                if token_scales is not None:
                    sums *= token_scales[tokens, None]
                if bias is not None:
                    sums += bias[channels].detach()
                out[tokens, channels] = sums
    return out.view(*a.shape[:-1], n)


def _may_overflow(q: torch.Tensor | QuantizedTensor) -> bool:
    if not isinstance(q, QuantizedTensor) or q.format.per_row or q.format.max <= FLOAT32.max:
        return False
    return bool((q.format.scale.decode(q.scales) * q.format.element.max).isinf().any())
