"""Plain instructions that serve any formats, because a tile decodes its operands on the way to them."""

from dataclasses import replace

import torch

from ..formats import E4M3, I4, UE8M0, FloatScale, Format
from ..formats.format import check_for_kernels
from . import amd, nvidia
from .atom import Atom
from .operand import FP8_TYPES, HALF_TYPES, OperandType

KIND = "decoding"
PIECE = 32
"""One thread stages this many neighbouring elements of a row."""

Kind = Format | str
"""An operand is a format, or the name of a plain type."""

_HALVES = {type.name: type for type in HALF_TYPES}
_NVIDIA = nvidia.ATOMS[0].archs


def find(arch: str, a: Kind, b: Kind, transpose_b: bool = False, always: bool = False) -> Atom | None:
    """The atom that multiplies the two exactly. It leaves the scales of whole rows to the caller.

    On AMD that may be one which takes them as they are, unless it is `always` to be of this kind.
    """
    if arch not in (*_NVIDIA, *amd.ARCHS) or any(isinstance(x, str) and x not in _HALVES for x in (a, b)):
        return None
    if isinstance(b, str) and not (transpose_b and (a == b or isinstance(a, Format))):
        return None
    formats = [kind for kind in (a, b) if isinstance(kind, Format)]
    for format in formats:
        check_for_kernels(format)
        if format.has_zero_points:
            raise ValueError(f"no tile takes the zero points of {format}; use int4, or call linear")
    if arch in amd.ARCHS and isinstance(b, Format) and not (transpose_b or always):
        atom = amd.decoding_atom(arch, a, b)
    else:
        are_bytes = (
            len(formats) == 2 and all(map(_fits_e4m3, formats)) and not transpose_b and arch in _NVIDIA
        )
        type = FP8_TYPES[0] if are_bytes else _HALVES["f16" if "f16" in (a, b) else "bf16"]
        atom = amd.sixteen_bit_atom(arch, type.name) if arch in amd.ARCHS else nvidia.plain(type, type)
        left, right = (kind if isinstance(kind, Format) else None for kind in (a, b))
        sides = replace(atom.a, decoded=left), replace(atom.b, decoded=right, transposed=transpose_b)
        atom = replace(atom, kind=KIND, archs=(arch,), a=sides[0], b=sides[1])
    for side in (atom.a, atom.b):
        if side.decoded:
            _check_blocks(side.decoded, side.type, side.transposed)
    return atom


def holds_product(type: OperandType, format: Format) -> bool:
    """Tells whether `type` holds every element times its block scale. If not, the scales go on the sums."""
    if type.bits != 16 or isinstance(format.scale, FloatScale):
        return False
    return type.name == "bf16" or (format.scale != UE8M0 and format.max <= torch.finfo(torch.float16).max)


def _fits_e4m3(format: Format) -> bool:
    return isinstance(format.scale, FloatScale) and format.element in (E4M3, I4)


def _check_blocks(format: Format, type: OperandType, is_transposed: bool) -> None:
    if is_transposed and not holds_product(type, format):
        raise ValueError(
            f"the scales of a transposed {format!r} differ along K, so they must go on its elements, and "
            f"{type.name} cannot hold those products; use nvfp4, or an MX format with bf16"
        )
    if format.block_size % PIECE and (PIECE % format.block_size or not holds_product(type, format)):
        raise ValueError(
            f"a thread stages {PIECE} elements at a time, so {format!r} as {type.name} needs blocks that are "
            f"a multiple of that{', or divide it' * holds_product(type, format)}, not {format.block_size}"
        )
