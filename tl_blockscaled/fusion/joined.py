"""Layers that share one matrix, and so one product. Each stays in its model, under its own name."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, NamedTuple, cast

import torch
from torch.compiler import is_compiling

from ..formats import Format
from ..formula import Formula
from ..nn.linear import Linear
from ..nn.state import INPUT_KEYS, WEIGHT
from ..ops.ahead import LAYERS
from ..ops.joining import interleave
from ..ops.layer_spec import LayerSpec
from ..ops.operands import check_weights
from ..tensor import QuantizedTensor, cat
from .rows import Rows

_INPUT_SETTINGS = ("activations", *INPUT_KEYS)


class Sharing:
    """Keeps a product for the other layers, but only while the module that calls them all is running.

    A layer takes its share only for the very same input, so a wrong guess or another thread costs only time.
    """

    def __init__(self) -> None:
        self.is_open = False
        self.kept: tuple[torch.Tensor, int, dict[int, torch.Tensor]] | None = None

    def open(self, *_: object) -> None:
        self.is_open, self.kept = True, None

    def close(self, *_: object) -> None:
        self.is_open, self.kept = False, None

    def take(self, index: int, x: torch.Tensor, version: int) -> torch.Tensor | None:
        kept = self.kept
        return kept[2].pop(index, None) if kept is not None and kept[0] is x and kept[1] == version else None


class _Inputs(NamedTuple):
    """What a layer does to its input. Layers can share a product only while these are equal."""

    activations: Format | None
    has_input_scale: bool
    hadamard_size: int
    values: tuple[tuple[str, bytes], ...]


class Whole(Linear):
    """The joined matrix. It is no child of any module, so that it adds no name to the model.

    With a `gate`, the rows of two layers alternate. Otherwise each layer's follow those of the one before.
    """

    def __init__(self, layers: Sequence[Linear], gate: Formula | None) -> None:
        self.gate, self.sharing = gate, Sharing()
        self.sizes = [layer.out_features for layer in layers]
        ends = accumulate(self.sizes)
        self.places = (
            [slice(0, None, 2), slice(1, None, 2)]
            if gate
            else [slice(end - size, end) for size, end in zip(self.sizes, ends, strict=True)]
        )
        self.scale_axes = [_scale_axes(layer.weight) for layer in layers]
        self.inputs = [_inputs_of(layer) for layer in layers]
        self.inputs_agree = True
        # Not the layers themselves: a cycle would keep a deleted model's weights until the next collection.
        self.parameters_of_layers = [layer._parameters for layer in layers]
        super().__init__(self._joined([layer.weight for layer in layers]), None, layers[0].activations)

    def joined_bias(self) -> torch.Tensor | None:
        """Joins the biases anew for each call, since the layers' own may be trained, loaded or converted."""
        biases = [each["bias"] for each in self.parameters_of_layers]
        present = [bias for bias in biases if bias is not None]
        if not present:
            return None
        parts = [present[0].new_zeros(n) if b is None else b for b, n in zip(biases, self.sizes, strict=True)]
        return torch.stack(parts, 1).flatten() if self.gate else torch.cat(parts)

    def shares_of(self, y: torch.Tensor) -> dict[int, torch.Tensor]:
        shares = (y[..., 0::2], y[..., 1::2]) if self.gate else y.split_with_sizes(self.sizes, -1)
        if torch.is_grad_enabled():
            # Autograd forbids changing such views in place, as a model may do.
            return {i: share.clone(memory_format=torch.contiguous_format) for i, share in enumerate(shares)}
        return {i: share.contiguous() for i, share in enumerate(shares)}

    def rows_of(self, index: int) -> Rows:
        return Rows(self.weight, self.places[index], self.scale_axes[index])

    def replace_rows(self, index: int, weight: QuantizedTensor) -> bool:
        """Gives one layer new weights, and says whether they fitted in place."""
        if (weight.format, weight.shape) != ((held := self.rows_of(index)).format, held.shape):
            raise ValueError(f"this layer is fused with others, so it takes only weights like {held}")
        self._move_weights(weight.device)
        parts = [weight if i == index else self.rows_of(i) for i in range(len(self.places))]
        joined = self._joined(parts)
        self.scale_axes[index] = _scale_axes(weight)
        return self._overwrite_weight(WEIGHT, joined)

    def note_inputs(self, index: int, layer: Linear) -> None:
        self.inputs[index] = _inputs_of(layer)
        self.inputs_agree = all(each == self.inputs[0] for each in self.inputs)
        if self.inputs_agree and self.activations != layer.activations:
            self.activations = layer.activations
            self._lay_out()

    def _joined(self, weights: Sequence[QuantizedTensor]) -> QuantizedTensor:
        return interleave(*weights) if self.gate else cat(weights)

    def _spec(self, dtype: torch.dtype) -> LayerSpec:
        biases = (each["bias"] for each in self.parameters_of_layers)
        bias = next((each.dtype for each in biases if each is not None), None)
        spec, inputs = super()._spec(dtype)._replace(bias=bias, gate=self.gate), self.inputs[0]
        return spec._replace(has_input_scale=inputs.has_input_scale, rotation=inputs.hadamard_size)


