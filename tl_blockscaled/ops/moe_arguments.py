"""Defines and checks the arguments of a mixture-of-experts layer."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from ..formats import Format
from ..formula import Formula
from ..specs.epilogue import EpilogueSpec
from ..specs.gemm import GemmSpec
from ..specs.moe import MoeSpec
from ..specs.operands import dtype_name
from ..specs.quantize import QuantizeSpec
from ..tensor import QuantizedTensor, TensorScale
from ..tiling.walk import PIECE
from .arguments import check_tensor, scale_kind, storage_of
from .operands import check_bias, check_float_dtype, check_operands, check_weights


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
        for name, scale in (("input_scale", self.input_scale), ("hidden_scale", self.hidden_scale)):
            if scale is not None and not (self.activations and self.activations.has_tensor_scale):
                raise ValueError(f"{name} is a tensor scale, so it needs activations='nvfp4'; leave it out")
            if isinstance(scale, torch.Tensor) and scale.numel() != 1:
                raise ValueError(f"{name} must be one value for all experts, not {tuple(scale.shape)}")

    def _check_layer(self) -> None:
        x, gate_up, down = self.x, self.gate_up, self.down
        if not isinstance(x, torch.Tensor):
            raise TypeError(
                f"x must be a torch.Tensor, not {type(x).__name__}; `activations` says what to quantize it to"
            )
        check_weights(gate_up, stacked=True)
        check_weights(down, stacked=True)
        experts, rows, width = gate_up.shape
        if x.ndim != 2 or x.shape[1] != width:
            raise ValueError(
                f"x must be [tokens, {width}] for a gate_up of {tuple(gate_up.shape)}, not {tuple(x.shape)}"
            )
        check_operands(x, gate_up, self.gate_up_bias, self.out_dtype, stacked=True)
        if rows % 2:
            raise ValueError(
                f"gate and up alternate along the rows of gate_up, so there cannot be {rows}; "
                "join them with interleave(gate, up)"
            )
        if down.shape != (wanted := (experts, width, rows // 2)):
            raise ValueError(
                f"down must be {wanted} after a gate_up of {tuple(gate_up.shape)}, not {tuple(down.shape)}"
            )
        if down.device != x.device:
            raise ValueError(f"down is on {down.device} and gate_up on {x.device}; move one with .to(device)")
        check_bias(self.down_bias, down)

    def _check_routes(self) -> None:
        ids, tokens = self.expert_ids, self.x.shape[0]
        if isinstance(ids, torch.Tensor) and (ids.ndim != 2 or ids.shape[0] != tokens):
            raise ValueError(
                f"expert_ids must be [{tokens}, top k], as x has {tokens} rows, not {tuple(ids.shape)}"
            )
        check_tensor("expert_ids", ids, getattr(ids, "shape", ()), self.x.device)
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"expert_ids must be torch.int32 or torch.int64, not {ids.dtype}")
        check_tensor("expert_weights", self.expert_weights, ids.shape, self.x.device)
        check_float_dtype(self.expert_weights.dtype, "expert_weights")

    def spec(self) -> MoeSpec:
        """Describes checked arguments."""
        format, wide = self.activations, self.x.dtype
        hidden = EpilogueSpec(dtype_name(wide if format is None else torch.float32), formula=self.gate)
        quantizers = [
            _quantizer(format, wide, self.gate_up, self.input_scale),
            _quantizer(format, torch.float32, self.down, self.hidden_scale),
        ]
        if format and not (format.has_tensor_scale and self.hidden_scale is None):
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


def _quantizer(
    format: Format | None, dtype: torch.dtype, w: QuantizedTensor, scale: TensorScale
) -> QuantizeSpec | None:
    if format is None:
        return None
    spec = QuantizeSpec(format, format.rules[0], dtype, aligned=w.shape[-1] % PIECE == 0)
    return (
        spec._replace(tensor_scale="per_token", step="none")
        if format.has_tensor_scale and scale is None
        else spec
    )
