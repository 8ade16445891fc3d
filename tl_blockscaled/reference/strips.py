"""Turns row-major codes and scales into strips and back, in plain PyTorch on any device."""

from functools import cache
from typing import Any

import torch

from ..formats import NVFP4, UE4M3, pack_codes, unpack_codes
from ..integers import ceil_div
from ..layouts.strips import RECORD_K, RECORD_OCTETS, STRIP_ROWS, Strips
from ..tensor import QuantizedTensor
from .chunks import row_chunks

STRIP_NAN = 0xFF
"""Strips for 16-bit MMAs hold NVFP4's NaN scale as this, whose top bit fills a wider exponent."""

_CHUNK_ELEMENTS = 1 << 22


def strips_of(
    w: QuantizedTensor, layout: Strips, is_fp8: bool, scales: torch.Tensor | None = None
) -> torch.Tensor:
    """Repacks weights for 8-bit or 16-bit MMAs, with their own scale bytes unless others are given."""
    scales = (w.scale_bytes() if scales is None else scales).flatten(0, -2)
    if w.format == NVFP4 and not is_fp8:
        scales = scales.masked_fill(scales > UE4M3.max_code, STRIP_NAN)
    if w.format.per_row and layout.block:
        scales = scales.repeat(1, ceil_div(w.shape[-1], layout.block))
    return pack_strips(layout, w.codes.flatten(0, -2), scales.view(torch.uint8) if layout.block else None)


def pack_strips(layout: Strips, codes: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """Takes packed uint8 codes [n, ...] and, if the layout holds any, scale bytes [n, ...]."""
    n, k = len(codes), 8 * codes.shape[1] // layout.code_bits
    strips = torch.zeros(layout.shape(n, k), dtype=torch.int32, device=codes.device)
    table, records = _table(layout, False).to(codes.device), layout.codes.tiles((n, k))[1]
    for chunk in row_chunks(len(strips), STRIP_ROWS * k, _CHUNK_ELEMENTS):
        rows = codes[chunk.start * STRIP_ROWS : chunk.stop * STRIP_ROWS]
        ordered = layout.codes.pack(unpack_codes(rows, layout.code_bits))
        words = _move_bits(ordered, table).view(torch.int32).view(-1, records, RECORD_OCTETS, 2)
        strips[chunk, :records, :RECORD_OCTETS] = words[..., 0]
        if layout.code_words > RECORD_OCTETS:
            word, shift = _second_words(layout, codes.device)
            strips[chunk, :records].index_add_(2, word, words[..., 1] << shift)
    if scales is not None:
        stored = strips[:, :, layout.code_words :]
        stored.copy_(layout.scales.pack(scales).view(torch.int32).view(stored.shape))
    return strips.view(torch.uint32)


def strip_codes(layout: Strips, strips: torch.Tensor, n: int, width: int) -> torch.Tensor:
    """Gives the row-major codes, as uint8 [n, width]."""
    codes = torch.empty((n, width), dtype=torch.uint8, device=strips.device)
    table, k = _table(layout, True).to(strips.device), strips.shape[1] * RECORD_K
    for chunk in row_chunks(len(strips), STRIP_ROWS * k, _CHUNK_ELEMENTS):
        rows = codes[chunk.start * STRIP_ROWS : chunk.stop * STRIP_ROWS]
        records = strips.view(torch.int32)[chunk]
        first = second = records[..., :RECORD_OCTETS]
        if layout.code_words > RECORD_OCTETS:
            word, shift = _second_words(layout, codes.device)
            second = records[..., word] >> shift
        ordered = _move_bits(torch.stack((first, second), -1).view(torch.uint8), table)
        rows.copy_(pack_codes(layout.codes.unpack(ordered, (len(rows), k)), layout.code_bits)[:, :width])
    return codes


def strip_scale_bytes(layout: Strips, strips: torch.Tensor, n: int, width: int) -> torch.Tensor:
    """Gives the row-major bytes of the scales, as uint8 [n, width]."""
    stored = strips.view(torch.uint8)[:, :, 4 * layout.code_words :]
    whole = strips.shape[1] // layout.span * layout.row_scale_bytes
    return layout.scales.unpack(stored, (n, whole))[:, :width].contiguous()


def _second_words(layout: Strips, device: torch.device) -> tuple[Any, Any]:
    return layout.second_word(torch.arange(RECORD_OCTETS, dtype=torch.int32, device=device))


def _move_bits(octets: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    """Moves bits within each eight bytes, and clears those that have no place."""
    starts = torch.arange(0, len(table), 256, dtype=torch.int32, device=octets.device)
    return table[octets.reshape(-1, 8) + starts].sum(1).view(torch.uint8)


@cache
def _table(layout: Strips, unpacks: bool) -> torch.Tensor:
    """Gives, for each value of each byte of an octet, the int64 with its bits in their other places."""
    table, values = torch.zeros((8, 256), dtype=torch.int64, device="cpu"), torch.arange(256, device="cpu")
    for code, places in enumerate(layout.bits):
        for bit, place in enumerate(places, 8 * code):
            source, target = (place, bit) if unpacks else (bit, place)
            table[source // 8] |= (values >> source % 8 & 1) << target
    return table.view(-1)
