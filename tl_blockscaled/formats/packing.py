"""Codes narrower than a byte, packed along the last axis from the least significant bit up."""

import torch


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """uint8 [..., K] codes to uint8 [..., K * bits / 8], the even element in the low bits."""
    per_byte = _codes_per_byte(bits)
    if codes.shape[-1] % per_byte:
        raise ValueError(f"{codes.shape[-1]} codes of {bits} bits do not fill whole bytes; pad the last axis")
    packed = codes[..., ::per_byte].clone(memory_format=torch.contiguous_format)
    for position in range(1, per_byte):
        packed |= codes[..., position::per_byte] << position * bits
    return packed


def unpack_codes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """The inverse of `pack_codes`."""
    fields = [packed >> position * bits & (1 << bits) - 1 for position in range(_codes_per_byte(bits))]
    return torch.stack(fields, dim=-1).flatten(-2)


def _codes_per_byte(bits: int) -> int:
    if bits not in (1, 2, 4, 8):
        raise ValueError(f"codes of {bits} bits do not divide a byte")
    return 8 // bits
