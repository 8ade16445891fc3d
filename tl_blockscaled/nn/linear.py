"""`Linear`: a layer whose weights are quantized."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch.compiler import is_compiling

from ..formats import MIN_TENSOR_SCALE, Format, GroupSize
from ..ops.arguments import GemmArguments
from ..ops.autograd import multiply
from ..ops.linear import linear
from ..ops.operands import activation_kind, check_bias, check_weights
from ..ops.prepare import lay_out, prepare
from ..ops.quantize import quantize
from ..specs.operands import ActivationKind
from ..tensor import QuantizedTensor, TensorScale, as_tensor_scale
from .state import WEIGHT_KEYS, read_weight, required_keys, weight_state

_INPUT_SCALE = "input_scale"


class Linear(torch.nn.Linear):
    """`x @ weight.T + bias` in the dtype of `x`, for a quantized `weight` [N, K] that does not train.

    `activations` names a format to quantize `x` to on each call; its gradient passes straight through that.
    `input_scale` fixes the tensor scale of NVFP4 activations, which otherwise comes from each `x`.

    The weights are held once, laid out for the device that they are on, and `state_dict` is row-major
    wherever they are. The first call on a GPU compiles the kernels for every batch size.
    """

    weight: QuantizedTensor  # type: ignore[assignment]
    _prepared_for: torch.dtype | None

    def __init__(
        self,
        weight: QuantizedTensor,
        bias: torch.Tensor | None = None,
        activations: str | Format | None = None,
        input_scale: TensorScale = None,
    ) -> None:
        # nn.Linear's own constructor would allocate weights.
        torch.nn.Module.__init__(self)
        check_weights(weight)
        check_bias(bias, weight)
        self.out_features, self.in_features = weight.shape
        self.activations = activation_format(activations)
        self._hold(weight)
        self.input_scale = self._checked_input_scale(input_scale)
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter("bias", bias)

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
    ) -> Self:
        """`layer` with its weights quantized as `quantize` would, and the same bias."""
        weight = quantize(layer.weight, weights, rule, tensor_scale, group_size=group_size)
        return cls(weight, layer.bias, activations).train(layer.training)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        x = under_autocast(input)
        return self._multiply(x, self.bias, x.dtype)

    def extra_repr(self) -> str:
        activations = "" if self.activations is None else f", activations={self.activations}"
        return f"{super().extra_repr()}, weights={self.weight.format}{activations}"

    def reset_parameters(self) -> None:
        raise RuntimeError("quantized weights cannot be initialized; reset the layer before quantizing it")

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        if not is_compiling() and self._prepared_for is not x.dtype and x.is_cuda:
            self.weight = prepare(self.weight, self.activations or x.dtype, bias, out_dtype)
            self._prepared_for = x.dtype
        if self.activations is None:
            return linear(x, self.weight, bias, out_dtype)
        return multiply(GemmArguments(self._quantized(x, self.activations), self.weight, bias, out_dtype), x)

    def _quantized(self, x: torch.Tensor, format: Format) -> QuantizedTensor:
        return quantize(x, format, tensor_scale=self.input_scale)

    def _hold(self, weight: QuantizedTensor) -> None:
        # Not left to the first call, which torch.compile may be tracing.
        kind: ActivationKind = self.activations or torch.bfloat16
        self.weight = lay_out(weight, kind)
        self._prepared_for = None

    def _checked_input_scale(self, scale: TensorScale) -> torch.Tensor | None:
        if scale is not None and not (self.activations and self.activations.has_tensor_scale):
            raise ValueError(
                "input_scale is the tensor scale of nvfp4 activations; leave it out, or use them"
            )
        if isinstance(scale, torch.Tensor):
            scale = scale.cpu() if not scale.is_meta else scale
        return as_tensor_scale(scale, (), self.weight.device, least=MIN_TENSOR_SCALE)

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # Only the device is taken from `fn`, so that `.half()` leaves scales alone.
        device = fn(torch.empty(0, dtype=torch.uint8, device=self.weight.device)).device
        if device != self.weight.device:
            if self.weight.device.type == "meta":
                self._hold(_zeros_like(self.weight, device))
                self.input_scale = None if self.input_scale is None else self._checked_input_scale(1.0)
            else:
                self._hold(self.weight.to(device))
                self.input_scale = None if self.input_scale is None else self.input_scale.to(device)
        return super()._apply(fn, recurse)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy or a pickle holds the row-major form.
        super().__setstate__(state)
        self._hold(self.weight)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + key: part for key, part in weight_state(self.weight).items()})
        if self.input_scale is not None:
            destination[prefix + _INPUT_SCALE] = self.input_scale.clone()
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
        ours = {k: state_dict[prefix + k] for k in (*WEIGHT_KEYS, _INPUT_SCALE) if prefix + k in state_dict}
        rest = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in ours}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if not ours:
            missing_keys.extend(prefix + key for key in required_keys(self.weight))
            return
        try:
            weight = read_weight(ours, self.weight)
            self._checked_input_scale(ours.get(_INPUT_SCALE))
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}weight: {error}")
            return
        self._hold(
            weight if local_metadata.get("assign_to_params_buffers") else weight.to(self.weight.device)
        )
        self.input_scale = self._checked_input_scale(ours.get(_INPUT_SCALE))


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


def _zeros_like(w: QuantizedTensor, device: torch.device) -> QuantizedTensor:
    codes, scales = (torch.zeros_like(part, device=device) for part in (w.codes, w.scales))
    tensor_scale = None if w.tensor_scale is None else torch.ones_like(w.tensor_scale, device=device)
    return QuantizedTensor(codes, scales, w.format, w.shape, tensor_scale)
