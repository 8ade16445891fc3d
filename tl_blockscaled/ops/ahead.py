"""Builds the kernels of all a model's layers at once, when the first of them finds that it lacks one."""

import weakref
from contextlib import suppress
from typing import Any

import torch

from ..runtime import Target, start, target_of
from ..tensor import QuantizedTensor
from .operands import FLOAT_DTYPES

LAYERS: weakref.WeakSet[Any] = weakref.WeakSet()
"""These are the layers that are alive. Each has a `weight`, and a `_spec(dtype)` that gives a `LayerSpec`."""


def start_layer(layer: Any, x: torch.Tensor) -> None:
    """Starts the GEMMs of a layer that quantizes `x`, so that they do not wait for its quantizer."""
    if (
        x.dtype in FLOAT_DTYPES
        and x.numel()
        and x.shape[-1:] == layer.weight.shape[-1:]
        and layer.weight.rows
    ):
        target, m = target_of(x.device), x.numel() // x.shape[-1]
        with suppress(TypeError, ValueError):  # The call itself will say why nothing serves it.
            if start(layer._spec(x.dtype).recipes(target, m)):
                start_other_layers(layer.weight, x.dtype, target, m)


def start_other_layers(w: QuantizedTensor, dtype: torch.dtype, target: Target, m: int) -> None:
    """If `w` is a layer's, the others will soon need their kernels for `m` tokens, and then those for one."""
    quantized = (each for each in list(LAYERS) if isinstance(each.weight, QuantizedTensor))
    layers = [each for each in quantized if each.weight.device == w.device and 0 not in each.weight.shape]
    if any(each.weight._signature() == w._signature() for each in layers):
        specs = {each._spec(dtype) for each in layers}
        for rows in dict.fromkeys((m, 1)):
            for spec in specs:
                with suppress(TypeError, ValueError):  # That layer's own call will say why nothing serves it.
                    start(spec.recipes(target, rows))
