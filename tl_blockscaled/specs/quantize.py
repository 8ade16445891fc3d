"""Describes what is asked of a quantizer, and of the dequantizer."""

from typing import Literal, NamedTuple

import torch

from ..formats import Format, Quantizer
from ..formats.quantizer import ElementRounding
from ..tiling.walk import Walk


class QuantizeSpec(NamedTuple):
    format: Format
    rule: str
    dtype: torch.dtype = torch.bfloat16
    tensor_scale: Literal["given", "of_tensor", "per_token", "given_by_row"] = "given"
    """This says where the tensor scale comes from, if any. Only the quantizer of tiles needs the last."""
    step: str | None = None
    """A fused quantizer first takes the step "rms_norm", "silu_mul", "hadamard" or "none"."""
    weight_dtype: torch.dtype | None = None
    has_other: bool = False
    size: int = 0
    """The last three describe the step's norm weight, its second input and its rotation."""
    aligned: bool = True
    """This tells whether every row starts on a vector and is whole pieces."""
    walk: Walk | None = None
    """This pins the kernel's way through the matrix."""
    rounding: ElementRounding = "nearest"
    block_rows: int = 1
    by_columns: bool = False
    """This tells whether the input lies transposed. The last three are only for the quantizer of tiles."""

    @property
    def needs_whole_row(self) -> bool:
        return self.step == "rms_norm" or self.tensor_scale == "per_token" or self.format.per_row


class BothSpec(NamedTuple):
    """Asks for a matrix and for its transpose."""

    along_rows: Quantizer
    down_columns: Quantizer
    rotates: bool
    """This tells whether the transpose is rotated first."""
    dtype: torch.dtype = torch.bfloat16
    aligned: bool = True
    """This tells whether every row starts on a vector and is whole vectors."""

    @property
    def quantizers(self) -> tuple[Quantizer, Quantizer]:
        return self.along_rows, self.down_columns


class DequantizeSpec(NamedTuple):
    format: Format
    dtype: torch.dtype
    aligned: bool
    """This tells whether every row of the output is whole vectors."""
    tensor_scaled: bool
    block_scaled: bool
    """The last two say which scales multiply the elements."""
