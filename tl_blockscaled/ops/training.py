"""Takes a layer with a wide weight through its three products, under autograd and torch.compile.

Each direction is one op, which draws its own seed. So a compiled step has the bits of an eager one.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd.function import once_differentiable
from torch.compiler import is_compiling

from ..backends.quantize import both_shapes
from ..formats import Format, Quantizer
from ..formats.format import format_key, format_of_key
from ..formats.philox import signed_seed
from ..integers import ceil_div
from ..layouts import KMAJOR_CHUNK
from ..specs.training import QAT, RECIPES, TrainingRecipe, padded_tokens
from ..tensor import QuantizedTensor
from .arguments import GemmArguments
from .call import run_gemm
from .library import Op, empty_parts
from .operands import check_features, check_float_dtype
from .prepare import lay_out_quickly
from .quantize import check_input, dequantize, quantize
from .quantize_both import run_both
from .quantizer_inputs import seed_for
from .training_ahead import start_step

_RANK_STEP = 0x9E3779B97F4A7C15
"""Multiples of this odd number differ in about half of their bits."""


def training_linear(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: TrainingRecipe,
    emulate: str | None = None,
) -> torch.Tensor:
    """Gives `x @ weight.T + bias` in the dtype of `x`, from operands that are quantized as `recipe` says."""
    check_input(x)
    check_float_dtype(weight.dtype, "weight")
    check_features(x, weight.shape[1])
    if x.device != weight.device:
        raise ValueError(
            f"the input is on {x.device} and the layer on {weight.device}; move one with .to(device)"
        )
    keeps = torch.is_grad_enabled() and weight.requires_grad
    step = _Step if is_compiling() or x.is_meta else _EagerStep
    return step.apply(x, weight, bias, recipe, weight.requires_grad, keeps, emulate)


def quantized_weight(
    weight: torch.Tensor, recipe: TrainingRecipe, emulate: str | None = None
) -> QuantizedTensor:
    # Unlike a Quantizer, these let a float16 weight have float16 scales, as in `Linear.from_float`.
    how = recipe.weights
    return quantize(weight, how.format, how.rule, block_rows=how.block_rows, emulate=emulate)


class _Step(torch.autograd.Function):
    """Saves the weight itself, and no quantized copy, which FSDP could not shard until it is needed."""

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
            y, *kept = _forward(x, weight, bias, recipe, draws, keeps, emulate)
        ctx.recipe, ctx.emulate = recipe, emulate
        ctx.save_for_backward(weight, *([x] if keeps and not recipe.backward else kept))
        return y

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (weight, *kept), (needs_x, _, needs_bias) = ctx.saved_tensors, ctx.needs_input_grad[:3]
        if is_compiling() or grad.is_meta:
            parts = [*kept, None, None, None][:3]
            found = BACKWARD(grad, weight, *parts, *_fields_of(ctx.recipe), needs_x, ctx.emulate)
        else:
            found = _backward(grad, weight, kept, ctx.recipe, needs_x, ctx.emulate)
        return (
            found[0] if needs_x else None,
            found[-1] if kept else None,
            _as_matrix(grad).sum(0, dtype=torch.float32) if needs_bias else None,
            *(None,) * 4,
        )


class _EagerStep(_Step):
    """Refuses a second derivative, which would otherwise lack this layer's share."""

    backward = staticmethod(once_differentiable(_Step.backward))  # type: ignore[assignment]


def _forward(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: TrainingRecipe,
    draws: bool,
    keeps: bool,
    emulate: str | None,
) -> list[torch.Tensor]:
    """Gives the output, and then the parts of the transposed input if the backward pass takes that."""
    matrix, format, kept = _as_matrix(x), recipe.activations, []
    if x.is_cuda and emulate is None:
        start_step(recipe, matrix, weight, bias)
    # Checkpointing may run this once without gradients, and dropout must find the same state after both runs.
    seed = _seed(x.device) if draws and recipe.is_stochastic else None
    a: torch.Tensor | QuantizedTensor = matrix
    if format and recipe.backward and keeps:
        a, transposed = run_both(matrix, Quantizer(format), recipe.backward, recipe.rotates, seed, emulate)
        kept = transposed._flatten()[0]
    elif format:
        a = quantize(matrix, format, emulate=emulate)
    w = quantized_weight(weight, recipe, emulate)
    if not recipe.backward:
        # The layout chooses the kernel, and so the order of the sums.
        w = lay_out_quickly(w, format or torch.bfloat16, emulate)
    y = run_gemm(GemmArguments(a, w, bias, x.dtype, emulate=emulate))
    # Autograd would forbid changing a view in place.
    return [y.view(*x.shape[:-1], len(weight)).detach(), *kept]


