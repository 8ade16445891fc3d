"""`TrainingLinear`: a layer whose weight trains, and whose products are quantized."""

import warnings
from collections.abc import Iterable
from typing import Any, Self

import torch

from ..formats import NVFP4, Format, GroupSize, Quantizer, get_format
from ..ops.operands import check_float_dtype
from ..ops.quantize import format_variant
from ..ops.training import quantized_weight, training_linear
from ..ops.training_ahead import TRAINING_LAYERS
from ..specs.training import QAT, RECIPES, TrainingRecipe
from .batches import Batch
from .calibration import Observed, borrowed_largest, observe
from .choosing import Filter, choose_layers
from .linear import Linear
from .model import Model, input_scale_for
from .module import activation_format, under_autocast
from .replacing import check_not_offloaded, is_conv1d, paths_by_id, shape_of, take_over
from .roles import Why, describe
from .wide_experts import WideExperts

_OWN_ATTRIBUTES = ("_recipe", "_is_transposed", "emulate")


class TrainingLinear(torch.nn.Linear):
    """An `nn.Linear` with the same parameters and `state_dict`, which multiplies quantized operands.

    The recipes "nvfp4" and "mxfp8" quantize the output's product and those of both gradients. "qat" gives
    the very outputs of `Linear.from_float` with `weights`, `activations`, `rule`, `group_size` and
    `block_rows`, and its gradients are wide products that pass straight through the rounding.

    Stochastic rounding draws from the default generator of the device, as dropout does.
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
        new._is_transposed = is_conv1d(layer) or getattr(layer, "_is_transposed", False)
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


def convert_for_training(
    model: Model,
    recipe: str = "nvfp4",
    *,
    filter: Filter = None,
    weights: str | Format | None = None,
    activations: str | Format | None = None,
    rule: str | None = None,
    group_size: GroupSize = None,
    block_rows: int = 1,
) -> Model:
    """Puts a `TrainingLinear` in the place of each layer that `quantize_model` would take. Returns `model`.

    The parameters stay the same objects, under the same names. `filter` is that of `quantize_model`, and the
    other arguments are those of `TrainingLinear.from_float`. Stacked experts are left, with a warning.
    """
    if isinstance(model, torch.nn.Linear) or (isinstance(model, torch.nn.Module) and is_conv1d(model)):
        raise TypeError("a lone layer cannot be replaced in place; use TrainingLinear.from_float(layer)")
    chosen, left = choose_layers(model, filter)
    experts = [name for name in chosen if WideExperts.of(model.get_submodule(name))]
    names = [name for name in chosen if name not in experts]
    check_not_offloaded(model, names)
    options = {"weights": weights, "activations": activations, "rule": rule, "group_size": group_size}
    made = {}
    # All are made before any is put in, so that a refusal leaves the model as it was.
    for name in names:
        try:
            layer = model.get_submodule(name)
            made[layer] = TrainingLinear._sharing(layer, recipe=recipe, block_rows=block_rows, **options)
        except (TypeError, ValueError) as error:
            raise type(error)(f"{name}: {error}") from error
    _put(model, {old: take_over(new, old) for old, new in made.items()})
    # An earlier call has taken the layers that train already.
    trains = {name for name, module in model.named_modules() if isinstance(module, TrainingLinear)}
    lines = describe({name: why for name, why in left.items() if why is not Why.HEAD and name not in trains})
    if experts:
        lines.append(
            f"{len(experts)} modules of stacked experts, such as {experts[0]!r}, which only train wide"
        )
    if lines:
        warnings.warn(f"convert_for_training left these as they are: {'; '.join(lines)}", stacklevel=2)
    return model


def convert_for_inference(model: Model, *, calibration: Iterable[Batch] | None = None) -> Model:
    """Puts its `to_inference()` in the place of each `TrainingLinear` of `model`, and returns `model`.

    `calibration` is sample batches, as for `quantize_model`. They fix the `input_scale` of NVFP4 activations,
    which a checkpoint needs, and change no weight.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"a model is a torch.nn.Module, not {type(model).__name__}")
    if isinstance(model, TrainingLinear):
        raise TypeError("a lone layer cannot be replaced in place; use layer.to_inference()")
    layers = {name: each for name, each in model.named_modules() if isinstance(each, TrainingLinear)}
    if not layers:
        raise ValueError(
            f"this {type(model).__name__} has no TrainingLinear; quantize_model takes other layers"
        )
    scaled = [name for name, each in layers.items() if each._recipe.activations == NVFP4]
    scales = {} if calibration is None else _input_scales(model, scaled, calibration)
    made = {each: each._quantized(scales.get(name)) for name, each in layers.items()}
    _put(model, {old: old._replaced_by(new, is_kept=False) for old, new in made.items()})
    return model


def _input_scales(
    model: torch.nn.Module, names: list[str], batches: Iterable[Batch]
) -> dict[str, torch.Tensor]:
    largest = {
        name: seen.largest for name, seen in observe(model, names, batches, {}) if isinstance(seen, Observed)
    }
    lent = {name: borrowed_largest(name, largest) for name in names if name not in largest}
    if lent:
        warnings.warn(
            f"no calibration batch reached {len(lent)} layers, such as {next(iter(lent))!r}, so they took "
            "the input_scale of their like; give more batches",
            stacklevel=3,
        )
    return {name: input_scale_for(each) for name, each in (largest | lent).items()}


def _put(model: torch.nn.Module, replacements: dict[Any, Any]) -> None:
    paths = paths_by_id(model)
    for old, new in replacements.items():
        for path in paths[id(old)]:
            model.set_submodule(path, new)


def _recipe_of(
    name: str,
    k: int,
    weights: str | Format | None,
    activations: str | Format | None,
    rule: str | None,
    group_size: GroupSize,
    block_rows: int,
) -> TrainingRecipe:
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
    if not isinstance(layer, torch.nn.Linear) and not (
        isinstance(layer, torch.nn.Module) and is_conv1d(layer)
    ):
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
