"""Pieces of kernels, to be used inside a `T.prim_func`."""

from .block_mma import BlockMma
from .cooperative import CooperativeMma
from .matrix import QuantizedMatrix
from .operand import Operand, SharedOperand
from .warp_mma import LaneOperand, WarpMma

__all__ = [
    "BlockMma",
    "CooperativeMma",
    "LaneOperand",
    "Operand",
    "QuantizedMatrix",
    "SharedOperand",
    "WarpMma",
]
