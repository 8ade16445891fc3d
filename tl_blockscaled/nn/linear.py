"""`Linear`: a layer whose weights are quantized."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..formats import MIN_TENSOR_SCALE, Format, GroupSize, get_format
from ..formula import Formula
from ..ops.ahead import LAYERS, start_layer
from ..ops.arguments import GemmArguments, scale_kind, storage_of
from ..ops.autograd import multiply
from ..ops.fused_quantize import hadamard_quantize
from ..ops.layer_spec import LayerSpec
from ..ops.operands import activation_kind, check_bias, check_features, check_weights
from ..ops.prepare import lay_out
from ..ops.quantize import dequantize, format_variant, quantize
from ..specs.operands import ActivationKind
from ..tensor import QuantizedTensor, TensorScale, as_tensor_scale
from .holding import (
    overwrite_scales,
    overwrite_weight,
    own_copy,
    warn_if_for_save_pretrained,
    warn_of_stale_graphs,
    zeros_like,
)
from .replacing import matrix_of, take_over
from .rotation import Rotation, check_size, checked_matrix, is_hadamard, rotate, rotated
from .state import (
    INPUT_KEYS,
    INPUT_ORDER,
    INPUT_ROTATION,
    INPUT_SCALE,
    PRE_QUANT_SCALE,
    WEIGHT_KEYS,
    checked_order,
    keys_of,
    read_weight,
    weight_state,
)

_NOTHING_ELSE = tuple(GemmArguments._field_defaults.values())[2:]
"""The fields after `counts` and `formula`."""


class Linear(torch.nn.Linear):
    """`x @ weight.T + bias` in the dtype of `x`, for a quantized `weight` [N, K] that does not train.

    `activations` names a format to quantize `x` to on each call; its gradient passes straight through that.
    `input_scale` fixes the tensor scale of NVFP4 activations, which otherwise comes from each `x`.
    `pre_quant_scale` [K] multiplies `x`, as ModelOpt's AWQ asks. Before all else, `input_order` [K] makes `x`
    into `x[..., input_order]`, for weights whose columns GPTQ's activation order has sorted by group. After
    both, each run of `x` is multiplied by the matrix `input_rotation`, which the weights must undo. A size in
    its place means Hadamard's matrix, which costs no pass of its own where `x` is quantized.

    The layer holds its own copy of the weights, laid out for the device that they are on, and
    `load_state_dict` writes to that in place. `state_dict` is row-major wherever they are. A call on a GPU
    builds the kernels that its batch size needs, and starts on those of the other layers.
    """

    weight: QuantizedTensor  # type: ignore[assignment]
    pre_quant_scale: torch.Tensor | None = None
    input_order: torch.Tensor | None = None
    input_rotation: torch.Tensor | None = None
    _is_laid_out: bool
    _hadamard_size: int = 0
    """That of `input_rotation`, if the quantizer can apply it."""

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: torch.Tensor | None = None,
        activations: str | Format | None = None,
        input_scale: TensorScale = None,
        *,
        pre_quant_scale: torch.Tensor | None = None,
        input_order: torch.Tensor | None = None,
        input_rotation: Rotation = None,
    ) -> None:
        # nn.Linear's own constructor would allocate weights.
        torch.nn.Module.__init__(self)
        check_weights(weight)
        check_bias(bias, weight)
        self.out_features, self.in_features = weight.shape
        self.activations = activation_format(activations)
        self._hold_copy(weight)
        self.input_scale = self._checked_input_scale(input_scale)
        self.pre_quant_scale = self._checked_pre_quant_scale(pre_quant_scale)
        self.input_order = self._checked_input_order(input_order)
        self.input_rotation = input_rotation  # type: ignore[assignment]
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)
        LAYERS.add(self)

    @classmethod
    def from_float(
        cls,
        layer: torch.nn.Linear,
        weights: str | Format = "nvfp4",
        activations: str | Format | None = None,
        rule: str | None = None,
        *,
        tensor_scale: TensorScale = None,
        group_size: GroupSize = None,
        block_rows: int = 1,
        rotation: int | None = None,
    ) -> Self:
        """`layer` with its weights quantized as `quantize` would, and the same bias and hooks.

        With a `rotation`, runs of that many input features are rotated by Hadamard's matrix first.
        """
        matrix, format = matrix_of(layer), weights
        check_size(rotation)
        if rotation is not None:
            checked_matrix(rotation, matrix.shape[1])
            format = format_variant(get_format(weights), matrix, group_size, None)
            matrix, group_size = rotated(matrix, rotation), None
        weight = quantize(matrix, format, rule, tensor_scale, group_size=group_size, block_rows=block_rows)
        new = cls(weight, layer.bias, activations)
        new.input_rotation = rotation  # type: ignore[assignment]
        return take_over(new, layer, is_old_kept=True)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._output(under_autocast(input), input)

    def extra_repr(self) -> str:
        activations = "" if self.activations is None else f", activations={self.activations}"
        rotation = "" if self.input_rotation is None else f", rotation={len(self.input_rotation)}"
        return f"{super().extra_repr()}, weights={self.weight.format}{activations}{rotation}"

    def __setattr__(self, name: str, value: Any) -> None:
        if name == INPUT_ROTATION:
            value = self._noted_rotation(value)
        super().__setattr__(name, value)

    def reset_parameters(self) -> None:
        raise RuntimeError("quantized weights cannot be initialized; reset the layer before quantizing it")

    def _output(self, x: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """`x` is what autocast has made of `given`."""
        return self._product(x, self._weight_for(x), self.bias, x.dtype)

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        return self._product(x, self._weight_for(x), bias, out_dtype)

    def _weight_for(self, x: torch.Tensor) -> QuantizedTensor:
        if not is_compiling() and not self._is_laid_out and x.is_cuda:
            # Whoever built the model may have assigned other weights or activations since.
            self.weight, self._is_laid_out = lay_out(self.weight, self._kind), True
            if self.activations is not None:
                start_layer(self, x)
        return self.weight

    def _product(
        self,
        x: torch.Tensor,
        w: QuantizedTensor,
        bias: torch.Tensor | None,
        out_dtype: torch.dtype,
        gate: Formula | None = None,
    ) -> torch.Tensor:
        """Treats `x` as this layer's input. `w` may hold other layers' rows too."""
        if self.input_order is not None:
            x = self._in_order(x, self.input_order)
        if self.pre_quant_scale is not None:
            x = x * self.pre_quant_scale.to(x.dtype)
        if self.activations is None:
            x = self._rotated(x)
            return multiply((x, w, bias, out_dtype, None, gate, *_NOTHING_ELSE))
        if not self._hadamard_size:
            x = self._rotated(x)
        a = self._quantized(x, self.activations)
        if self._hadamard_size and _has_derivatives(x):
            x = self._rotated(x)
        return multiply((a, w, bias, out_dtype, None, gate, *_NOTHING_ELSE), x)

    def _rotated(self, x: torch.Tensor) -> torch.Tensor:
        if self.input_rotation is None:
            return x
        check_features(x, self.in_features)
        return rotate(x, self.input_rotation)

    def _matrix(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """What the input is multiplied by, with its rotation, `pre_quant_scale` and order folded in."""
        if self.pre_quant_scale is None and self.input_rotation is None:
            matrix = dequantize(self.weight, dtype)
        else:
            matrix = dequantize(self.weight)
            matrix = matrix if self.input_rotation is None else rotate(matrix, self.input_rotation.T)
            matrix = (matrix if self.pre_quant_scale is None else matrix * self.pre_quant_scale).to(dtype)
        return matrix if self.input_order is None else matrix[:, self.input_order.argsort()]

    def _spec(self, dtype: torch.dtype) -> LayerSpec:
        w, bias = self.weight, None if self.bias is None else self.bias.dtype
        stored = w.format, scale_kind(w), storage_of(w)
        n, k = w.shape
        inputs = self.input_scale is not None, self._hadamard_size
        return LayerSpec(n, k, *stored, dtype, self.activations, bias, dtype, *inputs)

    def _in_order(self, x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        check_features(x, len(order))
        return x.index_select(-1, order)

    def _quantized(self, x: torch.Tensor, format: Format) -> QuantizedTensor:
        """It also rotates `x`, if that is by Hadamard's matrix."""
        if self._hadamard_size:
            return hadamard_quantize(x, format, tensor_scale=self.input_scale, size=self._hadamard_size)
        return quantize(x, format, tensor_scale=self.input_scale)

    def _hold(self, weight: QuantizedTensor) -> None:
        # Not left to the first call, which torch.compile may be tracing.
        self.weight = lay_out(weight, self._kind)
        self._is_laid_out = False

    def _hold_copy(self, weight: QuantizedTensor) -> None:
        """Loading writes in place, which must not reach the caller's tensor, or another layer."""
        self._hold(weight)
        self.weight = self.weight._with_parts(own_copy)

    @property
    def _kind(self) -> ActivationKind:
        return self.activations or torch.bfloat16

    def _checked_input_scale(self, scale: TensorScale) -> torch.Tensor | None:
        if scale is not None and not (self.activations and self.activations.has_tensor_scale):
            raise ValueError(
                "input_scale is the tensor scale of nvfp4 activations; leave it out, or use them"
            )
        if isinstance(scale, torch.Tensor):
            scale = scale.cpu() if not scale.is_meta else scale
        checked = as_tensor_scale(scale, (), self.weight.device, least=MIN_TENSOR_SCALE)
        return None if checked is None else own_copy(checked)

    def _checked_pre_quant_scale(self, scale: torch.Tensor | None) -> torch.Tensor | None:
        if scale is None:
            return None
        if not isinstance(scale, torch.Tensor) or not scale.is_floating_point():
            raise TypeError(f"pre_quant_scale is a tensor of floats, not {getattr(scale, 'dtype', scale)!r}")
        if scale.shape != (self.in_features,):
            raise ValueError(
                f"pre_quant_scale must have shape ({self.in_features},), not {tuple(scale.shape)}"
            )
        return own_copy(scale.to(self.weight.device))

    def _checked_input_order(self, order: torch.Tensor | None) -> torch.Tensor | None:
        return (
            None
            if order is None
            else own_copy(checked_order(order, self._whole_features).to(self.weight.device))
        )

    def _checked_input_rotation(self, rotation: Rotation) -> torch.Tensor | None:
        """For a layer on the meta device, it stays on the CPU."""
        if rotation is None:
            return None
        matrix, device = checked_matrix(rotation, self.in_features), self.weight.device
        if matrix.is_meta:
            raise ValueError(
                "input_rotation is on the meta device, and its values decide the kernels; give its size"
            )
        return own_copy(matrix if device.type == "meta" else matrix.to(device))

    def _noted_rotation(self, rotation: Rotation) -> torch.Tensor | None:
        matrix = self._checked_input_rotation(rotation)
        self._hadamard_size = len(matrix) if matrix is not None and is_hadamard(matrix) else 0
        return matrix

    @property
    def _whole_features(self) -> int:
        return self.in_features

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # Only the device is taken from `fn`, so that `.half()` leaves scales alone.
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.weight.device)).device
        self._move_weight(device)
        for key, old in self._input_state().items():
            if old.device != device and (key, device.type) != (INPUT_ROTATION, "meta"):
                setattr(self, key, _neutral(key, old, device) if old.is_meta else own_copy(old.to(device)))
        return super()._apply(fn, recurse)

    def _move_weight(self, device: torch.device) -> None:
        if device != (w := self.weight).device:
            self._hold(zeros_like(w, device) if w.device.type == "meta" else w.to(device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy or a pickle holds the row-major form.
        super().__setstate__(state)
        self._hold(self.weight)
        LAYERS.add(self)

    def _input_state(self) -> dict[str, torch.Tensor]:
        return {key: scale for key in INPUT_KEYS if (scale := getattr(self, key)) is not None}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        warn_if_for_save_pretrained()
        state = weight_state(self.weight) | {key: each.clone() for key, each in self._input_state().items()}
        destination.update({prefix + key: part for key, part in state.items()})
        # Padded codes do not tell K.
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["in_features"] = self.in_features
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
        ours = {k: state_dict[prefix + k] for k in (*WEIGHT_KEYS, *INPUT_KEYS) if prefix + k in state_dict}
        rest = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in ours}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        missing = [prefix + key for key in (*keys_of(self.weight), *self._input_state()) if key not in ours]
        if not ours:
            missing_keys.extend(missing)
            return
        try:
            weight = read_weight(ours, self.weight)
            if (k := local_metadata.get("in_features", self.in_features)) != self.in_features:
                raise ValueError(f"the state has {k} input features and the layer {self.in_features}")
            scales = self._checked_input_scales(ours)
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}weight: {error}")
            return
        missing_keys.extend(missing)
        if local_metadata.get("assign_to_params_buffers"):
            self._hold_copy(weight)
            # The scales follow the weights, which may now be on another device.
            vars(self).update(self._checked_input_scales(ours))
            self._noted_rotation(self.input_rotation)
        else:
            self._overwrite(weight.to(self.weight.device), scales)

    def _checked_input_scales(self, state: dict[str, Any]) -> dict[str, torch.Tensor | None]:
        return {
            INPUT_SCALE: self._checked_input_scale(state.get(INPUT_SCALE)),
            PRE_QUANT_SCALE: self._checked_pre_quant_scale(state.get(PRE_QUANT_SCALE)),
            INPUT_ORDER: self._checked_input_order(state.get(INPUT_ORDER)),
            INPUT_ROTATION: self._checked_input_rotation(state.get(INPUT_ROTATION)),
        }

    def _overwrite(self, weight: QuantizedTensor, scales: dict[str, torch.Tensor | None]) -> None:
        """In place, so that a captured CUDA graph reads the new values."""
        held, size = self.weight, self._hadamard_size
        changes = [] if self._overwrite_weight(weight) else ["weights that are laid out in another way"]
        changes += overwrite_scales(self, scales)
        self._noted_rotation(self.input_rotation)
        warn_of_stale_graphs(held, changes or ["another kind of rotation"] * (size != self._hadamard_size))

    def _overwrite_weight(self, weight: QuantizedTensor) -> bool:
        """Says whether it fitted in place."""
        if not (fits := overwrite_weight(self.weight, weight, self._kind)):
            self._hold_copy(weight)
        return fits


def _has_derivatives(x: torch.Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0


def _neutral(key: str, like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A scale or an order that changes no input."""
    with torch.inference_mode(False):
        if key == INPUT_ORDER:
            return torch.arange(len(like), device=device)
        return torch.ones_like(like, device=device)


def activation_format(activations: str | Format | None) -> Format | None:
    """The format to quantize activations to. A float type's name means none, as None does."""
    kind = None if activations is None else activation_kind(activations)
    return kind if isinstance(kind, Format) else None


def under_autocast(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(
            f"a layer takes a torch.Tensor, not {type(x).__name__}; `linear` takes quantized ones"
        )
    device = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x
