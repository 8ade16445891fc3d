"""PEFT's LoRA layer for a quantized base. Importing this imports PEFT.

Where PEFT reads or writes the base's weights, it is given a float layer, whose changes are then quantized.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from peft.tuners import lora
from peft.tuners.tuners_utils import check_adapters_to_merge

from ..checkpoints.flavors import block_rows_of
from ..nn.feedback import best_rule
from ..nn.float_layers import is_transposed, linear_view
from ..nn.linear import Linear
from ..nn.state import WEIGHT
from ..ops.quantize import quantize
from ..reference.quantize import largest_magnitude, tensor_scale_for
from ..tensor import QuantizedTensor
from .versions import check_version

_PLAIN_STARTS = (True, False, "gaussian")
"""The values of `init_lora_weights` that do not read the base."""
_MOST_GROWTH = 7 / 6
"""Clipping 7 to e2m1's 6 costs no more than rounding 5 does, so a tensor scale serves up to this."""
_MOST_LOSS = 0.5
"""A merge warns if its rounding errs by more than this share of the update's norm."""


class _Unmerged(NamedTuple):
    weight: QuantizedTensor
    bias: torch.Tensor | None


class QuantizedLora(lora.Linear):
    """A LoRA layer that can merge into quantized weights. Pickled models name it, so it cannot move."""

    base_layer: Any
    _unmerged: _Unmerged | None = None
    """The base as it was, on the CPU. A merge rounds, so subtracting would not bring it back."""

    def update_layer(self, *args: Any, **kwargs: Any) -> None:
        # PEFT's constructor has set this by the base's class alone.
        self.fan_in_fan_out = is_transposed(self.base_layer)
        given = vars(kwargs["config"]) if "config" in kwargs else kwargs
        if not given.get("use_dora") and given.get("init_lora_weights", True) in _PLAIN_STARTS:
            super().update_layer(*args, **kwargs)
            return
        check_version("peft", "DoRA or PiSSA on a quantized layer")
        with self._float_base(warns=False):
            super().update_layer(*args, **kwargs)
        _read_floats_in_dora(self)

    def merge(self, safe_merge: bool = False, adapter_names: list[str] | None = None) -> None:
        base, earlier = self.base_layer, list(self.merged_adapters)
        if not isinstance(base, Linear):
            super().merge(safe_merge, adapter_names)
            return
        check_version("peft", "merging into a quantized layer")
        if type(base).forward is not Linear.forward:
            raise TypeError(f"cannot merge into one part of a {type(base).__name__}; merge before splitting")
        if not (names := check_adapters_to_merge(self, adapter_names)):
            return
        # All are merged from the start again, so that the weights are rounded only once.
        if earlier:
            self.unmerge()
        bias = None if base.bias is None else base.bias.detach().clone()
        self._unmerged = _Unmerged(base.weight.to("cpu")._with_parts(torch.clone), bias)
        try:
            with self._float_base(warns=True):
                super().merge(safe_merge, [*earlier, *names])
        except BaseException:
            self._restore()
            raise

    def unmerge(self) -> None:
        if self.merged and isinstance(self.base_layer, Linear):
            self._restore()
        else:
            super().unmerge()

    def _restore(self) -> None:
        if self._unmerged is None:
            raise RuntimeError(
                "this adapter was merged before its layer was quantized, and cannot be unmerged"
            )
        base, (weight, bias) = self.base_layer, self._unmerged
        base._overwrite({WEIGHT: weight}, {})
        if bias is not None and any(self.lora_bias.get(name) for name in self.merged_adapters):
            base.bias.data.copy_(bias)
        self.merged_adapters.clear()
        self._unmerged = None

    @contextmanager
    def _float_base(self, warns: bool) -> Iterator[None]:
        base = self.base_layer
        if not isinstance(base, Linear):
            yield
            return
        before = base._matrix()
        self._modules["base_layer"] = plain = linear_view(before.clone(), base.bias, trains=False)
        try:
            yield
        finally:
            self._modules["base_layer"] = base
        if before.is_meta or torch.equal(after := plain.weight.detach(), before):
            return
        base._overwrite({WEIGHT: _rounded_for(base, after)}, {})
        if warns and (base._matrix() - after).norm() > _MOST_LOSS * (after - before).norm():
            warnings.warn(
                f"merging rounds the weights to {base.weight.format} again, and that error is more than half "
                "of the adapter's own change; to merge exactly, call dequantize_model first",
                stacklevel=1,
            )


def suit_to_base(wrapper: Any, base: Any, is_ours: bool) -> None:
    """`base` is about to become the layer of `wrapper`, which may be in the middle of its constructor."""
    if type(wrapper) in (lora.Linear, QuantizedLora):
        wrapper.__class__ = QuantizedLora if is_ours else lora.Linear
        wrapper.fan_in_fan_out = wrapper.is_target_conv_1d_layer = is_transposed(base)
        vars(wrapper).pop("_unmerged", None)
        for dora in getattr(wrapper, "lora_magnitude_vector", {}).values():
            dora.fan_in_fan_out = wrapper.fan_in_fan_out
        _read_floats_in_dora(wrapper)


def _read_floats_in_dora(wrapper: Any) -> None:
    for dora in getattr(wrapper, "lora_magnitude_vector", {}).values():
        if _give_float_base not in dora._forward_pre_hooks.values():
            dora.register_forward_pre_hook(_give_float_base, with_kwargs=True)


def _give_float_base(_: object, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """DoRA takes the norm of the weights in every call."""
    if isinstance(base := kwargs["base_layer"], Linear):
        kwargs = kwargs | {"base_layer": SimpleNamespace(weight=base._matrix(), bias=base.bias)}
    return args, kwargs


def _rounded_for(layer: Linear, matrix: torch.Tensor) -> QuantizedTensor:
    """Undoes what `Linear._matrix` does. It keeps the tensor scale if it can, as q, k and v may share one."""
    old = layer.weight
    if layer._input_transform is not None:
        matrix = layer._input_transform.taken_out_of(matrix)
    if (scale := old.tensor_scale) is not None:
        largest = matrix.abs().amax(1) if scale.ndim else largest_magnitude(matrix)
        needed = tensor_scale_for(largest, old.format, "nearest")
        scale = torch.where(needed > _MOST_GROWTH * scale, needed, scale)
    rows = block_rows_of(old)
    return quantize(matrix, old.format, best_rule(old.format, rows), scale, block_rows=rows)
