"""Lets transformers, PEFT and vLLM use quantized layers. Importing this imports none of them."""

from . import adapters
from .config import BlockScaledConfig
from .dequantizing import dequantize_model
from .generation import quantized_cache

adapters.watch_for_lora()

__all__ = ["BlockScaledConfig", "dequantize_model", "quantized_cache"]
