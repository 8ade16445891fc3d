"""PTX's types, as NumPy has them."""

import ml_dtypes
import numpy as np

TYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "ue4m3": ml_dtypes.float8_e4m3fn,
    "ue8m0": ml_dtypes.float8_e8m0fnu,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "tf32": np.float32,
    "f32": np.float32,
    "s8": np.int8,
    "u8": np.uint8,
    "s32": np.int32,
}


def codes_of(values, name):
    values = np.asarray(values).astype(TYPES[name])
    return values.view(f"u{values.itemsize}").astype(np.uint32)


def values_of(codes, name):
    return codes.astype(f"u{np.dtype(TYPES[name]).itemsize}").view(TYPES[name]).astype(np.float64)
