"""Turns a vLLM layer's loaded parameters into a layer of ours, and on a reload writes to that in place."""

import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from vllm.config import get_current_vllm_config_or_none
from vllm.model_executor.utils import replace_parameter

from ...tensor import QuantizedTensor
from . import NAME
from .storage import Extent, Part, Storage


class Holding:
    """A mixin for a method, of which vLLM makes one for each layer."""

    def _begin(self, storage: Storage, name: str) -> None:
        self.storage, self._name = storage, name
        config = get_current_vllm_config_or_none()
        self._is_dummy = config is not None and config.load_config.load_format == "dummy"
        if config is not None:
            _check_options(config)

    def _loaded(self, layer: torch.nn.Module, parts: list[Part], stack: str = "") -> dict[str, torch.Tensor]:
        needed = (part for part in parts if part.extent is not Extent.NOTHING)
        tensors = {part.name: getattr(layer, stack + part.name).data for part in needed}
        if self._is_dummy:
            # vLLM's random values are no scales.
            return {name: torch.ones_like(tensor) for name, tensor in tensors.items()}
        for name, tensor in tensors.items():
            if tensor.dtype == torch.float32 and tensor.isnan().any():
                raise ValueError(f"{stack}{name} is missing from the checkpoint, or holds NaN")
        return tensors

    @contextmanager
    def _processing(self) -> Iterator[None]:
        try:
            # These tensors are written to again, in whichever mode a reload runs.
            with torch.inference_mode(False), torch.no_grad(), warnings.catch_warnings():
                warnings.filterwarnings("error", ".*could not be loaded in place")
                yield
        except UserWarning:
            raise RuntimeError(
                f"{self._name}: the new weights need another layout than the first had, and vLLM's graphs "
                "would go on reading the old ones; restart the server with the new checkpoint"
            ) from None
        except (TypeError, ValueError) as error:
            raise ValueError(f"{self._name}: {error}") from error
        self._is_dummy = False


def _check_options(config: Any) -> None:
    """Refuses the options that work on a layer's parameters, since kernels read what is made of those."""
    offload = config.offload_config
    if offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size:
        raise ValueError(f"--quantization {NAME} cannot offload weights; leave that option out")
    if "sharded" in (load_format := str(config.load_config.load_format)):
        raise ValueError(f"--quantization {NAME} cannot load the format {load_format}; serve the checkpoint")


def blank(part: Part, shape: tuple[int, ...]) -> torch.Tensor:
    """Makes a parameter to load into. A scale starts as NaN, so that one that never arrives is noticed."""
    if part.extent is Extent.NOTHING:
        return torch.empty(0)
    is_scale = part.dtype == torch.float32
    return torch.full(shape, math.nan, dtype=part.dtype) if is_scale else torch.zeros(shape, dtype=part.dtype)


def ignore(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> bool:
    """Loads a tensor that nothing needs."""
    return True


def release(layer: torch.nn.Module, parts: list[Part], held: QuantizedTensor, stack: str = "") -> None:
    """Leaves one copy of the weights.

    The codes' parameter shares the memory that kernels read, which is large enough for a direct reload to
    load into. The other parameters are emptied.
    """
    codes, *others = parts
    getattr(layer, stack + codes.name).data = held._flatten()[0][0]
    for part in others:
        old = getattr(layer, stack + part.name)
        replace_parameter(layer, stack + part.name, old.new_empty(0))
