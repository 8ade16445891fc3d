"""Joins several weights into the one operand of a fused op."""

from collections.abc import Iterable

import torch

from ..tensor import QuantizedTensor, cat
from .operands import check_weights
from .prepare import lay_out


def stack(experts: Iterable[QuantizedTensor]) -> QuantizedTensor:
    """Copies weights exactly into [experts, N, K] for `grouped_linear`, laid out for 16-bit activations."""
    if isinstance(experts, QuantizedTensor) or not isinstance(experts, Iterable) or not (parts := [*experts]):
        raise ValueError("stack needs a list of one or more [N, K] weights")
    joined = _joined("stack", parts)
    shape, scale = (len(parts), *parts[0].shape), joined.tensor_scale
    codes = joined.codes.unflatten(0, shape[:2])
    stacked = QuantizedTensor(
        codes, joined.scales, joined.format, shape, scale if scale is None else scale.view(shape[:2])
    )
    return lay_out(stacked, torch.bfloat16)


def interleave(gate: QuantizedTensor, up: QuantizedTensor) -> QuantizedTensor:
    """Joins two weights exactly for `gated_linear`. Row 2i is row i of `gate`, and row 2i + 1 of `up`."""
    joined = _joined("interleave", [gate, up])
    return joined[torch.arange(joined.rows, device=joined.device).view(2, -1).T.flatten()]


def _joined(name: str, parts: list[QuantizedTensor]) -> QuantizedTensor:
    for part in parts:
        check_weights(part)
        if part.shape != parts[0].shape:
            raise ValueError(
                f"{name} needs weights of one shape, not {tuple(parts[0].shape)} and {tuple(part.shape)}"
            )
    return cat(parts)
