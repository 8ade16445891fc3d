"""`save`, and the writing of a checkpoint's files."""

import json
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from ..formats import NVFP4, Format
from ..nn.module import activation_format
from ..nn.rotation import checked_rotation
from ..nn.state import INPUT_KEYS, INPUT_SCALE, PRE_QUANT_SCALE, WEIGHT, is_codes_key, possible_keys
from ..tensor import QuantizedTensor, as_tensor_scale
from . import flavors
from .architecture import Architecture
from .atomic import staged
from .checkpoint import Origin, origin_of, read_origin
from .claims import QUANTIZATION_KEYS, without_quantization
from .engines import known_problems
from .entry import Value, input_order_of, input_rotation_of, input_scale_of, inputs_of, pre_quant_scale_of
from .errors import CheckpointError
from .files import (
    CONFIG,
    MODELOPT_CONFIG,
    Source,
    copy_file,
    find,
)
from .kv_cache import as_flavor_stores
from .output import Output, Replace
from .savable import AUTO, Activations, Savable, add_experts, as_savable
from .schemes import COMPRESSED_TENSORS, GPT_OSS, MODELOPT
from .settings import Settings
from .shards import SHARD_BYTES, Shards, write_json
from .written import HEAD, Written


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
    model, output = as_savable(tensors, config), Output.at(path, Replace.CHECKPOINT)
    if model.experts:
        add_experts(model, flavors.check_flavor(flavor), activations)
    # A checkpoint may be rewritten in its own place, but a shard must not take the place of all its fellows.
    if (source := origin_of(tensors)) and not output.is_all_of(source):
        output.check_spares(source)
    write(model, output, flavor, activations, shard_bytes)


def write(
    model: Savable,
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
        self, model: Savable, output: Output, flavor: str, activations: Activations, shards: Shards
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
        if name.rpartition(".")[2] in possible_keys(WEIGHT) or is_codes_key(f".{name}"):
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
        if isinstance(rotation := tensors.get(input_rotation_of(name)), torch.Tensor):
            flavors.check_holds_rotations(self._flavor)
            if w.ndim != 2 or name in written.reordered:
                raise ValueError(
                    "a file holds a rotation only for a matrix whose columns are in their own order"
                )
            parts |= written.rotations.add(name, checked_rotation(rotation.cpu(), w.shape[-1]))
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
        config, architecture = self._config.values, self._written.architecture
        # The setting governs every other tie too, as of an encoder's embedding to its decoder's.
        ties = getattr(architecture and architecture.model, "all_tied_weights_keys", ())
        if f"{HEAD}.weight" in self._written.pairs and config and len(ties) <= 1:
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
        """Yields a warning for each thing that the source's config said, and the new one cannot."""
        if (cache := self._model.kv_cache) and not (self._written.pairs and cache.scheme_for(self._flavor)):
            yield f"{self._flavor} cannot say how the source quantizes its KV cache, so engines will not"
        if self._dropped_scales:
            yield (
                f"{len(self._dropped_scales)} layers, such as {self._dropped_scales[0]!r}, had a fixed "
                f"{INPUT_SCALE}, and now take their activations' scales from each input"
            )
