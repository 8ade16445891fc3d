"""Holds the kernels' twins in plain PyTorch. CPU tensors run them, and they trust their arguments."""

from .dequantize import dequantize
from .linear import linear
from .quantize import quantize

__all__ = ["dequantize", "linear", "quantize"]
