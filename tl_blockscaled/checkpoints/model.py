"""`load_model`: a checkpoint as a transformers model whose linear layers and experts stay quantized."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from ..formats import NVFP4, Format
from ..nn import earlier_states
from ..nn.experts import Experts
from ..nn.input_transform import InputTransform
from ..nn.linear import Linear
from ..nn.module import activation_format
from ..nn.placing import put_layer
from ..nn.replacing import take_over
from ..nn.state import HIDDEN_SCALE, INPUT_KEYS, INPUT_SCALE, is_codes_key
from ..nn.wide_experts import BIASES, STACKS, WideExperts
from ..ops.quantize import dequantize
from ..tensor import QuantizedTensor
from .architecture import TRANSPOSED_EXPERTS, Architecture, class_and_config, conv1d_weights
from .checkpoint import Checkpoint, Device, Origin, read_origin
from .entry import input_scale_of, inputs_of, layer_of
from .errors import fault, require
from .expert_names import ExpertNames, find_experts
from .expert_values import can_stay_packed, read_packed
from .files import CONFIG, GENERATION_CONFIG, Source, find
from .savable import AUTO, Activations
from .schemes import AWQ
from .settings import Settings

_KV_CACHE_PARTS = (".k_scale", ".v_scale", ".q_scale", ".k_bias", ".v_bias")


def load_model(
    source: Source,
    device: Device = "cpu",
    dtype: torch.dtype | None = None,
    *,
    activations: Activations = AUTO,
    revision: str | None = None,
) -> Any:
    """The transformers model in a folder or on Hugging Face, with a `Linear` for each quantized layer.

    Quantized experts become `Experts`. Neither is ever held unquantized. `dtype` is for everything else, and
    defaults to the config's.
    `activations` is a format or None; by default each layer has what the checkpoint's config gives it.

    Quantized weights that neither can hold, such as experts with no gate, are dequantized, with a warning.
    """
    require("transformers")
    return build_model(read_origin(source, revision), device, dtype, activations)


def build_model(origin: Origin, device: Device, dtype: torch.dtype | None, activations: Activations) -> Any:
    builder = _Builder(origin, dtype)
    generation = Settings.read(file).values if (file := find(origin.folder, GENERATION_CONFIG)) else None
    tensors = Checkpoint(origin, "cpu")
    kept = [name for name in builder.quantized if builder.may_stay_quantized(name)]
    model, layers = builder.with_stand_ins(kept)
    while len(layers) < len(kept):
        del model
        model, layers = builder.with_stand_ins(kept := list(layers))
    if others := [name for name in builder.quantized if name not in layers and name not in builder.of_packed]:
        warnings.warn(
            f"{len(others)} quantized tensors, such as {others[0]!r}, are not the weights of an nn.Linear "
            "that the model only calls, nor of gated experts that are all quantized alike, and are held as "
            f"{builder.dtype}",
            stacklevel=3,
        )
    for name, paths in layers.items():
        weight, old = tensors[name], model.get_submodule(paths[0])
        assert isinstance(weight, QuantizedTensor)
        format, is_fixed = _activations_of(name, origin, activations)
        scale: Any = tensors.get(input_scale_of(name)) if is_fixed else None
        _move_biases(old, ["bias"], device)
        new = Linear(weight.to(device), old.bias, format, scale, **_transform_steps(name, origin))
        put_layer(model, paths, take_over(new, old))
    for names in builder.packed:
        old = model.get_submodule(names.layer)
        put_layer(model, [names.layer], _packed(names, old, origin, device, activations))
    if builder.packed:
        earlier_states.allow_wide_experts(model)
    if model.can_generate() and generation is not None:
        model.generation_config = type(model.generation_config).from_dict(generation)
    return model.to(device).eval()


def _transform_steps(name: str, origin: Origin) -> dict[str, Any]:
    """Reads what the file holds of the `InputTransform` of that weight's layer."""
    entries = {key: origin.entries.get(f"{layer_of(name)}.{key}") for key in INPUT_KEYS if key != INPUT_SCALE}
    return {key: entry.read() for key, entry in entries.items() if entry}


