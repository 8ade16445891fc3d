"""Builds a checkpoint's model, to learn what a file does not say: modules' classes and their names there."""

import copy
import importlib.util
import warnings
from collections.abc import Iterable
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..nn.float_layers import is_conv1d
from ..nn.survey import Survey, survey
from ..nn.wide_experts import WideExperts
from .claims import without_quantization
from .errors import fault, first_line, require
from .settings import Settings

TRANSPOSED_EXPERTS = ("gpt_oss", "llama4", "llama4_text")
"""These models hold their experts as [experts, K, N]."""

_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_WEIGHTS = (".c_attn.weight", ".q_attn.weight", ".c_proj.weight", ".c_fc.weight")


class Destination(NamedTuple):
    """Where a tensor of a file goes."""

    parameter: str
    is_converted: bool
    """Whether it is joined to others, split or permuted on the way."""

    @property
    def layer(self) -> str:
        return self.parameter.rpartition(".")[0]


class Architecture:
    """The model on the meta device, where it takes no memory."""

    def __init__(self, model_class: Any, config: Any) -> None:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            self.model = model_class._from_config(config)
        self._state = self.model.state_dict()
        self._loading = require("transformers.core_model_loading")
        self._mapping_of = require("transformers.conversion_mapping").get_model_conversion_mapping
        steps = self._mapping_of(self.model)
        kinds = self._loading.WeightRenaming, self._loading.WeightConverter
        self._steps: list[Any] = [[step for step in steps if isinstance(step, kind)] for kind in kinds]
        self._found: dict[str, Destination | None] = {}
        self._patterns: dict[str, str | None] = {}

    @staticmethod
    def if_known(settings: Settings | None) -> "Architecture | None":
        """Gives None if transformers is missing, or cannot build this model."""
        if settings is None or not settings.raw("model_type") or not importlib.util.find_spec("transformers"):
            return None
        try:
            return Architecture(*class_and_config(settings))
        except Exception:  # Each model checks its config in its own way.
            return None

    @cached_property
    def survey(self) -> Survey:
        return survey(self.model)

    @cached_property
    def experts(self) -> dict[str, WideExperts]:
        """The modules that `Experts` can stand in for."""
        found = {name: WideExperts.of(self.model.get_submodule(name)) for name in self.survey.experts}
        return {name: wide for name, wide in found.items() if wide}

    def destination_of(self, name: str) -> Destination | None:
        if name not in self._found:
            self._found[name] = None
            # A name that is already the model's own may be spoilt by renaming.
            for steps in (self._steps, [(), ()]):
                key, pattern = self._loading.rename_source_key(
                    name, *steps, self.model.base_model_prefix, self._state
                )
                if key in self._state:
                    self._found[name], self._patterns[name] = Destination(key, pattern is not None), pattern
                    break
        return self._found[name]

    def conversions_of(self, name: str) -> set[str]:
        """Names the classes of what is done to a tensor on its way."""
        pattern = self._patterns[name] if self.destination_of(name) else None
        converters = (each for each in self._steps[1] if pattern in each.source_patterns)
        return {type(step).__name__ for each in converters for step in each.operations}

    def published_name(self, name: str) -> str:
        """Undoes the renaming of a tensor, as `save_pretrained` does."""
        return self._loading.rename_source_key(name, self._ways_back, ())[0]

    @cached_property
    def _ways_back(self) -> list[Any]:
        prefixing = getattr(self._loading, "PrefixChange", ())
        steps = reversed(self._mapping_of(self.model, add_legacy=False))
        renamings = (step for step in steps if isinstance(step, self._loading.WeightRenaming))
        return [step.reverse_transform() for step in renamings if not isinstance(step, prefixing)]

    def is_filled_by(self, names: Iterable[str]) -> bool:
        """Says whether these tensors include the weight of every layer that is quantized by default."""
        filled = {place.layer for place in map(self.destination_of, names) if place}
        return all(layer in filled for layer in self.survey.layers if layer not in self.survey.left)

    def shape_of(self, destination: Destination) -> tuple[int, ...]:
        return tuple(self._state[destination.parameter].shape)

    def needs_weight_to_load(self, names: Iterable[str]) -> bool:
        """Says whether `from_pretrained` reads the `weight` of these layers as it initializes the model."""
        model = copy.deepcopy(self.model)
        for place in filter(None, map(self.destination_of, names)):
            model.get_submodule(place.layer)._parameters.pop("weight", None)
        for module in model.modules():
            module._is_hf_initialized = False
        try:
            with torch.device("meta"), warnings.catch_warnings(action="ignore"):
                model.initialize_weights()
        except Exception as error:  # Any other comes of the meta device.
            return isinstance(error, AttributeError) and "'weight'" in str(error)
        return False


def conv1d_weights(names: Iterable[str], architecture: Architecture | None, model_type: str) -> set[str]:
    """Picks the weights that the model holds as [K, N]."""
    if architecture is None:
        return {name for name in names if model_type in _CONV1D_MODELS and name.endswith(_CONV1D_WEIGHTS)}
    places = {name: place for name in names if (place := architecture.destination_of(name))}
    return {
        name for name, place in places.items() if is_conv1d(architecture.model.get_submodule(place.layer))
    }


def class_and_config(settings: Settings) -> tuple[Any, Any]:
    transformers = require("transformers")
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
        # transformers has a spelling of its own for Infinity, which Mamba 2's configs hold.
        decoded = getattr(config_class, "_decode_special_floats", copy.deepcopy)(values)
        config = config_class.from_dict(decoded)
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
