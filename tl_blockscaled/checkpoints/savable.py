"""Gathers what there is to save from a module, a checkpoint or tensors by name."""

import json
import os
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..formats import NVFP4, Format
from ..nn.experts import Experts
from ..nn.linear import Linear
from ..nn.module import QuantizedModule, activation_format
from ..nn.parallel import ParallelExperts
from ..tensor import QuantizedTensor
from .architecture import Architecture
from .checkpoint import Origin, origin_of
from .entry import Deferred, Value, input_scale_of
from .expert_names import has_gpt_oss_form
from .files import (
    CONFIG,
    GENERATION_CONFIG,
    companions,
    locate_config,
)
from .kv_cache import KvCache
from .saving_experts import ExpertTensors, in_whole_blocks
from .settings import Settings

AUTO = "auto"

_COMPILED = "_orig_mod"
"""Where the result of torch.compile holds its module."""

Activations = str | Format | None


@dataclass
class Savable:
    """The tensors and the configs that are to be saved."""

    tensors: Mapping[str, Value]
    activations_of: Callable[[str], Activations]
    config: dict[str, Any] | None = None
    companions: Callable[[], Mapping[str, Path]] = dict
    """Its tokenizer and the like, by name."""
    other_configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    kv_cache: KvCache | None = None
    unquantized_layers: list[str] = field(default_factory=list)
    architecture: Architecture | None = None
    """The architecture of its config, if someone has built that already."""
    experts: dict[str, Experts] = field(default_factory=dict)
    """Modules that are not among `tensors` yet, as their names depend on the config and the flavor."""
    is_gpt_oss: bool = False
    """Whether its quantized tensors are stacks, to be written in gpt-oss's own form."""

    @staticmethod
    def from_origin(tensors: Mapping[str, Value], origin: Origin) -> "Savable":
        config = origin.config.values if origin.config else None
        return Savable(
            tensors, origin.activations_of, config, origin.own_companions, kv_cache=origin.kv_cache
        )


def as_savable(tensors: Mapping[str, Value] | torch.nn.Module, config: Any = None) -> Savable:
    if isinstance(tensors, torch.nn.Module):
        model = _from_module(_unwrapped(tensors))
    elif not isinstance(tensors, Mapping):
        raise TypeError(f"save takes a model, or a dict of tensors by name, not {type(tensors).__name__}")
    elif origin := origin_of(tensors):
        model = Savable.from_origin(tensors, origin)
    else:
        model = Savable(tensors, lambda name: NVFP4 if _has_nvfp4_inputs(tensors, name) else None)
    if isinstance(config, str | os.PathLike):
        file = locate_config(config)
        model.config = Settings.read(file).values
        model.companions = lambda: companions(file.parent if file.name.lower() == CONFIG else None)
    elif hasattr(config, "to_json_string"):
        model.config = json.loads(config.to_json_string())
    elif isinstance(config, Mapping):
        model.config = dict(config)
    elif config is not None:
        raise TypeError(f"config is a dict, a transformers config or a path, not {type(config).__name__}")
    return model


def add_experts(model: Savable, flavor: str, activations: Activations) -> None:
    config = Settings(Path(CONFIG), model.config or {})
    model.architecture = architecture = Architecture.if_known(config)
    others, layers, of_others = model.tensors, model.experts, model.activations_of
    pairs = [
        (w.format, each.activations if activations == AUTO else activation_format(activations))
        for each in layers.values()
        for w in (each.gate_up, each.down)
    ]
    model.is_gpt_oss = (
        architecture is not None
        and has_gpt_oss_form(flavor, config.word("model_type"), pairs)
        and layers.keys() == architecture.experts.keys()
        and all(map(in_whole_blocks, layers.values()))
        and not any(isinstance(value, QuantizedTensor) for value in others.values())
    )
    added = ExpertTensors(layers, architecture, model.is_gpt_oss)
    own_names = {added.published(name): name for name in others}
    readers = {name: partial(others.__getitem__, own) for name, own in own_names.items()} | added.readers
    model.tensors = Deferred({name: readers[name] for name in sorted(readers)})
    model.activations_of = lambda name: (
        added.owners[name].activations if name in added.owners else of_others(own_names[name])
    )


def _has_nvfp4_inputs(tensors: Mapping[str, Value], name: str) -> bool:
    return input_scale_of(name) in tensors and getattr(tensors[name], "format", None) == NVFP4


def _state_without_weights(
    module: torch.nn.Module, layers: Iterable[QuantizedModule]
) -> dict[str, torch.Tensor]:
    """Leaves quantized weights out. A layer gives copies of them, which would double the model's memory."""

    def drop(layer: QuantizedModule, state: dict[str, Any], prefix: str, _: object) -> None:
        # A file has other names for the scales and biases of experts too.
        others = (*layer._INPUTS, "gate_up_bias", "down_bias") if isinstance(layer, Experts) else ()
        for key in (*layer._state_keys(), *others):
            state.pop(prefix + key, None)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_state_dict_post_hook(drop))
        return module.state_dict()


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Takes off DDP and torch.compile, which put a word of their own before every name."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(inner) if (inner := module._modules.get(_COMPILED)) is not None else module


def _own_name(name: str) -> str:
    """Drops the word that torch.compile adds, since parts of a model may be compiled too."""
    return ".".join(word for word in name.split(".") if word != _COMPILED)


def _from_module(module: torch.nn.Module) -> Savable:
    layers = {
        f"{name}.".lstrip("."): layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, Linear)
    }
    experts = {
        _own_name(name): layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, Experts)
    }
    for name, each in experts.items():
        if isinstance(each, ParallelExperts):
            raise TypeError(f"{name or 'this'} is one part of a layer's experts; save before splitting")
    state = _state_without_weights(module, [*layers.values(), *experts.values()])
    tensors: dict[str, Value] = dict(state)
    for prefix, layer in layers.items():
        if type(layer).forward is not Linear.forward:
            raise TypeError(f"{prefix}weight is one part of a {type(layer).__name__}; save before splitting")
        tensors[f"{prefix}weight"] = layer.weight
    for copy, original in getattr(module, "all_tied_weights_keys", {}).items():
        if copy in state and original in state and state[copy].data_ptr() == state[original].data_ptr():
            del tensors[copy]
    activations = {_own_name(f"{prefix}weight"): layer.activations for prefix, layer in layers.items()}
    model = Savable({_own_name(name): tensors[name] for name in sorted(tensors)}, activations.get)
    model.experts = {name or "experts": each for name, each in experts.items()}
    model.unquantized_layers = [
        _own_name(name)
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, torch.nn.Linear) and not isinstance(layer, Linear)
    ]
    described: Any = module
    if hasattr(getattr(module, "config", None), "to_json_string"):
        model.config = json.loads(described.config.to_json_string())
        model.config |= {
            "architectures": [type(module).__name__],
            "dtype": str(described.dtype).removeprefix("torch."),
        }
    if getattr(module, "generation_config", None) is not None:
        model.other_configs[GENERATION_CONFIG] = json.loads(described.generation_config.to_json_string())
    return model