def _move_biases(layer: torch.nn.Module, names: Iterable[str], device: Device) -> None:
    """Moves them in place, since a bias may be tied. Only the meta device needs a new parameter."""
    for name in names:
        if (bias := layer._parameters.get(name)) is None:
            continue
        if (moved := bias.data.to(device)).is_meta:
            setattr(layer, name, torch.nn.Parameter(moved, bias.requires_grad))
        else:
            bias.data = moved


def _activations_of(name: str, origin: Origin, asked: Activations) -> tuple[Format | None, bool]:
    """Gives the format of a layer's activations, and says whether to take the file's scale for them."""
    format = activation_format(origin.activations_of(name) if asked == AUTO else asked)
    # Only NVFP4 has use for a fixed scale, and one that was fitted to another format is no good to it.
    return format, format == NVFP4 and origin.entries[name].activations in (None, NVFP4.name)


def _packed(names: ExpertNames, old: Any, origin: Origin, device: Device, asked: Activations) -> Experts:
    wide: Any = WideExperts.of(old)
    tensors: Mapping[str, Any] = Checkpoint(origin, "cpu")
    _move_biases(old, BIASES, device)
    gate_up, down = (each.to(device) for each in read_packed(names, wide, tensors))
    format, is_fixed = _activations_of(names.down[0], origin, asked)
    experts = Experts._in_place_of(wide, gate_up, down, format)
    scales = {}
    for key, weights in ((INPUT_SCALE, names.gate_up), (HIDDEN_SCALE, names.down)) if is_fixed else ():
        # Tokens are quantized once for all their experts, and the largest scale clips none of them.
        if found := [tensors[name].amax() for name in map(input_scale_of, weights) if name in tensors]:
            scales[key] = torch.stack(found).amax()
    experts._set_inputs(scales)
    return experts


