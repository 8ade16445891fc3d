"""Block-scaled quantizers and GEMMs, written in TileLang."""

from . import layouts
from .formats import NVFP4, Format
from .ops.compiled import Gemm, compile_gemm
from .ops.explain import explain
from .ops.linear import linear
from .ops.prepare import prepare
from .ops.quantize import dequantize, quantize
from .tensor import QuantizedTensor, cat

__all__ = [
    "NVFP4",
    "Format",
    "Gemm",
    "QuantizedTensor",
    "cat",
    "compile_gemm",
    "dequantize",
    "explain",
    "layouts",
    "linear",
    "prepare",
    "quantize",
]
