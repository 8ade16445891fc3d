"""Builds all the kernels of a training step at once. One by one, they would take minutes."""

import weakref
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from ..backends.gemm import plan_gemm
from ..backends.quantize import plan_quantize_both, plan_quantize_tiles
from ..backends.tensors import has_aligned_lines, strided_matrices
from ..formats import Format, Quantizer
from ..runtime import Recipe, Target, start, target_of
from ..specs.quantize import BothSpec, QuantizeSpec
from ..specs.training import TrainingRecipe, padded_tokens
from .layer_spec import LayerSpec, quantizer_recipes

TRAINING_LAYERS: weakref.WeakSet[Any] = weakref.WeakSet()
"""These are the layers that are alive. Each has a `_matrix`, a `bias` and a `_recipe`."""


class StepSpec(NamedTuple):
    """Describes what a layer asks of its kernels, if its recipe quantizes all three products."""

    recipe: TrainingRecipe
    n: int
    k: int
    weight: torch.dtype
    bias: torch.dtype | None

    @staticmethod
    def of(recipe: TrainingRecipe, weight: torch.Tensor, bias: torch.Tensor | None) -> "StepSpec":
        n, k = weight.shape
        return StepSpec(recipe, n, k, weight.dtype, None if bias is None else bias.dtype)

    def recipes(self, target: Target, tokens: int, dtype: torch.dtype) -> Iterator[Recipe]:
        """Lists them for inputs of `dtype`, with gradients and without."""
        n, k, (_, weights, format, backward, rotates) = self.n, self.k, self.recipe
        assert format is not None
        assert backward is not None
        products = (tokens, n, k, self.bias, dtype), (tokens, k, n, None, dtype)
        for m, *rest in (*products, (n, k, padded_tokens(tokens), None, self.weight)):
            yield from plan_gemm(target, _layer(format, dtype, *rest).gemm, (m,)).recipes  # type: ignore[arg-type]
        x, grad = (torch.empty((tokens, width), dtype=dtype, device="meta") for width in (k, n))
        for matrix, first in (x, Quantizer(format)), (grad, backward):
            spec = BothSpec(first, backward, rotates, dtype, has_aligned_lines(matrix[None]))
            yield from plan_quantize_both(target, spec, matrix.shape, False).recipes
        weight = torch.empty((n, k), dtype=self.weight, device="meta")
        for matrix in weight, weight.T:
            yield from _weight_recipes(target, matrix, weights)
        yield from quantizer_recipes(target, x, format, format.rules[0])


def start_step(
    recipe: TrainingRecipe, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None
) -> None:
    """If this layer lacks a kernel for the matrix `x`, the others will soon need theirs too."""
    if recipe.backward and x.numel() and weight.numel():
        _start(StepSpec.of(recipe, weight, bias), target_of(x.device), len(x), x.dtype)


@lru_cache(maxsize=4096)
def _start(spec: StepSpec, target: Target, tokens: int, dtype: torch.dtype) -> None:
    if _starts_any(spec, target, tokens, dtype):
        layers = [each for each in list(TRAINING_LAYERS) if each._recipe.backward and each.weight.numel()]
        for other in {StepSpec.of(each._recipe, each._matrix, each.bias) for each in layers}:
            _starts_any(other, target, tokens, dtype)


def _starts_any(spec: StepSpec, target: Target, tokens: int, dtype: torch.dtype) -> bool:
    with suppress(TypeError, ValueError):  # The layer's own call will say why nothing serves it.
        return start(spec.recipes(target, tokens, dtype))
    return False


def _layer(
    format: Format, dtype: torch.dtype, n: int, k: int, bias: torch.dtype | None, out_dtype: torch.dtype
) -> LayerSpec:
    return LayerSpec(
        n, k, format, "scalar" if format.has_tensor_scale else None, None, dtype, format, bias, out_dtype
    )


def _weight_recipes(target: Target, weight: torch.Tensor, how: Quantizer) -> list[Recipe]:
    if how.block_rows == 1:
        return quantizer_recipes(target, weight, how.format, how.rule)
    matrices, by_columns = strided_matrices(weight, how.block_rows)
    spec = QuantizeSpec(how.format, how.rule, weight.dtype, "of_tensor", aligned=has_aligned_lines(matrices))
    spec = spec._replace(block_rows=how.block_rows, by_columns=by_columns)
    return plan_quantize_tiles(target, spec, weight.shape, 1).recipes
