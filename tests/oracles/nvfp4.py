"""NVFP4's scale rules in NumPy and ml_dtypes, and the K-major chunk as cuBLAS documents it."""

import ml_dtypes
import numpy as np

E4M3_VALUES = np.arange(0x7F, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def chunk_offset(row, col, cols):
    chunk = row // 128 * -(-cols // 4) + col // 4
    return chunk * 512 + row % 32 * 16 + row % 128 // 32 * 4 + col % 4


def chunked(scales):
    """Row-major [rows, cols] as flat K-major chunks, padded with zeros."""
    rows, cols = scales.shape
    storage = np.zeros(-(-rows // 128) * -(-cols // 4) * 512, scales.dtype)
    storage[chunk_offset(*np.indices(scales.shape), cols)] = scales
    return storage


def e2m1(x):
    return x.clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).view(np.uint8)


def e4m3(x):
    return x.clip(0, 448).astype(ml_dtypes.float8_e4m3fn).view(np.uint8)


def e4m3_ceil(x):
    return np.searchsorted(E4M3_VALUES, x.clip(0, 448)).astype(np.uint8)


def quantize(x, rule, tensor_scale=None):
    """Packed codes, row-major scale bytes and the tensor scale of a float32 matrix."""
    if tensor_scale is None:
        tensor_scale = max(np.abs(x[np.isfinite(x)]).max(initial=0) / np.float32(2688), 2.0**-120)
    g = np.asarray(tensor_scale, np.float32).reshape(-1, 1, 1)
    blocks = np.pad(x, ((0, 0), (0, -x.shape[1] % 16))).reshape(len(x), -1, 16)
    finite = np.isfinite(blocks).all(-1, keepdims=True)
    blocks = np.where(finite, blocks, np.float32(0))
    largest = np.abs(blocks).max(-1, keepdims=True)
    with np.errstate(all="ignore"):
        wanted = largest / np.float32(6) / g
        if rule == "nearest":
            scales = e4m3(wanted.clip(min=2.0**-6))
            elements = blocks * (1 / g / E4M3_VALUES[scales])
        else:
            scales = e4m3_ceil(wanted)
            elements = blocks / (E4M3_VALUES[scales] * g)
    codes = e2m1(np.where((largest > 0) & (scales > 0), elements, np.float32(0))).reshape(len(x), -1)
    scales = np.where(finite, scales, np.uint8(0x7F))[..., 0]
    return codes[:, 0::2] | codes[:, 1::2] << 4, scales, np.asarray(tensor_scale, np.float32)