def _backward(
    grad: torch.Tensor,
    weight: torch.Tensor,
    kept: list[torch.Tensor],
    recipe: TrainingRecipe,
    needs_x: bool,
    emulate: str | None,
) -> list[torch.Tensor]:
    """Gives the input's gradient if that is needed, and then the weight's if anything was kept for it."""
    products = _quantized_products if recipe.backward else _wide_products
    with torch.autocast(grad.device.type, enabled=False):
        of_x, of_weight = products(_as_matrix(grad), weight, kept, recipe, needs_x, emulate)
    of_x = None if of_x is None else of_x.view(*grad.shape[:-1], weight.shape[1])
    return [each for each in (of_x, of_weight) if each is not None]


_Gradients = tuple[torch.Tensor | None, torch.Tensor | None]


def _quantized_products(
    grad: torch.Tensor,
    weight: torch.Tensor,
    kept: list[torch.Tensor],
    recipe: TrainingRecipe,
    needs_x: bool,
    emulate: str | None,
) -> _Gradients:
    how, of_x, of_weight = recipe.backward, None, None
    assert how is not None
    if not (kept or needs_x):
        return None, None
    seed = _seed(grad.device) if how.is_stochastic else None
    by_token, by_channel = run_both(grad, how, how, recipe.rotates, seed, emulate)
    if needs_x:
        w = quantized_weight(weight.T, recipe, emulate)
        of_x = run_gemm(GemmArguments(by_token, w, None, grad.dtype, emulate=emulate))
    if kept:
        x = QuantizedTensor(kept[0], kept[1], how.format, (weight.shape[1], by_channel.shape[1]), *kept[2:])
        of_weight = run_gemm(
            GemmArguments(_padded(by_channel), _padded(x), None, weight.dtype, emulate=emulate)
        )
    return of_x, of_weight


def _wide_products(
    grad: torch.Tensor,
    weight: torch.Tensor,
    kept: list[torch.Tensor],
    recipe: TrainingRecipe,
    needs_x: bool,
    emulate: str | None,
) -> _Gradients:
    """Gradients pass straight through the rounding, and meet the values that the forward pass multiplied."""
    of_x = of_weight = None
    if needs_x:
        of_x = grad @ dequantize(quantized_weight(weight, recipe, emulate), grad.dtype, emulate=emulate)
    if kept:
        x = _as_matrix(kept[0])
        if recipe.activations:
            x = dequantize(quantize(x, recipe.activations, emulate=emulate), x.dtype, emulate=emulate)
        of_weight = (grad.T @ x).to(weight.dtype)
    return of_x, of_weight


def _seed(device: torch.device) -> torch.Tensor | None:
    """The ranks of a job often seed their generators alike."""
    seed = seed_for(True, None, None, device)
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return seed ^ signed_seed(rank * _RANK_STEP % 2**64) if rank and seed is not None else seed


def _as_matrix(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _padded(q: QuantizedTensor) -> QuantizedTensor:
    """Appends tokens of zeros, up to a count for which a kernel is built."""
    (rows, tokens), format, pad = q.shape, q.format, torch.nn.functional.pad
    if (k := padded_tokens(tokens)) == tokens or not rows:
        return q
    codes = pad(q.codes, (0, format.code_bytes(k) - q.codes.shape[1]))
    # The chunks of scales run along K first.
    bands = q.scales.view(ceil_div(rows, KMAJOR_CHUNK.tile[0]), -1)
    scales = pad(bands, (0, KMAJOR_CHUNK.size((1, format.blocks(k))) - bands.shape[1]))
    return QuantizedTensor(codes, scales.view(-1), format, (rows, k), q.tensor_scale)


def _fields_of(recipe: TrainingRecipe) -> tuple[str, Format, str, int, str | None]:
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
    recipe = _of_fields(name, weights, rule, block_rows, activations)
    return _forward(x, weight, bias, recipe, draws, keeps, emulate)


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
    return _backward(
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
