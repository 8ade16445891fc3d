"""Dequantizes in plain PyTorch."""

import torch

from ..formats import ScaleAndZero, unpack_codes
from ..tensor import QuantizedTensor
from .chunks import row_chunks


class BlockScaledRows:
    """Decodes a tensor's rows on demand, without `row_scales`. They are exact unless they overflow."""

    def __init__(self, q: QuantizedTensor, dtype: torch.dtype = torch.float32) -> None:
        self._format, self._k = q.format, q.shape[-1]
        self._codes = q.codes.reshape(q.rows, q.format.code_bytes(self._k))
        self._scales = q.scale_bytes().view(q.rows, q.format.blocks(self._k))
        # Where no code straddles two bytes, one look-up decodes a whole byte.
        self._whole_bytes = 8 % q.format.element.bits == 0
        every_byte = torch.arange(256, dtype=torch.uint8, device=q.device)[:, None]
        codes = unpack_codes(every_byte, q.format.element.bits) if self._whole_bytes else every_byte
        self._table = q.format.element.decode(codes).to(dtype)

    def __getitem__(self, rows: slice) -> torch.Tensor:
        format, codes = self._format, self._codes[rows]
        keys = codes if self._whole_bytes else unpack_codes(codes, format.element.bits)
        values = torch.nn.functional.embedding(keys.int(), self._table).flatten(1)
        if isinstance(format.scale, ScaleAndZero):
            zero_points = format.scale.zero_points(self._scales[rows])
            values.view(*zero_points.shape, format.block_size or values.shape[1]).sub_(zero_points[..., None])
        if not format.per_row:
            scales = format.scale.decode(self._scales[rows])
            values.view(*scales.shape, format.block_size).mul_(scales[..., None])
        return values[:, : self._k]


def row_scales(q: QuantizedTensor) -> torch.Tensor:
    """Gives the float32 that multiplies each whole row: its tensor scale, or the scale of its only block."""
    if q.format.per_row:
        return q.scale_values().view(q.rows)
    if q.tensor_scale is None:
        return torch.ones(q.rows, dtype=torch.float32, device=q.device)
    return q.tensor_scale.expand(q.shape[:-1]).reshape(q.rows)


def dequantize(q: QuantizedTensor, dtype: torch.dtype) -> torch.Tensor:
    """Computes (element x block scale) x tensor scale in float32, or float64 if asked, and rounds once."""
    values, scales = BlockScaledRows(q, torch.promote_types(dtype, torch.float32)), row_scales(q)
    out = torch.empty((q.rows, q.shape[-1]), dtype=dtype, device=q.device)
    for chunk in row_chunks(*out.shape):
        out[chunk] = values[chunk] * scales[chunk, None]
    return out.view(q.shape)
