"""Turns sample batches into calls of a model, and keeps their padding out of the samples.

Where a batch can be taken apart, its sequences run without padding. That is right even for experts, which see
tokens in an order of their own. Otherwise the masks go with the call, and pick the real tokens from any input
that still has a row for each position.
"""

import inspect
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

Batch = torch.Tensor | Mapping[str, Any] | tuple[Any, ...] | list[Any]

_MASK, _DECODER_MASK, _INVERTED_MASK = "attention_mask", "decoder_attention_mask", "src_key_padding_mask"
_LABELS, _NO_LABEL = "labels", -100


@dataclass(frozen=True)
class Call:
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    masks: dict[str, torch.Tensor] = field(default_factory=dict)
    """bool [sequences, positions], true where there is a token, by the argument that each comes from."""

    @property
    def positions(self) -> int:
        """Estimates how many tokens it holds."""
        tensors = (each for each in (*self.args, *self.kwargs.values()) if isinstance(each, torch.Tensor))
        shapes = (
            each.shape[:-1] if each.is_floating_point() else each.shape[:2]
            for each in tensors
            if not each.is_nested
        )
        return max((shape.numel() for shape in shapes), default=0)

    def run(self, model: torch.nn.Module) -> Any:
        device = next(model.parameters()).device

        def moved(value: Any) -> Any:
            # A model may change its input in place, and a batch may run several times.
            return value.to(device, copy=True) if isinstance(value, torch.Tensor) else value

        return model(*map(moved, self.args), **{key: moved(value) for key, value in self.kwargs.items()})

    def tokens_in(self, x: torch.Tensor, layer: str) -> torch.Tensor:
        """Gives the rows of a layer's input that are not padding."""
        if x.is_nested:
            return torch.cat(x.unbind())
        for key in sorted(self.masks, key=lambda key: (key == _DECODER_MASK) != ("decoder" in layer)):
            mask = self.masks[key].to(x.device)
            for fitting in (mask, mask.T, mask.flatten()):
                if x.shape[:-1][: fitting.ndim] == fitting.shape:
                    return x[fitting]
        return x


def calls_of(model: torch.nn.Module, batches: Iterable[Batch]) -> list[Call]:
    # Iterating over a tensor would drop the axis that makes it a batch.
    listed = [batches] if isinstance(batches, torch.Tensor) else batches
    if isinstance(listed, str | Mapping) or not (listed := list(listed)):
        raise ValueError(
            "calibration is a list of at least one batch that the model takes, such as token ids"
        )
    return [call for batch in listed for call in _without_padding(model, _as_call(batch))]


def _as_call(batch: Batch) -> Call:
    if isinstance(batch, Mapping):
        return Call((), dict(batch))
    if isinstance(batch, tuple | list):
        return Call(tuple(batch), {})
    if isinstance(batch, torch.Tensor):
        return Call((batch,), {})
    raise TypeError(
        f"a calibration batch is a tensor, or a tuple or dict of arguments, not {type(batch).__name__}; "
        "tokenize text first"
    )


def _without_padding(model: torch.nn.Module, call: Call) -> list[Call]:
    names = list(inspect.signature(model.forward).parameters)
    positions = [*names, *map(str, range(len(call.args)))][: len(call.args)]
    arguments = dict(zip(positions, call.args, strict=True)) | call.kwargs
    masks = _masks(arguments, getattr(getattr(model, "config", None), "is_encoder_decoder", False))
    if all(mask.all() for mask in masks.values()):
        return [call]
    parts = [Call(tuple(part.pop(name) for name in positions), part) for part in _by_length(arguments, masks)]
    return parts if parts and _takes(model, parts[0]) else [Call(call.args, call.kwargs, masks)]


def _masks(arguments: dict[str, Any], has_decoder: bool) -> dict[str, torch.Tensor]:
    masks = {}
    for key in (_MASK, _DECODER_MASK, _INVERTED_MASK):
        if isinstance(mask := arguments.get(key), torch.Tensor) and mask.ndim >= 2 and mask.numel():
            is_inverted = key == _INVERTED_MASK or (mask.is_floating_point() and bool(mask.min() < 0))
            seen = mask == 0 if is_inverted else mask != 0
            # With an axis for queries, a token is what any of them may see.
            masks[key] = seen.flatten(1, -2).any(1) if seen.ndim > 2 else seen
    if has_decoder and isinstance(labels := arguments.get(_LABELS), torch.Tensor) and labels.ndim == 2:
        # The decoder's inputs are made from the labels, and it is padded from the last of them on.
        masks.setdefault(_DECODER_MASK, (labels != _NO_LABEL).flip(1).cummax(1).values.flip(1))
    return masks


def _by_length(arguments: dict[str, Any], masks: dict[str, torch.Tensor]) -> Iterator[dict[str, Any]]:
    """Yields batches of equally long sequences, shortest first, or nothing if the batch cannot be split."""
    tensors = {key: value for key, value in arguments.items() if isinstance(value, torch.Tensor)}
    count, mask_of = len(next(iter(masks.values()))), {}
    for key, tensor in tensors.items():
        is_decoders = key.startswith("decoder_") or (key == _LABELS and _DECODER_MASK in masks)
        mask = masks.get(_DECODER_MASK) if is_decoders else masks.get(_MASK, masks.get(_INVERTED_MASK))
        if mask is not None and tensor.shape[:2] == mask.shape and not (key in masks and tensor.ndim > 2):
            mask_of[key] = mask
        elif tensor.shape[:1] != (count,) or (mask is not None and tensor.ndim > 1 and key != _LABELS):
            return
    if any(len(mask) != count for mask in masks.values()):
        return
    lengths = torch.stack([mask.sum(1).cpu() for mask in masks.values()], 1)
    for length in lengths[lengths.all(1)].unique(dim=0):
        rows = (lengths == length).all(1)
        part = {key: tensor[rows] for key, tensor in tensors.items()}
        for key, mask in mask_of.items():
            part[key] = part[key][mask[rows].to(part[key].device)].unflatten(0, (int(rows.sum()), -1))
        yield arguments | part


def _takes(model: torch.nn.Module, call: Call) -> bool:
    """Tries the call, since some models take sequences of only one length."""
    try:
        call.run(model)
    except (RuntimeError, ValueError, IndexError, AssertionError):
        return False
    return True
