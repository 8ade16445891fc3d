"""Defines and checks the arguments of a mixture-of-experts layer."""

from typing import NamedTuple

import torch

from ..formats import Format
from ..formula import Formula
from ..specs.operands import check_extents
from ..tensor import QuantizedTensor, TensorScale
from .arguments import check_tensor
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
                f"down must be {wanted} to follow a gate_up of {tuple(gate_up.shape)}, not {tuple(down.shape)}"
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

    def check_sizes(self) -> None:
        check_extents(**{"tokens x top k": self.expert_ids.numel(), "experts x N": self.gate_up.rows})
