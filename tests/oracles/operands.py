"""Random operands of every NVIDIA atom whose sums are exact in float32. Needs nothing but PyTorch."""

import torch

# Exponent and mantissa bits, and the size of a block.
FORMATS = {
    "nvfp4": (2, 1, 16),
    "mxfp4": (2, 1, 32),
    "mxfp6_e2m3": (2, 3, 32),
    "mxfp6_e3m2": (3, 2, 32),
    "mxfp8": (4, 3, 32),
    "mxfp8_e5m2": (5, 2, 32),
}
MX = [name for name in FORMATS if name != "nvfp4"]
PLAIN = {
    "tf32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "i8": torch.int8,
    "u8": torch.uint8,
}


def plain(name, rows, k, seed):
    """A matrix, and its float64 values. Integers use their whole range, so that signedness shows."""
    low, high = {"i8": (-128, 128), "u8": (0, 256)}.get(name, (-8, 9))
    values = torch.randint(low, high, (rows, k), generator=torch.Generator().manual_seed(seed))
    return values.to(PLAIN[name]), values.double()


def scaled(name, rows, k, seed):
    """Packed codes, row-major scale bytes and float64 values. Codes past `k` are zero.

    Elements are eighths below 8, which between them set every bit of a code. Each block has one of three
    scales, times a power of two for its row.
    """
    exponent_bits, mantissa_bits, block = FORMATS[name]
    generator, blocks = torch.Generator().manual_seed(seed), -(-k // block)
    table = _values(exponent_bits, mantissa_bits)
    usable = ((table.abs() < 8) & (table * 8 % 1 == 0)).nonzero()[:, 0]
    codes = usable[torch.randint(len(usable), (rows, blocks * block), generator=generator)]
    codes[:, k:] = 0
    exponents = torch.randint(3, (rows, blocks), generator=generator) + torch.arange(rows)[:, None] % 11 - 6
    scales = (exponents + 7) * 8 if name == "nvfp4" else exponents + 127
    values = table[codes] * (2.0 ** exponents.double()).repeat_interleave(block, 1)
    return _pack(codes, 1 + exponent_bits + mantissa_bits), scales.byte(), values[:, :k]


def _values(exponent_bits, mantissa_bits):
    code, one = torch.arange(2 ** (exponent_bits + mantissa_bits)), 2**mantissa_bits
    exponent, bias = code // one, 2 ** (exponent_bits - 1) - 1
    magnitudes = ((exponent > 0) + code.double() % one / one) * 2.0 ** (exponent.clamp(min=1) - bias).double()
    return torch.cat([magnitudes, -magnitudes])


def _pack(codes, bits):
    stream = codes[..., None] >> torch.arange(bits) & 1
    return (stream.reshape(len(codes), -1, 8) << torch.arange(8)).sum(-1).byte()
