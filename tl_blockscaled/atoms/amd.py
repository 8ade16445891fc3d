"""Lists AMD's 16x16 matrix instructions. `lane % 16` picks a row, and `lane // 16` a part of that row."""

from dataclasses import replace
from itertools import product

from ..formats import E5M2, MXFP4, MXFP6_E2M3, MXFP6_E3M2, MXFP8, MXFP8_E5M2, UE8M0, Format
from ..layouts import Digit
from .atom import Atom
from .lanes import LaneMap
from .operand import FP8_TYPES, HALF_TYPES, AtomOperand, OperandType, Scaling

ARCHS = CDNA4, RDNA4 = "gfx950", "gfx1201"

SCALED_MFMA = "v_mfma_scale_f32_16x16x128_f8f6f4"
MFMA_FORMATS = (MXFP8, MXFP8_E5M2, MXFP6_E2M3, MXFP6_E3M2, MXFP4)
"""The instruction numbers the formats in this order."""
NO_SCALES = 0x7F7F7F7F
"""An operand with no scales gets this scale register, in which every byte means one."""

_SIDE = 16
_ROW = Digit("row", 1, _SIDE)
_MFMA_K = 128
_WMMA_NAMES = {"e4m3": "fp8", "e5m2": "bf8"}

# A register serves two tiles of rows for two K steps, and tile [m, k] has byte m + 2 * k.
_SCALES = LaneMap(lane=(Digit("col", 1, 4), _ROW), element=(Digit("col", 4, 2), Digit("row", _SIDE, 2)))


def _codes(lanes: int, run: int, runs: int = 1) -> LaneMap:
    """The lanes of a row take `run` elements each in turn, `runs` times over."""
    groups = lanes // _SIDE
    again = (Digit("col", groups * run, runs),) if runs > 1 else ()
    return LaneMap(lane=(Digit("col", run, groups), _ROW), element=(*again, Digit("col", 1, run)))


def _atom(instruction: str, arch: str, a: AtomOperand, b: AtomOperand) -> Atom:
    groups = a.codes.lanes // _SIDE
    run = _SIDE // groups
    sums = LaneMap(lane=(Digit("row", run, groups), Digit("col", 1, _SIDE)), element=(Digit("row", 1, run),))
    return Atom("f8f6f4" if a.scaling or b.scaling else "plain", instruction, (arch,), a, b, sums)


def _mfma_operand(kind: Format | OperandType) -> AtomOperand:
    if isinstance(kind, OperandType):
        type, scaling = kind, None
    else:
        bits = kind.element.bits
        type, scaling = OperandType(kind.element.name, "uint8", bits, bits), Scaling(kind, _SCALES, 1)
    # Bytes lie in two runs, so a lane's scale is not that of its own codes.
    return AtomOperand(type, _codes(64, 16, 2) if type.bits == 8 else _codes(64, 32), scaling)


def _plain(instruction: str, arch: str, codes: LaneMap, a: OperandType, b: OperandType) -> Atom:
    return _atom(instruction, arch, AtomOperand(a, codes), AtomOperand(b, codes))


_MFMA_OPERANDS = (*map(_mfma_operand, MFMA_FORMATS), *map(_mfma_operand, FP8_TYPES))

ATOMS = (
    *(_atom(SCALED_MFMA, CDNA4, a, b) for a, b in product(_MFMA_OPERANDS, repeat=2)),
    *(_plain(f"v_mfma_f32_16x16x32_{type.name}", CDNA4, _codes(64, 8), type, type) for type in HALF_TYPES),
    *(_plain(f"v_wmma_f32_16x16x16_{type.name}", RDNA4, _codes(32, 4, 2), type, type) for type in HALF_TYPES),
    *(
        _plain(f"v_wmma_f32_16x16x16_{_WMMA_NAMES[a.name]}_{_WMMA_NAMES[b.name]}", RDNA4, _codes(32, 8), a, b)
        for a, b in product(FP8_TYPES, repeat=2)
    ),
)

_BY_OPERANDS = {(*atom.archs, atom.a.name, atom.b.name): atom for atom in ATOMS}


def is_amd(atom: Atom) -> bool:
    return atom.archs[0] in ARCHS


def sixteen_bit_atom(arch: str, name: str) -> Atom:
    return _BY_OPERANDS[arch, name, name]


def decoding_atom(arch: str, a: Format | str, b: Format) -> Atom:
    """Gives an atom that multiplies any two formats exactly, once a tile has decoded what it cannot take.

    `a` may be "bf16" or "f16". Scales of whole rows are left to the caller.
    """
    names = [_narrow_name(arch, kind) for kind in (a, b)]
    if None in names:
        names = ["f16" if a == "f16" else "bf16"] * 2
    atom = _BY_OPERANDS[arch, str(names[0]), str(names[1])]
    a_side, b_side = (
        side if side.scaling or isinstance(kind, str) else replace(side, decoded=kind)
        for side, kind in ((atom.a, a), (atom.b, b))
    )
    return replace(atom, a=a_side, b=b_side)


def _narrow_name(arch: str, kind: Format | str) -> str | None:
    """Names the operand of 8 bits or fewer that serves `kind`, if any does."""
    # NVFP4's blocks are so short that scaling their sums would cost more than the narrow type saves.
    if isinstance(kind, str) or kind.has_tensor_scale or not kind.is_built_in:
        return None
    if arch == CDNA4 and kind.scale == UE8M0:
        return kind.name
    if arch == CDNA4 and kind.block_size % _MFMA_K:
        return None
    return "e5m2" if kind.element == E5M2 else "e4m3"
