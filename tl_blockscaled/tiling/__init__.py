"""Describes how atoms cover a thread block, and lists the instructions that follow from that."""

from . import prepared, tensor_memory, warpgroups, waves  # noqa: F401 - They register their kinds of tile.
from .issue import Issue, OperandUse
from .operand import TileOperand
from .tile import Tile

__all__ = ["Issue", "OperandUse", "Tile", "TileOperand"]
