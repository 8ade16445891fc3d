"""`Experts`: the MLPs of a mixture of experts, whose weights are quantized."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch.compiler import is_compiling

from ..formats import MIN_TENSOR_SCALE, Format, GroupSize
from ..gates import swiglu
from ..ops.arguments import Gate, formula_of
from ..ops.moe import moe
from ..ops.moe_arguments import MoeArguments
from ..ops.operands import check_bias, check_weights
from ..ops.prepare import lay_out
from ..specs.moe import MoeSpec
from ..specs.operands import ActivationKind
from ..tensor import QuantizedTensor, TensorScale, as_tensor_scale
from .expert_rounding import round_experts
from .holding import (
    overwrite_scales,
    overwrite_weight,
    own_copy,
    warn_if_for_save_pretrained,
    warn_of_stale_graphs,
    zeros_like,
)
from .linear import activation_format, under_autocast
from .replacing import take_over
from .state import (
    HIDDEN_SCALE,
    INPUT_SCALE,
    STACK_KEYS,
    STACK_NAMES,
    WEIGHT_KEYS,
    keys_of,
    read_weight,
    stack_key,
    weight_state,
)
from .wide_experts import BIASES, STACKS, WideExperts, routes_of_copies

_SCALE_NAMES = (INPUT_SCALE, HIDDEN_SCALE)


class Experts(torch.nn.Module):
    """`moe` as a layer, for stacks `gate_up` [E, 2I, H] and `down` [E, H, I] that do not train.

    It is called as transformers' experts are, with tokens [..., H] and with their experts' ids and weights
    [..., top k]. The other arguments are those of `moe`, and the output has the tokens' dtype, or autocast's.

    As a `Linear` does, it holds its own copy of the weights, laid out for the device that they are on, and
    `load_state_dict` writes to that in place. `state_dict` is row-major wherever they are.
    """

    gate_up: QuantizedTensor
    down: QuantizedTensor
    gate_up_bias: torch.nn.Parameter | None
    down_bias: torch.nn.Parameter | None
    input_scale: torch.Tensor | None
    hidden_scale: torch.Tensor | None
    _is_laid_out: bool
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
        _check_stacks(gate_up, down)
        if formula_of(None, gate) is None:
            raise TypeError("gate must be a function of the gate and up projections, such as swiglu")
        self.num_experts, self.hidden_size, self.intermediate_size = down.shape
        self.gate, self.activations = gate, activation_format(activations)
        for name, weight, bias in zip(STACK_NAMES, (gate_up, down), (gate_up_bias, down_bias), strict=True):
            check_bias(bias, weight)
            self._hold_copy(name, weight)
            if bias is not None and not isinstance(bias, torch.nn.Parameter):
                bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
            self.register_parameter(f"{name}_bias", bias)
        vars(self).update(self._checked_scales({INPUT_SCALE: input_scale, HIDDEN_SCALE: hidden_scale}))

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
            self._hold_again()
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

    @property
    def _whole_experts(self) -> int:
        return self.num_experts

    @property
    def _kind(self) -> ActivationKind:
        return self.activations or torch.bfloat16

    def _stacks(self) -> dict[str, QuantizedTensor]:
        return {name: getattr(self, name) for name in STACK_NAMES}

    def _scales(self) -> dict[str, torch.Tensor]:
        return {name: scale for name in _SCALE_NAMES if (scale := getattr(self, name)) is not None}

    def _hold(self, name: str, weight: QuantizedTensor) -> None:
        # Not left to the first call, which torch.compile may be tracing.
        setattr(self, name, lay_out(weight, self._kind))
        self._is_laid_out = False

    def _hold_copy(self, name: str, weight: QuantizedTensor) -> None:
        """Loading writes in place, which must not reach the caller's tensor, or another layer."""
        self._hold(name, lay_out(weight, self._kind)._with_parts(own_copy))

    def _hold_again(self) -> None:
        for name, weight in self._stacks().items():
            self._hold(name, weight)

    def _checked_scales(self, given: Mapping[str, TensorScale]) -> dict[str, torch.Tensor | None]:
        checked: dict[str, torch.Tensor | None] = dict.fromkeys(_SCALE_NAMES)
        for name in _SCALE_NAMES:
            if (scale := given.get(name)) is None:
                continue
            if not (self.activations and self.activations.has_tensor_scale):
                raise ValueError(f"{name} is a tensor scale of nvfp4 activations; leave it out, or use them")
            if isinstance(scale, torch.Tensor):
                if scale.numel() != 1:
                    raise ValueError(f"{name} must be one value for all experts, not {tuple(scale.shape)}")
                scale = scale if scale.is_meta else scale.cpu()
            value: Any = as_tensor_scale(scale, (), self.down.device, least=MIN_TENSOR_SCALE)
            checked[name] = own_copy(value)
        return checked

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # Only the device is taken from `fn`, so that `.half()` leaves scales alone.
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.down.device)).device
        if device != self.down.device:
            is_empty = self.down.device.type == "meta"
            for name, weight in self._stacks().items():
                self._hold(name, zeros_like(weight, device) if is_empty else weight.to(device))
            for name, scale in self._scales().items():
                setattr(self, name, torch.ones_like(scale, device=device) if is_empty else scale.to(device))
        if self._wide:
            # Wide experts that a state brings back take the model's type.
            self._wide = self._wide.emptied(fn(torch.empty(0, dtype=self._wide.dtype, device=device)).dtype)
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy or a pickle holds the row-major form.
        super().__setstate__(state)
        self._hold_again()

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        warn_if_for_save_pretrained()
        for name, weight in self._stacks().items():
            destination.update({prefix + stack_key(name, k): v for k, v in weight_state(weight).items()})
        destination.update({prefix + name: scale.clone() for name, scale in self._scales().items()})
        super()._save_to_state_dict(destination, prefix, keep_vars)

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        ours = {k: state_dict[prefix + k] for k in (*STACK_KEYS, *_SCALE_NAMES) if prefix + k in state_dict}
        rest = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in ours}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if prefix + STACKS[0] in state_dict:
            error_msgs.append(
                f"{prefix}{STACKS[0]}: the state holds unquantized experts; load it before quantizing"
            )
            return
        wanted = [stack_key(name, key) for name, weight in self._stacks().items() for key in keys_of(weight)]
        missing_keys.extend(prefix + key for key in (*wanted, *self._scales()) if key not in ours)
        if not ours:
            return
        try:
            stacks = {name: _read_stack(ours, name, like) for name, like in self._stacks().items()}
            scales = self._checked_scales(ours)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix[:-1] or 'experts'}: {error}")
            return
        if local_metadata.get("assign_to_params_buffers"):
            for name, weight in stacks.items():
                self._hold_copy(name, weight)
            # The scales follow the weights, which may now be on another device.
            vars(self).update(self._checked_scales(ours))
        else:
            self._overwrite(stacks, scales)

    def _overwrite(self, stacks: dict[str, QuantizedTensor], scales: dict[str, torch.Tensor | None]) -> None:
        """In place, so that a captured CUDA graph reads the new values."""
        before, changes = self.down, []
        for name, held in self._stacks().items():
            if not overwrite_weight(held, weight := stacks[name].to(held.device), self._kind):
                self._hold_copy(name, weight)
                changes.append(f"a {name} that is laid out in another way")
        warn_of_stale_graphs(before, changes + overwrite_scales(self, scales))


def _check_stacks(gate_up: QuantizedTensor, down: QuantizedTensor) -> None:
    check_weights(gate_up, stacked=True)
    check_weights(down, stacked=True)
    experts, hidden, intermediate = down.shape
    if gate_up.shape != (wanted := (experts, 2 * intermediate, hidden)):
        raise ValueError(
            f"gate_up must be {wanted} to go with a down of {tuple(down.shape)}, not {tuple(gate_up.shape)}; "
            "join each expert's gate and up with interleave"
        )
    if gate_up.device != down.device:
        raise ValueError(
            f"gate_up is on {gate_up.device} and down on {down.device}; move one with .to(device)"
        )


def _read_stack(state: Mapping[str, torch.Tensor], name: str, like: QuantizedTensor) -> QuantizedTensor:
    parts = {key: state[own] for key in WEIGHT_KEYS if (own := stack_key(name, key)) in state}
    try:
        return read_weight(parts, like)
    except (TypeError, ValueError) as error:
        raise type(error)(f"in {name}, {str(error).replace('weight_', f'{name}_')}") from None
