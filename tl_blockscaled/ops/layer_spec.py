"""Lists the kernels that a layer will call, with no tensor and no GPU at hand."""

from collections.abc import Iterator
from itertools import product, zip_longest
from typing import Any, NamedTuple

import torch

from ..backends.choose import configs_for_all_m
from ..backends.gemm import backend_for, plan_gemm
from ..backends.moe import MOST_SLOTS_FOR_FEW, plan_moe
from ..backends.quantize import plan_quantize, plan_quantize_tiles
from ..backends.tensors import has_aligned_lines, has_aligned_rows, lies_by_columns
from ..formats import Format
from ..formula import Formula
from ..runtime import Recipe, Target
from ..specs.epilogue import EpilogueSpec, ScaleKind
from ..specs.gemm import GemmSpec
from ..specs.moe import MoeSpec
from ..specs.operands import dtype_name
from ..specs.quantize import QuantizeSpec
from ..tiling.decoding import Decoding
from .quantize import format_variant


class LayerSpec(NamedTuple):
    """Describes what a linear layer asks of its kernels, whatever the number of tokens."""

    n: int
    k: int
    weights: Format
    weight_scale: ScaleKind | None
    storage: Decoding | None
    dtype: torch.dtype
    """This is the type of its input."""
    activations: Format | None
    bias: torch.dtype | None
    out_dtype: torch.dtype
    has_input_scale: bool = False
    rotation: int = 0
    """This is the size of the Hadamard rotation that its quantizer applies, if any."""
    gate: Formula | None = None
    """This joins each two adjacent outputs, if the layer is a gate and an up projection."""

    @property
    def gemm(self) -> GemmSpec:
        format = self._input_format
        a_scale: ScaleKind | None = "scalar" if format and format.has_tensor_scale else None
        if a_scale and self._scales_each_token:
            a_scale = "per_row"
        bias = None if self.bias is None else dtype_name(self.bias)
        epilogue = EpilogueSpec(dtype_name(self.out_dtype), a_scale, self.weight_scale, bias, self.gate)
        a = format.for_kernels if format else self.dtype
        return GemmSpec(self.n, self.k, a, self.weights.for_kernels, epilogue, storage=self.storage)

    def recipes(self, target: Target, m: int | None = None) -> Iterator[Recipe]:
        """Lists the kernels for `m` tokens, or else those for every number."""
        if (format := self._input_format) and self.rotation:
            source: Any = "per_token" if format.has_tensor_scale and self._scales_each_token else "given"
            spec = QuantizeSpec(format, format.rules[0], self.dtype, source, "hadamard", size=self.rotation)
            yield from plan_quantize(target, spec, self._input.shape).recipes
        elif format:
            yield from quantizer_recipes(target, self._input, format, format.rules[0], self.has_input_scale)
        gemm = self.gemm
        for config in [None] if m else configs_for_all_m(backend_for(gemm, target)):
            yield from plan_gemm(target, gemm, (m or 1,), config).recipes

    @property
    def _scales_each_token(self) -> bool:
        return bool(self.rotation) and not self.has_input_scale

    @property
    def _input(self) -> torch.Tensor:
        return torch.empty((1, self.k), dtype=self.dtype, device="meta")

    @property
    def _input_format(self) -> Format | None:
        return self.activations and format_variant(self.activations, self._input, None, None)


def moe_recipes(target: Target, spec: MoeSpec) -> Iterator[Recipe]:
    """Lists the kernels of a mixture of experts for every number of tokens."""
    firsts, seconds = (configs_for_all_m(backend_for(each, target)) for each in (spec.gate_up, spec.down))
    for tokens, configs in product((1, MOST_SLOTS_FOR_FEW + 1), zip_longest(firsts, seconds)):
        yield from plan_moe(target, spec, tokens, configs).recipes


def quantizer_recipes(
    target: Target, x: torch.Tensor, format: Format, rule: str, is_scale_given: bool = False
) -> list[Recipe]:
    """Lists the kernels that `quantize` calls for a matrix like `x`, which may be on the meta device."""
    is_found = format.has_tensor_scale and not is_scale_given
    spec = QuantizeSpec(format, rule, x.dtype, "of_tensor" if is_found else "given")
    if lies_by_columns(x):
        spec = spec._replace(aligned=has_aligned_lines(x.mT[None]), by_columns=True)
        return plan_quantize_tiles(target, spec, x.shape, 1).recipes
    return plan_quantize(target, spec._replace(aligned=has_aligned_rows(x)), x.shape).recipes
