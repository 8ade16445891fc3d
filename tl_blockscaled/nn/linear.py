"""`Linear`: a layer whose weights are quantized."""

from typing import Any, Self

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from ..formats import Format, GroupSize, get_format
from ..formula import Formula
from ..ops.ahead import LAYERS, start_layer
from ..ops.arguments import GemmArguments, scale_kind, storage_of
from ..ops.autograd import multiply
from ..ops.fused_quantize import hadamard_quantize
from ..ops.layer_spec import LayerSpec
from ..ops.operands import check_bias, check_features, check_weights
from ..ops.quantize import dequantize, format_variant, quantize
from ..tensor import QuantizedTensor, TensorScale
from .float_layers import matrix_of
from .input_transform import InputTransform, checked_order, checked_pre_quant_scale
from .module import QuantizedModule, activation_format, under_autocast
from .replacing import take_over
from .rotation import Rotation, check_size, checked_rotation, is_hadamard, rotate, rotated
from .state import INPUT_KEYS, INPUT_ORDER, INPUT_ROTATION, INPUT_SCALE, PRE_QUANT_SCALE, WEIGHT

_NOTHING_ELSE = tuple(GemmArguments._field_defaults.values())[2:]
"""The defaults of a GEMM's arguments after `counts` and `formula`."""


def _step_of_transform(name: str) -> Any:
    """Makes a step of a layer's `InputTransform` an attribute of the layer, which checks what is assigned."""

    def assign(layer: "Linear", value: Any) -> None:
        transform = layer._input_transform or InputTransform()
        layer._input_transform = transform.with_step(name, layer._own_input(name, value))

    return property(lambda layer: getattr(layer._input_transform, name, None), assign)


