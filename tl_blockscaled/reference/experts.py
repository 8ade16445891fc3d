"""Multiplies with experts in plain PyTorch, one expert at a time."""

from collections.abc import Iterator
from itertools import accumulate, pairwise

import torch

from ..tensor import QuantizedTensor
from .linear import linear


def expert_sums(
    a: torch.Tensor | QuantizedTensor, w: QuantizedTensor, bias: torch.Tensor | None, counts: torch.Tensor
) -> torch.Tensor:
    """Gives float32 sums with their bias. Rows past the counts are zero."""
    sums = torch.zeros(a.shape[0], w.shape[1], dtype=torch.float32, device=w.device)
    tokens = a if isinstance(a, torch.Tensor) else _Rows(a)
    for expert, rows, weights in used_experts(w, counts, len(sums)):
        sums[rows] = linear(tokens[rows], weights, bias if bias is None else bias[expert], sums.dtype)
    return sums


def used_experts(
    w: QuantizedTensor, counts: torch.Tensor, m: int
) -> Iterator[tuple[int, slice, QuantizedTensor]]:
    """Gives each expert that has some of the `m` rows, with those and its weights. It waits for the GPU."""
    n, weights = w.shape[1], _Rows(w)
    for expert, (first, end) in enumerate(pairwise(accumulate(counts.clamp(min=0).tolist(), initial=0))):
        if n and first < min(end, m):
            yield expert, slice(first, min(end, m)), weights[expert * n : (expert + 1) * n]


class _Rows:
    """Takes runs of rows from a quantized tensor, whose own indexing would unpack all its scales."""

    def __init__(self, q: QuantizedTensor) -> None:
        self._q, self._codes, self._scales = q, q.codes.flatten(0, -2), q.scales

    def __getitem__(self, rows: slice) -> QuantizedTensor:
        q, layout, count = self._q, self._q.layout, rows.stop - rows.start
        # Scales lie in bands of whole rows, and only the bands that hold these rows are unpacked.
        skipped, blocks = rows.start % layout.tile[0], q.format.blocks(q.shape[-1])
        first, end = (layout.size((row, blocks)) for row in (rows.start - skipped, rows.stop))
        scales = layout.unpack(self._scales[first:end], (skipped + count, blocks))[skipped:]
        scale = q.tensor_scale
        own = scale.flatten()[rows].clone() if scale is not None and scale.ndim else scale
        return QuantizedTensor(self._codes[rows], layout.pack(scales), q.format, (count, q.shape[-1]), own)
