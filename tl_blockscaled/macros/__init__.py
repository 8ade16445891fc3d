"""Offers pieces of kernels, to be used inside a `T.prim_func`."""

from ..formats import Quantizer
from ..toolchain.logs import quiet_tracing_errors
from .amd.chain import ChainMma, cubic_gelu
from .block_mma import BlockMma
from .cooperative import CooperativeMma
from .matrix import QuantizedMatrix
from .operand import Operand, SharedOperand
from .warp_mma import LaneOperand, WarpMma

__all__ = [
    "BlockMma",
    "ChainMma",
    "CooperativeMma",
    "LaneOperand",
    "Operand",
    "QuantizedMatrix",
    "Quantizer",
    "SharedOperand",
    "WarpMma",
    "cubic_gelu",
]

quiet_tracing_errors()
