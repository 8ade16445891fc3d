"""Makes MX scales relative to their row's largest, so that a narrow operand type can hold the weights."""

from dataclasses import dataclass

import torch

from ..formats import E4M3, UE8M0, pack_codes
from ..layouts.strips import FOLDED_TOP
from ..tensor import QuantizedTensor


@dataclass(frozen=True)
class Folded:
    scale_bytes: torch.Tensor
    row_scales: torch.Tensor
    """Each row's largest scale is here, as a float32."""
    span: int
    """The exponents of a row differ by at most this, and a NaN makes it 255. The bytes need it below 30."""


def fold_scales(w: QuantizedTensor) -> Folded:
    """Takes each row's largest scale out of its others. It waits for the GPU, to read the span."""
    scales, bits = w.scale_bytes(), w.format.element.bits
    magnitudes = pack_codes(scales.new_full((w.format.block_size,), (1 << bits - 1) - 1), bits)
    tops = (w.codes.reshape(*scales.shape, -1) & magnitudes).amax(-1)
    is_zero = (scales == 0) & (tops == 0)
    largest = scales.amax(-1)
    below = (largest[..., None] - scales).masked_fill_(is_zero, 0)
    is_nan = scales == UE8M0.nan_code
    span = below.masked_fill(
        is_nan | (tops == E4M3.nan_code) if w.format.element == E4M3 else is_nan, 255
    ).max()
    return Folded((FOLDED_TOP - below).masked_fill_(is_zero, 0), UE8M0.decode(largest), int(span))


def unfold_scales(scale_bytes: torch.Tensor, row_scales: torch.Tensor) -> torch.Tensor:
    return (UE8M0.encode(row_scales)[:, None] + scale_bytes - FOLDED_TOP).masked_fill_(scale_bytes == 0, 0)
