"""A product with experts in plain PyTorch, one expert at a time."""

from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch

from ..tensor import QuantizedTensor
from .linear import linear


def expert_sums(
    a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, counts: torch.Tensor
) -> torch.Tensor:
    """Gives float32 sums with their bias. Rows past the counts are zero."""
    sums = torch.zeros(a.shape[0], w.shape[1], dtype=torch.float32, device=w.device)
    if not sums.numel():
        return sums
    tokens, weights = _indexer(a), _indexer(w)
    for expert, rows in enumerate(rows_of_experts(counts)):
        if rows.start < min(rows.stop, len(sums)):
            sums[rows] = linear(
                tokens(rows), weights(expert), bias if bias is None else bias[expert], sums.dtype
            )
    return sums


def rows_of_experts(counts: torch.Tensor) -> list[slice]:
    """This waits for the GPU."""
    return [slice(*ends) for ends in pairwise(accumulate(counts.clamp(min=0).tolist(), initial=0))]


def _indexer(x: torch.Tensor | QuantizedTensor) -> Callable[[int | slice], Any]:
    """Indexes the first axis. A quantized tensor's own indexing would unpack all its scales each time."""
    if isinstance(x, torch.Tensor):
        return x.__getitem__
    codes, scales, tensor_scale = x.codes, x.scale_bytes(), x.tensor_scale

    def part(index: int | slice) -> QuantizedTensor:
        own = tensor_scale[index] if tensor_scale is not None and tensor_scale.ndim else tensor_scale
        shape = (len(codes[index]), x.shape[-1])
        return QuantizedTensor(codes[index], x.layout.pack(scales[index]), x.format, shape, own)

    return part
