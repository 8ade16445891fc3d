"""Lists the kernels that a layer will call, so that those of a whole model are built at once."""

import weakref
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import torch

from ..backends.choose import configs_for_all_m
from ..backends.gemm import backend_for, plan_gemm
from ..backends.quantize import plan_quantize
from ..formats import Format
from ..runtime import Recipe, Target, start
from ..specs.epilogue import Epilogue, ScaleKind
from ..specs.gemm import GemmSpec
from ..specs.operands import dtype_name
from ..specs.quantize import QuantizeSpec
from ..tensor import QuantizedTensor
from ..tiling.decoding import Decoding
from ..tiling.walk import PIECE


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

    def recipes(self, target: Target, m: int | None = None) -> Iterator[Recipe]:
        """Lists the kernels for `m` tokens, or else those for every number."""
        format = self.activations
        if format:
            yield from quantizer_recipes(
                target, format, format.rules[0], self.dtype, self.k, self.has_input_scale
            )
        a_scale: ScaleKind | None = "scalar" if format and format.has_tensor_scale else None
        bias = None if self.bias is None else dtype_name(self.bias)
        epilogue = Epilogue(dtype_name(self.out_dtype), a_scale, self.weight_scale, bias)
        a = format.for_kernels if format else self.dtype
        spec = GemmSpec(self.n, self.k, a, self.weights.for_kernels, epilogue, storage=self.storage)
        for config in [None] if m else configs_for_all_m(backend_for(spec, target)):
            yield from plan_gemm(target, spec, (m or 1,), config).recipes


class Layer(Protocol):
    weight: QuantizedTensor

    def _spec(self, dtype: torch.dtype) -> LayerSpec: ...


LAYERS: weakref.WeakSet[Layer] = weakref.WeakSet()
"""These are all the layers that are alive."""


def quantizer_recipes(
    target: Target, format: Format, rule: str, dtype: torch.dtype, k: int, is_scale_given: bool = False
) -> list[Recipe]:
    """Lists the kernels that `quantize` calls for a contiguous tensor."""
    is_found = format.has_tensor_scale and not is_scale_given
    spec = QuantizeSpec(format, rule, dtype, "of_tensor" if is_found else "given", aligned=k % PIECE == 0)
    return plan_quantize(target, spec, (1, k)).recipes


def start_other_layers(w: QuantizedTensor, dtype: torch.dtype, target: Target, m: int) -> None:
    """If a layer lacks a kernel, the others will soon need theirs, and then those for one token."""
    layers = [each for each in list(LAYERS) if each.weight.device == w.device]
    if any(each.weight._signature() == w._signature() for each in layers):
        specs = {each._spec(dtype) for each in layers if 0 not in each.weight.shape}
        for rows in dict.fromkeys((m, 1)):
            for spec in specs:
                try:
                    start(spec.recipes(target, rows))
                except ValueError:
                    continue  # No kernel serves that layer, and its own call will say why.
