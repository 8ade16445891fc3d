"""Block-scaled quantizers and GEMMs, written in TileLang."""

from . import layouts
from .formats import NVFP4, Format
from .ops.quantize import dequantize, quantize
from .tensor import QuantizedTensor, cat

__all__ = ["NVFP4", "Format", "QuantizedTensor", "cat", "dequantize", "layouts", "quantize"]
