"""A product with more than a bias after it, or with experts: what it needs, and how it is carried out."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from itertools import accumulate, pairwise
from types import ModuleType
from typing import Any

import torch

from .. import reference
from ..formats import FloatScale, Format
from ..formula import Formula
from ..reference.finish import finish
from ..tensor import QuantizedTensor, TensorScale
from .operands import Activations, check_float_dtype, check_operands
from .quantize import quantize
from .target import Target, check_extents, target_of

Result = torch.Tensor | QuantizedTensor


@dataclass(slots=True)
class Product:
    a: Activations
    w: QuantizedTensor
    bias: torch.Tensor | None
    out_dtype: torch.dtype
    counts: torch.Tensor | None = None
    formula: Formula | None = None
    residual: torch.Tensor | None = None
    out_format: Format | None = None
    out_tensor_scale: TensorScale = None
    fast_accumulation: bool = False
    emulate: str | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.a.shape[:-1], self.w.shape[-2] // (self.formula.inputs if self.formula else 1))

    def check(self) -> None:
        check_operands(self.a, self.w, self.bias, self.out_dtype, stacked=self.counts is not None)
        if self.formula and self.w.shape[-2] % self.formula.inputs:
            raise ValueError(
                f"gate and up alternate along the weights' rows, so N must be even, not {self.w.shape[-2]}; "
                "join them with interleave(gate, up)"
            )
        if self.counts is not None:
            self._check_tensor("counts", self.counts, self.w.shape[:1])
            if self.counts.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"counts must be torch.int32 or torch.int64, not {self.counts.dtype}")
            if len(self.a.shape) != 2:
                raise ValueError(
                    f"experts take activations of [M, K], not {tuple(self.a.shape)}; reshape them"
                )
        if self.residual is not None:
            self._check_tensor("residual", self.residual, self.shape)
            check_float_dtype(self.residual.dtype, "residual")
        if self.out_format is not None:
            self.out_format.check_tensor_scale(self.out_tensor_scale)
        elif self.out_tensor_scale is not None:
            raise ValueError("out_tensor_scale is for a quantized output; give out_format='nvfp4' too")

    def why_quantized_apart(self) -> str | None:
        """Why the GEMM's own kernel cannot quantize its output, if so."""
        format, scale = self.out_format, self.out_tensor_scale
        if format is None:
            return None
        if isinstance(format.scale, FloatScale):
            return f"a GEMM's tile does not quantize to {format}"
        if format.has_tensor_scale and scale is None:
            return "its tensor scale depends on all of it, unless out_tensor_scale is given"
        if isinstance(scale, torch.Tensor) and scale.numel() > 1:
            return "it has a tensor scale for each row"
        if self.counts is not None and self.shape[-1] % format.block_size:
            return f"an expert's channels are not whole blocks of {format.block_size}"
        return None

    def in_float32(self) -> "Product":
        return replace(self, out_dtype=torch.float32, out_format=None, out_tensor_scale=None)

    def sums(self) -> "Product":
        """Up to the bias."""
        return replace(self.in_float32(), formula=None, residual=None)

    def call(self, target: Target) -> Any:
        return launching_fused().call_of(self, target)

    def run(self) -> Result:
        """Checked operands, without gradients."""
        if self.counts is not None and self.counts.is_cpu:
            check_counts(self.counts, self.a.shape[0])
        if (self.w.device.type == "cpu" and self.emulate is None) or 0 in (*self.shape, *self.w.shape):
            return self.finished(self._reference_sums())
        if self.why_quantized_apart():
            return self._rounded(self.in_float32().run())
        return launching_fused().run_kernels(self, target_of(self.w.device, self.emulate))

    def finished(self, sums: Any) -> Result:
        """The result, by way of PyTorch, from that of `sums()`."""
        values = finish(sums, self.formula, self.residual)
        if self.counts is not None:
            rows = torch.arange(len(values), device=values.device)
            values = values.where(rows[:, None] < self.counts.clamp(min=0).sum(), 0)
        return self._rounded(values)

    def _rounded(self, values: Any) -> Result:
        if self.out_format is None:
            return values.to(self.out_dtype)
        return quantize(values, self.out_format, None, self.out_tensor_scale, emulate=self.emulate)

    def _reference_sums(self) -> torch.Tensor:
        a, w, bias = self.a, self.w, self.bias
        check_extents(M=math.prod(a.shape[:-1]), N=w.rows, K=w.shape[-1])
        if self.counts is None:
            return reference.linear(a, w, bias, torch.float32)
        sums = torch.zeros(a.shape[0], w.shape[1], device=w.device)
        if not sums.numel():
            return sums
        tokens, weights = _indexer(a), _indexer(w)
        for expert, rows in enumerate(rows_of_experts(self.counts)):
            if rows.start < rows.stop:
                sums[rows] = reference.linear(
                    tokens(rows), weights(expert), bias if bias is None else bias[expert], torch.float32
                )
        return sums

    def _check_tensor(self, name: str, x: torch.Tensor, shape: tuple[int, ...]) -> None:
        if not isinstance(x, torch.Tensor):
            raise TypeError(f"{name} must be a torch.Tensor, not {type(x).__name__}")
        if x.shape != shape:
            raise ValueError(f"{name} must be of shape {tuple(shape)}, not {tuple(x.shape)}")
        if x.device != self.w.device:
            raise ValueError(
                f"{name} is on {x.device} and weights on {self.w.device}; move it with .to(device)"
            )


def _indexer(x: Activations) -> Callable[[int | slice], Any]:
    """Indexes the first axis. A quantized tensor's own indexing would unpack all its scales each time."""
    if isinstance(x, torch.Tensor):
        return x.__getitem__
    codes, scales, tensor_scale = x.codes, x.scale_bytes(), x.tensor_scale

    def part(index: int | slice) -> QuantizedTensor:
        own = tensor_scale[index] if tensor_scale is not None and tensor_scale.ndim else tensor_scale
        shape = (len(codes[index]), x.shape[-1])
        return QuantizedTensor(codes[index], x.layout.pack(scales[index]), x.format, shape, own)

    return part


def check_counts(counts: torch.Tensor, rows: int) -> None:
    """Only for counts on the host. Kernels cut the others to the rows that there are."""
    values = counts.flatten().tolist()
    if min(values, default=0) < 0 or sum(values) > rows:
        raise ValueError(
            f"counts must not be negative or add up to more than the {rows} rows, as {values} do"
        )


def rows_of_experts(counts: torch.Tensor) -> list[slice]:
    """Waits for the GPU."""
    return [slice(*ends) for ends in pairwise(accumulate(counts.clamp(min=0).tolist(), initial=0))]


@cache
def launching_fused() -> ModuleType:
    """The GPU side of a `Product`, which imports TileLang."""
    from . import product_launch

    return product_launch
