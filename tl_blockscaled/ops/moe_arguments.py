"""Defines and checks the arguments of a mixture-of-experts layer."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch.compiler import is_compiling

from ..formats import Format
from ..formula import Formula
from ..specs.epilogue import EpilogueSpec
from ..specs.gemm import GemmSpec
from ..specs.moe import MoeSpec
from ..specs.operands import dtype_name
from ..specs.quantize import QuantizeSpec
from ..tensor import QuantizedTensor, TensorScale
from ..tiling.walk import PIECE
from .arguments import scale_kind, storage_of
from .limits import check_moe_sizes, check_scaled_by_token
from .operands import (
    check_bias,
    check_float_dtype,
    check_floats,
    check_indices,
    check_same_device,
    check_shape,
    check_weights,
)


class MoeArguments(NamedTuple):
    x: torch.Tensor
    gate_up: QuantizedTensor
    down: QuantizedTensor
    expert_ids: torch.Tensor
    expert_weights: torch.Tensor
    gate_up_bias: torch.Tensor | None
    down_bias: torch.Tensor | None
    gate: Formula
    activations: Format | None
    input_scale: TensorScale
    hidden_scale: TensorScale
    out_dtype: torch.dtype
    emulate: str | None

    @property
    def is_empty(self) -> bool:
        return 0 in (*self.expert_ids.shape, *self.gate_up.shape)

    def check(self) -> None:
        self._check_layer()
        self._check_routes()
        check_fixed_scale("input_scale", self.input_scale, self.activations)
        check_fixed_scale("hidden_scale", self.hidden_scale, self.activations)
        if not is_compiling():
            self._check_sizes()

    def _check_layer(self) -> None:
        x, gate_up = self.x, self.gate_up
        if isinstance(x, QuantizedTensor):
            raise TypeError(
                "x must be a torch.Tensor, not a QuantizedTensor; `activations` says what to quantize it to"
            )
        check_floats(x, "x")
        check_stacks(gate_up, self.down)
        if x.ndim != 2 or x.shape[1] != gate_up.shape[2]:
            raise ValueError(
                f"x must be [tokens, {gate_up.shape[2]}] for a gate_up of {tuple(gate_up.shape)}, "
                f"not {tuple(x.shape)}"
            )
        check_same_device("x", x, "weights", gate_up)
        check_bias(self.gate_up_bias, gate_up)
        check_bias(self.down_bias, self.down)
        check_float_dtype(self.out_dtype, "out_dtype")

    def _check_routes(self) -> None:
        ids, weights, tokens = self.expert_ids, self.expert_weights, self.x.shape[0]
        check_indices(ids, "expert_ids")
        if ids.ndim != 2 or ids.shape[0] != tokens:
            raise ValueError(
                f"expert_ids must be [{tokens}, top k], as x has {tokens} rows, not {tuple(ids.shape)}"
            )
        check_same_device("expert_ids", ids, "x", self.x)
        check_floats(weights, "expert_weights")
        check_shape(weights, "expert_weights", ids.shape)
        check_same_device("expert_weights", weights, "x", self.x)

    def _check_sizes(self) -> None:
        experts, hidden, intermediate = self.down.shape
        check_moe_sizes(self.expert_ids.numel(), experts, hidden, intermediate)
        if scales_each_token(self.activations, self.input_scale):
            check_scaled_by_token("H", hidden, "input_scale")
        if scales_each_token(self.activations, self.hidden_scale):
            check_scaled_by_token("I", intermediate, "hidden_scale")

    def spec(self) -> MoeSpec:
        """Describes checked arguments."""
        format, wide = self.activations, self.x.dtype
        hidden = EpilogueSpec(dtype_name(wide if format is None else torch.float32), formula=self.gate)
        quantizers = [
            _quantizer(format, wide, self.gate_up, self.input_scale),
            _quantizer(format, torch.float32, self.down, self.hidden_scale),
        ]
        if format and not scales_each_token(format, self.hidden_scale):
            # No scale depends on a whole row, so the first product quantizes its own output.
            scale: Any = "scalar" if format.has_tensor_scale else None
            hidden, quantizers[1] = replace(hidden, out_format=format, out_scale=scale), None
        gate_up = self._product(self.gate_up, self.gate_up_bias, self.input_scale, hidden)
        down = self._product(
            self.down, self.down_bias, self.hidden_scale, EpilogueSpec(dtype_name(self.out_dtype))
        )
        routes = self.expert_ids.shape[1], self.expert_ids.dtype, self.expert_weights.dtype
        return MoeSpec(
            replace(gate_up, gathers=True), replace(down, has_old_counts=True), *routes, *quantizers
        )

    def _product(self, w: QuantizedTensor, bias: Any, scale: TensorScale, epilogue: EpilogueSpec) -> GemmSpec:
        format, (experts, n, k) = self.activations, w.shape
        a_scale: Any = (
            ("per_row" if scale is None else "scalar") if format and format.has_tensor_scale else None
        )
        bias = None if bias is None else dtype_name(bias.dtype)
        return GemmSpec(
            *(n, k),
            format.for_kernels if format else self.x.dtype,
            w.format.for_kernels,
            replace(epilogue, a_scale=a_scale, w_scale=scale_kind(w), bias=bias),
            experts,
            storage_of(w),
            clears_rest=False,
        )


def check_stacks(gate_up: QuantizedTensor, down: QuantizedTensor) -> None:
    check_weights(gate_up, stacked=True)
    check_weights(down, stacked=True)
    experts, rows, width = gate_up.shape
    if rows % 2:
        raise ValueError(
            f"gate and up alternate along the rows of gate_up, so there cannot be {rows}; "
            "join them with interleave(gate, up)"
        )
    if down.shape != (wanted := (experts, width, rows // 2)):
        raise ValueError(
            f"down must be {wanted} after a gate_up of {tuple(gate_up.shape)}, not {tuple(down.shape)}; "
            "gate_up holds both gate and up, as interleave joins them"
        )
    check_same_device("down", down, "gate_up", gate_up)


def check_fixed_scale(name: str, scale: TensorScale, activations: Format | None) -> None:
    if scale is not None and not (activations and activations.has_tensor_scale):
        raise ValueError(f"{name} is a tensor scale, so it needs activations='nvfp4'; leave it out")
    if isinstance(scale, torch.Tensor) and scale.numel() != 1:
        raise ValueError(f"{name} must be one value for all experts, not {tuple(scale.shape)}")


def scales_each_token(activations: Format | None, fixed_scale: TensorScale) -> bool:
    return activations is not None and activations.has_tensor_scale and fixed_scale is None


def _quantizer(
    format: Format | None, dtype: torch.dtype, w: QuantizedTensor, scale: TensorScale
) -> QuantizeSpec | None:
    if format is None:
        return None
    spec = QuantizeSpec(format, format.rules[0], dtype, aligned=w.shape[-1] % PIECE == 0)
    return spec._replace(tensor_scale="per_token", step="none") if scales_each_token(format, scale) else spec
