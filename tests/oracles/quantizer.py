"""What a `Quantizer` asks, restated in NumPy and plain integers, one block and one element at a time."""

import math
from functools import cache

import ml_dtypes
import numpy as np

from tests.oracles.rules import ELEMENTS, mx_exponent, rounded

F32 = np.float32


def philox(counter, key, rounds=7):
    (c0, c1, c2, c3), (k0, k1) = counter, key
    for _ in range(rounds):
        (high0, low0), (high1, low1) = divmod(0xD2511F53 * c0, 2**32), divmod(0xCD9E8D57 * c2, 2**32)
        c0, c1, c2, c3 = high1 ^ c1 ^ k0, low1, high0 ^ c3 ^ k1, low0
        k0, k1 = (k0 + 0x9E3779B9) % 2**32, (k1 + 0xBB67AE85) % 2**32
    return c0, c1, c2, c3


def uniforms(seed, rows, k):
    """float64 [rows, k], from 0 to below 1."""
    key = seed % 2**32, seed % 2**64 >> 32
    words = [[philox((run, row, 0, 0), key) for run in range(-(-k // 16))] for row in range(rows)]
    drawn, columns = np.array(words, "<u4").view("u1").reshape(rows, -1), np.arange(k)
    return drawn[:, columns] / 2**8 + drawn[:, columns ^ 1] / 2**16


@cache
def grid(kind):
    """The finite values of an 8-bit or 16-bit type that are not negative, in order."""
    bits = min(ml_dtypes.finfo(kind).bits, 15)
    with np.errstate(invalid="ignore"):
        values = np.arange(2**bits, dtype=f"u{np.dtype(kind).itemsize}").view(kind).astype(np.float64)
    return np.unique(np.abs(values[np.isfinite(values)]))


def rounded_up(value, format):
    """The least scale of that magnitude or more."""
    if format.scale.name == "float32":
        return float(value)
    kinds = {
        "ue4m3": ml_dtypes.float8_e4m3fn,
        "ue8m0": ml_dtypes.float8_e8m0fnu,
        "bfloat16": ml_dtypes.bfloat16,
    }
    scales = grid(kinds.get(format.scale.name, np.float16))
    return math.copysign(scales[min(np.searchsorted(scales, abs(value)), len(scales) - 1)], value)


def scale_and_quotients(block, format, rule, tensor_scale, given, is_stochastic):
    """Of a float32 block that is finite and not zero."""
    name, largest, g = format.name, np.abs(block).max(), F32(tensor_scale)
    if rule == "given":
        scale = rounded_up(given, format)
    elif name == "nvfp4" and rule == "nearest":
        scale = F32(np.clip(largest / F32(6) / g, 2**-6, 448).astype(ml_dtypes.float8_e4m3fn))
        return scale, block * (F32(1) / g / scale)
    elif name.startswith("mx"):
        scale = 2.0 ** mx_exponent(block.astype(np.float64), name, rule)
    elif name == "int4" and rule == "nearest":
        half = ml_dtypes.bfloat16 if format.scale.name == "bfloat16" else np.float16
        scale = float(half(largest / F32(-8 if block.max() == largest else 8)))
    else:
        scale = rounded_up(largest / F32({"nvfp4": 6, "int4": 7}.get(name, 448)) / g, format)
        if name == "nvfp4" and is_stochastic:
            # As if float32's exponent had no ends.
            mantissa, exponent = np.frexp(F32(scale) * g)
            return scale, np.ldexp(block, -exponent) * (F32(1) / mantissa * F32(1 + 2**-21))
    return scale, block / (F32(scale) * g)


def with_zero_point(block, format, rule, given, chances):
    """The values of a float32 block in uint4."""
    low, high = F32(min(block.min(), 0)), F32(max(block.max(), 0))
    half = ml_dtypes.bfloat16 if format.scale.name == "bfloat16" else np.float16
    if rule == "nearest":
        scale = F32(half((high - low) / F32(15)))
    else:
        scale = F32(rounded_up((high - low) / F32(14) if given is None else given, format))
    zero = min((np.ceil if rule == "ceil" else np.rint)(-low / scale), F32(15))
    clipped = np.clip((block / scale).astype(np.float64) + zero, 0, 15)
    codes = np.rint(clipped) if chances is None else np.floor((F32(clipped) + F32(16)) + chances) - 16
    return (codes.astype(np.float64) - zero) * scale


def elements(quotients, name, chances):
    """The nearest elements, or with `chances` the next ones up where fraction and chance reach one."""
    if name == "int4":
        clipped = np.clip(quotients, -8, 7)
        return np.rint(clipped) if chances is None else np.floor((clipped + F32(24)) + chances) - 24
    if chances is None:
        return rounded(quotients, name).astype(np.float64)
    steps = grid(ELEMENTS[name])
    magnitudes = np.minimum(np.abs(quotients), steps[-1]).astype(np.float64)
    below = np.minimum(np.searchsorted(steps, magnitudes, "right"), len(steps) - 1) - 1
    # A fraction has the bits that float32's mantissa has beyond the element's.
    unit = 2.0 ** (ml_dtypes.finfo(ELEMENTS[name]).nmant - 23)
    fractions = np.rint((magnitudes - steps[below]) / (steps[below + 1] - steps[below]) / unit) * unit
    return np.copysign(steps[below + (fractions + chances >= 1)], quotients)


def quantized_values(x, quantizer, tensor_scale=1.0, seed=None, given=None):
    """Element x block scale of a matrix, as float64. Blocks with NaN or Inf in them are NaN."""
    x = x.float().numpy().T if quantizer.transposed else x.float().numpy()
    format, height, out = quantizer.format, quantizer.block_rows, np.zeros(x.shape)
    chances, width = None if seed is None else uniforms(seed, *x.shape), format.block_size or x.shape[1]
    for top in range(0, x.shape[0], height):
        for left in range(0, x.shape[1], width):
            at = np.s_[top : top + height, left : left + width]
            own = None if given is None else float(given[top // height, left // width])
            if not np.isfinite(x[at]).all():
                out[at] = np.nan
            elif not x[at].any() or own == 0:
                continue
            elif format.name == "uint4":
                out[at] = with_zero_point(
                    x[at], format, quantizer.rule, own, None if seed is None else chances[at]
                )
            else:
                scale, quotients = scale_and_quotients(
                    x[at], format, quantizer.rule, tensor_scale, own, seed is not None
                )
                out[at] = elements(quotients, format.name, None if seed is None else chances[at]) * scale
    return out
