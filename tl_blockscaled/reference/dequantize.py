"""Decoding in plain PyTorch."""

import torch

from ..formats import unpack_codes
from ..tensor import QuantizedTensor
from .chunks import row_chunks


class BlockScaledRows:
    """Decodes a tensor's rows on demand, without the tensor scale: those values are exact in float32."""

    def __init__(self, q: QuantizedTensor) -> None:
        self._format, self._k = q.format, q.shape[-1]
        self._codes = q.codes.reshape(q.rows, q.format.code_bytes(self._k))
        self._scales = q.scale_bytes().view(q.rows, q.format.blocks(self._k))
        every_byte = torch.arange(256, dtype=torch.uint8, device=q.device)[:, None]
        self._byte_values = q.format.element.decode(unpack_codes(every_byte, q.format.element.bits))

    def __getitem__(self, rows: slice) -> torch.Tensor:
        scales = self._format.scale.decode(self._scales[rows])
        elements = torch.nn.functional.embedding(self._codes[rows].int(), self._byte_values)
        blocks = elements.view(*scales.shape, self._format.block_size).mul_(scales[..., None])
        return blocks.flatten(1)[:, : self._k]


def row_scales(q: QuantizedTensor) -> torch.Tensor:
    """The tensor scale of each row, float32 [rows]."""
    if q.tensor_scale is None:
        return torch.ones(q.rows, dtype=torch.float32, device=q.device)
    return q.tensor_scale.expand(q.shape[:-1]).reshape(q.rows)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """(element x block scale) x tensor scale, in float32 (float64 if that is `dtype`), rounded to `dtype`."""
    values, scales = BlockScaledRows(q), row_scales(q).to(torch.promote_types(dtype, torch.float32))
    out = torch.empty((q.rows, q.shape[-1]), dtype=dtype, device=q.device)
    for chunk in row_chunks(*out.shape):
        out[chunk] = values[chunk] * scales[chunk, None]
    return out.view(q.shape)
