"""`TrainingLinear`: a layer whose weight trains, and whose products are quantized."""

from typing import Any, Self

import torch

from ..formats import Format, GroupSize, Quantizer, get_format
from ..ops.operands import check_float_dtype
from ..ops.quantize import format_variant
from ..ops.training import training_linear
from ..ops.training_ahead import TRAINING_LAYERS
from ..ops.training_products import quantized_weight
from ..specs.training import QAT, RECIPES, TrainingRecipe
from .float_layers import is_linear_layer, is_transposed, shape_of
from .linear import Linear
from .module import activation_format, under_autocast
from .replacing import take_over

_OWN_ATTRIBUTES = ("_recipe", "_is_transposed", "emulate")


class TrainingLinear(torch.nn.Linear):
    """An `nn.Linear` with the same parameters and `state_dict`, which multiplies quantized operands.

    The recipes "nvfp4" and "mxfp8" quantize the output's product and those of both gradients. "qat" gives
    the very outputs of `Linear.from_float` with `weights`, `activations`, `rule`, `group_size` and
    `block_rows`, and its gradients are wide products that pass straight through the rounding.

    A call takes at most 2^29 tokens. Stochastic rounding draws from the default generator of the device, as
    dropout does.

    `emulate` names an architecture, whose own kernels are then emulated where the tensors are.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        recipe: str = "nvfp4",
        weights: str | Format | None = None,
        activations: str | Format | None = None,
        rule: str | None = None,
        group_size: GroupSize = None,
        block_rows: int = 1,
        emulate: str | None = None,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self._recipe = _recipe_of(recipe, in_features, weights, activations, rule, group_size, block_rows)
        self._is_transposed, self.emulate = False, emulate
        TRAINING_LAYERS.add(self)

    @classmethod
    def from_float(
        cls,
        layer: torch.nn.Linear,
        recipe: str = "nvfp4",
        *,
        weights: str | Format | None = None,
        activations: str | Format | None = None,
        rule: str | None = None,
        group_size: GroupSize = None,
        block_rows: int = 1,
        emulate: str | None = None,
    ) -> Self:
        """A layer with the very parameters of `layer`, and its hooks. A Conv1D's weight stays [K, N]."""
        options = {"weights": weights, "activations": activations, "rule": rule, "group_size": group_size}
        new = cls._sharing(layer, recipe=recipe, block_rows=block_rows, emulate=emulate, **options)
        return take_over(new, layer, is_old_kept=True)

    @property
    def recipe(self) -> str:
        return self._recipe.name

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return training_linear(under_autocast(input), self._matrix, self.bias, self._recipe, self.emulate)

    def to_inference(self) -> Linear:
        """A `Linear` of the weight as the forward pass quantizes it now, with the same bias and hooks."""
        return self._replaced_by(self._quantized(), is_kept=True)

    def extra_repr(self) -> str:
        _, weights, activations, *_ = self._recipe
        formats = f", weights={weights.format}" + f", activations={activations}" * bool(activations)
        return f"{super().extra_repr()}, recipe={self.recipe}{formats * (self.recipe == QAT)}"

    @classmethod
    def _sharing(cls, layer: Any, **options: Any) -> Self:
        _check_trainable(layer)
        n, k = shape_of(layer)
        new = cls(k, n, False, "meta", **options)
        new.weight, new.bias = layer.weight, layer.bias
        new._is_transposed = is_transposed(layer)
        return new

    @property
    def _matrix(self) -> torch.Tensor:
        return self.weight.T if self._is_transposed else self.weight

    def _quantized(self, input_scale: torch.Tensor | None = None) -> Linear:
        _check_whole(self.weight)
        weight = quantized_weight(self._matrix.detach(), self._recipe)
        return Linear(weight, self.bias, self._recipe.activations, input_scale)

    def _replaced_by(self, new: Linear, is_kept: bool) -> Linear:
        take_over(new, self, is_kept)
        for name in _OWN_ATTRIBUTES:
            del vars(new)[name]
        return new

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        TRAINING_LAYERS.add(self)


def _recipe_of(
    name: str,
    k: int,
    weights: str | Format | None,
    activations: str | Format | None,
    rule: str | None,
    group_size: GroupSize,
    block_rows: int,
) -> TrainingRecipe:
    name = name.lower() if isinstance(name, str) else name
    if name == QAT:
        row = torch.empty(k, dtype=torch.float32, device="meta")
        format = format_variant(get_format(weights or "nvfp4"), row, group_size, None)
        how = Quantizer(format, format.resolve_rule(rule), block_rows=block_rows)
        return TrainingRecipe(QAT, how, activation_format(activations))
    if not isinstance(name, str) or name not in RECIPES:
        raise ValueError(f"unknown recipe {name!r}; choose from {', '.join((*RECIPES, QAT))}")
    if (weights, activations, rule, group_size, block_rows) != (None, None, None, None, 1):
        raise ValueError(
            f"the recipe {name!r} has its own formats; weights, activations, rule, group_size and block_rows "
            f"are for the recipe {QAT!r}"
        )
    return RECIPES[name]


def _check_trainable(layer: Any) -> None:
    if isinstance(layer, Linear):
        raise TypeError("this layer's weights are quantized and do not train; dequantize the model first")
    if not is_linear_layer(layer):
        raise TypeError(f"a TrainingLinear is made from an nn.Linear or a Conv1D, not {type(layer).__name__}")
    if not all(name in layer._parameters for name in ("weight", "bias")):
        raise ValueError(
            "the weight or the bias is computed, as by weight_norm or pruning, or is no parameter, and would "
            "not train as it does now; remove that first, or leave the layer out"
        )
    weight: Any = layer.weight
    if torch.nn.parameter.is_lazy(weight):
        raise ValueError("a lazy layer has no weight yet; call it once first")
    check_float_dtype(weight.dtype, "weight")
    _check_whole(weight)


def _check_whole(weight: torch.Tensor) -> None:
    if hasattr(weight, "device_mesh"):
        raise ValueError(
            "the weight is sharded; convert a model before sharding it, and for inference load its full "
            "state_dict into one that is not sharded"
        )
