"""What one tensor-core instruction does, as data."""

from .atom import Atom
from .lanes import LaneMap
from .operand import AtomOperand, OperandType, Scaling
from .table import ATOMS, find_atom, find_atoms

__all__ = ["ATOMS", "Atom", "AtomOperand", "LaneMap", "find_atom", "find_atoms"]
