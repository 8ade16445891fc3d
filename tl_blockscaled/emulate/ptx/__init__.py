"""The models of NVIDIA's instructions: a table from an opcode's pattern to the C++ that does its work."""

from . import arithmetic, collective, memory, tcgen05, warpgroup  # noqa: F401  (Each adds its entries.)
from .table import find, translate

__all__ = ["find", "translate"]
