"""Finds plain instructions for any formats. A tile then decodes its operands on their way to them."""

import math
from dataclasses import replace

import torch

from ..formats import E4M3, I4, U4, UE8M0, FloatScale, Format
from ..formats.format import check_for_kernels
from . import amd, nvidia
from .atom import Atom
from .operand import FP8_TYPES, HALF_TYPES, AtomOperand, OperandType

KIND = "decoding"
STAGED_PIECE = 32
"""One thread stages this many neighbouring elements of a row."""

Kind = Format | str
"""An operand is a format, or the name of a plain type."""

_HALVES = {type.name: type for type in HALF_TYPES}
_NVIDIA = nvidia.ATOMS[0].archs


def find(arch: str, a: Kind, b: Kind, transpose_b: bool = False, must_decode: bool = False) -> Atom | None:
    """Gives the atom that multiplies the two exactly. It leaves the scales of whole rows to the caller.

    AMD's GPUs may have one that takes both as they are. `must_decode` rules that one out.
    """
    if arch not in (*_NVIDIA, *amd.ARCHS) or any(isinstance(x, str) and x not in _HALVES for x in (a, b)):
        return None
    if isinstance(b, str) and not (transpose_b and (a == b or isinstance(a, Format))):
        return None
    formats = [kind for kind in (a, b) if isinstance(kind, Format)]
    for format in formats:
        check_for_kernels(format)
    if arch in amd.ARCHS and isinstance(b, Format) and not (transpose_b or must_decode):
        atom = amd.decoding_atom(arch, a, b)
    else:
        are_bytes = fits_e4m3(a) and fits_e4m3(b) and not transpose_b and arch in _NVIDIA
        # With no FP8 instruction, bytes widen most cheaply to float16.
        type = _HALVES["f16" if are_bytes or "f16" in (a, b) else "bf16"]
        type = FP8_TYPES[0] if are_bytes and arch in nvidia.FP8_ARCHS else type
        atom = amd.sixteen_bit_atom(arch, type.name) if arch in amd.ARCHS else nvidia.plain(type, type)
        left, right = (kind if isinstance(kind, Format) else None for kind in (a, b))
        sides = replace(atom.a, decoded=left), replace(atom.b, decoded=right, transposed=transpose_b)
        atom = replace(atom, kind=KIND, archs=(arch,), a=sides[0], b=sides[1])
    for side in (atom.a, atom.b):
        if side.decoded:
            _check_blocks(side)
    return atom


def holds_product(type: OperandType, format: Format) -> bool:
    """Tells whether `type` holds every element times its block scale. If not, the scales go on the sums."""
    if type.bits != 16 or isinstance(format.scale, FloatScale):
        return False
    return type.name == "bf16" or (format.scale != UE8M0 and format.max <= torch.finfo(torch.float16).max)


def fits_e4m3(kind: object) -> bool:
    """Tells whether NVIDIA's FP8 instruction takes `kind`. e4m3 has every difference of two 4-bit codes."""
    if not isinstance(kind, Format) or not isinstance(kind.scale, FloatScale):
        return False
    return kind.element in (E4M3, I4, U4) and kind.block_size % STAGED_PIECE == 0


def scale_run(format: Format) -> int:
    """Counts the elements of a piece that are sure to lie in one block."""
    return math.gcd(STAGED_PIECE, format.block_size)


def _check_blocks(side: AtomOperand) -> None:
    format, type = side.format, side.type
    if holds_product(type, format):
        return
    if side.transposed:
        raise ValueError(
            f"the scales of a transposed {format!r} differ along K, so they must go on its elements, and "
            f"{type.name} cannot hold those products; use nvfp4, or an MX format with bf16"
        )
    if format.block_size % side.k:
        raise ValueError(
            f"the scales of {format!r} go on sums of {side.k} products as {type.name}, so its blocks must be "
            f"a multiple of that, not {format.block_size}"
        )
