"""Finds which of a model's layers can be quantized, and which are left unless they are asked for."""

import re
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from .float_layers import has_own_forward, is_linear_layer, shape_of
from .linear import Linear
from .reads import layers_read_by
from .roles import Why, is_stacked, left_by_name, unless_all
from .wide_experts import WideExperts

_ROUTER_CLASS = re.compile(r"(Router|TopKGating)$")
_TOWER_CONFIGS = ("vision_config", "audio_config")


@dataclass(frozen=True)
class Survey:
    """Holds names rather than layers, so that each layer's weights can be freed as soon as it is replaced."""

    layers: list[str]
    """Every unquantized linear layer."""
    impossible: dict[str, Why]
    """The layers that a `Linear` cannot stand in for."""
    left: dict[str, Why]
    """The layers and experts that are left by default, which include the impossible ones."""
    stacks: list[str]
    """Parameters that hold several experts."""
    experts: list[str]
    """The modules with such parameters that `Experts` can stand in for."""

    @property
    def other_stacks(self) -> list[str]:
        return [name for name in self.stacks if name.rpartition(".")[0] not in self.experts]


def survey(model: torch.nn.Module) -> Survey:
    layers = {
        name: module
        for name, module in model.named_modules()
        if is_linear_layer(module) and not isinstance(module, Linear)
    }
    tensors = {name: parameter.shape for name, parameter in model.named_parameters()}
    read = layers_read_by(model)
    impossible = {name: Why.OWN_FORWARD for name, layer in layers.items() if has_own_forward(layer)} | {
        name: Why.READ
        for name, layer in layers.items()
        # nn.MultiheadAttention reads the weights of that class, and never calls it.
        if layer in read or isinstance(layer, NonDynamicallyQuantizableLinear)
    }
    experts = {
        name: module
        for name, module in model.named_modules()
        # PEFT adds an adapter to a stack by writing to the parameter of its `base_layer`.
        if not name.endswith("base_layer") and WideExperts.of(module)
    }
    shapes = {name: shape_of(layer) for name, layer in layers.items()} | dict.fromkeys(experts, (0, 0))
    by_class, roles = _roles_by_class(model), left_by_name(shapes, tensors)
    roles |= {name: by_class[module] for name, module in (layers | experts).items() if module in by_class}
    left = impossible | unless_all(roles, [name for name in shapes if name not in impossible])
    stacks = [name for name, shape in tensors.items() if is_stacked(name, shape)]
    left = {name: left[name] for name in shapes if name in left}
    return Survey(list(layers), impossible, left, stacks, list(experts))


def _roles_by_class(model: Any) -> dict[torch.nn.Module, Why]:
    """Gives the roles that follow from the modules' classes and configs, whatever their names are."""
    config = getattr(model, "config", None)
    towers = {type(getattr(config, key, None)) for key in _TOWER_CONFIGS} - {type(None), dict}
    embeddings = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    head = getattr(model, "get_output_embeddings", lambda: None)()
    roles: dict[torch.nn.Module, Why] = {}
    for module in model.modules():
        if module not in roles and type(vars(module).get("config")) in towers:
            roles |= dict.fromkeys(module.modules(), Why.TOWER)
        if _ROUTER_CLASS.search(type(module).__name__) and not _holds_experts(module):
            roles |= dict.fromkeys(module.modules(), Why.ROUTER)
        # PEFT's wrappers list where their adapters are.
        for name in getattr(type(module), "adapter_layer_names", ()):
            if adapters := module._modules.get(name):
                roles |= dict.fromkeys(adapters.modules(), Why.ADAPTER)
        if module is head or id(module._parameters.get("weight")) in embeddings:
            roles[module] = Why.HEAD
    return roles


def _holds_experts(module: torch.nn.Module) -> bool:
    return any("expert" in name for name in module._modules)
