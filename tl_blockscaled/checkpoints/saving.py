"""`save`."""

import json
import math
import os
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ..formats import NVFP4, Format
from ..nn.experts import Experts
from ..nn.linear import Linear, activation_format
from ..nn.parallel import ParallelExperts
from ..nn.state import EXPERTS_KEYS, INPUT_KEYS, INPUT_SCALE, PRE_QUANT_SCALE, WEIGHT_KEYS, is_codes_key
from ..tensor import QuantizedTensor, as_tensor_scale
from . import flavors
from .architecture import Architecture
from .atomic import staged
from .checkpoint import Origin, origin_of, read_origin
from .claims import QUANTIZATION_KEYS, without_quantization
from .engines import known_problems
from .entry import Value, input_order_of, input_scale_of, inputs_of, pre_quant_scale_of
from .errors import CheckpointError
from .expert_names import has_gpt_oss_form
from .expert_values import Deferred
from .files import (
    CONFIG,
    GENERATION_CONFIG,
    MODELOPT_CONFIG,
    Source,
    companions,
    copy_file,
    find,
    locate_config,
)
from .kv_cache import KvCache, as_flavor_stores
from .output import Output, Replace
from .saving_experts import ExpertTensors, in_whole_blocks
from .schemes import COMPRESSED_TENSORS, GPT_OSS, MODELOPT
from .settings import Settings
from .shards import SHARD_BYTES, Shards, write_json
from .written import HEAD, Written

AUTO = "auto"

_COMPILED = "_orig_mod"
"""Where the result of torch.compile holds its module."""

Activations = str | Format | None


@dataclass
class Model:
    """What there is to save."""

    tensors: Mapping[str, Value]
    activations_of: Callable[[str], Activations]
    config: dict[str, Any] | None = None
    companions: Callable[[], Mapping[str, Path]] = dict
    """Its tokenizer and the like, by name."""
    other_configs: dict[str, dict[str, Any]] = field(default_factory=dict)
    kv_cache: KvCache | None = None
    unquantized_layers: list[str] = field(default_factory=list)
    architecture: Architecture | None = None
    """That of its config, if someone has built it already."""
    experts: dict[str, Experts] = field(default_factory=dict)
    """Modules that are not among `tensors` yet, as their names depend on the config and the flavor."""
    is_gpt_oss: bool = False
    """Whether its quantized tensors are stacks, to be written in gpt-oss's own form."""

    @staticmethod
    def from_origin(tensors: Mapping[str, Value], origin: Origin) -> "Model":
        config = origin.config.values if origin.config else None
        return Model(tensors, origin.activations_of, config, origin.own_companions, kv_cache=origin.kv_cache)


