"""Strips back to row-major codes and scales, in plain PyTorch."""

import torch

from ..formats import NVFP4, pack_codes
from ..layouts.strips import RECORD_CODE_WORDS, STRIP_BITS, STRIP_CODES, STRIP_ROWS, STRIP_SCALES
from .chunks import row_chunks


def strip_codes(strips: torch.Tensor, n: int, k: int) -> torch.Tensor:
    """uint8 [n, k / 2], where `k` is whole blocks."""
    halves = torch.arange(1 << 16, dtype=torch.int32, device=strips.device)
    nibbles = [sum((halves >> source & 1) << bit for bit, source in enumerate(bits)) for bits in STRIP_BITS]
    table = torch.stack([torch.as_tensor(nibble) for nibble in nibbles], dim=-1).to(torch.uint8)
    codes = torch.empty((n, NVFP4.code_bytes(k)), dtype=torch.uint8, device=strips.device)
    for chunk in row_chunks(len(strips), STRIP_ROWS * k):
        rows = codes[chunk.start * STRIP_ROWS : chunk.stop * STRIP_ROWS]
        stored = strips.view(torch.int16)[chunk, :, : 2 * RECORD_CODE_WORDS].int() & 0xFFFF
        rows.copy_(pack_codes(STRIP_CODES.unpack(table[stored], (len(rows), k)), NVFP4.element.bits))
    return codes


def strip_scale_bytes(strips: torch.Tensor, n: int, k: int) -> torch.Tensor:
    """uint8 [n, k / 16]."""
    stored = strips.view(torch.uint8)[:, :, 4 * RECORD_CODE_WORDS :]
    return STRIP_SCALES.unpack(stored, (n, NVFP4.blocks(k))) & (1 << NVFP4.scale.bits) - 1
