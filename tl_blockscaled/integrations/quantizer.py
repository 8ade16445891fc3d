"""The quantizer that transformers makes for a `BlockScaledConfig`. Importing this imports transformers."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, auto

from ..checkpoints.claims import read_configs
from ..fusion.overriding import override
from .arriving import Arrivals
from .dequantizing import dequantize_model
from .pages import release_pages
from .pretrained import QuantizedPretrained


class BlockScaledQuantizer(HfQuantizer):
    """Hooks `Arrivals` into `from_pretrained`. Pickled models name this class, so it cannot move."""

    quantization_config: Any
    _arrivals: Any = None
    _files: Sequence[str] = ()

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        """It is asked before there is a model, and again once a map such as "auto" has been worked out."""
        if self._arrivals is not None:
            _check_not_offloaded(self._arrivals.layers, device_map)
        if self.pre_quantized:
            raise ValueError(
                "this config.json has the quant_method 'tl_blockscaled', which is no checkpoint's; write the "
                "model with its own save_pretrained, and read it with load_model"
            )

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._arrivals is not None and param_name in self._arrivals.awaited

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        is_quantized = self.param_needs_quantization(model, param_name)
        return self._arrivals.bytes_per_element if is_quantized else param.element_size()

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._arrivals, self._files)

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: Any, **options: Any) -> None:
        self._files = options.get("checkpoint_files") or ()
        # transformers reads a quant_method that it does not know as if it were no quantization.
        if self._files and (configs := read_configs(Path(self._files[0]).parent, None)):
            raise ValueError(
                f"{str(configs[0].file)!r} says that this model is quantized already; read it with load_model"
            )
        self._arrivals = Arrivals(model, self.quantization_config)
        _check_not_offloaded(self._arrivals.layers, options.get("device_map"))

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        self._arrivals.finish(model)
        self._arrivals = None
        override(model, QuantizedPretrained)
        return model

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        return dequantize_model(model, dtype)


class _Quantize(ConversionOps):
    def __init__(self, arrivals: Arrivals, files: Sequence[str]) -> None:
        self._arrivals, self._files = arrivals, files

    def convert(self, input_dict: dict[str, Any], model: Any, **_: Any) -> dict[str, Any]:
        tensors = {key: each[0] if isinstance(each, list) else each for key, each in input_dict.items()}
        for key in tensors.keys() & self._arrivals.awaited:
            tensors[key] = self._arrivals.take(model, key, tensors[key])
        if all(each.is_cpu for each in tensors.values()):
            release_pages(self._files)
        return tensors


def _check_not_offloaded(layers: list[str], device_map: Any) -> None:
    """Refuses to offload a quantized layer, which accelerate cannot. Beside a GPU, "cpu" means offloaded."""
    if not isinstance(device_map, dict):
        return
    places = {module: str(place) for module, place in device_map.items()}
    offloaded = {"disk"} if set(places.values()) <= {"cpu", "disk"} else {"cpu", "disk"}
    for module, place in places.items():
        start = f"{module}.".lstrip(".")
        inside = (name for name in layers if f"{name}.".startswith(start) or start.startswith(f"{name}."))
        if place in offloaded and (name := next(inside, None)):
            raise ValueError(
                f"the device_map offloads {name!r} to {place!r}, and quantized layers cannot be offloaded; "
                "give the model more memory, or leave that layer out with `filter`"
            )


def register(config: Any) -> None:
    # transformers' own function for the config takes only a subclass of its mixin.
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING[config.quant_method] = config
    auto.AUTO_QUANTIZER_MAPPING[config.quant_method] = BlockScaledQuantizer