class Linear(QuantizedModule, torch.nn.Linear):
    """`x @ weight.T + bias` in the dtype of `x`, for a quantized `weight` [N, K] that does not train.

    `activations` names a format to quantize `x` to on each call; its gradient passes straight through that.
    `input_scale` fixes the tensor scale of NVFP4 activations, which otherwise comes from each `x`.

    Three more steps may come before that, in this order, for weights that expect them:
    - `input_order` [K] makes `x` into `x[..., input_order]`, for GPTQ's activation order.
    - `pre_quant_scale` [K] multiplies `x`, as ModelOpt's AWQ asks.
    - `input_rotation` is a matrix that multiplies each run of `x`. A size in its place means Hadamard's
      matrix, which costs no pass of its own where `x` is quantized.

    The layer holds its own copy of the weights, laid out for the device that they are on, and
    `load_state_dict` writes to that in place. `state_dict` is row-major wherever they are. A call on a GPU
    builds the kernels that its batch size needs, and starts on those of the other layers.
    """

    _WEIGHTS, _INPUTS, _FLOAT_WEIGHT = (WEIGHT,), INPUT_KEYS, WEIGHT

    weight: QuantizedTensor  # type: ignore[assignment]
    input_order: torch.Tensor | None = _step_of_transform(INPUT_ORDER)
    pre_quant_scale: torch.Tensor | None = _step_of_transform(PRE_QUANT_SCALE)
    input_rotation: torch.Tensor | None = _step_of_transform(INPUT_ROTATION)
    _input_transform: InputTransform | None = None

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
        self._hold_copy(WEIGHT, weight)
        given = input_scale, pre_quant_scale, input_order, input_rotation
        self._set_inputs(dict(zip(INPUT_KEYS, given, strict=True)))
        self._register_bias("bias", bias)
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
        if not (isinstance(layer, torch.nn.Module) and hasattr(layer, "weight") and hasattr(layer, "bias")):
            raise TypeError(f"from_float takes an nn.Linear or a Conv1D, not {type(layer).__name__}")
        matrix, format = matrix_of(layer), weights
        if rotation is not None:
            check_size(rotation)
            checked_rotation(rotation, matrix.shape[1])
            format = format_variant(get_format(weights), matrix, group_size, None)
            matrix, group_size = rotated(matrix, rotation), None
        weight = quantize(matrix, format, rule, tensor_scale, group_size=group_size, block_rows=block_rows)
        new = cls(weight, layer.bias, activations)
        new.input_rotation = rotation  # type: ignore[assignment]
        return take_over(new, layer, is_old_kept=True)

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self._output_for(under_autocast(input), input)

    def extra_repr(self) -> str:
        activations = "" if self.activations is None else f", activations={self.activations}"
        rotation = "" if self.input_rotation is None else f", rotation={len(self.input_rotation)}"
        return f"{super().extra_repr()}, weights={self.weight.format}{activations}{rotation}"

    def reset_parameters(self) -> None:
        raise RuntimeError("quantized weights cannot be initialized; reset the layer before quantizing it")

    def _output_for(self, x: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        """`x` is what autocast has made of `given`. Fused layers know by `given` that they share an input."""
        return self._product_with(x, self._weight_for(x), self.bias, x.dtype)

    def _multiply(self, x: torch.Tensor, bias: torch.Tensor | None, out_dtype: torch.dtype) -> torch.Tensor:
        return self._product_with(x, self._weight_for(x), bias, out_dtype)

    def _weight_for(self, x: torch.Tensor) -> QuantizedTensor:
        if not is_compiling() and not self._is_laid_out and x.is_cuda:
            # Whoever built the model may have assigned other weights or activations since.
            self._lay_out()
            self._is_laid_out = True
            if self.activations is not None:
                start_layer(self, x)
        return self.weight

    def _product_with(
        self,
        x: torch.Tensor,
        w: QuantizedTensor,
        bias: torch.Tensor | None,
        out_dtype: torch.dtype,
        gate: Formula | None = None,
    ) -> torch.Tensor:
        """Treats `x` as this layer's input. `w` may hold other layers' rows too."""
        if (transform := self._input_transform) is not None:
            x = self._transformed(x, transform)
        if self.activations is None:
            return multiply((x, w, bias, out_dtype, None, gate, *_NOTHING_ELSE))
        size = 0 if transform is None else transform.hadamard_size
        a = self._quantized(x, self.activations, size)
        if size and _has_derivatives(x):
            # Gradients pass straight through the quantizer, so they would miss its rotation.
            x = rotate(x, transform.input_rotation)  # type: ignore[union-attr, arg-type]
        return multiply((a, w, bias, out_dtype, None, gate, *_NOTHING_ELSE), x)

    def _transformed(self, x: torch.Tensor, transform: InputTransform) -> torch.Tensor:
        """Leaves Hadamard's rotation to the quantizer, if the layer has one."""
        check_features(x, self.in_features)
        if transform.input_order is not None:
            x = self._in_order(x, transform.input_order)
        if transform.pre_quant_scale is not None:
            x = x * transform.pre_quant_scale.to(x.dtype)
        if transform.input_rotation is None or (transform.hadamard_size and self.activations is not None):
            return x
        return rotate(x, transform.input_rotation)

    def _in_order(self, x: torch.Tensor, order: torch.Tensor) -> torch.Tensor:
        return x.index_select(-1, order)

    def _quantized(self, x: torch.Tensor, format: Format, hadamard_size: int) -> QuantizedTensor:
        if hadamard_size:
            return hadamard_quantize(x, format, tensor_scale=self.input_scale, size=hadamard_size)
        return quantize(x, format, tensor_scale=self.input_scale)

    def _matrix(self, dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """Gives the weights [N, K] of a float layer that computes the same from unquantized activations."""
        if self._input_transform is None:
            return dequantize(self.weight, dtype)
        return self._input_transform.folded_into(dequantize(self.weight)).to(dtype)

    def _spec(self, dtype: torch.dtype) -> LayerSpec:
        w, bias = self.weight, None if self.bias is None else self.bias.dtype
        stored = w.format, scale_kind(w), storage_of(w)
        n, k = w.shape
        inputs = self.input_scale is not None, self._hadamard_size
        return LayerSpec(n, k, *stored, dtype, self.activations, bias, dtype, *inputs)

    @property
    def _hadamard_size(self) -> int:
        return self._input_transform.hadamard_size if self._input_transform else 0

    @property
    def _whole_features(self) -> int:
        """Counts the input features before they are split among processes."""
        return self.in_features

    def _checked_input(self, name: str, value: Any) -> torch.Tensor:
        if name == INPUT_SCALE:
            return super()._checked_input(name, value)
        if name == INPUT_ORDER:
            return checked_order(value, self._whole_features)
        check = checked_rotation if name == INPUT_ROTATION else checked_pre_quant_scale
        return check(value, self.in_features)

    def _fits_in_place(self, name: str, old: torch.Tensor, new: torch.Tensor) -> bool:
        """Other kernels apply Hadamard's matrix, so it cannot be swapped for another under a graph."""
        is_same_kind = name != INPUT_ROTATION or is_hadamard(old) == is_hadamard(new)
        return is_same_kind and super()._fits_in_place(name, old, new)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        LAYERS.add(self)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        # Padded codes do not tell K.
        getattr(destination, "_metadata", {}).get(prefix[:-1], {})["in_features"] = self.in_features
        super()._save_to_state_dict(destination, prefix, keep_vars)


def _has_derivatives(x: torch.Tensor) -> bool:
    return (x.requires_grad and torch.is_grad_enabled()) or forward_ad._current_level >= 0
