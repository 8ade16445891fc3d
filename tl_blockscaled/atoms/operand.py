"""A or B of one instruction: its type, its lanes and its scales."""

import math
from dataclasses import dataclass
from functools import cached_property

from ..formats import Format
from ..layouts import Index
from .lanes import LaneMap

REGISTER_BYTES = 4
REGISTER_BITS = 8 * REGISTER_BYTES

MATRIX_ROWS = 8
MATRIX_ROW_BYTES = 16
"""ldmatrix fills each register of a warp from a matrix of this many rows and bytes."""
MOST_MATRICES = 4
"""One ldmatrix fills at most this many registers."""


@dataclass(frozen=True)
class OperandType:
    """How an element lies in memory, and in a register."""

    name: str
    dtype: str
    """That of a buffer of such elements. A format's codes are "uint8", and packed where they are narrower."""
    bits: int
    slot_bits: int
    """The room that it takes in a register. What it leaves over must be zero."""
    shift: int = 0
    """Where it starts in that room."""


HALF_TYPES = (OperandType("f16", "float16", 16, 16), OperandType("bf16", "bfloat16", 16, 16))
FP8_TYPES = (OperandType("e4m3", "float8_e4m3fn", 8, 8), OperandType("e5m2", "float8_e5m2", 8, 8))


@dataclass(frozen=True)
class Scaling:
    """How an instruction takes an operand's block scales."""

    format: Format
    scales: LaneMap
    lanes_per_thread_id: int
    """How far one step of the thread id moves the lanes whose words the instruction reads."""


@dataclass(frozen=True)
class AtomOperand:
    """A or B of an atom. Both are [rows, K]: a row of B is a column of the product.

    Methods that take a `lane` accept ints, tensors and TIR expressions.
    """

    type: OperandType
    codes: LaneMap
    scaling: Scaling | None = None
    decoded: Format | None = None
    """The format in memory, where a kernel must decode it to `type` first."""
    transposed: bool = False
    """Whether memory holds it as [K, rows], with any blocks along the rows."""

    @property
    def name(self) -> str:
        """What `find_atom` knows it by: its format, or without scales its type."""
        return self.format.name if self.scaling or self.decoded else self.type.name

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def k(self) -> int:
        return self.codes.shape[1]

    @property
    def elements(self) -> int:
        """Elements in each lane."""
        return self.codes.elements

    @property
    def vector_width(self) -> int:
        """How many of a lane's elements in a row are neighbours along K."""
        return self.codes.vector_width

    @property
    def elements_per_register(self) -> int:
        return REGISTER_BITS // self.type.slot_bits

    @property
    def registers(self) -> int:
        return self.elements * self.type.slot_bits // REGISTER_BITS

    @property
    def is_widened(self) -> bool:
        """Whether a code takes more room in a register than in memory."""
        return self.type.slot_bits > self.type.bits

    def position(self, lane: Index, element: Index) -> tuple[Index, ...]:
        """The row and k of a lane's nth element."""
        return self.codes.position(lane, element)

    def columns(self, k: Index) -> Index:
        """Items of `type.dtype` that `k` elements take."""
        return k if self.type.bits >= 8 else k * self.type.bits // 8

    @property
    def matrix_run(self) -> int:
        """Items of a row that ldmatrix or tcgen05 finds at the start of each 16 bytes."""
        return self.columns(MATRIX_ROW_BYTES * 8 // self.type.slot_bits)

    def matrix_column(self, column: Index) -> Index:
        """Where they want that item of a row."""
        if not self.is_widened:
            return column
        return column // self.matrix_run * MATRIX_ROW_BYTES + column % self.matrix_run

    def matrix_reader(self, lane: Index) -> tuple[Index, Index]:
        """The lane and register that get the start of the row whose address `lane` gives to ldmatrix."""
        return lane % MATRIX_ROWS * (MATRIX_ROW_BYTES // REGISTER_BYTES), lane // MATRIX_ROWS

    @property
    def format(self) -> Format:
        return self.decoded or self._scaling.format

    @property
    def scales(self) -> LaneMap:
        """The [rows, blocks] of scales that one word in every lane holds: enough for several issues."""
        return self._scaling.scales

    @property
    def lanes_per_thread_id(self) -> int:
        return self._scaling.lanes_per_thread_id

    @property
    def scale_count(self) -> int:
        """Scales of each row that one issue reads."""
        return self.format.blocks(self.k) if self.scaling else 0

    @property
    def byte_ids(self) -> range:
        """On AMD, the values of op_sel."""
        return range(0, REGISTER_BYTES, REGISTER_BYTES * len(self.thread_ids) // self._issues_per_word)

    @cached_property
    def thread_ids(self) -> range:
        return range(max(self.scale_thread_id(lane) for lane in range(self.scales.lanes)) + 1)

    def scale_row(self, lane: Index) -> Index:
        """The row whose scales `lane` supplies, from the byte id on, to an issue with its thread id."""
        return self.scales.position(lane, 0)[0] % self.rows

    def scale_thread_id(self, lane: Index) -> Index:
        """The thread id with which an issue reads the word of `lane`."""
        return self.scales.position(lane, 0)[0] // self.rows

    def selectors(self, row: int, block: int) -> tuple[int, int]:
        """The byte id and thread id of an issue whose first scale is [row, block] of `scales`."""
        lane, byte = self.scales.owner(row, block)
        return byte, lane // self.lanes_per_thread_id

    @property
    def _issues_per_word(self) -> int:
        return math.prod(self.scales.shape) // (self.rows * self.scale_count)

    @property
    def _scaling(self) -> Scaling:
        if self.scaling is None:
            raise ValueError(
                f"a plain {self.name} operand has no scales; check `atom.is_scaled`, or find the atom of a "
                "format such as 'mxfp8'"
            )
        return self.scaling
