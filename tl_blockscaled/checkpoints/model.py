"""`load_model`: a checkpoint as a transformers model whose linear layers stay quantized."""

import warnings
from typing import Any

import torch

from ..formats import NVFP4, Format
from ..nn.linear import Linear, activation_format
from ..nn.model import is_plain_linear
from ..ops.quantize import dequantize
from ..tensor import QuantizedTensor
from .checkpoint import Checkpoint, Device, Origin, read_origin
from .entry import input_scale_of
from .errors import fault, first_line, require
from .files import CONFIG, GENERATION_CONFIG, Source, find
from .saving import AUTO, Activations, without_quantization
from .settings import Settings

_KV_CACHE_SCALES = (".k_scale", ".v_scale", ".q_scale")


def load_model(
    source: Source,
    device: Device = "cpu",
    dtype: torch.dtype | None = None,
    *,
    activations: Activations = AUTO,
    revision: str | None = None,
) -> Any:
    """The transformers model in a folder or on Hugging Face, with a `Linear` for each quantized layer.

    Those layers are never held unquantized. `dtype` is for everything else, and defaults to the config's.
    `activations` is a format or None; by default each layer has what the checkpoint's config gives it.

    Quantized weights that are no `nn.Linear`'s, such as stacked experts, are dequantized, with a warning.
    """
    require("transformers")
    return build_model(read_origin(source, revision), device, dtype, activations)


def build_model(origin: Origin, device: Device, dtype: torch.dtype | None, activations: Activations) -> Any:
    model_class, config = _class_and_config(origin)
    dtype = dtype or config.dtype or torch.float32
    tensors = Checkpoint(origin, "cpu")
    quantized = [name for name, entry in origin.entries.items() if isinstance(entry.kind, Format)]
    kept = [name for name in quantized if len(origin.entries[name].shape) == 2]
    model, layers = _with_stand_ins(model_class, config, dtype, origin, kept)
    if len(layers) < len(kept):
        del model
        model, layers = _with_stand_ins(model_class, config, dtype, origin, list(layers))
    if others := [name for name in quantized if name not in layers]:
        warnings.warn(
            f"{len(others)} quantized tensors, such as {others[0]!r}, are not the weights of an nn.Linear, "
            f"and are held as {dtype}",
            stacklevel=3,
        )
    for name, path in layers.items():
        weight, bias = tensors[name], model.get_submodule(path).bias
        assert isinstance(weight, QuantizedTensor)
        format = activation_format(origin.activations_of(name) if activations == AUTO else activations)
        # Only NVFP4 has use for a fixed scale, and one that was fitted to another format is no good to it.
        is_fixed = format == NVFP4 and origin.entries[name].activations in (None, NVFP4.name)
        scale: Any = tensors.get(input_scale_of(name)) if is_fixed else None
        if bias is not None:
            bias.data = bias.data.to(device)
        model.set_submodule(path, Linear(weight.to(device), bias, format, scale))
    if model.can_generate() and (file := find(origin.folder, GENERATION_CONFIG)):
        model.generation_config = type(model.generation_config).from_dict(Settings.read(file).values)
    return model.to(device).eval()


def _class_and_config(origin: Origin) -> tuple[Any, Any]:
    transformers, settings = require("transformers"), origin.config
    if settings is None:
        raise fault(origin.files[0], f"there is no {CONFIG} to build a model from; `load` gives the tensors")
    model_type = settings.word("model_type")
    if model_type not in transformers.CONFIG_MAPPING:
        raise fault(
            settings.file, f"transformers {transformers.__version__} has no model_type {model_type!r}"
        )
    config_class = transformers.CONFIG_MAPPING[model_type]
    # Those keys can name code on the Hub.
    values = {
        key: value for key, value in without_quantization(settings).items() if "_implementation" not in key
    }
    known = {name.lower(): name for name in ("torch_dtype", *dir(config_class))}
    values = {known.get(key.lower(), key): value for key, value in values.items()} | {
        "model_type": model_type
    }
    values |= {key: settings.word(key) for key in ("dtype", "torch_dtype") if settings.word(key)}
    try:
        config = config_class.from_dict(values)
    except Exception as error:  # Each config validates itself in its own way.
        raise fault(settings.file, f"transformers refuses it: {first_line(error)}") from error
    for name in settings.names("architectures"):
        found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found, config
    for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
        if config_class in mapping:
            return mapping[config_class], config
    raise fault(settings.file, "its 'architectures' names no model that transformers has")


def _with_stand_ins(
    model_class: Any, config: Any, dtype: torch.dtype, origin: Origin, kept: list[str]
) -> tuple[Any, dict[str, str]]:
    """The model with one shared element for each weight in `kept`, and the linear layers that those are in.

    transformers renames, ties and merges tensors as it loads them, so a stand-in is found by its address.
    """
    stand_ins = {name: torch.zeros((), dtype=dtype).expand(origin.entries[name].shape) for name in kept}
    input_scales = {input_scale_of(name) for name, entry in origin.entries.items() if entry.flavors}
    state = dict(stand_ins)
    for name, entry in origin.entries.items():
        if name not in state and name not in input_scales and not name.endswith(_KV_CACHE_SCALES):
            value = entry.read()
            state[name] = dequantize(value, dtype) if isinstance(value, QuantizedTensor) else value
            if config.model_type == "gpt_oss" and entry.flavors and len(entry.shape) == 3:
                state[name] = state[name].mT.contiguous()
    options = {"dtype": dtype, "output_loading_info": True, "ignore_mismatched_sizes": True}
    model, report = model_class.from_pretrained(None, config=config, state_dict=state, **options)
    _check_report(report, origin)
    names = {stand_in.data_ptr(): name for name, stand_in in stand_ins.items()}
    users: dict[str, list[str]] = {}
    for path, parameter in model.named_parameters(remove_duplicate=False):
        if parameter.data_ptr() in names:
            users.setdefault(names[parameter.data_ptr()], []).append(path.rpartition(".")[0])
    return model, {
        name: paths[0]
        for name, paths in users.items()
        if len(paths) == 1 and is_plain_linear(model.get_submodule(paths[0]))
    }


def _check_report(report: dict[str, Any], origin: Origin) -> None:
    assert origin.config is not None
    for name, found, wanted in sorted(report["mismatched_keys"]):
        file = origin.entries[name].file if name in origin.entries else origin.config.file
        raise fault(file, f"its shape is {list(found)}, and {CONFIG} says {list(wanted)}", name)
    for name in sorted(report["missing_keys"]):
        raise fault(origin.config.file, "the model has this tensor, and the checkpoint does not", name)
    for name in sorted(report["unexpected_keys"]):
        if name in origin.entries and origin.entries[name].flavors:
            raise fault(origin.entries[name].file, f"the model in {CONFIG} has no such layer", name)
