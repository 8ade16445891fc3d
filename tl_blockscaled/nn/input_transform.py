"""What a layer does to its input before the product: it reorders the features, scales them, and rotates them.

Checkpoints ask for each of these. The layer's weights are right only for an input that has been through them.
"""

from dataclasses import dataclass, field, replace
from typing import Any

import torch

from .rotation import is_hadamard, rotate
from .state import INPUT_ORDER, PRE_QUANT_SCALE


@dataclass(frozen=True, eq=False)
class InputTransform:
    """The steps, in the order in which they are applied. The fields are named as a `state_dict` has them."""

    input_order: torch.Tensor | None = None
    pre_quant_scale: torch.Tensor | None = None
    input_rotation: torch.Tensor | None = None
    hadamard_size: int = field(init=False)
    """The size of the rotation if it is Hadamard's, which a quantizer can apply as it reads. Otherwise 0."""

    def __post_init__(self) -> None:
        matrix = self.input_rotation
        size = len(matrix) if matrix is not None and is_hadamard(matrix) else 0
        object.__setattr__(self, "hadamard_size", size)

    def with_step(self, name: str, value: torch.Tensor | None) -> "InputTransform | None":
        """Gives None if no step is left, so that a layer without any has just one thing to test."""
        changed: dict[str, Any] = {name: value}
        new = replace(self, **changed)
        steps = new.input_order, new.pre_quant_scale, new.input_rotation
        return new if any(each is not None for each in steps) else None

    def folded_into(self, w: torch.Tensor) -> torch.Tensor:
        """Turns weights [..., N, K] for the transformed input into weights for the input as it comes."""
        if self.input_rotation is not None:
            w = rotate(w, self.input_rotation.T)
        if self.pre_quant_scale is not None:
            w = w * self.pre_quant_scale
        return w if self.input_order is None else w[..., self.input_order.argsort()]

    def taken_out_of(self, w: torch.Tensor) -> torch.Tensor:
        """Undoes `folded_into`."""
        if self.input_order is not None:
            w = w[..., self.input_order]
        if self.pre_quant_scale is not None:
            w = w / self.pre_quant_scale
        return w if self.input_rotation is None else rotate(w, self.input_rotation.T.inverse())


def checked_order(order: torch.Tensor, k: int) -> torch.Tensor:
    if not isinstance(order, torch.Tensor) or order.dtype not in (torch.int32, torch.int64):
        raise TypeError(
            f"{INPUT_ORDER} is a tensor of int32 or int64, not {getattr(order, 'dtype', order)!r}"
        )
    every = torch.arange(k, device=order.device)
    if order.shape != every.shape or not (order.is_meta or (order.sort().values == every).all()):
        raise ValueError(f"{INPUT_ORDER} must name each of the {k} input features once")
    return order.long()


def checked_pre_quant_scale(scale: torch.Tensor, k: int) -> torch.Tensor:
    if not isinstance(scale, torch.Tensor) or not scale.is_floating_point():
        raise TypeError(f"{PRE_QUANT_SCALE} is a tensor of floats, not {getattr(scale, 'dtype', scale)!r}")
    if scale.shape != (k,):
        raise ValueError(f"{PRE_QUANT_SCALE} must have shape ({k},), not {tuple(scale.shape)}")
    return scale
