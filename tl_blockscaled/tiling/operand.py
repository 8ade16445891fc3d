"""Says where the rows of A or of B lie in shared memory, and which thread reads what."""

import math
from dataclasses import dataclass

import torch

from ..atoms import AtomOperand
from ..atoms.decoding import STAGED_PIECE, scale_run
from ..atoms.operand import MATRIX_ROW_BYTES, MOST_MATRICES, REGISTER_BITS
from ..formats import Format
from ..layouts import STAGED_CHUNK, Digit, Index
from .issue import OperandUse

_BANK_LINE_BYTES = 128


@dataclass(frozen=True)
class TileOperand:
    """Describes A or B of a tile: its `rows` by `k` elements, and how the warps share them.

    Methods that take a `thread` accept ints and TIR expressions.
    """

    atom: AtomOperand
    rows: int
    k: int
    warp: Digit
    """This digit of a thread's index says which share of the rows its warp takes."""

    @property
    def format(self) -> Format | None:
        """Gives the format in global memory. A plain matrix has none."""
        return self.atom.format if self.atom.scaling or self.atom.decoded else None

    @property
    def has_scales(self) -> bool:
        """Tells whether a tile stages scales. Those of whole rows are left to the epilogue."""
        return self.format is not None and not self.format.per_row

    @property
    def reads_scales(self) -> bool:
        """Tells whether a tile loads scales. A row's zero point comes with its scale."""
        return self.has_scales or (self.format is not None and self.format.has_zero_points)

    @property
    def stored_bits(self) -> int:
        return self.format.element.bits if self.format else self.atom.type.bits

    @property
    def stored_shape(self) -> tuple[int, int]:
        """Gives the rows and columns that the tile covers of its matrix in global memory."""
        return (self.k, self.rows) if self.atom.transposed else (self.rows, self.k)

    @property
    def pieces_shape(self) -> tuple[int, int]:
        """Gives `stored_shape` in pieces, which are the runs of a row that one thread stages at a time."""
        return self.stored_shape[0], self.stored_shape[1] // STAGED_PIECE

    @property
    def pieces(self) -> int:
        return math.prod(self.pieces_shape)

    @property
    def piece_words(self) -> int:
        """Counts the words of a piece's codes in global memory."""
        return STAGED_PIECE * self.stored_bits // REGISTER_BITS

    @property
    def piece_scales(self) -> int:
        """Counts the scales that are loaded with a piece."""
        return STAGED_PIECE // scale_run(self.atom.format) if self.reads_scales else 0

    @property
    def warp_rows(self) -> int:
        return self.rows // (self.warp.size or 1)

    @property
    def atoms(self) -> int:
        """Counts the atoms that cover a warp's rows."""
        return self.warp_rows // self.atom.rows

    @property
    def registers(self) -> int:
        """Counts the registers of codes that a lane holds for one K step."""
        return self.atoms * self.atom.registers

    @property
    def load_registers(self) -> int:
        """Counts the registers that one ldmatrix fills. Each is a matrix of its own."""
        return math.gcd(self.registers, MOST_MATRICES)

    @property
    def words(self) -> int:
        """Counts the scale words that a lane holds for one K step."""
        return math.ceil(self.warp_rows / self.atom.scales.shape[0])

    @property
    def codes_shape(self) -> tuple[int, int]:
        """Gives the rows and bytes of the staged codes."""
        return self.rows, self.atom.format.code_bytes(self.k)

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """Gives the rows and blocks of the staged scales. A tile shorter than a chunk stages all of it."""
        return STAGED_CHUNK.padded_shape((self.rows, self.atom.format.blocks(self.k)))

    @property
    def stage_bytes(self) -> int:
        return math.prod(self.codes_shape) + math.prod(self.scales_shape)

    @property
    def register_bytes(self) -> int:
        """Counts the staged bytes that fill one register."""
        return self.atom.columns(self.atom.elements_per_register)

    @property
    def steps_per_word(self) -> int:
        """Counts the K steps that share their scale words, and tell them apart by byte id."""
        return len(self.atom.byte_ids)

    def load_position(self, thread: Index, step: int, register: int) -> tuple[Index, Index]:
        """Gives the row and byte whose address `thread` hands to the ldmatrix that starts at `register`."""
        reader, matrix = self.atom.matrix_reader(thread % self.atom.codes.lanes)
        return self._code_position(thread, reader, step, register + matrix % self.load_registers)

    def code_position(self, thread: Index, step: int, register: int) -> tuple[Index, Index]:
        """Gives the row and first byte of the codes that belong in a register of `thread`."""
        return self._code_position(thread, thread % self.atom.codes.lanes, step, register)

    def scale_offset(self, thread: Index, step: int, word: int, first_row: Index = 0) -> Index:
        """Gives the byte offset of a thread's `word` in the staged scales, for a tile at `first_row`."""
        word_rows, word_blocks = self.atom.scales.shape
        row, col = self.atom.scales.position(thread % self.atom.scales.lanes, 0)
        # Lanes that no selector names would reach past the warp's rows; they repeat its first rows.
        row = self.first_row(thread) + (word * word_rows + row) % self.warp_rows
        col += self.first_block(step) // word_blocks * word_blocks
        return STAGED_CHUNK.offset((first_row + row, col), self.scales_shape)

    def first_row(self, thread: Index, index: Index = 0) -> Index:
        """Gives the first row of atom number `index` in the warp of `thread`."""
        return self.warp.of(thread) * self.warp_rows + index * self.atom.rows

    def first_block(self, step: int) -> int:
        """Gives the first column of scales that a K step uses."""
        return self.atom.format.blocks(step * self.atom.k)

    def use(self, index: int, step: int, threads: int) -> OperandUse:
        """Says what an issue on a warp's atom number `index` takes of this operand."""
        word_rows, word_blocks = self.atom.scales.shape
        word, row = divmod(index * self.atom.rows, word_rows)
        registers = range(index * self.atom.registers, (index + 1) * self.atom.registers)
        ends = registers if self.atom.is_widened else ()
        return OperandUse(
            registers[0],
            word,
            *self.atom.selectors(row, self.first_block(step) % word_blocks),
            code_offsets=tuple(self._code_offsets(step, register, threads) for register in registers),
            scale_offsets=tuple(self.scale_offset(torch.arange(threads), step, word).tolist()),
            code_end_offsets=tuple(
                self._code_offsets(step, register, threads, self.register_bytes - 1) for register in ends
            ),
        )

    def _code_position(self, thread: Index, lane: Index, step: int, register: Index) -> tuple[Index, Index]:
        """Gives the row and byte that belong in a register of `lane`, in the warp of `thread`."""
        index, element = register // self.atom.registers, register % self.atom.registers
        row, k = self.atom.codes.position(lane, element * self.atom.elements_per_register)
        byte = self.atom.columns(step * self.atom.k + k)
        return self.first_row(thread, index) + row, byte

    def _code_offsets(self, step: int, register: int, threads: int, skip: int = 0) -> tuple[int, ...]:
        """Says where TileLang's swizzle, which is TMA's, puts byte `skip` of that register's codes."""
        row, byte = self.code_position(torch.arange(threads), step, register)
        byte = byte + skip
        span = math.gcd(self.codes_shape[1], _BANK_LINE_BYTES)
        offset = (byte // span * self.rows + row) * span + byte % span
        return tuple((offset ^ offset // _BANK_LINE_BYTES * MATRIX_ROW_BYTES % span).tolist())
