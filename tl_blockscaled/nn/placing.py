"""Puts quantized modules into a model: one by one as they are rounded, or all at once after distilling."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from itertools import product
from typing import Any

import torch

from .batches import Batch
from .calibration import observe
from .distilling import Distilled
from .experts import Experts
from .layer_quantizer import LayerQuantizer, Outcome
from .module import QuantizedModule
from .replacing import paths_by_id, set_parameters
from .wide_experts import is_llama4_block

_SUITED = ("use_nested_tensor", "activation_relu_or_gelu", "_tied_weights_keys")
"""`_suit` sets these attributes."""


def quantize_layers(
    model: torch.nn.Module,
    names: list[str],
    quantizer: LayerQuantizer,
    tensor_scales: Mapping[str, torch.Tensor],
    calibration: Iterable[Batch] | None,
) -> Iterator[Outcome]:
    """Replaces each layer in turn, so that its float weights are freed before the next is rounded."""
    samples = (
        ((name, None) for name in names)
        if calibration is None
        else observe(model, names, calibration, quantizer.rotations)
    )
    paths = paths_by_id(model)
    for name, seen in samples:
        old = model.get_submodule(name)
        weights, outcome = quantizer.round(name, old, tensor_scales.get(name), seen)
        put_layer(model, paths[id(old)], quantizer.in_place_of(old, weights, outcome))
        yield outcome


def put_distilled(model: torch.nn.Module, quantizer: LayerQuantizer, distilled: Distilled) -> list[Outcome]:
    """Changes all or nothing, since the new weights are right only beside the new norms."""
    paths = paths_by_id(model)
    with ExitStack() as undo:
        set_parameters(model, distilled.parameters, undo)
        for owner, name in product(model.modules(), _SUITED):
            if hasattr(owner, name):
                undo.callback(setattr, owner, name, getattr(owner, name))
        for outcome in distilled.outcomes:
            old = model.get_submodule(outcome.name)
            # The new layer takes these hooks over, and drops those that compute a weight.
            undo.callback(old._forward_pre_hooks.update, old._forward_pre_hooks.copy())
            for path in paths[id(old)]:
                parent = model.get_submodule(path.rpartition(".")[0])
                undo.callback(object.__setattr__, parent, "__class__", type(parent))
                undo.callback(model.set_submodule, path, old)
            new = quantizer.in_place_of(old, distilled.weights.pop(outcome.name), outcome)
            put_layer(model, paths[id(old)], new)
        undo.pop_all()
    return distilled.outcomes


def put_layer(model: torch.nn.Module, paths: Iterable[str], layer: torch.nn.Module) -> None:
    """Also makes Llama 4's block route its tokens, where it would give every token to every expert."""
    for path in paths:
        model.set_submodule(path, layer)
        names = path.split(".")
        for depth in range(len(names)):
            _suit(model.get_submodule(".".join(names[:depth])), ".".join(names[depth:]), layer)
        if isinstance(layer, Experts) and is_llama4_block(
            block := model.get_submodule(path.rpartition(".")[0])
        ):
            from .llama4 import SparseLlama4Moe

            block.__class__ = SparseLlama4Moe


def _suit(owner: Any, path: str, layer: torch.nn.Module) -> None:
    """Keeps a module from going around the layer that it has at `path`."""
    # These fast paths would hand the layer a nested tensor, or multiply a wide weight themselves.
    if isinstance(owner, torch.nn.TransformerEncoder):
        owner.use_nested_tensor = False
    if isinstance(owner, torch.nn.TransformerEncoderLayer):
        owner.activation_relu_or_gelu = 0
    # transformers' `tie_weights` would put an embedding in the place of a quantized weight.
    ties = getattr(owner, "_tied_weights_keys", None)
    if isinstance(layer, QuantizedModule) and isinstance(ties, dict) and f"{path}.weight" in ties:
        owner._tied_weights_keys = {key: source for key, source in ties.items() if key != f"{path}.weight"}
