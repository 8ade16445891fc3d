"""Every format's bits and scale rules, restated with NumPy and ml_dtypes one block at a time."""

import math

import ml_dtypes
import numpy as np
import torch

ELEMENTS = {
    "nvfp4": ml_dtypes.float4_e2m1fn,
    "mxfp4": ml_dtypes.float4_e2m1fn,
    "mxfp6_e2m3": ml_dtypes.float6_e2m3fn,
    "mxfp6_e3m2": ml_dtypes.float6_e3m2fn,
    "mxfp8": ml_dtypes.float8_e4m3fn,
    "mxfp8_e5m2": ml_dtypes.float8_e5m2,
    "fp8": ml_dtypes.float8_e4m3fn,
    "fp8_block": ml_dtypes.float8_e4m3fn,
}


def rounded(values, name):
    """The nearest elements, saturating."""
    largest = float(ml_dtypes.finfo(ELEMENTS[name]).max)
    return np.clip(values, -largest, largest).astype(ELEMENTS[name])


def squared_error(block, scale, name):
    return float(((rounded(block / scale, name).astype(np.float64) * scale - block) ** 2).sum())


def mx_exponent(block, name, rule):
    """Of the scale of a float64 block that is finite and not zero."""
    info, largest = ml_dtypes.finfo(ELEMENTS[name]), np.abs(block).max()
    fraction, exponent = math.frexp(largest)
    floor = exponent - math.frexp(float(info.max))[1]
    if rule == "search":
        nearby = [max(max(floor, -127) + step, -127) for step in (-1, 0, 1)]
        return min(nearby, key=lambda each: squared_error(block, 2.0**each, name))
    doubles = {
        "floor": False,
        "ceil": largest > float(info.max) * 2.0**floor,
        "even": round(fraction * 2 ** (info.nmant + 1)) == 2 ** (info.nmant + 1),
    }
    return max(floor + int(doubles[rule]), -127)


def unpacked(row, bits):
    """The codes in a row of bytes, read as one little-endian number."""
    number = int.from_bytes(bytes(row.tolist()), "little")
    return np.array([number >> start & 2**bits - 1 for start in range(0, 8 * len(row), bits)], np.uint8)


def values_of(q):
    """float64 [rows, K], from the bytes of a tensor of two axes."""
    name, scales = q.format.name, q.scale_bytes()
    if name == "uint4":
        # The low byte of each word is the zero point, and the rest is the scale as a float32.
        words = scales.numpy().view(np.uint32)
        elements = np.stack([unpacked(row, 4) for row in q.codes]).astype(np.float64)
        elements -= np.repeat(words % 256, elements.shape[1] // words.shape[1], axis=1)
        scales = torch.from_numpy((words - words % 256).view(np.float32))
    elif name == "int4":
        elements = np.stack([unpacked(row, 4) for row in q.codes]) - 8.0
    else:
        bits = ml_dtypes.finfo(ELEMENTS[name]).bits
        elements = np.stack([unpacked(row, bits) for row in q.codes]).view(ELEMENTS[name]).astype(np.float64)
    if name in ("int4", "uint4", "fp8", "fp8_block"):
        scales = scales.double().numpy()
    else:
        kind = ml_dtypes.float8_e4m3fn if name == "nvfp4" else ml_dtypes.float8_e8m0fnu
        scales = scales.numpy().view(kind).astype(np.float64)
    values = elements * np.repeat(scales, elements.shape[1] // scales.shape[1], axis=1)
    return values[:, : q.shape[1]] * (1 if q.tensor_scale is None else q.tensor_scale.numpy().reshape(-1, 1))
