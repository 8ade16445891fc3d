"""Converts a model's layers to `TrainingLinear`, and those to `Linear` once the model is trained."""

import warnings
from collections.abc import Iterable
from typing import Any

import torch

from ..formats import NVFP4, Format, GroupSize
from .batches import Batch
from .calibration import Observed, borrowed_largest, input_scale_for, observe
from .choosing import Filter, choose_layers
from .float_layers import is_linear_layer
from .placing import put_layer
from .replacing import Model, check_model, check_not_offloaded, naming, paths_by_id, take_over
from .roles import describe_left
from .training import TrainingLinear
from .wide_experts import WideExperts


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
    if is_linear_layer(model):
        raise TypeError("a lone layer cannot be replaced in place; use TrainingLinear.from_float(layer)")
    chosen, left = choose_layers(model, filter)
    experts = [name for name in chosen if WideExperts.of(model.get_submodule(name))]
    names = [name for name in chosen if name not in experts]
    check_not_offloaded(model, names)
    options = {"weights": weights, "activations": activations, "rule": rule, "group_size": group_size}
    made = {}
    # All are made before any is put in, so that a refusal leaves the model as it was.
    for name in names:
        with naming(name):
            layer = model.get_submodule(name)
            made[layer] = TrainingLinear._sharing(layer, recipe=recipe, block_rows=block_rows, **options)
    _put(model, {old: take_over(new, old) for old, new in made.items()})
    # An earlier call has taken the layers that train already.
    trains = {name for name, module in model.named_modules() if isinstance(module, TrainingLinear)}
    lines = describe_left({name: why for name, why in left.items() if name not in trains})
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
    check_model(model)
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
        put_layer(model, paths[id(old)], new)
