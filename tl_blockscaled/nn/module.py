"""What `Linear` and `Experts` have in common: how they hold, move, save and load quantized weights."""

import inspect
import warnings
from collections.abc import Callable, Mapping
from numbers import Real
from typing import Any, ClassVar, Self

import torch

from ..formats import MIN_TENSOR_SCALE, Format
from ..ops.operands import activation_kind
from ..ops.prepare import lay_out
from ..ops.repacked import RepackedTensor
from ..specs.operands import ActivationKind
from ..tensor import QuantizedTensor, as_tensor_scale
from .state import (
    HIDDEN_SCALE,
    INPUT_ORDER,
    INPUT_ROTATION,
    INPUT_SCALE,
    keys_of,
    possible_keys,
    read_weight,
    weight_state,
)

_TENSOR_SCALES = (INPUT_SCALE, HIDDEN_SCALE)


class QuantizedModule(torch.nn.Module):
    """Holds its own copies of quantized weights, and of the tensors that say how its input is treated.

    None of them is a parameter or a buffer, so that `.half()` and the like leave them alone. Loading writes
    to them in place, so that a captured CUDA graph reads the new values.

    Users' hooks and subclasses keep their own things on a layer, so no member may have a name as plain as
    `_device` or `_output`.
    """

    _WEIGHTS: ClassVar[tuple[str, ...]]
    """The names of the attributes that hold weights."""
    _INPUTS: ClassVar[tuple[str, ...]]
    """The names of the attributes that hold a tensor for the input, or None."""
    _FLOAT_WEIGHT: ClassVar[str]
    """A key by which the state of the unquantized module is known."""

    activations: Format | None
    input_scale: torch.Tensor | None
    _is_laid_out: bool
    """Whether a call on a GPU has checked the layout of the weights, since they were last replaced."""

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._INPUTS and name in _TENSOR_SCALES and isinstance(value, Real):
            # Moving, saving and loading all need a tensor.
            scale: Any = as_tensor_scale(float(value), (), self._weights_device, least=MIN_TENSOR_SCALE)
            value = own_copy(scale)
        super().__setattr__(name, value)

    def _held_weights(self) -> dict[str, QuantizedTensor]:
        return {name: getattr(self, name) for name in self._WEIGHTS}

    def _held_inputs(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name in self._INPUTS if (tensor := getattr(self, name)) is not None}

    def _state_keys(self) -> list[str]:
        """Lists every key that its weights could have in a state."""
        return [key for name in self._WEIGHTS for key in possible_keys(name)]

    @property
    def _weights_device(self) -> torch.device:
        return getattr(self, self._WEIGHTS[0]).device

    @property
    def _activation_kind(self) -> ActivationKind:
        return self.activations or torch.bfloat16

    def _hold(self, name: str, weight: QuantizedTensor) -> None:
        # The layout is not left to the first call, which torch.compile may be tracing.
        setattr(self, name, lay_out(weight, self._activation_kind))
        self._is_laid_out = False

    def _hold_copy(self, name: str, weight: QuantizedTensor) -> None:
        """Loading writes in place, which must not reach the caller's tensor, or another layer."""
        self._hold(name, lay_out(weight, self._activation_kind)._with_parts(own_copy))

    def _lay_out(self) -> None:
        for name, weight in self._held_weights().items():
            self._hold(name, weight)

    def _register_bias(self, name: str, bias: torch.Tensor | None) -> None:
        if bias is not None and not isinstance(bias, torch.nn.Parameter):
            bias = torch.nn.Parameter(bias, requires_grad=bias.requires_grad)
        self.register_parameter(name, bias)

    def _set_inputs(self, given: Mapping[str, Any]) -> None:
        for name, value in given.items():
            setattr(self, name, self._own_input(name, value))

    def _own_input(self, name: str, value: Any) -> torch.Tensor | None:
        """Checks a value for one of `_INPUTS`, and copies it to the device of the weights."""
        return None if value is None else _moved(name, self._checked_input(name, value), self._weights_device)

    def _checked_input(self, name: str, value: Any) -> torch.Tensor:
        """Checks a tensor scale of activations. A subclass that has other inputs checks those."""
        if not (self.activations and self.activations.has_tensor_scale):
            raise ValueError(f"{name} is a tensor scale of nvfp4 activations; leave it out, or use them")
        if isinstance(value, torch.Tensor):
            if value.numel() != 1:
                raise ValueError(f"{name} must be one value, not {tuple(value.shape)}")
            # `as_tensor_scale` reads a value only on the host.
            value = value if value.is_meta else value.cpu()
        scale: Any = as_tensor_scale(value, (), self._weights_device, least=MIN_TENSOR_SCALE)
        return scale

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        # Only the device is taken from `fn`.
        device = fn(torch.empty(0, dtype=torch.uint8, device=self._weights_device)).device
        self._move_weights(device)
        for name, tensor in self._held_inputs().items():
            if tensor.device != device:
                values = _neutral(name, tensor) if tensor.is_meta else tensor
                setattr(self, name, _moved(name, values, device))
        return super()._apply(fn, recurse)

    def _move_weights(self, device: torch.device) -> None:
        for name, w in self._held_weights().items():
            if w.device != device:
                self._hold(name, _zeros_like(w, device) if w.device.type == "meta" else w.to(device))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A copy or a pickle holds the row-major form.
        super().__setstate__(state)
        self._lay_out()
        # In a pickle from an earlier release, this may be a number.
        self.input_scale = self.input_scale

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        _warn_if_for_save_pretrained()
        for name, weight in self._held_weights().items():
            destination.update({prefix + key: part for key, part in weight_state(name, weight).items()})
        destination.update({prefix + name: tensor.clone() for name, tensor in self._held_inputs().items()})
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
        keys = (*self._state_keys(), *self._INPUTS, self._FLOAT_WEIGHT)
        ours = {key: state_dict[prefix + key] for key in keys if prefix + key in state_dict}
        rest = {key: value for key, value in state_dict.items() if key.removeprefix(prefix) not in ours}
        super()._load_from_state_dict(
            rest, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        wanted = [key for name, weight in self._held_weights().items() for key in keys_of(name, weight)]
        missing = [prefix + key for key in (*wanted, *self._held_inputs()) if key not in ours]
        if not ours:
            missing_keys.extend(missing)
            return
        name, weights = self._FLOAT_WEIGHT, {}
        try:
            if name in ours:
                raise ValueError("the state holds unquantized weights; load it before quantizing the model")
            for name, like in self._held_weights().items():
                weights[name] = read_weight(ours, name, like)
                if (k := local_metadata.get("in_features", like.shape[-1])) != like.shape[-1]:
                    raise ValueError(f"the state has {k} input features and the layer {like.shape[-1]}")
            inputs = {each: self._own_input(each, ours.get(each)) for each in self._INPUTS}
        except (TypeError, ValueError) as error:
            error_msgs.append(f"{prefix}{name}: {error}")
            return
        missing_keys.extend(missing)
        if local_metadata.get("assign_to_params_buffers"):
            for name, weight in weights.items():
                self._hold_copy(name, weight)
            # The inputs follow the weights, which may now be on another device.
            self._set_inputs({each: ours.get(each) for each in self._INPUTS})
        else:
            self._overwrite(weights, inputs)

    def _overwrite(
        self, weights: Mapping[str, QuantizedTensor], inputs: Mapping[str, torch.Tensor | None]
    ) -> None:
        """Writes in place whatever fits there, replaces the rest, and warns if that could spoil a graph."""
        first = getattr(self, self._WEIGHTS[0])
        is_for_gpu = first.device.type == "cuda" or isinstance(first, RepackedTensor)
        changes = []
        for name, weight in weights.items():
            if not self._overwrite_weight(name, weight.to(self._weights_device)):
                changes.append(f"a {name} that is laid out in another way")
        for name, new in inputs.items():
            old = getattr(self, name)
            if old is not None and new is not None and self._fits_in_place(name, old, new):
                _copy_into([old], [new])
            elif old is not new:
                setattr(self, name, new)
                changes.append(f"{'no' if new is None else 'a new'} {name}")
        if changes and is_for_gpu:
            warnings.warn(
                f"the state has {' and '.join(changes)}, so it could not be loaded in place; a CUDA graph "
                "that was captured with this layer is stale, and must be captured again",
                stacklevel=1,
            )

    def _overwrite_weight(self, name: str, weight: QuantizedTensor) -> bool:
        """Says whether it fitted in place."""
        held, new = getattr(self, name), weight
        if isinstance(held, RepackedTensor):
            new = RepackedTensor(weight, self._activation_kind, like=held.decoding)
        if fits := new._signature() == held._signature():
            _copy_into(held._flatten()[0], new._flatten()[0])
        else:
            self._hold_copy(name, weight)
        return fits

    def _fits_in_place(self, name: str, old: torch.Tensor, new: torch.Tensor) -> bool:
        return old.shape == new.shape


def activation_format(activations: str | Format | None) -> Format | None:
    """Gives the format to quantize activations to. A float type's name means none, as None does."""
    kind = None if activations is None else activation_kind(activations)
    return kind if isinstance(kind, Format) else None


def under_autocast(x: torch.Tensor) -> torch.Tensor:
    if not isinstance(x, torch.Tensor):
        raise TypeError(
            f"a layer takes a torch.Tensor, not {type(x).__name__}; `linear` takes quantized ones"
        )
    device = "cuda" if x.is_cuda else "cpu"
    return x.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else x


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    # Autograd cannot save a tensor that was made in inference mode.
    with torch.inference_mode(False):
        return tensor.detach().clone()


def _moved(name: str, tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """A rotation does not go to the meta device, since its values decide which kernels a layer needs."""
    return own_copy(tensor if (name, device.type) == (INPUT_ROTATION, "meta") else tensor.to(device))


def _neutral(name: str, like: torch.Tensor) -> torch.Tensor:
    """Gives a scale or an order that changes no input, for a module that leaves the meta device."""
    return (
        torch.arange(len(like), device="cpu") if name == INPUT_ORDER else torch.ones_like(like, device="cpu")
    )


def _zeros_like(w: QuantizedTensor, device: torch.device) -> QuantizedTensor:
    codes, scales = (torch.zeros_like(part, device=device) for part in (w.codes, w.scales))
    tensor_scale = None if w.tensor_scale is None else torch.ones_like(w.tensor_scale, device=device)
    return QuantizedTensor(codes, scales, w.format, w.shape, tensor_scale)


def _copy_into(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    # Only this mode may write to tensors that were made in it.
    with torch.inference_mode():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def _warn_if_for_save_pretrained() -> None:
    """transformers' `save_pretrained` has no hook, so it is recognised as the caller of `state_dict`.

    PEFT's function of that name saves only adapters, which is right, and is not the direct caller.
    """
    frame, own = inspect.currentframe(), ("_warn_if_for_save_pretrained", "_save_to_state_dict", "state_dict")
    while frame and frame.f_code.co_name in own:
        frame = frame.f_back
    if frame and frame.f_code.co_name == "save_pretrained":
        warnings.warn(
            "save_pretrained writes a bare state_dict of quantized layers, which from_pretrained would "
            "replace with random weights; use tl_blockscaled.save(model, folder), and load_model to read it",
            stacklevel=1,
        )
