"""Takes a layer with a wide weight through its three products, under autograd and torch.compile.

Each direction is one op, which draws its own seed. So a compiled step has the bits of an eager one.
"""

import math
from typing import Any

import torch
from torch.compiler import is_compiling

from ..backends.quantize import both_shapes
from ..formats import Format, Quantizer
from ..formats.format import format_key, format_of_key
from ..specs.training import QAT, RECIPES, TrainingRecipe
from .library import Op, empty_parts
from .limits import check_training_sizes
from .operands import check_features, check_float_dtype, check_floats, check_same_device
from .training_products import as_tokens, backward_pass, forward_pass


def training_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: TrainingRecipe,
    emulate: str | None = None,
) -> torch.Tensor:
    """Gives `x @ weight.T + bias` in the dtype of `x`, from operands that are quantized as `recipe` says.

    It takes at most 2^29 tokens, and each side of the weight is at most 2^31 - 2^16.
    """
    check_floats(x, "the input")
    check_float_dtype(weight.dtype, "weight")
    check_features(x, weight.shape[1])
    check_same_device("the input", x, "the layer", weight)
    if not is_compiling():
        check_training_sizes(x.shape, weight.shape)
    keeps = torch.is_grad_enabled() and weight.requires_grad
    return _Step.apply(x, weight, bias, recipe, weight.requires_grad, keeps, emulate)


class _Step(torch.autograd.Function):
    """Saves the weight itself for the backward pass, since FSDP could not shard a quantized copy."""

    @staticmethod
    def forward(
        ctx: Any,
        x: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        recipe: TrainingRecipe,
        draws: bool,
        keeps: bool,
        emulate: str | None,
    ) -> torch.Tensor:
        if is_compiling() or x.is_meta:
            op = FORWARD if recipe.backward else FORWARD_AS_SERVED
            y, *kept = op(x, weight, bias, *_fields_of(recipe), draws, keeps, emulate)
        else:
            y, *kept = forward_pass(x, weight, bias, recipe, draws, keeps, emulate)
        ctx.recipe, ctx.emulate = recipe, emulate
        ctx.save_for_backward(weight, *([x] if keeps and not recipe.backward else kept))
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (weight, *kept), (needs_x, _, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if is_compiling() or grad.is_meta:
            parts = [*kept, None, None, None][:3]
            found = BACKWARD(grad, weight, *parts, *_fields_of(ctx.recipe), needs_x, ctx.emulate)
        elif torch.is_grad_enabled():
            raise RuntimeError(
                "a TrainingLinear has no second derivative, so it cannot take create_graph=True"
            )
        else:
            found = backward_pass(grad, weight, kept, ctx.recipe, needs_x, ctx.emulate)
        return (
            found[0] if needs_x else None,
            found[-1] if kept else None,
            as_tokens(grad).sum(0, dtype=torch.float32) if needs_bias else None,
            *(None,) * 4,
        )


def _fields_of(recipe: TrainingRecipe) -> tuple[str, Format, str, int, str | None]:
    """Takes a recipe apart, into arguments that a registered op can take."""
    how, activations = recipe.weights, recipe.activations
    return (
        recipe.name,
        how.format,
        how.rule,
        how.block_rows,
        None if activations is None else format_key(activations),
    )


def _of_fields(
    name: str, weights: Format, rule: str, block_rows: int, activations: str | None
) -> TrainingRecipe:
    if name != QAT:
        return RECIPES[name]
    how = Quantizer(weights, rule, block_rows=block_rows)
    return TrainingRecipe(QAT, how, None if activations is None else format_of_key(activations))


def _forward_op(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    name: str,
    weights: Format,
    rule: str,
    block_rows: int,
    activations: str | None,
    draws: bool,
    keeps: bool,
    emulate: str | None,
) -> list[torch.Tensor]:
    check_training_sizes(x.shape, weight.shape)
    recipe = _of_fields(name, weights, rule, block_rows, activations)
    return forward_pass(x, weight, bias, recipe, draws, keeps, emulate)


def _backward_op(
    grad: torch.Tensor,
    weight: torch.Tensor,
    kept: torch.Tensor | None,
    scales: torch.Tensor | None,
    tensor_scale: torch.Tensor | None,
    name: str,
    weights: Format,
    rule: str,
    block_rows: int,
    activations: str | None,
    needs_x: bool,
    emulate: str | None,
) -> list[torch.Tensor]:
    parts = [each for each in (kept, scales, tensor_scale) if each is not None]
    return backward_pass(
        grad, weight, parts, _of_fields(name, weights, rule, block_rows, activations), needs_x, emulate
    )


def _empty_forward(
    x: torch.Tensor, weight: torch.Tensor, name: str, keeps: bool, **_: object
) -> list[torch.Tensor]:
    y, recipe = x.new_empty((*x.shape[:-1], weight.shape[0])), RECIPES.get(name)
    if not (keeps and recipe and recipe.backward):
        return [y]
    shape = both_shapes((math.prod(x.shape[:-1]), x.shape[-1]), recipe.rotates)[1]
    return [y, *empty_parts(x.new_empty(shape), recipe.backward.format, None)]


def _empty_backward(
    grad: torch.Tensor, weight: torch.Tensor, kept: torch.Tensor | None, needs_x: bool, **_: object
) -> list[torch.Tensor]:
    of_x = [grad.new_empty((*grad.shape[:-1], weight.shape[1]))] if needs_x else []
    return of_x if kept is None else [*of_x, weight.new_empty(weight.shape)]


FORWARD = Op("training_forward", _forward_op, fake=_empty_forward)
# Laying weights out for a GPU may read their scales on the host.
FORWARD_AS_SERVED = Op("qat_forward", _forward_op, fake=_empty_forward, tags=[torch.Tag.cudagraph_unsafe])
BACKWARD = Op("training_backward", _backward_op, fake=_empty_backward)
