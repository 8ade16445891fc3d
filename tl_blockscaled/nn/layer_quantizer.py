"""Makes the quantized module that takes the place of one of a model's layers, or of its experts."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from ..formats import NVFP4, Format, GroupSize
from ..ops.quantize import format_variant, quantize
from ..reference.quantize import largest_magnitude, tensor_scale_for
from ..tensor import QuantizedTensor
from .calibration import input_scale_for
from .expert_rounding import round_experts
from .experts import Experts
from .feedback import round_with_feedback
from .float_layers import matrix_of, shape_of
from .linear import Linear
from .module import QuantizedModule
from .replacing import naming, take_over
from .rotation import check_size, check_widths, rotated
from .state import HIDDEN_SCALE, INPUT_SCALE
from .wide_experts import WideExperts

Weights = tuple[QuantizedTensor, ...]
"""A layer's one matrix, or the two stacks of experts."""


class Outcome(NamedTuple):
    """What the samples showed of a layer that has been quantized."""

    name: str
    largest: torch.Tensor | None
    """The largest magnitude in its input, or None if no sample reached it. Experts have two of these."""
    idle: list[int]
    """The experts that no sample was routed to, where others were reached."""


@dataclass(frozen=True)
class LayerQuantizer:
    """Holds the options of `quantize_model`, which `BlockScaledConfig` and the command have too."""

    format: Format
    activations: Format | None
    rule: str
    group_size: GroupSize = None
    block_rows: int = 1
    rotations: dict[str, int] = field(default_factory=dict)
    """The size of the rotation of each layer that has one, by the layer's name."""

    def matrix(self, name: str, layer: Any) -> torch.Tensor:
        """Gives the weights [N, K] that are to be rounded."""
        return rotated(matrix_of(layer), self.rotations.get(name))

    def format_for(self, layer: Any) -> Format:
        return format_variant(self.format, matrix_of(layer), self.group_size, None)

    def round(
        self, name: str, layer: Any, tensor_scale: torch.Tensor | None = None, seen: Any = None
    ) -> tuple[Weights, Outcome]:
        """`seen` is what `observe` found at this layer, if it is to be calibrated."""
        with naming(name):
            if wide := WideExperts.of(layer):
                options = self.format, self.rule, self.group_size, self.block_rows
                gate_up, down, idle, largest = round_experts(wide, *options, seen)
                return (gate_up, down), Outcome(name, largest, [] if largest is None else idle)
            format, matrix = self.format_for(layer), self.matrix(name, layer)
            scale = tensor_scale if tensor_scale is None else tensor_scale.to(matrix.device)
            if seen is None:
                weight = quantize(matrix, format, self.rule, scale, block_rows=self.block_rows)
            else:
                weight = round_with_feedback(matrix, seen.gram, format, scale, None, self.block_rows)
            return (weight,), Outcome(name, seen and seen.largest, [])

    def in_place_of(self, layer: Any, weights: Weights, outcome: Outcome) -> QuantizedModule:
        """Gives a module with these weights, and with the biases and the hooks of `layer`."""
        new: QuantizedModule
        with naming(outcome.name):
            if wide := WideExperts.of(layer):
                new = Experts._in_place_of(wide, weights[0], weights[1], self.activations)
            else:
                rotation = self.rotations.get(outcome.name)
                new = take_over(
                    Linear(weights[0], layer.bias, self.activations, input_rotation=rotation), layer
                )
            if outcome.largest is not None and self.activations == NVFP4:
                fix_input_scales(new, outcome.largest)
        return new


def shared_scale(matrices: Iterable[torch.Tensor], rule: str) -> torch.Tensor:
    """Gives one NVFP4 tensor scale that serves all these matrices, which may be on several devices."""
    # `map` frees each matrix before the next is made.
    largest = list(map(largest_magnitude, matrices))
    return tensor_scale_for(torch.stack([each.to(largest[0].device) for each in largest]).amax(), NVFP4, rule)


def fix_input_scales(layer: Any, largest: torch.Tensor) -> None:
    """Fixes the tensor scales of NVFP4 activations so that they reach the magnitudes in `largest`."""
    names = (INPUT_SCALE, HIDDEN_SCALE) if isinstance(layer, Experts) else (INPUT_SCALE,)
    layer._set_inputs(dict(zip(names, input_scale_for(largest).expand(len(names)), strict=True)))


def rotations_for(model: torch.nn.Module, names: list[str], size: int | None) -> dict[str, int]:
    """Stacked experts get no rotation, since their kernels quantize the hidden values themselves."""
    check_size(size)
    if size is None:
        return {}
    layers = {name: model.get_submodule(name) for name in names}
    widths = {name: shape_of(layer)[1] for name, layer in layers.items() if not WideExperts.of(layer)}
    check_widths(size, widths)
    warn_of_unrotated([name for name in names if name not in widths])
    return dict.fromkeys(widths, size)


def warn_of_unrotated(experts: list[str]) -> None:
    if experts:
        warnings.warn(
            f"experts take their inputs as they come, so {len(experts)} such as {experts[0]!r} are quantized "
            "without the rotation",
            stacklevel=4,
        )
