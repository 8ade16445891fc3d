"""Defines the arguments that plain, gated, grouped and fused GEMMs all come down to."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ..formats import Format
from ..formula import Formula
from ..gates import clamped_swiglu, swiglu
from ..specs.epilogue import EpilogueSpec, ScaleKind
from ..specs.gemm import GemmSpec
from ..specs.operands import dtype_name
from ..tensor import QuantizedTensor, TensorScale
from ..tiling.decoding import Decoding
from .operands import (
    Activations,
    check_dense,
    check_floats,
    check_indices,
    check_operands,
    check_same_device,
    check_shape,
)
from .repacked import RepackedTensor

Gate = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_SWIGLU, _CLAMPED_SWIGLU = Formula.trace(swiglu, 2), Formula.trace(clamped_swiglu, 2)

GemmFields = tuple[Any, ...]
"""Holds all the fields of a `GemmArguments` as a plain tuple, which saves a cached launch 0.5 us."""


class GemmArguments(NamedTuple):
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
    def m(self) -> int:
        return math.prod(self.a.shape[:-1])

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (*self.a.shape[:-1], self.w.shape[-2] // (self.formula.inputs if self.formula else 1))

    @property
    def is_empty(self) -> bool:
        return self.m == 0 or 0 in self.w.shape

    @property
    def ends_with_bias(self) -> bool:
        later = self.formula, self.residual, self.out_format, self.out_tensor_scale
        return all(each is None for each in later)

    def check(self) -> None:
        check_operands(self.a, self.w, self.bias, self.out_dtype, stacked=self.counts is not None)
        if self.formula and self.w.shape[-2] % self.formula.inputs:
            raise ValueError(
                f"gate and up alternate along the weights' rows, so N must be even, not {self.w.shape[-2]}; "
                "join them with interleave(gate, up)"
            )
        if self.counts is not None:
            check_dense(self.counts, "counts")
            check_shape(self.counts, "counts", self.w.shape[:1])
            check_same_device("counts", self.counts, "weights", self.w)
            check_indices(self.counts, "counts")
            if len(self.a.shape) != 2:
                raise ValueError(
                    f"experts take activations of [M, K], not {tuple(self.a.shape)}; reshape them"
                )
        if self.residual is not None:
            check_floats(self.residual, "residual")
            check_shape(self.residual, "residual", self.out_shape)
            check_same_device("residual", self.residual, "weights", self.w)
        if self.out_format is not None:
            self.out_format.check_tensor_scale(self.out_tensor_scale)
        elif self.out_tensor_scale is not None:
            raise ValueError("out_tensor_scale is for a quantized output; give out_format='nvfp4' too")

    def spec(self) -> GemmSpec:
        """Describes checked arguments."""
        a, w, scale = self.a, self.w, self.out_tensor_scale
        out_scale: ScaleKind = "per_row" if torch.is_tensor(scale) and scale.numel() > 1 else "scalar"
        epilogue = EpilogueSpec(
            dtype_name(self.out_dtype),
            scale_kind(a),
            scale_kind(w),
            None if self.bias is None else dtype_name(self.bias.dtype),
            self.formula,
            None if self.residual is None else dtype_name(self.residual.dtype),
            self.out_format,
            None if scale is None else out_scale,
        )
        return GemmSpec(
            *(w.shape[-2], w.shape[-1]),
            a.format.for_kernels if isinstance(a, QuantizedTensor) else a.dtype,
            w.format.for_kernels,
            epilogue,
            experts=None if self.counts is None else len(self.counts),
            storage=storage_of(w),
            fast_accumulation=bool(self.fast_accumulation),
        )


def formula_of(epilogue: Callable[..., Any] | None, gate: Gate | None = None) -> Formula | None:
    """A user's function is traced on every call, because the numbers that it captures may change."""
    if gate is None:
        return None if epilogue is None else Formula.trace(epilogue, 1)
    if epilogue is not None:
        raise ValueError("give a gate or an epilogue, not both; a gate can end with any function")
    return (
        _SWIGLU if gate is swiglu else _CLAMPED_SWIGLU if gate is clamped_swiglu else Formula.trace(gate, 2)
    )


def counts_beside(
    experts: QuantizedTensor, counts: torch.Tensor | Sequence[int], a: Activations
) -> torch.Tensor:
    """Counts from the host are checked, and copied to the experts' device."""
    if not isinstance(counts, torch.Tensor):
        try:
            counts = torch.tensor(counts, device="cpu")
        except (TypeError, ValueError, RuntimeError):
            raise TypeError(
                f"counts must be a tensor or a list of ints, one for each expert, not {counts!r:.80}"
            ) from None
    if not counts.is_cpu or not isinstance(experts, QuantizedTensor) or counts.device == experts.device:
        return counts
    check_counts(counts, math.prod(getattr(a, "shape", ())[:-1]))
    return counts.to(experts.device)


def check_counts(counts: torch.Tensor, rows: int) -> None:
    """This is only for counts on the host. Kernels cut the others to the rows that there are."""
    values = counts.flatten().tolist()
    if min(values, default=0) < 0 or sum(values) > rows:
        raise ValueError(
            f"counts must not be negative or add up to more than the {rows} rows, as {values} do"
        )


def storage_of(w: QuantizedTensor) -> Decoding | None:
    return w.decoding if isinstance(w, RepackedTensor) else None


def scale_kind(x: Activations) -> ScaleKind | None:
    scale = x.tensor_scale if isinstance(x, QuantizedTensor) else None
    return None if scale is None else "per_row" if scale.ndim else "scalar"
