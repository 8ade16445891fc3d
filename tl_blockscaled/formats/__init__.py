"""What the bits mean: element types, scale types and the formats made of them."""

from .format import FORMATS, MIN_TENSOR_SCALE, NVFP4, Format, get_format
from .minifloat import E2M1, UE4M3, Minifloat
from .packing import pack_codes, unpack_codes

__all__ = [
    "E2M1",
    "FORMATS",
    "MIN_TENSOR_SCALE",
    "NVFP4",
    "UE4M3",
    "Format",
    "Minifloat",
    "get_format",
    "pack_codes",
    "unpack_codes",
]
