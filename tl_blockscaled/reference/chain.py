"""Two chained GEMMs in plain PyTorch."""

from collections.abc import Callable

import torch

from ..formats import Format
from ..formats.rules import tensor_scale_target
from ..tensor import QuantizedTensor
from .dequantize import dequantize
from .fused import token_scales
from .linear import linear
from .quantize import quantize

SLICE = 256
"""The columns of the hidden layer that one block holds, and that share a tensor scale unless one is given."""

ACTIVATIONS: dict[str | None, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": torch.nn.functional.relu,
    "silu": torch.nn.functional.silu,
    "gelu": torch.nn.functional.gelu,
}


def chained_linear(
    a: torch.Tensor | QuantizedTensor,
    weights: tuple[QuantizedTensor, QuantizedTensor],
    biases: tuple[torch.Tensor | None, torch.Tensor | None],
    activation: str | None,
    format: Format,
    hidden_scale: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    hidden, rule = ACTIVATIONS[activation](linear(a, weights[0], biases[0], torch.float32)), format.rules[0]
    for part in hidden.split(SLICE, -1):
        scale = hidden_scale
        if scale is None and format.has_tensor_scale:
            scale = token_scales(part, tensor_scale_target(format, rule))
        part.copy_(dequantize(quantize(part, format, rule, scale), torch.float32))
    return linear(hidden, weights[1], biases[1], out_dtype)
