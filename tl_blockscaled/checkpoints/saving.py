"""`save`."""

import json
import math
import os
import shutil
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from ..formats import NVFP4, Format
from ..nn.linear import Linear, activation_format
from ..nn.model import fused_groups
from ..nn.state import WEIGHT_KEYS
from ..tensor import QuantizedTensor, as_tensor_scale
from . import flavors
from .atomic import is_single_file, staged
from .checkpoint import Origin, origin_of, read_origin
from .claims import QUANTIZATION_KEYS
from .entry import INPUT_SCALE, Value, input_scale_of, layer_of
from .files import CONFIG, GENERATION_CONFIG, MODELOPT_CONFIG, Source, companions, find, locate_config
from .schemes import COMPRESSED_TENSORS, MODELOPT
from .settings import Settings
from .shards import SHARD_BYTES, Shards, write_json

AUTO = "auto"

Activations = str | Format | None

_HEAD = "lm_head"


class UnsharedScales(UserWarning):
    pass


@dataclass
class Model:
    """What there is to save."""

    tensors: Mapping[str, Value]
    activations_of: Callable[[str], Activations]
    config: dict[str, Any] | None = None
    folder: Path | None = None
    """Where its tokenizer is."""
    other_configs: dict[str, dict[str, Any]] = field(default_factory=dict)

    @staticmethod
    def from_origin(tensors: Mapping[str, Value], origin: Origin) -> "Model":
        return Model(
            tensors, origin.activations_of, origin.config.values if origin.config else None, origin.folder
        )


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
    A checkpoint that is already there is replaced all at once, and other files in the folder stay.

    `config` is the model's own: a dict, a transformers config, or a folder or model name whose config and
    tokenizer are copied. A transformers model, and the result of `load`, bring theirs.

    `activations` is the format that the config gives every quantized layer's input, or None. By default each
    layer keeps its own. NVFP4 activations need the layer's `input_scale`.
    """
    write(as_model(tensors, config), path, flavor, activations, shard_bytes)


def as_model(tensors: Mapping[str, Value] | torch.nn.Module, config: Any = None) -> Model:
    if isinstance(tensors, torch.nn.Module):
        model = _from_module(tensors)
    elif not isinstance(tensors, Mapping):
        raise TypeError(f"save takes a model, or a dict of tensors by name, not {type(tensors).__name__}")
    elif origin := origin_of(tensors):
        model = Model.from_origin(tensors, origin)
    else:
        model = Model(tensors, lambda name: NVFP4 if _has_nvfp4_inputs(tensors, name) else None)
    if isinstance(config, str | os.PathLike):
        file = locate_config(config)
        model.config = Settings.read(file).values
        model.folder = file.parent if file.name.lower() == CONFIG else None
    elif hasattr(config, "to_json_string"):
        model.config = json.loads(config.to_json_string())
    elif isinstance(config, Mapping):
        model.config = dict(config)
    elif config is not None:
        raise TypeError(f"config is a dict, a transformers config or a path, not {type(config).__name__}")
    return model


def write(
    model: Model,
    path: Source,
    flavor: str,
    activations: Activations = AUTO,
    shard_bytes: int = SHARD_BYTES,
    tick: Callable[[], object] = lambda: None,
) -> None:
    """`tick` is called after each tensor."""
    flavor, target = flavors.check_flavor(flavor), Path(os.path.expanduser(path))
    if not isinstance(shard_bytes, int) or shard_bytes < 1:
        raise ValueError(f"shard_bytes must be a positive int, not {shard_bytes!r}")
    if not os.fspath(path) or target.suffix.lower() in (".gguf", ".bin", ".pt", ".pth"):
        raise ValueError(f"cannot save as {os.fspath(path)!r}; name a folder, or a .safetensors file")
    if not (names := list(model.tensors)) or not all(isinstance(name, str) for name in names):
        raise ValueError("there must be at least one tensor to save, and each must have a string for a name")
    with staged(target) as folder:
        writer = _Writer(
            model, flavor, activations, Shards(folder, math.inf if is_single_file(target) else shard_bytes)
        )
        for name in names:
            writer.add(name)
            tick()
        writer.finish(folder, target)
        # Plain tensors may have names that mean something else to a reader.
        read_origin(folder)


class _Writer:
    def __init__(self, model: Model, flavor: str, activations: Activations, shards: Shards) -> None:
        self._shards = shards
        self._model, self._flavor, self._activations = model, flavor, activations
        self._pairs: dict[str, flavors.Pair] = {}
        self._tensor_scales: dict[str, float] = {}
        self._plain_matrices: list[str] = []
        self._input_scales: list[str] = []
        self._stacks: list[str] = []

    def add(self, name: str) -> None:
        if name.endswith(f".{INPUT_SCALE}"):
            self._input_scales.append(name)
            return
        value = self._model.tensors[name]
        own = self._model.activations_of(name) if self._activations == AUTO else self._activations
        try:
            if isinstance(value, QuantizedTensor):
                self._add_quantized(name, value, activation_format(own))
            else:
                self._add_plain(name, value)
        except ValueError as error:
            raise ValueError(f"cannot save {name!r}: {error}") from None

    def _add_plain(self, name: str, tensor: torch.Tensor) -> None:
        if not isinstance(tensor, torch.Tensor):
            raise TypeError(f"cannot save {name!r}: it is a {type(tensor).__name__}, not a tensor")
        if name.rpartition(".")[2] in WEIGHT_KEYS - {"weight"}:
            raise ValueError("it is from a quantized model's state_dict; pass the model itself")
        if tensor.ndim == 2 and name.endswith(".weight"):
            self._plain_matrices.append(layer_of(name))
        self._shards.add({name: tensor}, {})

    def _add_quantized(self, name: str, w: QuantizedTensor, activations: Format | None) -> None:
        self._pairs[name] = w.format, activations
        flavors.check_pair(self._flavor, self._pairs[name])
        if w.ndim != 2:
            self._stacks.append(name)
        metadata: dict[str, str] = {}
        parts = flavors.weight_parts(self._flavor, name, w, metadata)
        if flavors.needs_input_scale(self._flavor, activations, w.format):
            scale = self._model.tensors.get(input_scale_of(name))
            if not isinstance(scale, torch.Tensor):
                raise ValueError(
                    f"{self._flavor} needs a fixed {INPUT_SCALE} for {activations} activations, and it has "
                    "none; calibrate the model, or save with activations=None"
                )
            as_tensor_scale(scale.cpu(), (), torch.device("cpu"))
            parts |= flavors.input_scale_parts(self._flavor, name, scale, metadata)
        if w.format.has_tensor_scale:
            self._tensor_scales[layer_of(name)] = flavors.one_tensor_scale(w)
        self._shards.add(parts, metadata)

    def finish(self, folder: Path, target: Path) -> None:
        for name in sorted(set(self._input_scales) - set(map(input_scale_of, self._pairs))):
            self._add_plain(name, self._model.tensors[name])  # type: ignore[arg-type]
        self._warn_of_unshared_scales()
        if experts := [name for name in self._tensor_scales if "experts" in name.split(".")]:
            warnings.warn(
                f"transformers 5.27 drops the tensor scales of NVFP4 experts such as {experts[0]!r}, and "
                "gives wrong logits; load them with load_model, or quantize to mxfp4 or int4",
                stacklevel=4,
            )
        if self._stacks and self._model.config:
            warnings.warn(
                f"{self._flavor} is for matrices, so other tools may not read {self._stacks[0]!r}",
                stacklevel=4,
            )
        # A head that is tied to the embedding has no tensor of its own.
        ignore = sorted({*self._plain_matrices, _HEAD} - set(map(layer_of, self._pairs)))
        quantization = {}
        if self._pairs:
            quantization[QUANTIZATION_KEYS[0]] = flavors.quantization_config(
                self._flavor, self._pairs, ignore
            )
        if is_single_file(target):
            self._shards.finish({key: json.dumps(value) for key, value in quantization.items()})
            return
        self._shards.finish({})
        for name, values in self._model.other_configs.items():
            write_json(folder / name, values)
        if self._model.folder and self._model.folder.is_dir():
            for file in companions(self._model.folder):
                shutil.copyfile(file, folder / file.name)
        write_json(folder / CONFIG, self._model_config(target) | quantization)
        if self._pairs and self._flavor == MODELOPT:
            write_json(folder / MODELOPT_CONFIG, flavors.modelopt_config(self._pairs, ignore))

    def _model_config(self, target: Path) -> dict[str, Any]:
        config = self._model.config
        if config is None and target.is_dir() and (earlier := find(target, CONFIG)):
            config = Settings.read(earlier).values
        config = without_quantization(Settings(target / CONFIG, config or {}))
        if f"{_HEAD}.weight" in self._pairs and config:
            config["tie_word_embeddings"] = False
        return config

    def _warn_of_unshared_scales(self) -> None:
        scales = self._tensor_scales
        if groups := [group for group in fused_groups(scales) if len({scales[name] for name in group}) > 1]:
            warnings.warn(
                f"{', '.join(groups[0])} have different tensor scales (such groups: {len(groups)}). They are "
                "saved exactly, but an engine that fuses them keeps one scale and gives wrong results. "
                "Quantize them with one tensor_scale, as quantize_model(share_scales=True) does.",
                UnsharedScales,
                stacklevel=5,
            )


def without_quantization(config: Settings) -> dict[str, Any]:
    values = config.without(*QUANTIZATION_KEYS)
    if isinstance(values.get("text_config"), dict):
        values["text_config"] = config.section("text_config").without(*QUANTIZATION_KEYS)
    return values


def _has_nvfp4_inputs(tensors: Mapping[str, Value], name: str) -> bool:
    return input_scale_of(name) in tensors and getattr(tensors[name], "format", None) == NVFP4


def _from_module(module: torch.nn.Module) -> Model:
    layers = {
        f"{name}.".lstrip("."): layer
        for name, layer in module.named_modules(remove_duplicate=False)
        if isinstance(layer, Linear)
    }
    state = module.state_dict()
    tensors: dict[str, Value] = dict(state)
    for prefix, layer in layers.items():
        if type(layer).forward is not Linear.forward:
            raise TypeError(f"{prefix}weight is one part of a {type(layer).__name__}; save before splitting")
        for key in WEIGHT_KEYS:
            tensors.pop(prefix + key, None)
        tensors[f"{prefix}weight"] = layer.weight
    for copy, original in getattr(module, "all_tied_weights_keys", {}).items():
        if copy in state and original in state and state[copy].data_ptr() == state[original].data_ptr():
            del tensors[copy]
    activations = {f"{prefix}weight": layer.activations for prefix, layer in layers.items()}
    model = Model(dict(sorted(tensors.items())), activations.get)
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
