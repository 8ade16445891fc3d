"""Plain PyTorch twins of the kernels. They are also the CPU back end, and trust their arguments."""

from .dequantize import dequantize
from .linear import linear
from .quantize import quantize

__all__ = ["dequantize", "linear", "quantize"]
