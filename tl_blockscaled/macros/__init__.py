"""Pieces of kernels, to be used inside a `T.prim_func`."""

from .block_mma import BlockMma
from .operand import Operand, SharedOperand

__all__ = ["BlockMma", "Operand", "SharedOperand"]
