"""Stochastic rounding in plain PyTorch."""

import torch

from ..formats import Element, Minifloat
from ..formats.minifloat import FLOAT32_BIAS, FLOAT32_MANTISSA_BITS
from ..formats.philox import NOISE_BITS, RUN, philox, round_keys
from ..integers import ceil_div

_WORD = 0xFFFFFFFF


def noise(seed: torch.Tensor, rows: torch.Tensor, k: int) -> torch.Tensor:
    """Gives the random bits of the first `k` elements of the rows with these numbers, as int32 [rows, k]."""
    runs = torch.arange(ceil_div(k, RUN), device=rows.device)
    keys = round_keys((seed & _WORD, seed >> 32 & _WORD), lambda word, step: word + step & _WORD)
    words = philox((runs, rows[:, None], 0, 0), keys, _multiply)
    pairs = torch.stack([word.int() for word in words], -1).view(torch.uint8).unflatten(-1, (-1, 2)).int()
    return (pairs << 8 | pairs.flip(-1)).flatten(1)[:, :k]


def encode(kind: Element, x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
    """Gives the code of one of each value's two neighbours, the nearer more often. It saturates."""
    x = x.float().nan_to_num(0.0)
    if isinstance(kind, Minifloat):
        # At the bottom of float32's exponent, a value's leading bits are its code.
        placed = x.abs().clamp_(max=kind.max).mul_(2.0 ** (kind.bias - FLOAT32_BIAS))
        codes = _carried(placed, FLOAT32_MANTISSA_BITS - kind.mantissa_bits, noise)
        return codes.byte() | x.signbit().byte() << kind.magnitude_bits
    placed = x.clamp_(kind.values[0], kind.values[-1]).add_(kind.zero_code + 2**kind.bits)
    return (_carried(placed, FLOAT32_MANTISSA_BITS - kind.bits, noise) & 2**kind.bits - 1).byte()


def _carried(x: torch.Tensor, dropped: int, noise: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int32) + (noise << dropped - NOISE_BITS) >> dropped


def _multiply(word: torch.Tensor, factor: int) -> tuple[torch.Tensor, torch.Tensor]:
    product = word * factor
    return product >> 32 & _WORD, product & _WORD
