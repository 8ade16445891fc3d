"""Lists NVIDIA's m16n8 `mma.sync` instructions. Four adjacent lanes are a quad, which holds one of 8 rows."""

from itertools import product

from ..formats import MXFP4, MXFP6_E2M3, MXFP6_E3M2, MXFP8, MXFP8_E5M2, NVFP4, Format
from ..layouts import Digit
from .atom import Atom
from .lanes import LaneMap
from .operand import FP8_TYPES, HALF_TYPES, REGISTER_BITS, AtomOperand, OperandType, Scaling

_SM120 = ("sm_120a", "sm_121a")
SM100 = ("sm_100a", "sm_103a", "sm_110a")
ADA = "sm_89"
FP8_ARCHS = ("sm_90a", *_SM120, *SM100, ADA)
_PLAIN_ARCHS = (*FP8_ARCHS, "sm_80", "sm_86", "sm_87")

_QUAD = Digit("row", 1, 8)
_SECOND_HALF = Digit("row", 8, 2)
_SCALE_WORD = (Digit("col", 1, 4),)
_A_SCALES = LaneMap(lane=(_QUAD, Digit("row", 16, 2), _SECOND_HALF), element=_SCALE_WORD)
_B_SCALES = LaneMap(lane=(_QUAD, Digit("row", 8, 4)), element=_SCALE_WORD)
_C = LaneMap(lane=(_QUAD, Digit("col", 2, 4)), element=(_SECOND_HALF, Digit("col", 1, 2)))

_TF32 = OperandType("tf32", "float32", 32, 32)
_INT8 = (OperandType("i8", "int8", 8, 8), OperandType("u8", "uint8", 8, 8))
_PTX_NAMES = {"i8": "s8", "int32": "s32", "float32": "f32"}


def _codes(type: OperandType, *row_digits: Digit) -> LaneMap:
    """The four lanes of a quad hold 16 bytes of a row, and then the next 16."""
    width = REGISTER_BITS // type.slot_bits
    in_register = (Digit("col", 1, width),) if width > 1 else ()
    return LaneMap(
        lane=(_QUAD, Digit("col", width, 4)), element=(Digit("col", 4 * width, 2), *row_digits, *in_register)
    )


def _instruction(a: AtomOperand, b: AtomOperand, accumulator: str, *modifiers: str) -> str:
    types = (_PTX_NAMES.get(name, name) for name in (accumulator, a.type.name, b.type.name, accumulator))
    return ".".join((f"mma.sync.aligned.m{a.rows}n{b.rows}k{a.k}.row.col", *modifiers, *types))


def plain(a_type: OperandType, b_type: OperandType, accumulator: str = "float32") -> Atom:
    a, b = AtomOperand(a_type, _codes(a_type, _SECOND_HALF)), AtomOperand(b_type, _codes(b_type))
    archs = FP8_ARCHS if a_type in FP8_TYPES else _PLAIN_ARCHS
    return Atom("plain", _instruction(a, b, accumulator), archs, a, b, _C, accumulator)


def _code_type(kind: str, format: Format) -> OperandType:
    name, bits = format.element.name, format.element.bits
    if kind != "mxf8f6f4":
        return OperandType(name, "uint8", bits, bits)
    # Every code has a byte, and e2m1 lies where it reads as the e2m3 of the same value.
    return OperandType(name, "uint8", bits, 8, shift=2 if name == "e2m1" else 0)


def _scaled(kind: str, a_format: Format, b_format: Format) -> Atom:
    a_type, b_type = _code_type(kind, a_format), _code_type(kind, b_format)
    a = AtomOperand(a_type, _codes(a_type, _SECOND_HALF), Scaling(a_format, _A_SCALES, lanes_per_thread_id=2))
    b = AtomOperand(b_type, _codes(b_type), Scaling(b_format, _B_SCALES, lanes_per_thread_id=1))
    name = _instruction(a, b, "float32", f"kind::{kind}", "block_scale", f"scale_vec::{a.scale_count}X")
    return Atom(kind, f"{name}.{a_format.scale.name}", _SM120, a, b, _C)


# Of the atoms for one pair of formats, the first is the one that `find_atom` gives.
ATOMS = (
    *(plain(type, type) for type in (_TF32, *HALF_TYPES)),
    *(plain(a, b) for a, b in product(FP8_TYPES, repeat=2)),
    *(plain(a, b, "int32") for a, b in product(_INT8, repeat=2)),
    _scaled("mxf4nvf4", NVFP4, NVFP4),
    _scaled("mxf4", MXFP4, MXFP4),
    _scaled("mxf4nvf4", MXFP4, MXFP4),
    *(
        _scaled("mxf8f6f4", a, b)
        for a, b in product((MXFP8, MXFP8_E5M2, MXFP6_E3M2, MXFP6_E2M3, MXFP4), repeat=2)
    ),
)
