"""Describes how atoms cover a thread block, and the selector contract that follows."""

from . import prepared, tensor_memory, warpgroups, waves  # noqa: F401 - They register their kinds of tile.
from .issue import Issue, OperandUse
from .operand import TileOperand
from .tile import Tile

__all__ = ["Issue", "OperandUse", "Tile", "TileOperand"]
