"""`quantize_model`: quantizes a model's layers, and puts the new ones in their place."""

import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from tqdm import tqdm

from ..formats import NVFP4, Format, GroupSize, Quantizer, get_format
from ..reference.quantize import tensor_scale_for
from . import earlier_states
from .batches import Batch
from .calibration import borrowed_largest, observe
from .choosing import Filter, choose_layers
from .distilling import Distilled, Progress, distill
from .expert_rounding import round_experts
from .experts import Experts
from .feedback import best_rule
from .module import activation_format
from .recipe import Recipe, Step, naming, rotations_for
from .replacing import check_not_offloaded, is_conv1d, paths_by_id
from .roles import Why, describe, fused_groups
from .state import INPUT_SCALE
from .wide_experts import WideExperts, is_llama4_block

Model = TypeVar("Model", bound=torch.nn.Module)


METHODS = ("calibrate", "distill")


def quantize_model(
    model: Model,
    weights: str | Format = "nvfp4",
    activations: str | Format | None = None,
    rule: str | None = None,
    *,
    filter: Filter = None,
    group_size: GroupSize = None,
    block_rows: int = 1,
    share_scales: bool = False,
    rotation: int | None = None,
    calibration: Iterable[Batch] | None = None,
    method: str | None = None,
    generated_tokens: int | None = None,
    progress: Progress | None = None,
) -> Model:
    """Replaces the `nn.Linear` and Conv1D layers of `model` with quantized ones, in place, and returns it.

    transformers' stacked experts become `Experts`.

    `filter` chooses them: a function of a layer's name and the layer, or patterns for names, such as
    "*.mlp.*". The default leaves output heads, routers, vision towers, draft heads and adapters. A layer
    whose weight the model reads itself is always left. A warning names all but the head, with the reason.
    Experts are chosen by both their stacks, as in "*.experts.*". A function gets the first expert of each.

    `block_rows` rows share each block scale. Engines expect 128 of fp8_block.

    `share_scales` gives one tensor scale to layers that serving engines fuse, such as q, k and v.

    `rotation` is a size, such as 32. Runs of that many input features are rotated by Hadamard's matrix, in
    the weights now and in each input as it is quantized. Experts are not rotated.

    `calibration` is sample batches for the model: tensors, or tuples or dicts of arguments. With them, each
    layer is rounded as `quantize_calibrated` does, and NVFP4 activations get a fixed `input_scale`.

    `method="distill"` fits the layers to the model's own outputs on those batches, which takes far longer
    than "calibrate" and loses less. It also rescales the norms and biases that feed them. A language model
    adds `generated_tokens` of its own text: by default twice what it is given, and at most 16384. The model
    is unchanged until all is done.

    `progress` is called after each layer, or each step of distilling, with the number done and the number in
    all. Without it, distilling draws a bar if standard error is a terminal.
    """
    format, tokens = get_format(weights), activation_format(activations)
    if progress is not None and not callable(progress):
        raise TypeError(f"progress is a function of the layers done and the layers in all, not {progress!r}")
    check_method(method, calibration is not None, generated_tokens)
    rule = calibrated_rule(format, rule, block_rows) if calibration is not None else format.resolve_rule(rule)
    rule = Quantizer(format, rule, block_rows=block_rows).rule
    names, left = choose_layers(model, filter)
    check_not_offloaded(model, names)
    conv1d = {name: type(layer) for name in names if is_conv1d(layer := model.get_submodule(name))}
    recipe = Recipe(format, tokens, rule, group_size, block_rows, rotations_for(model, names, rotation))
    groups = fused_groups(names) if share_scales and format.has_tensor_scale else []
    steps: Iterable[Step]
    if calibration is not None and method == "distill":
        with nullcontext(progress) if progress else progress_bar("Distilling", "step") as report:
            distilled = distill(model, names, recipe, groups, calibration, generated_tokens, report)
        steps, progress = put_distilled(model, recipe, distilled), None
    else:
        steps = quantize_layers(model, names, recipe, _shared_scales(model, groups, recipe), calibration)
    largest: dict[str, torch.Tensor] = {}
    idle: list[str] = []
    for done, (name, found, idle_experts) in enumerate(steps, 1):
        largest |= {} if found is None else {name: found}
        idle += [f"{name}.{expert}" for expert in idle_experts]
        if progress is not None:
            progress(done, len(names))
    if calibration is not None and (unreached := [name for name in names if name not in largest]):
        is_lent = tokens == NVFP4 and bool(largest)
        for name in unreached if is_lent else ():
            _fix_input_scale(model.get_submodule(name), borrowed_largest(name, largest))
        warnings.warn(
            f"no calibration batch reached {len(unreached)} layers, such as {unreached[0]!r}, so they were "
            f"quantized with rule={rule!r} alone{', and took the input_scale of their like' * is_lent}; "
            "give more batches",
            stacklevel=2,
        )
    warn_of_idle_experts(idle, rule)
    if any(isinstance(model.get_submodule(name), Experts) for name in names):
        earlier_states.allow_wide_experts(model)
    for name, why in left.items():
        if why not in (Why.HEAD, Why.OWN_FORWARD, Why.STACKED):
            earlier_states.allow_quantized(model, name, why is Why.READ, format, group_size, tokens)
    if conv1d:
        earlier_states.allow_unquantized(model, next(iter(conv1d.values())), list(conv1d))
    if lines := describe({name: why for name, why in left.items() if why is not Why.HEAD}):
        warnings.warn(f"quantize_model left these unquantized: {'; '.join(lines)}", stacklevel=2)
    return model


