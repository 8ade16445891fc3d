"""AMD's matrix instructions and the chained engine, restated from their manuals. Imports nothing of ours."""

import ml_dtypes
import numpy as np

MFMA_NUMBERS = {"mxfp8": 0, "mxfp8_e5m2": 1, "mxfp6_e2m3": 2, "mxfp6_e3m2": 3, "mxfp4": 4}
BITS = {"mxfp8": 8, "mxfp8_e5m2": 8, "mxfp6_e2m3": 6, "mxfp6_e3m2": 6, "mxfp4": 4}


def operand_position(k, bits, lane, e):
    """The row and k of element `e`, for an instruction this deep."""
    i, h = lane % 16, lane // 16
    if k == 128:
        return i, 16 * h + e % 16 + 64 * (e // 16) if bits == 8 else 32 * h + e
    if k == 16 and bits == 16:
        return i, 4 * h + e % 4 + 8 * (e // 4)
    return i, 8 * h + e


def sum_position(lanes, lane, register):
    return (4 if lanes == 64 else 8) * (lane // 16) + register, lane % 16


def scale_position(lane, byte):
    """The row and block, among 32 by 8, where tile [m, k] has the byte `m % 2 + 2 * (k % 2)`."""
    return 16 * (byte % 2) + lane % 16, 4 * (byte // 2) + lane // 16


def stored_offset(rows, n, k):
    slab, k = k // 32, k % 32
    within = 64 * (n % 8) + 16 * (k // 2 % 4) + 8 * (n // 8 % 2) + 4 * (k // 8 % 2) + 2 * (k // 16) + k % 2
    return 32 * rows * slab + 512 * (n // 16) + within


def stored(weights):
    out = np.empty(weights.size, np.uint8)
    out[stored_offset(len(weights), *np.indices(weights.shape))] = weights.view(np.uint8)
    return out


def prepared(weights):
    rows, k = weights.shape
    slots = [weights[row, 16 * chunk : 16 * chunk + 16] for chunk in range(k // 16) for row in range(rows)]
    return np.concatenate(slots).view(np.uint8)


def fragment_position(tile, lane, r, b):
    return 16 * tile + lane // 4 + 8 * (r % 2), 2 * (lane % 4) + b % 2 + 16 * (b // 2) + 8 * (r // 2)


def phase(weights, image, round_steps=False):
    """float32 [tokens, rows], one k16 instruction at a time."""
    sums = np.zeros((len(image), len(weights)), np.float32)
    for k in range(0, weights.shape[1], 16):
        product = image[:, k : k + 16].astype(np.float64) @ weights[:, k : k + 16].astype(np.float64).T
        sums = (sums + product).astype(np.float32)
        if round_steps and k % 32:
            sums = sums.astype(np.float16).astype(np.float32)
    return sums


def staged(sums):
    with np.errstate(over="ignore"):
        return np.clip(sums.astype(np.float16), -448, 448).astype(ml_dtypes.float8_e4m3fn)


def activation(x):
    """Of float16. float64 holds each FMA's exact result, so each rounds once."""
    x = x.astype(np.float64)
    y = np.clip(x, -2, 2)
    slope = (0.412109375 - 0.0810546875 * np.abs(y)).astype(np.float16)
    return (x * (0.5 + y * slope).astype(np.float16)).astype(np.float16)
