"""Describes each tensor-core instruction as data, which is called an atom."""

from .atom import Atom
from .lanes import LaneMap
from .operand import AtomOperand, OperandType, Scaling
from .table import ATOMS, find_atom, find_atoms

__all__ = ["ATOMS", "Atom", "AtomOperand", "LaneMap", "find_atom", "find_atoms"]
