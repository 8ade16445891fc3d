"""vLLM's linear layers and output heads, multiplied by `Linear`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
from vllm.model_executor import parameter
from vllm.model_executor.layers.linear import (
    ColumnParallelLinear,
    LinearMethodBase,
    RowParallelLinear,
    register_weight_loader_v2_supported_method,
)

from ...nn.linear import Linear
from ...nn.state import INPUT_SCALE, WEIGHT
from ...ops.prepare import prepare
from .holding import Holding, blank, ignore, release
from .storage import Extent, Part, Storage


@register_weight_loader_v2_supported_method
class BlockScaledLinearMethod(Holding, LinearMethodBase):
    def __init__(self, storage: Storage, name: str) -> None:
        self._begin(storage, name)
        self.held: Any = None

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **attributes: Any,
    ) -> None:
        self._k, self._sizes, self._dtype = input_size_per_partition, output_partition_sizes, params_dtype
        self.storage.check_cut(self._name, self._k, input_size)
        layer.input_size_per_partition = self._k
        # A layer that is cut along N takes its rows from the file's, and passes over any padding.
        rows = (
            None if isinstance(layer, ColumnParallelLinear) else getattr(layer, "org_vocab_size", output_size)
        )
        for part in self.storage.parts(self._k):
            loader = _spreading(attributes["weight_loader"], part.spread, rows)
            layer.register_parameter(part.name, self._parameter(part, loader))

    def process_weights_after_loading(self, layer: Any) -> None:
        storage, parts = self.storage, self.storage.parts(self._k)
        with self._processing():
            loaded = self._loaded(layer, parts)
            weight = storage.weight({k: self._by_row(v) for k, v in loaded.items()}, self._k, self._dtype)
            input_scale = storage.input_scale(loaded)
            if self.held is None:
                self.held = Linear(weight, None, storage.activations, input_scale)
                # No request is to wait for a kernel, and none may be built while a graph is captured.
                prepare(self.held.weight, storage.activations or self._dtype, _bias_of(layer), self._dtype)
            else:
                self.held._overwrite({WEIGHT: weight}, {INPUT_SCALE: input_scale})
            release(layer, parts, self.held.weight)

    def apply(self, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return self.held._multiply(x, bias, x.dtype)

    def _parameter(self, part: Part, loader: Callable[..., Any]) -> torch.nn.Parameter:
        shape = (len(self._sizes),) if part.extent is Extent.MATRIX else (sum(self._sizes), part.columns)
        given = {
            "data": blank(part, shape),
            "weight_loader": ignore if part.extent is Extent.NOTHING else loader,
        }
        if part.extent is Extent.BLOCK:
            return parameter.ModelWeightParameter(input_dim=1, output_dim=0, **given)
        if part.extent is Extent.ROW:
            return parameter.ChannelQuantScaleParameter(output_dim=0, **given)
        return parameter.PerTensorScaleParameter(**given)

    def _by_row(self, tensor: torch.Tensor) -> torch.Tensor:
        """Each of the joined layers keeps its own tensor scale."""
        if tensor.ndim > 1:
            return tensor
        return torch.cat([each.expand(size) for each, size in zip(tensor, self._sizes, strict=True)])


def _bias_of(layer: Any) -> torch.Tensor | None:
    """Gives the bias that `apply` will be given."""
    is_added_elsewhere = isinstance(layer, RowParallelLinear) and layer.tp_rank > 0
    return None if is_added_elsewhere or getattr(layer, "skip_bias_add", False) else layer.bias


def _spreading(loader: Callable[..., Any], spread: Any, rows: int | None) -> Callable[..., Any]:
    if spread is None:
        return loader

    @wraps(loader)
    def load(param: torch.Tensor, loaded_weight: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        return loader(param, spread(loaded_weight)[:rows], *args, **kwargs)

    return load
