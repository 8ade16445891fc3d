"""Row-major codes and scales to strips and back, in plain PyTorch on any device."""

import torch

from ..formats import NVFP4, UE4M3, pack_codes, unpack_codes
from ..layouts.strips import RECORD_CODE_WORDS, RECORD_K, STRIP_ROWS, Strips
from ..tensor import QuantizedTensor
from .chunks import row_chunks

STRIP_NAN = 0xFF
"""Strips for 16-bit MMAs hold NVFP4's NaN scale as this, whose top bit fills a wider exponent."""

_CODE_BITS = 4
_CHUNK_ELEMENTS = 1 << 22


def strips_of(
    w: QuantizedTensor, layout: Strips, is_fp8: bool, scales: torch.Tensor | None = None
) -> torch.Tensor:
    """Repacks weights for 8-bit or 16-bit MMAs, with their own scale bytes unless others are given."""
    scales = w.scale_bytes() if scales is None else scales
    if w.format == NVFP4 and not is_fp8:
        scales = scales.masked_fill(scales > UE4M3.max_code, STRIP_NAN)
    stored = None if w.format.per_row else scales.flatten(0, -2).view(torch.uint8)
    return pack_strips(layout, w.codes.flatten(0, -2), stored)


def pack_strips(layout: Strips, codes: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """From uint8 codes [n, k / 2] and, if the layout holds any, scale bytes [n, ...]."""
    n, k = len(codes), 2 * codes.shape[1]
    strips = torch.zeros(layout.shape(n, k), dtype=torch.int32, device=codes.device)
    positions = torch.tensor(layout.bits, dtype=torch.int32, device=codes.device)
    for chunk in row_chunks(len(strips), STRIP_ROWS * k, _CHUNK_ELEMENTS):
        rows = codes[chunk.start * STRIP_ROWS : chunk.stop * STRIP_ROWS]
        ordered = layout.codes.pack(unpack_codes(rows, _CODE_BITS)).view(-1, len(positions)).int()
        placed = [(ordered >> bit & 1) << positions[:, bit] for bit in range(_CODE_BITS)]
        words = torch.stack(placed).sum((0, 2), dtype=torch.int32)
        records = layout.codes.tiles((n, k))[1]
        strips[chunk, :records, :RECORD_CODE_WORDS] = words.view(-1, records, RECORD_CODE_WORDS)
    if scales is not None:
        stored = strips[:, :, RECORD_CODE_WORDS:]
        stored.copy_(layout.scales.pack(scales).view(torch.int32).view(stored.shape))
    return strips.view(torch.uint32)


def strip_codes(layout: Strips, strips: torch.Tensor, n: int, width: int) -> torch.Tensor:
    """uint8 [n, width]."""
    codes = torch.empty((n, width), dtype=torch.uint8, device=strips.device)
    positions = torch.tensor(layout.bits, dtype=torch.int32, device=strips.device)
    k = strips.shape[1] * RECORD_K
    for chunk in row_chunks(len(strips), STRIP_ROWS * k, _CHUNK_ELEMENTS):
        rows = codes[chunk.start * STRIP_ROWS : chunk.stop * STRIP_ROWS]
        words = strips.view(torch.int32)[chunk, :, :RECORD_CODE_WORDS, None]
        taken = [(words >> positions[:, bit] & 1) << bit for bit in range(_CODE_BITS)]
        ordered = torch.stack(taken).sum(0, dtype=torch.uint8)
        rows.copy_(pack_codes(layout.codes.unpack(ordered, (len(rows), k)), _CODE_BITS)[:, :width])
    return codes


def strip_scale_bytes(layout: Strips, strips: torch.Tensor, n: int, width: int) -> torch.Tensor:
    """uint8 [n, width]."""
    return layout.scales.unpack(strips.view(torch.uint8)[:, :, 4 * RECORD_CODE_WORDS :], (n, width))
