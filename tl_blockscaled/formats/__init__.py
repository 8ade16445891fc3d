"""Says what the bits mean, by element types, scale types and the formats that are made of them."""

from .format import (
    FORMATS,
    FP8,
    FP8_BLOCK,
    GROUP_SIZES,
    INT4,
    INT4_SCALES,
    MIN_TENSOR_SCALE,
    MXFP4,
    MXFP6_E2M3,
    MXFP6_E3M2,
    MXFP8,
    MXFP8_E5M2,
    NVFP4,
    UINT4,
    Element,
    Format,
    GroupSize,
    Scale,
    get_format,
)
from .integer import I4, U4, Integer
from .minifloat import E2M1, E2M3, E3M2, E4M3, E5M2, UE4M3, Minifloat
from .packing import pack_codes, unpack_codes
from .quantizer import GIVEN, Quantizer
from .scales import BFLOAT16, FLOAT16, FLOAT32, UE8M0, FloatScale, PowerOfTwo, ScaleAndZero

__all__ = [
    "FORMATS",
    "FP8",
    "FP8_BLOCK",
    "INT4",
    "MXFP4",
    "MXFP6_E2M3",
    "MXFP6_E3M2",
    "MXFP8",
    "MXFP8_E5M2",
    "NVFP4",
    "UINT4",
    "Format",
    "get_format",
    "pack_codes",
    "unpack_codes",
]
