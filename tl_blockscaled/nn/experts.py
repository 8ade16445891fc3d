"""`Experts`: the MLPs of a mixture of experts, whose weights are quantized."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.compiler import is_compiling

from ..formats import Format, GroupSize
from ..gates import swiglu
from ..ops.arguments import Gate, formula_of
from ..ops.moe import moe
from ..ops.moe_arguments import MoeArguments, check_stacks
from ..ops.operands import check_bias
from ..ops.quantize import dequantize
from ..specs.moe import MoeSpec
from ..tensor import QuantizedTensor, TensorScale
from .expert_rounding import round_experts
from .module import QuantizedModule, activation_format, under_autocast
from .replacing import take_over
from .state import HIDDEN_SCALE, INPUT_SCALE, STACK_NAMES
from .wide_experts import BIASES, STACKS, WideExperts, routes_of_copies


class Experts(QuantizedModule):
    """`moe` as a layer, for stacks `gate_up` [E, 2I, H] and `down` [E, H, I] that do not train.

    It is called as transformers' experts are, with tokens [..., H] and with their experts' ids and weights
    [..., top k]. The output has the tokens' dtype, or autocast's. The other arguments, and the limits on
    sizes, are those of `moe`.

    As a `Linear` does, it holds its own copy of the weights, laid out for the device that they are on, and
    `load_state_dict` writes to that in place. `state_dict` is row-major wherever they are.
    """

    _WEIGHTS, _INPUTS, _FLOAT_WEIGHT = STACK_NAMES, (INPUT_SCALE, HIDDEN_SCALE), STACKS[0]

    gate_up: QuantizedTensor
    down: QuantizedTensor
    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    hidden_scale: torch.Tensor | None
    _wide: WideExperts | None = None
    """The module that this one replaced, without its weights."""

    def __init__(
        self,
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        *,
        gate: Gate = swiglu,
        activations: str | Format | None = None,
        input_scale: TensorScale = None,
        hidden_scale: TensorScale = None,
    ) -> None:
        super().__init__()
        if formula_of(None, gate) is None:
            raise TypeError("gate must be a function of the gate and up projections, such as swiglu")
        self.gate, self.activations = gate, activation_format(activations)
        check_stacks(gate_up, down)
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        for name, weight, bias in zip(STACK_NAMES, (gate_up, down), (gate_up_bias, down_bias), strict=True):
            check_bias(bias, weight)
            self._hold_copy(name, weight)
            self._register_bias(f"{name}_bias", bias)
        self._set_inputs({INPUT_SCALE: input_scale, HIDDEN_SCALE: hidden_scale})

    @classmethod
    def from_float(
        cls,
        experts: torch.nn.Module,
        weights: str | Format = "nvfp4",
        activations: str | Format | None = None,
        rule: str | None = None,
        *,
        group_size: GroupSize = None,
        block_rows: int = 1,
    ) -> Self:
        """One of transformers' experts modules with its weights quantized, and the same gate and hooks.

        The result takes the same arguments as `experts`, even if that is Llama 4's.
        """
        if not isinstance(experts, torch.nn.Module) or not (wide := WideExperts.of(experts)):
            raise TypeError(
                f"{type(experts).__name__} is not known to be a stack of gated MLPs, as most experts of "
                "transformers are; quantize its weights, and give those to Experts"
            )
        gate_up, down, *_ = round_experts(wide, weights, rule, group_size, block_rows)
        return cls._in_place_of(wide, gate_up, down, activations, is_old_kept=True)

    @classmethod
    def _in_place_of(
        cls,
        wide: WideExperts,
        gate_up: QuantizedTensor,
        down: QuantizedTensor,
        activations: str | Format | None,
        is_old_kept: bool = False,
    ) -> Self:
        emptied = wide.emptied()
        new = cls(gate_up, down, *wide.biases(), gate=emptied.best_gate(), activations=activations)
        new._wide = emptied
        take_over(new, wide.module, is_old_kept)
        for name in (*STACKS, *BIASES):
            new._parameters.pop(name, None)
        for name in wide.module._modules:
            new._modules.pop(name, None)
        return new

    def forward(
        self,
        hidden_states: torch.Tensor,
        top_k_index: torch.Tensor | None = None,
        top_k_weights: torch.Tensor | None = None,
    ) -> torch.Tensor:
        x = under_autocast(hidden_states)
        if top_k_index is None and top_k_weights is None and self._wide and self._wide.takes_copies:
            x, top_k_index = routes_of_copies(x, self._whole_experts)
            top_k_weights = torch.ones_like(top_k_index, dtype=x.dtype)
        if not isinstance(top_k_index, torch.Tensor) or not isinstance(top_k_weights, torch.Tensor):
            raise TypeError("experts take the tokens, and then their ids and their weights, all as tensors")
        if not x.ndim or top_k_index.shape[:-1] != x.shape[:-1] or top_k_weights.shape != top_k_index.shape:
            shapes = [tuple(each.shape) for each in (x, top_k_index, top_k_weights)]
            raise ValueError(
                f"tokens [..., {self.hidden_size}] need ids and weights [..., top k], and these are "
                f"{shapes[0]}, {shapes[1]} and {shapes[2]}"
            )
        if x.ndim == 2:
            return self._mix(x, top_k_index, top_k_weights)
        rows, ids, weights = (each[None].flatten(0, -2) for each in (x, top_k_index, top_k_weights))
        return self._mix(rows, ids, weights).view(x.shape)

    def extra_repr(self) -> str:
        weights = " and ".join(dict.fromkeys(str(each.format) for each in (self.gate_up, self.down)))
        activations = "" if self.activations is None else f", activations={self.activations}"
        return (
            f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, "
            f"intermediate_size={self.intermediate_size}, weights={weights}{activations}"
        )

    def _mix(
        self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        if not is_compiling() and not self._is_laid_out and x.is_cuda:
            # Whoever built the model may have assigned other weights or activations since.
            self._lay_out()
            self._is_laid_out = True
        return moe(
            x,
            self.gate_up,
            self.down,
            ids,
            weights,
            self.gate_up_bias,
            self.down_bias,
            gate=self.gate,
            activations=self.activations,
            input_scale=self.input_scale,
            hidden_scale=self.hidden_scale,
            out_dtype=dtype,
        )

    def _spec(self, dtype: torch.dtype, top_k: int, weight_type: torch.dtype) -> MoeSpec:
        """Says what it asks of its kernels, where its ids are int64, as `topk` gives them."""
        x, ids, weights = (
            torch.empty(0, top_k, dtype=each, device="meta") for each in (dtype, torch.int64, weight_type)
        )
        gate: Any = formula_of(None, self.gate)
        tensors = x, self.gate_up, self.down, ids, weights, self.gate_up_bias, self.down_bias
        return MoeArguments(
            *tensors, gate, self.activations, self.input_scale, self.hidden_scale, dtype, None
        ).spec()

    def _float_stacks(self, wide: WideExperts, dtype: torch.dtype) -> dict[str, torch.Tensor]:
        """Gives the dequantized weights as the parameters of the module that `wide` describes."""
        gate_up, down = dequantize(self.gate_up, dtype), dequantize(self.down, dtype)
        return wide.as_parameters(gate_up[:, 0::2], gate_up[:, 1::2], down)

    @property
    def _whole_experts(self) -> int:
        """Counts the experts before they are split among processes."""
        return self.num_experts

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        if self._wide:
            # If a state brings the float experts back, they take the type that the model has by then.
            dtype = fn(torch.empty(0, dtype=self._wide.dtype, device=self._weights_device)).dtype
            self._wide = self._wide.emptied(dtype)
        return super()._apply(fn, recurse)
