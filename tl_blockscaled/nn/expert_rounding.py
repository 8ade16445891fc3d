"""Quantizes float experts one at a time, each to suit the tokens that were routed to it, if any were."""

from typing import NamedTuple

import torch

from ..formats import Format, GroupSize
from ..ops.joining import stack
from ..ops.quantize import quantize
from ..tensor import QuantizedTensor
from .feedback import gram_matrix, round_with_feedback
from .wide_experts import Routes, WideExperts


class Rounded(NamedTuple):
    gate_up: QuantizedTensor
    down: QuantizedTensor
    idle: list[int]
    """The experts that had no sample."""
    largest: torch.Tensor | None
    """float32 [2]: the largest magnitude in the samples, and in the hidden layers that they gave."""


def round_experts(
    wide: WideExperts,
    format: str | Format,
    rule: str | None,
    group_size: GroupSize,
    block_rows: int,
    samples: Routes | None = None,
) -> Rounded:
    """Each expert has one tensor scale for gate and up, as engines need, and another for down."""

    def rounded(w: torch.Tensor, inputs: torch.Tensor | None) -> QuantizedTensor:
        if inputs is None:
            return quantize(w, format, rule, group_size=group_size, block_rows=block_rows)
        gram = gram_matrix(inputs)
        # An expert often sees fewer tokens than K, and a close fit to those is worse on others than none.
        # So its samples count beside K uncorrelated ones.
        gram.diagonal().add_(gram.trace() / len(inputs))
        return round_with_feedback(w, gram, format, None, group_size, block_rows)

    count, _, width = wide.sizes
    gate_ups: list[QuantizedTensor] = []
    downs: list[QuantizedTensor] = []
    idle, largest = [], []
    for expert in range(count):
        gate, up, down = wide.matrices(expert)
        if gate.is_meta and expert:
            gate_ups.append(gate_ups[0])
            downs.append(downs[0])
            continue
        tokens = hidden = None
        if samples is not None and (routed := samples[0][(samples[1] == expert).any(1)]).any():
            tokens = routed.to(gate.device)
            with torch.no_grad(), torch.autocast(gate.device.type, enabled=False):
                hidden = wide.hidden_layer(expert, tokens)
            largest.append(torch.stack((tokens.abs().amax().float(), hidden.abs().amax())))
        else:
            idle.append(expert)
        # Rows that share their scales must all be the gate's or all up's, as a file holds those apart.
        padded = torch.nn.functional.pad(gate, (0, 0, 0, -width % block_rows))
        rows = torch.arange(width, device=gate.device)
        alternating = torch.stack((rows, rows + len(padded)), 1).flatten()
        gate_ups.append(rounded(torch.cat((padded, up)), tokens)[alternating])
        downs.append(rounded(down, hidden))
    return Rounded(stack(gate_ups), stack(downs), idle, torch.stack(largest).amax(0) if largest else None)
