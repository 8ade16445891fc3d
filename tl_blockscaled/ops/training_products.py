"""Computes a training step's three products: the output, and the gradients of the input and the weight."""

import math

import torch
import torch.distributed as dist

from ..formats import Quantizer
from ..formats.philox import signed_seed
from ..integers import ceil_div
from ..layouts import KMAJOR_CHUNK
from ..specs.training import TrainingRecipe, padded_tokens
from ..tensor import QuantizedTensor
from .arguments import GemmArguments
from .call import run_gemm
from .prepare import lay_out_quickly
from .quantize import dequantize, quantize
from .quantize_both import run_both
from .quantizer_inputs import seed_for
from .training_ahead import start_step

_RANK_STEP = 0x9E3779B97F4A7C15
"""Multiples of this odd number differ in about half of their bits."""


def quantized_weight(
    weight: torch.Tensor, recipe: TrainingRecipe, emulate: str | None = None
) -> QuantizedTensor:
    # Unlike a Quantizer, these let a float16 weight have float16 scales, as in `Linear.from_float`.
    how = recipe.weights
    return quantize(weight, how.format, how.rule, block_rows=how.block_rows, emulate=emulate)


def forward_pass(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    recipe: TrainingRecipe,
    draws: bool,
    keeps: bool,
    emulate: str | None,
) -> list[torch.Tensor]:
    """Gives the output, and then the parts of the transposed input if the backward pass takes that.

    `draws` says whether to draw a seed, and `keeps` whether the weight's gradient will be asked for.
    """
    matrix, format, kept = as_tokens(x), recipe.activations, []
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


def backward_pass(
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
        of_x, of_weight = products(as_tokens(grad), weight, kept, recipe, needs_x, emulate)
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
        x = as_tokens(kept[0])
        if recipe.activations:
            x = dequantize(quantize(x, recipe.activations, emulate=emulate), x.dtype, emulate=emulate)
        of_weight = (grad.T @ x).to(weight.dtype)
    return of_x, of_weight


def _seed(device: torch.device) -> torch.Tensor | None:
    """Draws a seed and mixes this process's rank in, since ranks often seed their generators alike."""
    seed = seed_for(True, None, None, device)
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    return seed ^ signed_seed(rank * _RANK_STEP % 2**64) if rank and seed is not None else seed


def as_tokens(x: torch.Tensor) -> torch.Tensor:
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _padded(q: QuantizedTensor) -> QuantizedTensor:
    """Appends tokens of zeros, up to a count for which a kernel is built."""
    (rows, tokens), format, pad = q.shape, q.format, torch.nn.functional.pad
    if (k := padded_tokens(tokens)) == tokens:
        return q
    codes = pad(q.codes, (0, format.code_bytes(k) - q.codes.shape[1]))
    # The chunks of scales run along K first.
    old, new = (KMAJOR_CHUNK.size((1, format.blocks(each))) for each in (tokens, k))
    scales = pad(q.scales.view(ceil_div(rows, KMAJOR_CHUNK.tile[0]), old), (0, new - old))
    return QuantizedTensor(codes, scales.view(-1), format, (rows, k), q.tensor_scale)
