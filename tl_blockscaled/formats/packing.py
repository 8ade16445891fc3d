"""Packs codes that are narrower than a byte along the last axis from the least significant bit up."""

import math
from collections.abc import Iterator

import torch


def pack_codes(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Packs uint8 [..., K] codes into uint8 [..., K * bits / 8], with the first element in the low bits."""
    count = codes_per_group(bits)
    if codes.shape[-1] % count:
        raise ValueError(f"{codes.shape[-1]} codes of {bits} bits do not fill whole bytes; pad the last axis")
    packed = codes.new_zeros((*codes.shape[:-1], codes.shape[-1] // count, count * bits // 8))
    for position, byte, shift in _overlaps(bits):
        packed[..., byte] |= _shifted_left(codes[..., position::count], shift)
    return packed.flatten(-2)


def unpack_codes(packed: torch.Tensor, bits: int) -> torch.Tensor:
    """Undoes `pack_codes`."""
    count = codes_per_group(bits)
    width = count * bits // 8
    if packed.shape[-1] % width:
        raise ValueError(f"{packed.shape[-1]} bytes do not hold a whole number of codes of {bits} bits")
    codes = packed.new_zeros((*packed.shape[:-1], packed.shape[-1] // width, count))
    for position, byte, shift in _overlaps(bits):
        codes[..., position] |= _shifted_left(packed[..., byte::width], -shift)
    return codes.bitwise_and_((1 << bits) - 1).flatten(-2)


def codes_per_group(bits: int) -> int:
    """Counts the fewest codes that fill whole bytes."""
    if bits not in (1, 2, 4, 6, 8):
        raise ValueError(f"codes of {bits} bits do not divide a byte, nor do four of them fill three")
    return math.lcm(bits, 8) // bits


def _overlaps(bits: int) -> Iterator[tuple[int, int, int]]:
    """Lists each code of a group with each byte that it reaches, and the bit there at which it starts."""
    for position in range(codes_per_group(bits)):
        start = position * bits
        for byte in range(start // 8, (start + bits - 1) // 8 + 1):
            yield position, byte, start - 8 * byte


def _shifted_left(x: torch.Tensor, shift: int) -> torch.Tensor:
    return x << shift if shift >= 0 else x >> -shift
