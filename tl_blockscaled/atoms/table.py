"""Every atom, and the way to look one up."""

from ..formats import Format, get_format
from .atom import Atom
from .sm120 import NVFP4_M16N8K64

ATOMS = (NVFP4_M16N8K64,)


def find_atom(arch: str, a: str | Format, b: str | Format) -> Atom:
    """The instruction with which `arch` multiplies format `a` by format `b`."""
    a, b = get_format(a), get_format(b)
    for atom in ATOMS:
        if arch in atom.archs and (atom.a.format, atom.b.format) == (a, b):
            return atom
    known = "; ".join(f"{atom.a.format} x {atom.b.format} on {' and '.join(atom.archs)}" for atom in ATOMS)
    raise ValueError(f"no atom multiplies {a} by {b} on {arch!r}; there is {known}")