class Part(Linear):
    """A layer whose weights are some rows of a `Whole`. All else is its own."""

    _whole: Whole
    _index: int

    @property  # type: ignore[override]
    def weight(self) -> QuantizedTensor:
        return self._whole.rows_of(self._index)

    @weight.setter
    def weight(self, weight: QuantizedTensor) -> None:
        check_weights(weight)
        held = self._whole.rows_of(self._index)
        # PEFT gives each layer its own weights again as it unloads.
        if not (isinstance(weight, Rows) and weight.whole is held.whole and weight.place == held.place):
            self._whole.replace_rows(self._index, weight)

    def _output_for(self, x: torch.Tensor, given: torch.Tensor) -> torch.Tensor:
        whole = self._whole
        sharing, version = whole.sharing, _version_of(given)
        if (share := sharing.take(self._index, given, version)) is not None:
            return share
        shares = whole.shares_of(self._product_with(x, whole._weight_for(x), whole.joined_bias(), x.dtype))
        share = shares.pop(self._index)
        if sharing.is_open and whole.inputs_agree:
            sharing.kept = given, version, shares
        return share

    def _get_name(self) -> str:
        return "FusedLinear"

    def _hold(self, name: str, weight: QuantizedTensor) -> None:
        self.weight = weight

    def _hold_copy(self, name: str, weight: QuantizedTensor) -> None:
        self.weight = weight

    def _overwrite_weight(self, name: str, weight: QuantizedTensor) -> bool:
        return self._whole.replace_rows(self._index, weight)

    def _move_weights(self, device: torch.device) -> None:
        self._whole._move_weights(device)

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._whole.note_inputs(self._index, self)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in _INPUT_SETTINGS:
            self._whole.note_inputs(self._index, self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        torch.nn.Module.__setstate__(self, state)

    def _leave(self) -> None:
        """Becomes a plain layer again."""
        weight, layer = self.weight, cast(Any, self)
        del self._whole, self._index
        layer.__class__ = Linear
        layer._hold_copy(WEIGHT, weight)
        LAYERS.add(layer)


def joinable(layers: Iterable[Any]) -> Iterator[list[Linear]]:
    """Groups those of `layers` that have one format and one device, and treat their input alike."""
    groups: dict[object, list[Linear]] = {}
    for layer in dict.fromkeys(layers):
        if type(layer) is Linear and 0 not in (w := layer.weight).shape:
            groups.setdefault((w.format, w.shape[1], w.device, _inputs_of(layer)), []).append(layer)
    return (group for group in groups.values() if len(group) > 1)


def join(layers: Sequence[Linear], gate: Formula | None = None) -> Whole:
    """Joins the weights. Each layer only changes its class, so references to it stay valid."""
    whole = Whole(layers, gate)
    for index, layer in enumerate(layers):
        LAYERS.discard(layer)
        del layer.weight
        vars(layer).update(_whole=whole, _index=index)
        layer.__class__ = Part
    return whole


def join_for_calls(caller: torch.nn.Module, layers: Sequence[Linear]) -> None:
    sharing = join(layers).sharing
    caller.register_forward_pre_hook(sharing.open)
    caller.register_forward_hook(sharing.close, always_call=True)


def wholes_in(model: torch.nn.Module) -> list[Whole]:
    return list(dict.fromkeys(each._whole for each in model.modules() if isinstance(each, Part)))


def remove_sharing_hooks(caller: torch.nn.Module) -> None:
    for hooks in (caller._forward_pre_hooks, caller._forward_hooks):
        for key, hook in list(hooks.items()):
            if isinstance(getattr(hook, "__self__", None), Sharing):
                del hooks[key]
                caller._forward_hooks_always_called.pop(key, None)


def _scale_axes(w: QuantizedTensor) -> int | None:
    return None if (scale := w.tensor_scale) is None else scale.ndim


def _inputs_of(layer: Linear) -> _Inputs:
    values = tuple(
        (name, b"" if each.is_meta else each.cpu().double().numpy().tobytes())
        for name, each in layer._held_inputs().items()
    )
    return _Inputs(layer.activations, layer.input_scale is not None, layer._hadamard_size, values)


def _version_of(x: torch.Tensor) -> int:
    """Gives PyTorch's count of changes in place, or 0 where it keeps none."""
    return 0 if is_compiling() or x.is_inference() else x._version
