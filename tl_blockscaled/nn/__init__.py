"""Quantized layers, and what puts them into a model."""

from .feedback import quantize_calibrated
from .linear import Linear
from .model import quantize_model

__all__ = ["Linear", "quantize_calibrated", "quantize_model"]
