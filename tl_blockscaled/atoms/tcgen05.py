"""Lists SM100's block-scaled `tcgen05.mma` instructions, and builds their descriptors.

One thread issues such an instruction. It reads both operands from shared memory, and keeps its scales and
sums in tensor memory. An atom is the narrowest instruction, and its lanes are the 128 of tensor memory.
"""

from dataclasses import dataclass
from itertools import product

from ..formats import MXFP4, MXFP6_E2M3, MXFP6_E3M2, MXFP8, MXFP8_E5M2, NVFP4, UE8M0, Format
from ..layouts import Digit
from .atom import Atom
from .lanes import LaneMap
from .nvidia import SM100
from .operand import AtomOperand, OperandType, Scaling

FAMILY = "tcgen05"

LANES, COLUMNS, LEAST_COLUMNS = 128, 512, 32
"""Tensor memory has this many words. A block allocates a power of two of its columns."""
LANE_SHIFT = 16
"""An address in tensor memory has its column below this bit, and its lane from it on."""
CHUNK_COLUMNS = 4
"""One `tcgen05.cp` takes a K-major chunk of scales to this many columns."""

MOST_N = 256
STEP_BYTES = 32
"""Every kind reads this much of a row in shared memory."""

_LEAST_N = 8
_TYPE_CODES = {"e4m3": 0, "e5m2": 1, "e2m3": 3, "e3m2": 4, "e2m1": 5}
_DENSE_E2M1_CODE = 1
_SWIZZLE_CODES = {0: 0, 128: 2, 64: 4, 32: 6}
_GROUP_ROWS, _UNIT_BYTES = 8, 16

_C = LaneMap(lane=(Digit("row", 1, LANES),), element=(Digit("col", 1, _LEAST_N),))
# Each group of 32 lanes has a copy of these.
_SCALES = LaneMap(lane=(Digit("row", 1, 32),), element=(Digit("row", 32, CHUNK_COLUMNS), Digit("col", 1, 4)))


@dataclass(frozen=True, repr=False)
class TensorAtom(Atom):
    """No thread holds its operands: a row of A feeds one lane, and all of B feeds every lane."""

    def __post_init__(self) -> None:
        """Its lane maps need not span the same lanes."""

    @property
    def swapped(self) -> "TensorAtom":
        """Gives the atom that takes B's format first."""
        return _atom(self.kind, self.b.format, self.a.format)

    def descriptor(self, n: int, scale_id: int) -> int:
        """Gives the word that tells the instruction its types, its N and the first byte of its scales."""
        a, b = (
            _TYPE_CODES[side.type.name] if self.kind == "mxf8f6f4" else _DENSE_E2M1_CODE
            for side in (self.a, self.b)
        )
        types = a << 7 | b << 10 | (self.scale_type == UE8M0) << 23
        return types | n >> 3 << 17 | self.m >> 7 << 27 | scale_id << 4 | scale_id << 29


@dataclass(frozen=True)
class SharedLayout:
    """Holds what a descriptor says of a K-major matrix in shared memory. Offsets count units of 16 bytes."""

    leading: int
    stride: int
    """This is the distance from each eight rows to the next."""
    swizzle: int

    @staticmethod
    def swizzled(row_bytes: int) -> "SharedLayout":
        """Describes rows that lie end to end, in the swizzle of their own width."""
        return SharedLayout(1, _GROUP_ROWS * row_bytes // _UNIT_BYTES, _SWIZZLE_CODES[row_bytes])

    @property
    def descriptor(self) -> int:
        """Gives all bits of the descriptor but those of the address."""
        return self.leading << 16 | self.stride << 32 | 1 << 46 | self.swizzle << 61


CHUNK_LAYOUT = SharedLayout(0, _GROUP_ROWS, _SWIZZLE_CODES[0])
"""`tcgen05.cp` reads a chunk of scales as 32 rows of 16 bytes."""


def _atom(kind: str, a_format: Format, b_format: Format) -> TensorAtom:
    def type_of(format: Format) -> OperandType:
        # For mxf8f6f4, each 16 codes are packed at the front of 16 bytes.
        element = format.element
        return OperandType(element.name, "uint8", element.bits, 8 if kind == "mxf8f6f4" else element.bits)

    k = Digit("col", 1, 8 * STEP_BYTES // type_of(a_format).slot_bits)
    maps = LaneMap((Digit("row", 1, LANES),), (k,)), LaneMap((), (Digit("row", 1, _LEAST_N), k))
    a, b = (
        AtomOperand(type_of(format), codes, Scaling(format, _SCALES, lanes_per_thread_id=_SCALES.lanes))
        for format, codes in zip((a_format, b_format), maps, strict=True)
    )
    instruction = f"tcgen05.mma.cta_group::1.kind::{kind}.block_scale.block{a_format.block_size}"
    return TensorAtom(kind, instruction, SM100, a, b, _C)


# Of the atoms for one pair of formats, the first is the one that `find_atom` gives.
ATOMS = (
    _atom("mxf4nvf4", NVFP4, NVFP4),
    _atom("mxf4", MXFP4, MXFP4),
    _atom("mxf4nvf4", MXFP4, MXFP4),
    *(
        _atom("mxf8f6f4", a, b)
        for a, b in product((MXFP8, MXFP8_E5M2, MXFP6_E3M2, MXFP6_E2M3, MXFP4), repeat=2)
    ),
)
