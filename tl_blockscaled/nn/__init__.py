"""Quantized layers, and what puts them into a model."""

from .experts import Experts
from .feedback import quantize_calibrated
from .linear import Linear
from .model import quantize_model
from .parallel import ColumnParallelLinear, ParallelExperts, RowParallelLinear
from .training import TrainingLinear
from .training_models import convert_for_inference, convert_for_training

__all__ = [
    "ColumnParallelLinear",
    "Experts",
    "Linear",
    "ParallelExperts",
    "RowParallelLinear",
    "TrainingLinear",
    "convert_for_inference",
    "convert_for_training",
    "quantize_calibrated",
    "quantize_model",
]
