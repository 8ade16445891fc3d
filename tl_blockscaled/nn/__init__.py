"""Quantized layers, and what puts them into a model."""

from .linear import Linear
from .model import quantize_model

__all__ = ["Linear", "quantize_model"]
