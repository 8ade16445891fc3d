"""Hopper's wgmma, which knows no scales: kernels decode both operands to bfloat16 on the way to it.

Only its first operand can come from registers, so that one is B, and the product comes out transposed. An
atom is one warp's share of the narrowest instruction, and has the lane maps of the 16-bit `mma.sync`.
"""

from dataclasses import replace
from itertools import product

from ..formats import FORMATS, FloatScale, Format
from . import nvidia
from .atom import Atom
from .lanes import LaneMap

KIND = "wgmma"

UNSWAPPED = next(atom for atom in nvidia.ATOMS if atom.a.name == "bf16")
"""The same share as the hardware sees it, with the operand in registers as A."""

_INSTRUCTION = "wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16"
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
    return Atom(KIND, _INSTRUCTION, ("sm_90a",), *sides, _transposed(UNSWAPPED.c))


ATOMS = tuple(_decoding(a, b) for a, b in product((None, *_FORMATS), _FORMATS))