def save(
    tensors: Mapping[str, Value] | torch.nn.Module,
    path: Source,
    flavor: str = COMPRESSED_TENSORS,
    *,
    activations: Activations = AUTO,
    config: Any = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a model, or tensors by name, as a "compressed-tensors" or "modelopt" checkpoint.

    `path` is a folder, or a .safetensors file, which holds its quantization config in its metadata.
    A checkpoint that is already there is replaced all at once, and other files in the folder stay. There is a
    warning where vLLM or transformers is known to refuse or misread the result.

    `config` is the model's own: a dict, a transformers config, or a folder or model name whose config and
    tokenizer are copied. A transformers model, and the result of `load`, bring theirs.

    `activations` is the format that the config gives every quantized layer's input, or None. By default each
    layer keeps its own. NVFP4 activations need the layer's `input_scale`.

    `Experts` are written as a matrix for each expert and projection. Where the only quantized weights of a
    gpt-oss are its mxfp4 experts, "compressed-tensors" gives gpt-oss's own form, which is what engines read.
    """
    model, output = as_model(tensors, config), Output.at(path, Replace.CHECKPOINT)
    if model.experts:
        _add_experts(model, flavors.check_flavor(flavor), activations)
    # A checkpoint may be rewritten in its own place, but a shard must not take the place of all its fellows.
    if (source := origin_of(tensors)) and not output.is_all_of(source):
        output.check_spares(source)
    write(model, output, flavor, activations, shard_bytes)


def as_model(tensors: Mapping[str, Value] | torch.nn.Module, config: Any = None) -> Model:
    if isinstance(tensors, torch.nn.Module):
        model = _from_module(_unwrapped(tensors))
    elif not isinstance(tensors, Mapping):
        raise TypeError(f"save takes a model, or a dict of tensors by name, not {type(tensors).__name__}")
    elif origin := origin_of(tensors):
        model = Model.from_origin(tensors, origin)
    else:
        model = Model(tensors, lambda name: NVFP4 if _has_nvfp4_inputs(tensors, name) else None)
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


def _add_experts(model: Model, flavor: str, activations: Activations) -> None:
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


def write(
    model: Model,
    output: Output,
    flavor: str,
    activations: Activations = AUTO,
    shard_bytes: int = SHARD_BYTES,
    tick: Callable[[], object] = lambda: None,
) -> Origin:
    """Gives the headers of what it wrote. `tick` is called after each tensor."""
    flavor = GPT_OSS if model.is_gpt_oss else flavors.check_flavor(flavor)
    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ValueError(f"shard_bytes must be a positive int, not {shard_bytes!r}")
    if not (names := list(model.tensors)) or not all(isinstance(name, str) for name in names):
        raise ValueError("there must be at least one tensor to save, and each must have a string for a name")
    with staged(output) as folder:
        shards = Shards(folder, math.inf if output.is_file else shard_bytes)
        writer = _Writer(model, output, flavor, activations, shards)
        for name in names:
            writer.add(name)
            tick()
        for problem in writer.finish(folder):
            warnings.warn(problem, stacklevel=3)
        # Plain tensors may have names that mean something else to a reader.
        return read_origin(folder)


class _Writer:
    def __init__(
        self, model: Model, output: Output, flavor: str, activations: Activations, shards: Shards
    ) -> None:
        self._model, self._output, self._shards = model, output, shards
        self._flavor, self._activations = flavor, activations
        self._names = set(model.tensors)
        self._config = Settings(output.path / CONFIG, self._model_config())
        architecture = model.architecture or Architecture.if_known(self._config)
        model_type = str(self._config.raw("model_type") or "").lower()
        self._written = Written(flavor, model_type, architecture, model.kv_cache, model.unquantized_layers)
        self._of_inputs: list[str] = []
        self._dropped_scales: list[str] = []

    def add(self, name: str) -> None:
        if name.rpartition(".")[2] in INPUT_KEYS:
            self._of_inputs.append(name)
            return
        value = self._model.tensors[name]
        try:
            if isinstance(value, QuantizedTensor):
                own = self._model.activations_of(name) if self._activations == AUTO else self._activations
                self._add_quantized(name, value, activation_format(own))
            else:
                self._add_plain(name, value)
        except CheckpointError:
            raise
        except ValueError as error:
            raise ValueError(f"cannot save {name!r}: {error}") from None
        self._written.shapes[name] = tuple(value.shape)

    def _add_plain(self, name: str, tensor: Any) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"cannot save {name!r}: it is a {type(tensor).__name__}, not a tensor")
        if name.rpartition(".")[2] in WEIGHT_KEYS - {"weight"} or is_codes_key(f".{name}"):
            raise ValueError("it is from a quantized model's state_dict; pass the model itself")
        if self._model.kv_cache:
            name, tensor = as_flavor_stores(self._flavor, name, tensor, self._names)
        self._shards.add({name: tensor}, {})

    def _add_quantized(self, name: str, w: QuantizedTensor, activations: Format | None) -> None:
        written, tensors = self._written, self._model.tensors
        written.pairs[name] = pair = w.format, activations
        flavors.check_pair(self._flavor, pair)
        metadata: dict[str, str] = {}
        parts = flavors.weight_parts(self._flavor, name, w, metadata)
        if flavors.needs_input_scale(self._flavor, activations, w.format):
            scale = tensors.get(input_scale_of(name))
            if not isinstance(scale, torch.Tensor):
                raise ValueError(
                    f"{self._flavor} needs a fixed {INPUT_SCALE} for {activations} activations, and it has "
                    "none; calibrate the model, or save with activations=None"
                )
            as_tensor_scale(scale.cpu(), (), torch.device("cpu"))
            parts |= flavors.input_scale_parts(self._flavor, name, scale, metadata)
        elif activations and self._activations == AUTO and input_scale_of(name) in self._names:
            self._dropped_scales.append(name)
        if isinstance(smoothing := tensors.get(pre_quant_scale_of(name)), torch.Tensor):
            if (self._flavor, pair) != (MODELOPT, (NVFP4, NVFP4)):
                raise ValueError(
                    f"it has a {PRE_QUANT_SCALE}, which only the flavor modelopt holds, and only for nvfp4 "
                    "weights and activations (NVFP4_AWQ)"
                )
            parts[pre_quant_scale_of(name)] = smoothing
            written.smoothed.add(name)
        if isinstance(order := tensors.get(input_order_of(name)), torch.Tensor):
            parts |= flavors.in_activation_order(name, w, order)
            written.reordered.add(name)
        if flavors.block_rows_of(w) > 1:
            written.in_squares.add(name)
        if w.format.has_tensor_scale:
            written.tensor_scales[name] = flavors.one_tensor_scale(w)
        if written.is_turned_stack(name, w.shape):
            parts = flavors.as_modelopt_experts(name, parts)
        self._shards.add(parts, metadata)

    def finish(self, folder: Path) -> list[UserWarning]:
        """Gives what the user should know."""
        written = self._written
        of_weights = {each for name in written.pairs for each in inputs_of(name)}
        for name in sorted(set(self._of_inputs) - of_weights):
            self._add_plain(name, self._model.tensors[name])
        quantization = {QUANTIZATION_KEYS[0]: written.quantization_config()} if written.pairs else {}
        if self._output.is_file:
            self._shards.finish({key: json.dumps(value) for key, value in quantization.items()})
        else:
            self._shards.finish({})
            self._write_configs(folder, quantization)
        return [*map(UserWarning, self._losses()), *(known_problems(written) if written.pairs else ())]

    def _write_configs(self, folder: Path, quantization: dict[str, Any]) -> None:
        for name, values in self._model.other_configs.items():
            write_json(folder / name, values)
        for name, file in self._model.companions().items():
            copy_file(file, folder / name)
        config = self._config.values
        if f"{HEAD}.weight" in self._written.pairs and config:
            config = config | {"tie_word_embeddings": False}
        write_json(folder / CONFIG, config | quantization)
        if quantization and self._flavor == MODELOPT:
            write_json(folder / MODELOPT_CONFIG, self._written.modelopt_config())

    def _model_config(self) -> dict[str, Any]:
        config, target = self._model.config, self._output.path
        if config is None and target.is_dir() and (earlier := find(target, CONFIG)):
            config = Settings.read(earlier).values
        return without_quantization(Settings(target / CONFIG, config or {}))

    def _losses(self) -> Iterator[str]:
        """What the source's config said, and the new one cannot."""
        if (cache := self._model.kv_cache) and not (self._written.pairs and cache.scheme_for(self._flavor)):
            yield f"{self._flavor} cannot say how the source quantizes its KV cache, so engines will not"
        if self._dropped_scales:
            yield (
                f"{len(self._dropped_scales)} layers, such as {self._dropped_scales[0]!r}, had a fixed "
                f"{INPUT_SCALE}, and now take their activations' scales from each input"
            )


def _has_nvfp4_inputs(tensors: Mapping[str, Value], name: str) -> bool:
    return input_scale_of(name) in tensors and getattr(tensors[name], "format", None) == NVFP4


def _state_without_weights(
    module: torch.nn.Module, layers: Iterable[Linear | Experts]
) -> dict[str, torch.Tensor]:
    """A layer gives copies of its weights, and all of them at once would double the model's memory."""

    def drop(layer: Linear | Experts, state: dict[str, Any], prefix: str, _: object) -> None:
        for key in WEIGHT_KEYS if isinstance(layer, Linear) else EXPERTS_KEYS:
            state.pop(prefix + key, None)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_state_dict_post_hook(drop))
        return module.state_dict()


def _unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """These wrappers put a word of their own before every name."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(inner) if (inner := module._modules.get(_COMPILED)) is not None else module


def _own_name(name: str) -> str:
    """Parts of a model may be compiled too."""
    return ".".join(word for word in name.split(".") if word != _COMPILED)


def _from_module(module: torch.nn.Module) -> Model:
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
    model = Model({_own_name(name): tensors[name] for name in sorted(tensors)}, activations.get)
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
