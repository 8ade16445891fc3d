"""Holds a layer's own copies of quantized weights and their scales, and loads others into them in place."""

import inspect
import warnings
from collections.abc import Mapping

import torch

from ..ops.repacked import RepackedTensor
from ..specs.operands import ActivationKind
from ..tensor import QuantizedTensor


def own_copy(tensor: torch.Tensor) -> torch.Tensor:
    # Autograd cannot save a tensor that was made in inference mode.
    with torch.inference_mode(False):
        return tensor.detach().clone()


def _copy_into(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> None:
    # Only this mode may write to tensors that were made in it.
    with torch.inference_mode():
        for target, source in zip(targets, sources, strict=True):
            target.copy_(source)


def zeros_like(w: QuantizedTensor, device: torch.device) -> QuantizedTensor:
    codes, scales = (torch.zeros_like(part, device=device) for part in (w.codes, w.scales))
    tensor_scale = None if w.tensor_scale is None else torch.ones_like(w.tensor_scale, device=device)
    return QuantizedTensor(codes, scales, w.format, w.shape, tensor_scale)


def warn_if_for_save_pretrained() -> None:
    """It has no hook, so it is known as the caller of `state_dict`. PEFT's, which is right, is not that."""
    frame = inspect.currentframe()
    while frame and frame.f_code.co_name in (
        "warn_if_for_save_pretrained",
        "_save_to_state_dict",
        "state_dict",
    ):
        frame = frame.f_back
    if frame and frame.f_code.co_name == "save_pretrained":
        warnings.warn(
            "save_pretrained writes a bare state_dict of quantized layers, which from_pretrained would "
            "replace with random weights; use tl_blockscaled.save(model, folder), and load_model to read it",
            stacklevel=1,
        )


def overwrite_weight(held: QuantizedTensor, weight: QuantizedTensor, kind: ActivationKind) -> bool:
    """Writes in place, so that a captured CUDA graph reads the new values. Says whether they fitted."""
    if isinstance(held, RepackedTensor):
        weight = RepackedTensor(weight, kind, like=held.decoding)
    if fits := weight._signature() == held._signature():
        _copy_into(held._flatten()[0], weight._flatten()[0])
    return fits


def overwrite_scales(layer: torch.nn.Module, scales: Mapping[str, torch.Tensor | None]) -> list[str]:
    """Writes the layer's attributes in place, and names those that came or went."""
    changes = []
    for name, scale in scales.items():
        old = getattr(layer, name)
        if old is not None and scale is not None and old.shape == scale.shape:
            _copy_into([old], [scale])
        elif old is not scale:
            setattr(layer, name, scale)
            changes.append(f"{'no' if scale is None else 'a new'} {name}")
    return changes


def warn_of_stale_graphs(held: QuantizedTensor, changes: list[str]) -> None:
    if changes and (held.device.type == "cuda" or isinstance(held, RepackedTensor)):
        warnings.warn(
            f"the state has {' and '.join(changes)}, so it could not be loaded in place; a CUDA graph "
            "that was captured with this layer is stale, and must be captured again",
            stacklevel=1,
        )
