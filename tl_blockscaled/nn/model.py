"""`quantize_model`: quantizes a model's layers, and puts the new ones in their place."""

import warnings
from collections.abc import Iterable
from contextlib import nullcontext

import torch

from ..formats import NVFP4, Format, GroupSize, Quantizer, get_format
from . import earlier_states
from .batches import Batch
from .calibration import borrowed_largest
from .choosing import Filter, choose_layers
from .distilling import distill
from .experts import Experts
from .feedback import best_rule
from .float_layers import is_conv1d
from .layer_quantizer import LayerQuantizer, Outcome, fix_input_scales, rotations_for, shared_scale
from .module import activation_format
from .placing import put_distilled, quantize_layers
from .progress import Progress, drawn_progress
from .replacing import Model, check_not_offloaded
from .roles import Why, describe_left, fused_groups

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
    _check_method(method, calibration is not None, generated_tokens)
    rule = calibrated_rule(format, rule, block_rows) if calibration is not None else format.resolve_rule(rule)
    rule = Quantizer(format, rule, block_rows=block_rows).rule
    names, left = choose_layers(model, filter)
    check_not_offloaded(model, names)
    conv1d = {name: type(layer) for name in names if is_conv1d(layer := model.get_submodule(name))}
    rotations = rotations_for(model, names, rotation)
    quantizer = LayerQuantizer(format, tokens, rule, group_size, block_rows, rotations)
    groups = fused_groups(names) if share_scales and format.has_tensor_scale else []
    if calibration is not None and method == "distill":
        with nullcontext(progress) if progress else drawn_progress("Distilling", "step") as report:
            distilled = distill(model, names, quantizer, groups, calibration, generated_tokens, report)
        outcomes = put_distilled(model, quantizer, distilled)
    else:
        outcomes, scales = [], _shared_scales(model, groups, quantizer)
        for outcome in quantize_layers(model, names, quantizer, scales, calibration):
            outcomes.append(outcome)
            if progress is not None:
                progress(len(outcomes), len(names))
    if calibration is not None:
        _serve_unreached(model, outcomes, quantizer)
        warn_of_idle_experts(outcomes, rule)
    if any(isinstance(model.get_submodule(name), Experts) for name in names):
        earlier_states.allow_wide_experts(model)
    for name, why in left.items():
        if why not in (Why.HEAD, Why.OWN_FORWARD, Why.STACKED):
            earlier_states.allow_quantized(model, name, why is Why.READ, format, group_size, tokens)
    if conv1d:
        earlier_states.allow_unquantized(model, next(iter(conv1d.values())), list(conv1d))
    if lines := describe_left(left):
        warnings.warn(f"quantize_model left these unquantized: {'; '.join(lines)}", stacklevel=2)
    return model


def _serve_unreached(model: torch.nn.Module, outcomes: list[Outcome], quantizer: LayerQuantizer) -> None:
    """Warns of the layers that no sample reached, and gives them an input scale if the others have one."""
    largest = {name: most for name, most, _ in outcomes if most is not None}
    if not (unreached := [each.name for each in outcomes if each.name not in largest]):
        return
    borrowing = ""
    if quantizer.activations == NVFP4 and largest:
        borrowing = ", and took the input_scale of their like"
        for name in unreached:
            fix_input_scales(model.get_submodule(name), borrowed_largest(name, largest))
    warnings.warn(
        f"no calibration batch reached {len(unreached)} layers, such as {unreached[0]!r}, so they were "
        f"quantized with rule={quantizer.rule!r} alone{borrowing}; give more batches",
        stacklevel=3,
    )


def _check_method(method: str | None, has_samples: bool, generated_tokens: int | None) -> None:
    if method is not None and method not in METHODS:
        raise ValueError(f"unknown method {method!r}; choose from {', '.join(METHODS)}")
    if method is not None and not has_samples:
        raise ValueError(f"the method {method!r} needs samples; give calibration a list of batches")
    if generated_tokens is not None and method != "distill":
        raise ValueError("only the method 'distill' generates text; leave generated_tokens out")
    if generated_tokens is not None and (type(generated_tokens) is not int or generated_tokens < 0):
        raise ValueError(f"generated_tokens is an int, zero or more, not {generated_tokens!r}")


def calibrated_rule(format: Format, rule: str | None, block_rows: int = 1) -> str:
    if rule not in (None, best_rule(format, block_rows)):
        raise ValueError(f"calibration chooses its own scales; leave rule={rule!r} out")
    return format.resolve_rule(best_rule(format, block_rows))


def warn_of_idle_experts(outcomes: Iterable[Outcome], rule: str) -> None:
    if names := [f"{each.name}.{expert}" for each in outcomes for expert in each.idle]:
        warnings.warn(
            f"no calibration token was routed to {len(names)} experts, such as {names[0]!r}, so they were "
            f"quantized with rule={rule!r} alone; give more samples",
            stacklevel=3,
        )


def _shared_scales(
    model: torch.nn.Module, groups: list[list[str]], quantizer: LayerQuantizer
) -> dict[str, torch.Tensor]:
    scales: dict[str, torch.Tensor] = {}
    for group in groups:
        matrices = (quantizer.matrix(name, model.get_submodule(name)) for name in group)
        scales |= dict.fromkeys(group, shared_scale(matrices, quantizer.rule))
    return scales
