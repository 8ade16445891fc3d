"""What one tensor-core instruction does, as data."""

from .atom import Atom, AtomOperand
from .lanes import LaneMap
from .table import ATOMS, find_atom

__all__ = ["ATOMS", "Atom", "AtomOperand", "LaneMap", "find_atom"]
