"""Describes what is asked of a mixture-of-experts layer."""

from typing import NamedTuple

import torch

from .gemm import GemmSpec
from .quantize import QuantizeSpec


class MoeSpec(NamedTuple):
    gate_up: GemmSpec
    down: GemmSpec
    top_k: int
    id_type: torch.dtype
    weight_type: torch.dtype
    tokens: QuantizeSpec | None = None
    hidden: QuantizeSpec | None = None
    """These quantize the input of each product, unless it is plain or the product before has done it."""
