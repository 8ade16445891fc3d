"""Describes A or B of one instruction: its type, its lanes and its scales."""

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
    """Says how an element lies in memory, and in a register."""

    name: str
    dtype: str
    """A buffer of such elements has this dtype. A format's codes are packed into "uint8"."""
    bits: int
    slot_bits: int
    """An element takes this much room in a register. What it leaves over must be zero."""
    shift: int = 0
    """It starts at this bit of that room."""


HALF_TYPES = (OperandType("f16", "float16", 16, 16), OperandType("bf16", "bfloat16", 16, 16))
FP8_TYPES = (OperandType("e4m3", "float8_e4m3fn", 8, 8), OperandType("e5m2", "float8_e5m2", 8, 8))


@dataclass(frozen=True)
class Scaling:
    """Says how an instruction takes an operand's block scales."""

    format: Format
    scales: LaneMap
    lanes_per_thread_id: int
    """Each step of the thread id makes the instruction read the words of lanes this much further on."""


@dataclass(frozen=True)
class AtomOperand:
    """Describes A or B of an atom. Both are [rows, K], so a row of B is a column of the product.

    `codes` says which lane holds which element, and `scales` the same of the block scales. Each lane hands
    the instruction a whole word of scales, more than it needs. Two selectors choose among them: the thread id
    says whose words are read, and the byte id where in those words. Methods that take a `lane` accept ints,
    tensors and TIR expressions.
    """

    type: OperandType
    codes: LaneMap
    scaling: Scaling | None = None
    decoded: Format | None = None
    """Memory holds this format, where a kernel must decode it to `type` first."""
    transposed: bool = False
    """It is set where memory holds the operand as [K, rows], with any blocks along the rows."""

    @property
    def name(self) -> str:
        """Gives the name that `find_atom` knows it by, which is its format's or else its type's."""
        return self.format.name if self.scaling or self.decoded else self.type.name

    @property
    def rows(self) -> int:
        return self.codes.shape[0]

    @property
    def k(self) -> int:
        return self.codes.shape[1]

    @property
    def elements(self) -> int:
        """Counts the elements in each lane."""
        return self.codes.elements

    @property
    def vector_width(self) -> int:
        """Says how many of a lane's elements in a row are neighbours along K."""
        return self.codes.vector_width

    @property
    def elements_per_register(self) -> int:
        return REGISTER_BITS // self.type.slot_bits

    @property
    def registers(self) -> int:
        return self.elements * self.type.slot_bits // REGISTER_BITS

    @property
    def is_widened(self) -> bool:
        """Tells whether a code takes more room in a register than in memory."""
        return self.type.slot_bits > self.type.bits

    def position(self, lane: Index, element: Index) -> tuple[Index, ...]:
        """Gives the row and k of a lane's nth element."""
        return self.codes.position(lane, element)

    def columns(self, k: Index) -> Index:
        """Counts the items of `type.dtype` that `k` elements take."""
        return k if self.type.bits >= 8 else k * self.type.bits // 8

    @property
    def matrix_run(self) -> int:
        """Counts the items of a row that ldmatrix or tcgen05 finds at the start of each 16 bytes."""
        return self.columns(MATRIX_ROW_BYTES * 8 // self.type.slot_bits)

    def matrix_column(self, column: Index) -> Index:
        """Says where in a staged row ldmatrix or tcgen05 expects that item of a stored row."""
        if not self.is_widened:
            return column
        return column // self.matrix_run * MATRIX_ROW_BYTES + column % self.matrix_run

    def matrix_reader(self, lane: Index) -> tuple[Index, Index]:
        """Gives the lane and register that get the start of the row which `lane` addresses in ldmatrix."""
        return lane % MATRIX_ROWS * (MATRIX_ROW_BYTES // REGISTER_BYTES), lane // MATRIX_ROWS

    @property
    def format(self) -> Format:
        return self.decoded or self._scaling.format

    @property
    def scales(self) -> LaneMap:
        """Maps the [rows, blocks] of scales that one word in each lane holds. They serve several issues."""
        return self._scaling.scales

    @property
    def lanes_per_thread_id(self) -> int:
        return self._scaling.lanes_per_thread_id

    @property
    def scale_count(self) -> int:
        """Counts the scales of each row that one issue reads."""
        return self.format.blocks(self.k) if self.scaling else 0

    @property
    def byte_ids(self) -> range:
        """Lists the byte ids that an issue may have. On AMD they are the values of op_sel."""
        return range(0, REGISTER_BYTES, REGISTER_BYTES * len(self.thread_ids) // self._issues_per_word)

    @cached_property
    def thread_ids(self) -> range:
        return range(max(self.scale_thread_id(lane) for lane in range(self.scales.lanes)) + 1)

    def scale_row(self, lane: Index) -> Index:
        """Gives the row whose scales `lane` supplies, to an issue that has the lane's thread id."""
        return self.scales.position(lane, 0)[0] % self.rows

    def scale_thread_id(self, lane: Index) -> Index:
        """Gives the thread id with which an issue reads the word of `lane`."""
        return self.scales.position(lane, 0)[0] // self.rows

    def selectors(self, row: int, block: int) -> tuple[int, int]:
        """Gives the byte id and thread id of an issue whose first scale is [row, block] of `scales`."""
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
