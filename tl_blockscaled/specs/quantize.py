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
    """This says where any tensor scale comes from. Only the quantizer of tiles takes "given_by_row"."""
    step: str | None = None
    """A fused quantizer first takes the step "rms_norm", "silu_mul", "hadamard" or "none"."""
    weight_dtype: torch.dtype | None = None
    has_other: bool = False
    size: int = 0
    """`weight_dtype`, `has_other` and `size` describe the step's norm weight, second input and rotation."""
    aligned: bool = True
    """This tells whether every row starts on a vector and is whole pieces."""
    walk: Walk | None = None
    """This pins the kernel's way through the matrix."""
    rounding: ElementRounding = "nearest"
    block_rows: int = 1
    by_columns: bool = False
    """The input lies transposed. Only the quantizer of tiles takes this, `rounding` and `block_rows`."""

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
    """This and `tensor_scaled` say which scales multiply the elements."""
