"""Weights repacked into strips, for the kernels that decode them in registers."""

from collections.abc import Callable
from functools import cache

import torch

from ..layouts.strips import RECORD_WORDS, STRIP_CODES
from ..reference.strips import strip_codes, strip_scale_bytes
from ..tensor import QuantizedTensor
from .operands import aligned, padded_k
from .target import Target


class RepackedTensor(QuantizedTensor):
    """What `prepare` returns on Hopper. It holds only the strips; `codes` and `scales` undo the repack."""

    def __init__(self, w: QuantizedTensor, target: Target) -> None:
        self.strips = repack(w, target)
        super().__init__(self.strips, self.strips.new_empty(0), w.format, w.shape, w.tensor_scale)

    @property
    def codes(self) -> torch.Tensor:
        return strip_codes(self.strips, self.rows, padded_k(self))

    @property
    def scales(self) -> torch.Tensor:
        return self.layout.pack(self.scale_bytes())

    def scale_bytes(self) -> torch.Tensor:
        return strip_scale_bytes(self.strips, self.rows, padded_k(self))

    def to(self, device: torch.device | str | int) -> QuantizedTensor:
        """This tensor if it is there already. Otherwise the portable form, to be prepared again."""
        if not isinstance(device, torch.dtype) and torch.empty(0, device=device).device == self.device:
            return self
        return super().to(device)


def repack(w: QuantizedTensor, target: Target) -> torch.Tensor:
    n, k = w.rows, padded_k(w)
    strips = torch.empty((*STRIP_CODES.tiles((n, k)), RECORD_WORDS), dtype=torch.uint32, device=w.device)
    _repacker(n, k, target)(aligned(w.codes), w.scales, strips)
    return strips


@cache
def _repacker(n: int, k: int, target: Target) -> Callable[..., None]:
    from ..kernels.hopper.repack import repack_kernel

    return target.build(repack_kernel(n, k))
