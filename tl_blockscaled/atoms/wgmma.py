"""Lists the atoms of Hopper's wgmma. It knows no scales, so kernels decode its operands on the way.

Only the instruction's first operand can come from registers. The weights, B, take that place, and so the
product comes out transposed. An atom is one warp's share of the narrowest instruction, and has the lane maps
of `mma.sync`.
"""

from dataclasses import replace
from itertools import product

from ..formats import E4M3, FORMATS, FP8, I4, UE8M0, FloatScale, Format
from ..layouts import Digit
from . import nvidia
from .atom import Atom
from .lanes import LaneMap
from .operand import FP8_TYPES, HALF_TYPES

KIND, PREPARED_KIND = "wgmma", "prepared"

UNSWAPPED = next(atom for atom in nvidia.ATOMS if atom.a.name == "bf16")
"""This is the bfloat16 atom as the hardware sees it, with the operand in registers as A."""

SWIZZLE_128B = 1
DESCRIPTOR_UNIT = 16
"""A descriptor names its swizzle by that code, and counts shared memory in units of this many bytes."""

_INSTRUCTION = "wgmma.mma_async.sync.aligned.m64n8k{0}.f32.{1}.{1}"
# A lane's rows g and g + 8 stand for the adjacent rows 2g and 2g + 1 of a strip.
_STRIP_C = LaneMap((Digit("row", 2, 8), Digit("col", 2, 4)), (Digit("row", 1, 2), Digit("col", 1, 2)))
# An element times a float scale has more bits than bfloat16 holds.
_FORMATS = [format for format in FORMATS.values() if not isinstance(format.scale, FloatScale)]


def _transposed(lanes: LaneMap) -> LaneMap:
    other = {"row": "col", "col": "row"}
    lane, element = (
        tuple(replace(digit, axis=other[digit.axis]) for digit in digits)
        for digits in (lanes.lane, lanes.element)
    )
    return LaneMap(lane, element)


def _decoding(a: Format | None, b: Format) -> Atom:
    sides = replace(UNSWAPPED.b, decoded=a), replace(UNSWAPPED.a, decoded=b)
    return Atom(KIND, _INSTRUCTION.format(16, "bf16"), ("sm_90a",), *sides, _transposed(UNSWAPPED.c))


def prepared_atom(arch: str, a: Format | str, b: Format | str) -> Atom | None:
    """Gives the atom that takes `b` repacked into strips, if strips serve these two exactly."""
    if arch != "sm_90a" or isinstance(b, str) or not b.is_built_in:
        return None
    if a == FP8 and b.element in (I4, E4M3) and isinstance(b.scale, FloatScale):
        type = FP8_TYPES[0]
    elif a == "f16" and b.scale != UE8M0:
        type = HALF_TYPES[0]
    elif a == "bf16" or a in _FORMATS:
        type = HALF_TYPES[1]
    else:
        return None
    plain = nvidia.plain(type, type)
    sides = replace(plain.b, decoded=a if isinstance(a, Format) else None), replace(plain.a, decoded=b)
    return Atom(
        PREPARED_KIND, _INSTRUCTION.format(plain.k, type.name), (arch,), *sides, _transposed(_STRIP_C)
    )


def unswapped(atom: Atom) -> Atom:
    """Gives an atom as the hardware sees it, with the operand in registers as A."""
    return replace(atom, a=atom.b, b=atom.a, c=_transposed(atom.c))


ATOMS = tuple(_decoding(a, b) for a, b in product((None, *_FORMATS), _FORMATS))