def check_method(method: str | None, has_samples: bool, generated_tokens: int | None) -> None:
    if method is not None and method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if method is not None and not has_samples:
        raise ValueError(f"the method {method!r} needs samples; give calibration a list of batches")
    if generated_tokens is not None and method != "distill":
        raise ValueError("only the method 'distill' generates text; leave generated_tokens out")
    if generated_tokens is not None and (type(generated_tokens) is not int or generated_tokens < 0):
        raise ValueError(f"generated_tokens is an int, zero or more, not {generated_tokens!r}")


@contextmanager
def progress_bar(description: str, unit: str) -> Iterator[Progress]:
    """On standard error, if that is a terminal."""
    with tqdm(desc=description, unit=unit, leave=False, disable=None) as bar:

        def advance(done: int, total: int) -> None:
            bar.total = total
            bar.update(done - bar.n)

        yield advance


def calibrated_rule(format: Format, rule: str | None, block_rows: int = 1) -> str:
    if rule not in (None, best_rule(format, block_rows)):
        raise ValueError(f"calibration chooses its own scales; leave rule={rule!r} out")
    return format.resolve_rule(best_rule(format, block_rows))


def warn_of_idle_experts(names: list[str], rule: str) -> None:
    if names:
        warnings.warn(
            f"no calibration token was routed to {len(names)} experts, such as {names[0]!r}, so they were "
            f"quantized with rule={rule!r} alone; give more samples",
            stacklevel=3,
        )


def input_scale_for(largest: torch.Tensor) -> torch.Tensor:
    return tensor_scale_for(largest, NVFP4, "nearest")


def quantize_layers(
    model: torch.nn.Module,
    names: list[str],
    recipe: Recipe,
    tensor_scales: Mapping[str, torch.Tensor],
    calibration: Iterable[Batch] | None,
) -> Iterator[Step]:
    """Replaces each in turn."""

    def of_layer(name: str, layer: Any, seen: Any) -> tuple[torch.nn.Module, Step]:
        weight = recipe.round(name, layer, tensor_scales.get(name), seen and seen.gram)
        return recipe.in_place_of(name, layer, weight), Step(name, seen and seen.largest, [])

    def of_experts(name: str, layer: Any, seen: Any) -> tuple[torch.nn.Module, Step]:
        wide: Any = WideExperts.of(layer)
        gate_up, down, idle, largest = round_experts(
            wide, recipe.format, recipe.rule, recipe.group_size, recipe.block_rows, seen
        )
        step = Step(name, largest, [] if largest is None else idle)
        return Experts._in_place_of(wide, gate_up, down, recipe.tokens), step

    samples = (
        ((name, None) for name in names)
        if calibration is None
        else observe(model, names, calibration, recipe.rotations)
    )
    paths = paths_by_id(model)
    for name, seen in samples:
        layer: Any = model.get_submodule(name)
        with naming(name):
            quantized, step = (of_experts if WideExperts.of(layer) else of_layer)(name, layer, seen)
        if step.largest is not None and recipe.tokens == NVFP4:
            _fix_input_scale(quantized, step.largest)
        for path in paths[id(layer)]:
            put_layer(model, path, quantized)
        yield step


def put_distilled(model: torch.nn.Module, recipe: Recipe, distilled: Distilled) -> list[Step]:
    """All or nothing, since the new weights are right only beside the new norms."""
    paths = paths_by_id(model)
    with ExitStack() as undo:
        for name, values in distilled.parameters.items():
            parameter = model.get_parameter(name)
            undo.callback(setattr, parameter, "data", parameter.data)
            parameter.data = values
        for name, largest, _ in distilled.steps:
            old, weights = model.get_submodule(name), distilled.weights.pop(name)
            # The new layer takes these hooks over, and drops those that compute a weight.
            undo.callback(old._forward_pre_hooks.update, old._forward_pre_hooks.copy())
            if wide := WideExperts.of(old):
                new: torch.nn.Module = Experts._in_place_of(wide, weights[0], weights[1], recipe.tokens)
            else:
                new = recipe.in_place_of(name, old, weights[0])
            if largest is not None and recipe.tokens == NVFP4:
                _fix_input_scale(new, largest)
            for path in paths[id(old)]:
                parent = model.get_submodule(path.rpartition(".")[0])
                undo.callback(object.__setattr__, parent, "__class__", type(parent))
                undo.callback(model.set_submodule, path, old)
                put_layer(model, path, new)
        undo.pop_all()
    return distilled.steps


def put_layer(model: torch.nn.Module, path: str, layer: torch.nn.Module) -> None:
    """Llama 4's block also learns to route its tokens, where it would give every one to every expert."""
    model.set_submodule(path, layer)
    if isinstance(layer, Experts) and is_llama4_block(block := model.get_submodule(path.rpartition(".")[0])):
        from .llama4 import SparseLlama4Moe

        block.__class__ = SparseLlama4Moe


def _fix_input_scale(layer: Any, largest: torch.Tensor) -> None:
    names = layer._INPUTS if isinstance(layer, Experts) else (INPUT_SCALE,)
    layer._set_inputs(dict(zip(names, input_scale_for(largest).expand(len(names)), strict=True)))


def _shared_scales(
    model: torch.nn.Module, groups: list[list[str]], recipe: Recipe
) -> dict[str, torch.Tensor]:
    scales: dict[str, torch.Tensor] = {}
    for group in groups:
        scales |= dict.fromkeys(
            group, recipe.shared_scale((name, model.get_submodule(name)) for name in group)
        )
    return scales
