"""Operands whose products are known: decoded by ml_dtypes and multiplied in float64."""

import ml_dtypes
import numpy as np
import torch

import tl_blockscaled as bs
from tests.oracles import rules
from tl_blockscaled.formats import get_format

ELEMENTS = torch.from_numpy(np.arange(16, dtype=np.uint8).view(ml_dtypes.float4_e2m1fn).astype(np.float64))
SCALES = torch.from_numpy(np.arange(128, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float64))

# 0.5, 1, 1.5 and 2: sums of a few thousand such products fit float32's 24 bits.
EXACT_SCALE_BYTES = torch.tensor([0x30, 0x38, 0x3C, 0x40], dtype=torch.uint8)


def operand(codes, scales, tensor_scale=None, k=None):
    """A QuantizedTensor and its float64 values, from one code per element and row-major scale bytes."""
    k = codes.shape[-1] if k is None else k
    values = (ELEMENTS[codes.long()] * SCALES[scales.long()].repeat_interleave(16, -1))[..., :k]
    if tensor_scale is not None:
        values = values * torch.as_tensor(tensor_scale).double()[..., None]
    packed = codes[..., 0::2] | codes[..., 1::2] << 4
    return bs.QuantizedTensor.from_parts(packed, scales, "nvfp4", tensor_scale, values.shape), values


def exact_operand(rows, k, seed, tensor_scale=None):
    generator = torch.Generator().manual_seed(seed)
    blocks = -(-k // 16)
    codes = torch.randint(16, (rows, blocks * 16), generator=generator, dtype=torch.uint8)
    scales = EXACT_SCALE_BYTES[torch.randint(4, (rows, blocks), generator=generator)]
    return operand(codes, scales, tensor_scale, k)


def exact_activations(kind, rows, k, seed):
    """Small integers as a tensor of dtype `kind`, or an exact NVFP4 operand; and their float64 values."""
    if kind == "nvfp4":
        return exact_operand(rows, k, seed, 0.25)
    values = torch.randint(-8, 9, (rows, k), generator=torch.Generator().manual_seed(seed))
    return values.to(kind), values.double()


def values_of(q):
    """The float64 values of a QuantizedTensor, from its bytes."""
    packed = q.codes.cpu()
    codes = torch.stack([packed & 15, packed >> 4], -1).flatten(-2)
    tensor_scale = None if q.tensor_scale is None else q.tensor_scale.cpu()
    return operand(codes, q.scale_bytes().cpu(), tensor_scale, q.shape[-1])[1]


def exact_in(format, rows, k, seed):
    """An operand of any format, and its float64 values. Even an FP8 tensor core sums 128 products exactly."""
    format, generator = get_format(format), np.random.default_rng(seed)
    bits, blocks = format.element.bits, (rows, format.blocks(k))
    if bits == 4:
        codes = generator.integers(16, size=(rows, format.padded(k)), dtype=np.uint8)
    else:
        values = generator.integers(-2, 3, size=(rows, format.padded(k)))
        codes = values.astype(rules.ELEMENTS[format.name]).view(np.uint8)
    exponents = torch.from_numpy(generator.integers(-1, 1, size=blocks) + np.arange(rows)[:, None] % 3)
    zero_points = None
    if format.name == "uint4":
        scales = (2.0**exponents).to(format.scale.precision)
        zero_points = torch.from_numpy(generator.integers(16, size=blocks))
    elif format.name in ("int4", "fp8", "fp8_block"):
        signs = torch.from_numpy(generator.choice([1, -1 if format.name == "int4" else 1], size=blocks))
        scales = (signs * 2.0**exponents).to(format.scale.dtype)
    else:
        scales = (0x38 + 8 * exponents if format.name == "nvfp4" else 127 + exponents).byte()
    packed = np.packbits((codes[..., None] >> np.arange(bits) & 1).reshape(rows, -1), -1, bitorder="little")
    q = bs.QuantizedTensor.from_parts(
        torch.from_numpy(packed), scales, format, shape=(rows, k), zero_points=zero_points
    )
    return q, torch.from_numpy(rules.values_of(q))
