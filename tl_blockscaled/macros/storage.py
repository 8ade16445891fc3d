"""Says how an operand lies in global memory, if not as a `QuantizedTensor` does."""

from dataclasses import dataclass
from typing import get_args

import torch

from ..formats import FloatScale, Format, pack_codes, unpack_codes
from ..formats.packing import codes_per_group
from ..layouts import KMAJOR_CHUNK, Layout
from ..layouts.layout import Order
from ..tensor import QuantizedTensor, scale_layout
from ..tiling.checks import check_choice


@dataclass(frozen=True)
class Storage:
    """Says how an operand of a `BlockMma` lies in global memory, if not as a `QuantizedTensor` does.

    `scales` is the layout of its scale bytes, by row and block. With the `order` "col_major", its codes are
    those of the transpose. `Operand.arguments` puts a tensor into this form. Any but the default is loaded by
    threads, and not by TMA.
    """

    scales: Layout = KMAJOR_CHUNK
    """Scales that are bytes lie like this, by row and block. Float scales are always row-major."""
    order: Order = "row_major"
    """"col_major" codes are those of the transpose, packed along the rows. Blocks still run along K."""

    def __post_init__(self) -> None:
        if not isinstance(self.scales, Layout):
            raise TypeError(f"scales must be a Layout, such as MFMA_GROUP, not {self.scales!r}")
        if len(self.scales.axes) != 2:
            raise ValueError(
                f"scales have a row and a block, and {self.scales} has the axes {self.scales.axes}"
            )
        check_choice("order", self.order, get_args(Order))

    def layout_of(self, format: Format) -> Layout:
        return scale_layout(format) if isinstance(format.scale, FloatScale) else self.scales

    def codes_of(self, q: QuantizedTensor) -> torch.Tensor:
        if self.order == "row_major":
            return q.codes
        bits = q.format.element.bits
        codes = unpack_codes(q.codes.reshape(q.rows, -1), bits).T
        return pack_codes(torch.nn.functional.pad(codes, (0, -q.rows % codes_per_group(bits))), bits)

    def scales_of(self, q: QuantizedTensor) -> torch.Tensor:
        layout = self.layout_of(q.format)
        return q.scales if layout == q.layout else layout.pack(q.scale_bytes().reshape(q.rows, -1))
