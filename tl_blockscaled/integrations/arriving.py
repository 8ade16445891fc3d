"""Quantizes a model's weights one at a time as a loader brings them, and afterwards replaces its layers."""

import warnings
from itertools import starmap
from typing import Any

import torch

from ..nn.choosing import choose_layers
from ..nn.layer_quantizer import LayerQuantizer, Outcome, Weights, rotations_for, shared_scale
from ..nn.module import activation_format
from ..nn.placing import put_layer
from ..nn.replacing import paths_by_id
from ..nn.roles import describe_left, fused_groups
from ..nn.wide_experts import STACKS
from .config import BlockScaledConfig


class Arrivals:
    """Layers are quantized in groups: one layer, those that share a tensor scale, or one module of experts.

    A group's wide weights stay in the model until the last of them is there. Then each gives way to a
    stand-in of one element, so that the loader finishes on the model that it expects.
    """

    def __init__(self, model: torch.nn.Module, config: BlockScaledConfig) -> None:
        self.layers, self._left = choose_layers(model, config.filter)
        how, rotations = config._quantizer(), rotations_for(model, self.layers, config.rotation)
        self._quantizer = LayerQuantizer(
            how.format, activation_format(config.activations), how.rule, None, how.block_rows, rotations
        )
        is_shared = config.share_scales and how.format.has_tensor_scale
        shared = fused_groups(self.layers) if is_shared else []
        self._groups = {name: [name] for name in self.layers} | {
            name: each for each in shared for name in each
        }
        self._rounded: dict[str, tuple[Weights, Outcome]] = {}
        self.awaited = {
            f"{name}.{key}" for name in self.layers for key in _keys_of(model.get_submodule(name))
        }
        # The loader has yet to make one parameter of those that are tied.
        tied = getattr(model, "all_tied_weights_keys", {})
        self.awaited -= {*tied, *tied.values()}

    @property
    def bytes_per_element(self) -> float:
        format = self._quantizer.format
        return format.element.bits / 8 + (
            0 if format.per_row else format.scale.dtype.itemsize / format.block_size
        )

    def take(self, model: torch.nn.Module, key: str, tensor: torch.Tensor) -> torch.Tensor:
        """Gives what the model should hold as that parameter."""
        name, _, leaf = key.rpartition(".")
        self.awaited.remove(key)
        if tensor.shape != model.get_parameter(key).shape:
            return tensor  # The loader reports it.
        group = {each: model.get_submodule(each) for each in self._groups[name]}
        setattr(group[name], leaf, _as_loaded(tensor))
        if not any(getattr(layer, each).is_meta for layer in group.values() for each in _keys_of(layer)):
            self._round(group)
            for layer in group.values():
                for each in _keys_of(layer):
                    wide = getattr(layer, each)
                    setattr(layer, each, _as_loaded(wide.new_zeros(()).expand(wide.shape)))
        return getattr(group[name], leaf)

    def finish(self, model: torch.nn.Module) -> None:
        """Weights that were tied, or that the checkpoint lacked, are quantized only now."""
        paths = paths_by_id(model)
        for name in self.layers:
            if name not in self._rounded:
                self._round({each: model.get_submodule(each) for each in self._groups[name]})
            old = model.get_submodule(name)
            put_layer(model, paths[id(old)], self._quantizer.in_place_of(old, *self._rounded.pop(name)))
        if lines := describe_left(self._left):
            warnings.warn(f"BlockScaledConfig left these unquantized: {'; '.join(lines)}", stacklevel=1)

    def _round(self, group: dict[str, torch.nn.Module]) -> None:
        quantizer, scale = self._quantizer, None
        if len(group) > 1:
            scale = shared_scale(starmap(quantizer.matrix, group.items()), quantizer.rule)
        self._rounded |= {name: quantizer.round(name, layer, scale) for name, layer in group.items()}


def _keys_of(layer: torch.nn.Module) -> tuple[str, ...]:
    return STACKS if STACKS[0] in layer._parameters else ("weight",)


def _as_loaded(tensor: torch.Tensor) -> torch.nn.Parameter:
    parameter: Any = torch.nn.Parameter(tensor.detach())
    parameter._is_hf_initialized = True
    return parameter
