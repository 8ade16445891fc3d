"""Reads the unquantized layers that can be quantized: `nn.Linear`, and GPT-2's Conv1D."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.utils import parametrize
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

_CONV1D = ("transformers.pytorch_utils", "Conv1D.forward")
_PLAIN_FORWARDS = (
    ("torch.nn.modules.linear", "Linear.forward"),
    ("transformers.models.falcon.modeling_falcon", "FalconLinear.forward"),
    _CONV1D,
)
"""The `forward` methods that are just a product and a bias. They go by name, as transformers is optional."""

REPARAMETRIZATIONS = (WeightNorm, SpectralNorm, BasePruningMethod)
"""Hooks that compute `weight` before each call. A quantized layer holds their result."""


def is_conv1d(layer: object) -> bool:
    """Says whether it is GPT-2's linear layer, whose weight is [K, N]."""
    return any((kind.__module__, f"{kind.__name__}.forward") == _CONV1D for kind in type(layer).__mro__)


def is_linear_layer(layer: object) -> bool:
    return isinstance(layer, torch.nn.Linear) or is_conv1d(layer)


def is_transposed(layer: torch.nn.Module) -> bool:
    """Says whether its weight is [K, N]. A `TrainingLinear` keeps that of a Conv1D as it is."""
    return is_conv1d(layer) or getattr(layer, "_is_transposed", False)


def has_own_forward(layer: torch.nn.Module) -> bool:
    # accelerate wraps `forward`, and keeps the one that it found.
    forward = vars(layer).get("_old_forward", layer.forward)
    name = getattr(forward, "__module__", None), getattr(forward, "__qualname__", None)
    if name not in _PLAIN_FORWARDS or getattr(forward, "__self__", None) is not layer:
        return True
    is_stored = (
        "weight" in layer._parameters or "weight" in layer._buffers or parametrize.is_parametrized(layer)
    )
    # Otherwise a hook may set it before each call, in a way that is not known here.
    hooks = layer._forward_pre_hooks.values()
    return bool(hooks) and not is_stored and not any(isinstance(hook, REPARAMETRIZATIONS) for hook in hooks)


def shape_of(layer: Any) -> tuple[int, int]:
    return (layer.nf, layer.weight.shape[0]) if is_conv1d(layer) else (layer.out_features, layer.in_features)


@contextmanager
def for_inference(model: torch.nn.Module) -> Iterator[None]:
    """Turns off gradients and training, and afterwards gives each module its own mode back."""
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        yield


def matrix_of(layer: Any) -> torch.Tensor:
    """Gives the weights [N, K] that the layer would multiply by now, in inference."""
    with for_inference(layer):
        for hook in layer._forward_pre_hooks.values():
            if isinstance(hook, REPARAMETRIZATIONS):
                hook(layer, ())
        return layer.weight.T if is_transposed(layer) else layer.weight


def as_linear(layer: Any) -> torch.nn.Linear:
    """Gives the layer itself, or for a Conv1D an nn.Linear that shares its memory."""
    if not is_conv1d(layer):
        return layer
    return linear_view(layer.weight.detach().T, layer.bias, layer.weight.requires_grad)


def linear_view(weight: torch.Tensor, bias: torch.nn.Parameter | None, trains: bool) -> torch.nn.Linear:
    view: Any = torch.nn.Linear(weight.shape[1], len(weight), device="meta")
    view.weight, view.bias = torch.nn.Parameter(weight, trains), bias
    return view