class _Builder:
    def __init__(self, origin: Origin, dtype: torch.dtype | None) -> None:
        if origin.config is None:
            raise fault(
                origin.files[0], f"there is no {CONFIG} to build a model from; `load` gives the tensors"
            )
        _refuse_state_dict(origin)
        self._origin = origin
        self._model_class, self._config = class_and_config(origin.config)
        self.dtype = dtype or self._config.dtype or torch.float32
        self.quantized = [name for name, entry in origin.entries.items() if isinstance(entry.kind, Format)]
        self._architecture = Architecture(*class_and_config(origin.config))
        self._conv1d = conv1d_weights(self.quantized, self._architecture, self._config.model_type)
        stacks = [name for name in self.quantized if len(origin.entries[name].shape) == 3]
        self._turned = self._turned_among(self._conv1d) | self._turned_among(
            stacks if self._config.model_type in TRANSPOSED_EXPERTS else []
        )
        shapes = {name: entry.shape for name, entry in origin.entries.items()}
        experts = find_experts(shapes, self._architecture)
        self.packed = [each for each in experts if can_stay_packed(each, origin.entries)]
        self.of_packed = {name for each in self.packed for name in each.names}
        self._unplaced = [
            each
            for each in experts
            if each.down[0] not in self.of_packed and not self._architecture.destination_of(each.down[0])
        ]
        """Wide experts that the file holds one by one, where transformers looks only for stacks."""
        self._of_experts = self.of_packed.union(*(each.names for each in self._unplaced))

    def may_stay_quantized(self, name: str) -> bool:
        is_matrix = len(self._origin.entries[name].shape) == 2 and name not in self._of_experts
        return is_matrix and (name in self._turned or name not in self._conv1d)

    def with_stand_ins(self, kept: list[str]) -> tuple[Any, dict[str, list[str]]]:
        """The model with one shared element for each weight in `kept`, and the layers that those are in.

        transformers renames, ties and merges tensors as it loads them, so a stand-in is found by its address.
        """
        entries = self._origin.entries
        stand_ins = {name: torch.zeros((), dtype=self.dtype).expand(entries[name].shape) for name in kept}
        of_inputs = {each for name in self.quantized for each in inputs_of(name)}
        state = self._state_of_experts()
        for name in entries:
            if name in stand_ins:
                state[name] = stand_ins[name].mT if name in self._turned else stand_ins[name]
            elif name not in of_inputs and name not in self._of_experts and not self._is_of_kv_cache(name):
                state[name] = self._read_unquantized(name)
        options = {"dtype": self.dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
        model, report = self._model_class.from_pretrained(
            None, config=self._config, state_dict=state, **options
        )
        _check_report(report, self._origin)
        names = {stand_in.data_ptr(): name for name, stand_in in stand_ins.items()}
        users: dict[str, list[str]] = {}
        for path, parameter in model.named_parameters(remove_duplicate=False):
            if parameter.data_ptr() in names:
                users.setdefault(names[parameter.data_ptr()], []).append(path.rpartition(".")[0])
        found = self._architecture.survey
        possible = {model.get_submodule(name) for name in found.layers if name not in found.impossible}
        return model, {
            name: paths
            for name, paths in users.items()
            if possible.issuperset(map(model.get_submodule, paths))
        }

    def _state_of_experts(self) -> dict[str, torch.Tensor]:
        """Gives the experts' stacks under the model's own names.

        Packed ones have stand-ins of one element.
        """
        state, wide = {}, self._architecture.experts
        for layer, stack in ((each.layer, stack) for each in self.packed for stack in STACKS):
            shape = getattr(wide[layer].module, stack).shape
            state[f"{layer}.{stack}"] = torch.zeros((), dtype=self.dtype).expand(shape)
        for each in self._unplaced:
            gates, ups, downs = (
                torch.stack([self._read_unquantized(name).to(self.dtype) for name in names])
                for names in zip(*each.matrices, strict=True)
            )
            stacks = wide[each.layer].as_parameters(gates, ups, downs)
            state |= {f"{each.layer}.{name}": stack for name, stack in stacks.items()}
        return state

    def _is_of_kv_cache(self, name: str) -> bool:
        """Asks the model too, since some have parameters of those names."""
        return name.endswith(_KV_CACHE_PARTS) and self._architecture.destination_of(name) is None

    def _read_unquantized(self, name: str) -> torch.Tensor:
        if not isinstance(value := self._origin.entries[name].read(), QuantizedTensor):
            return value
        if steps := _transform_steps(name, self._origin):
            values = InputTransform(**steps).folded_into(dequantize(value)).to(self.dtype)
        else:
            values = dequantize(value, self.dtype)
        return values.mT.contiguous() if name in self._turned else values

    def _turned_among(self, names: Iterable[str]) -> set[str]:
        """Of weights that the model holds as [..., K, N], gives those that the file holds transposed.

        That is all of them, unless someone quantized them just as they lay. The shape of an oblong one tells.
        """
        for name in names:
            shape, place = self._origin.entries[name].shape, self._architecture.destination_of(name)
            if place and shape[-1] != shape[-2] and shape == self._architecture.shape_of(place):
                return set()
        return set(names)


def _refuse_state_dict(origin: Origin) -> None:
    for name in filter(is_codes_key, origin.entries):
        raise fault(
            origin.entries[name].file,
            "this is a quantized model's state_dict, as save_pretrained writes it, and no checkpoint; give "
            "it to load_state_dict of a model that is quantized in the same way, and write that with `save`",
            name,
        )


def _check_report(report: dict[str, Any], origin: Origin) -> None:
    assert origin.config is not None
    for name, found, wanted in sorted(report["mismatched_keys"]):
        file = origin.entries[name].file if name in origin.entries else origin.config.file
        raise fault(file, f"its shape is {list(found)}, and {CONFIG} says {list(wanted)}", name)
    for name in sorted(report["missing_keys"]):
        raise fault(origin.config.file, "the model has this tensor, and the checkpoint does not", name)
    quantized = {layer_of(name) for name, entry in origin.entries.items() if entry.flavors}
    is_awq = any(AWQ in entry.flavors for entry in origin.entries.values())
    for name in sorted(report["unexpected_keys"]):
        if is_awq and name in origin.entries and name.endswith(".scales"):
            raise fault(origin.entries[name].file, "AWQ's scales on an activation are not supported", name)
        if name in origin.entries and origin.entries[name].flavors:
            raise fault(origin.entries[name].file, f"the model in {CONFIG} has no such layer", name)
        # Such as a rotation or a low-rank branch, without which the layer is wrong.
        if name in origin.entries and not quantized.isdisjoint(name.rsplit(".", up)[0] for up in (1, 2)):
            raise fault(origin.entries[name].file, "this part of a quantized layer is not supported", name)
