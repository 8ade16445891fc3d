"""Some rows of joined weights, which take no memory until they are read."""

from collections.abc import Hashable

import torch
from torch.utils import _pytree

from ..tensor import QuantizedTensor


class Rows(QuantizedTensor):
    """Equals one layer's weights as they were before joining.

    `scale_axes` counts the axes that their tensor scale had, and is None if they had none.
    """

    def __init__(self, whole: QuantizedTensor, place: slice, scale_axes: int | None) -> None:
        self.whole, self.place, self._scale_axes = whole, place, scale_axes
        self._format = whole.format
        self._shape = torch.Size((len(range(whole.shape[0])[place]), whole.shape[1]))

    @property
    def _codes(self) -> torch.Tensor:  # type: ignore[override]
        return self.whole.codes[self.place].clone(memory_format=torch.contiguous_format)

    @property
    def _scales(self) -> torch.Tensor:  # type: ignore[override]
        return self.layout.pack(self.scale_bytes())

    @property
    def _tensor_scale(self) -> torch.Tensor | None:  # type: ignore[override]
        if self._scale_axes is None or (scales := self.whole.tensor_scale) is None:
            return None
        return scales[self.place if self._scale_axes else self.place.start].clone()

    @property
    def device(self) -> torch.device:
        return self.whole.device

    @property
    def nbytes(self) -> int:
        return self.whole.nbytes * self.rows // self.whole.rows

    def scale_bytes(self) -> torch.Tensor:
        return self.whole.scale_bytes()[self.place].clone(memory_format=torch.contiguous_format)

    def _signature(self) -> tuple[Hashable, ...]:
        return self._format, self._shape, self.device, self._scale_axes


_pytree.register_pytree_node(Rows, Rows._flatten, Rows._unflatten)
