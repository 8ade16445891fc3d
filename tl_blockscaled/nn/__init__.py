"""Quantized layers, and what puts them into a model."""

from .feedback import quantize_calibrated
from .linear import Linear
from .model import quantize_model
from .parallel import ColumnParallelLinear, RowParallelLinear

__all__ = ["ColumnParallelLinear", "Linear", "RowParallelLinear", "quantize_calibrated", "quantize_model"]
