"""Describes the tiles whose threads stage the operands themselves, and decode them on the way.

All of AMD's are such, and so are NVIDIA's for products that no instruction takes. A wave is a warp.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Literal

import torch

from ..atoms import Atom, AtomOperand
from ..atoms.amd import CDNA4, RDNA4
from ..atoms.decoding import STAGED_PIECE, holds_product, scale_run
from ..atoms.nvidia import ADA
from ..atoms.operand import FP8_TYPES, REGISTER_BITS, REGISTER_BYTES
from ..integers import ceil_div
from ..layouts import MFMA_GROUP, Digit, Index
from ..toolchain.targets import VECTOR_BYTES
from .checks import check_extent, check_sizes
from .issue import Issue, OperandUse
from .operand import TileOperand
from .tile import Tile

_MAX_THREADS = 1024
_SIMDS = 4
_REGISTERS = {CDNA4: (512, 512), RDNA4: (256, 1536)}
"""A thread can have at most the first number of registers, and the waves of one SIMD share the second."""
_NVIDIA_REGISTERS = (255, 512)
_ADDRESS_REGISTERS = 40
_DEFAULT_KS = (256, 128, 64, 32)


@dataclass(frozen=True)
class WaveOperand(TileOperand):
    """Staged rows hold what the instruction takes, and end in padding that spreads them over the banks."""

    threads: int

    @property
    def scales_on(self) -> Literal["instruction", "elements", "sums"] | None:
        """Says where the block scales apply. They go on the elements if those can hold the product."""
        if self.atom.scaling:
            return "instruction"
        if not self.has_scales:
            return None
        return "elements" if holds_product(self.atom.type, self.atom.format) else "sums"

    @property
    def codes_shape(self) -> tuple[int, int]:
        rows, columns = self.stored_shape
        return rows, columns * self.atom.type.bits // 8 + VECTOR_BYTES

    @property
    def scales_shape(self) -> tuple[int, ...]:
        """Gives room for the scales: floats for the sums, or bytes in whole `MFMA_GROUP`s per wave."""
        if not self.atom.scaling:
            return self.pieces_shape[0], self.pieces_shape[1] * self.piece_scales
        rows, blocks = MFMA_GROUP.padded_shape((self.warp_rows, self.pieces_shape[1]))
        return self.rows // self.warp_rows * rows, blocks

    @property
    def stage_bytes(self) -> int:
        size = {"instruction": 1, "sums": REGISTER_BYTES}.get(str(self.scales_on), 0)
        return math.prod(self.codes_shape) + size * math.prod(self.scales_shape)

    @property
    def words(self) -> int:
        return super().words if self.atom.scaling else 0

    @property
    def steps_per_word(self) -> int:
        return self.atom.scales.shape[1] // self.atom.scale_count

    @property
    def laps(self) -> int:
        """Counts the pieces that each thread stages."""
        return ceil_div(self.pieces, self.threads)

    @property
    def load_registers(self) -> int:
        """Counts the registers that one read of shared memory fills."""
        return 1 if self.atom.transposed else math.gcd(self._run_registers, VECTOR_BYTES // REGISTER_BYTES)

    def code_position(self, thread: Index, step: int, register: int) -> tuple[Index, Index]:
        index, within = divmod(register, self.atom.registers)
        run, word = divmod(within, self._run_registers)
        row, k = self.atom.position(thread % self.atom.codes.lanes, run * self.atom.vector_width)
        runs_before = (step * self.atom.k + k) // self.atom.vector_width
        byte = (runs_before * self._run_registers + word) * REGISTER_BYTES
        return self.first_row(thread, index) + row, byte

    def matrix_position(self, thread: Index, step: int, index: int, atoms: int) -> tuple[Index, Index]:
        """Gives the staged row and byte that `thread` hands to the ldmatrix of `atoms` from `index` on."""
        atom, lane = self.atom, thread % self.atom.codes.lanes
        reader, matrix = atom.matrix_reader(lane)
        row, k = atom.position(reader, matrix % atom.registers * atom.elements_per_register)
        top, k = self.first_row(thread, index + matrix // atom.registers % atoms), step * atom.k + k
        # Transposed, the eight lanes of a matrix step along K instead of along the rows.
        line, item = (k + row, top) if atom.transposed else (top + row, k)
        return line, item * (atom.type.bits // 8)

    def scale_offset(self, thread: Index, step: int, word: int, first_row: Index = 0) -> Index:
        word_rows, word_blocks = self.atom.scales.shape
        row, col = self.atom.scales.position(thread % self.atom.scales.lanes, 0)
        col += step // self.steps_per_word * word_blocks
        return self._in_groups(self.warp.of(thread), word * word_rows + row, col)

    def scale_index(self, row: Index, k: Index) -> Index:
        """Says where the scale of element [row, k] is staged."""
        if not self.atom.scaling:
            return k // scale_run(self.atom.format) * self.rows + row
        return self._in_groups(row // self.warp_rows, row % self.warp_rows, k // STAGED_PIECE)

    def selector(self, index: int, step: int) -> tuple[int, int]:
        """Gives the scale word of an issue on a wave's atom number `index`, and its op_sel."""
        if not self.atom.scaling:
            return 0, 0
        word_rows, word_blocks = self.atom.scales.shape
        word, row = divmod(index * self.atom.rows, word_rows)
        return word, self.atom.selectors(row, self.first_block(step) % word_blocks)[0]

    def use(self, index: int, step: int, threads: int) -> OperandUse:
        thread, (word, byte) = torch.arange(threads), self.selector(index, step)
        registers = range(index * self.atom.registers, (index + 1) * self.atom.registers)
        places = (self.code_position(thread, step, register) for register in registers)
        codes = tuple(tuple((row * self.codes_shape[1] + byte).tolist()) for row, byte in places)
        scales = tuple(self.scale_offset(thread, step, word).tolist()) if self.atom.scaling else ()
        return OperandUse(registers[0], word, byte, 0, codes, scales)

    def _in_groups(self, wave: Index, row: Index, block: Index) -> Index:
        wave_rows = self.scales_shape[0] // (self.rows // self.warp_rows)
        return MFMA_GROUP.offset((wave * wave_rows + row, block), self.scales_shape)

    @property
    def _run_registers(self) -> int:
        return self.atom.vector_width * self.atom.type.bits // REGISTER_BITS


@dataclass(frozen=True)
class Batch:
    """Groups the issues whose operands are in registers together. `rows` and `cols` count a wave's atoms."""

    rows: range
    cols: range
    steps: range
    atoms: tuple[tuple[int, int], ...]
    """The atoms are in the order of issue. Each takes all its steps before the next begins."""


@dataclass(frozen=True)
class WaveTile(Tile, family="waves"):
    """`Tile` gives this for an AMD or a decoding atom. Its default K is the deepest that fits twice.

    `registers` is the most that a thread is to use, by default all that the GPU gives it. A wave whose
    operands do not fit beside its sums takes its tile one `subtile` at a time.
    """

    registers: int | None = None

    @cached_property
    def a(self) -> WaveOperand:
        warp = Digit("thread", self.atom.lanes * self.warps[1], self.warps[0])
        return WaveOperand(self.atom.a, self.m, self.k, warp, self.threads)

    @cached_property
    def b(self) -> WaveOperand:
        warp = Digit("thread", self.atom.lanes, self.warps[1])
        return WaveOperand(self.atom.b, self.n, self.k, warp, self.threads)

    @property
    def scales_sums(self) -> bool:
        return "sums" in (self.a.scales_on, self.b.scales_on)

    @property
    def has_partial_sums(self) -> bool:
        """Tells whether products go to a short sum first. Ada's FP8 needs that, as it keeps only 13 bits."""
        return self.scales_sums or (self.atom.archs == (ADA,) and self.atom.a.type in FP8_TYPES)

    @property
    def batch_steps(self) -> int:
        """Counts the K steps of one partial sum. Without partial sums it is one."""
        blocks = [side.atom.format.block_size for side in (self.a, self.b) if side.scales_on == "sums"]
        return math.gcd(self.k, *blocks) // self.atom.k if self.has_partial_sums else 1

    @cached_property
    def subtile(self) -> tuple[int, int]:
        """Gives the atoms along M and N whose operands a wave holds at once, chosen for the fewest reads."""
        shapes = product(_divisors(self.a.atoms), _divisors(self.b.atoms))
        fitting = [shape for shape in shapes if self._registers_for(*shape) <= self._budget]
        return min(
            fitting, key=lambda shape: self.a.atom.registers / shape[1] + self.b.atom.registers / shape[0]
        )

    def batches(self) -> Iterator[Batch]:
        """Yields the batches of one pass of the main loop, in program order."""
        for rows, cols in product(*map(_split, (self.a.atoms, self.b.atoms), self.subtile)):
            atoms = tuple((i, j) for i, j in self._atom_order() if i in rows and j in cols)
            for steps in _split(self.steps, self.batch_steps):
                yield Batch(rows, cols, steps, atoms)

    def issues(self, a_in_registers: bool = False) -> list[Issue]:
        """Registers and words are numbered as if the wave's tile were not split. A byte id is an op_sel."""
        if a_in_registers:
            raise ValueError(f"the contract of {self.atom} knows only operands in shared memory")
        return [
            Issue(
                step,
                self.grid.first_accumulator(i, j),
                self.a.use(i, step, self.threads),
                self.b.use(j, step, self.threads),
                self.atom.instruction,
            )
            for batch in self.batches()
            for (i, j), step in product(batch.atoms, batch.steps)
        ]

    def uses_tma(self, k: int) -> bool:
        return False

    def _registers_for(self, rows: int, cols: int) -> int:
        """Counts registers for sums, a prefetched pass, addresses, and a subtile's operands and scales."""
        total = self.accumulators + _ADDRESS_REGISTERS + self.has_partial_sums * self.atom.c.elements
        for side, atoms, sum_scales in ((self.a, rows, self.atom.c.elements), (self.b, cols, 1)):
            scales = {"instruction": ceil_div(atoms, 2), "sums": atoms * sum_scales}
            total += side.laps * (side.piece_words + side.piece_scales)
            total += atoms * self.batch_steps * side.atom.registers + scales.get(str(side.scales_on), 0)
        return total

    @property
    def _budget(self) -> int:
        most, shared = _REGISTERS.get(self.atom.archs[0], _NVIDIA_REGISTERS)
        return min(most, shared // math.ceil(math.prod(self.warps) / _SIMDS), self.registers or most)

    @property
    def _default_k(self) -> int:
        def stage_bytes(atom: AtomOperand, k: int) -> int:
            return WaveOperand(atom, 128, k, Digit("thread", 1, 1), 1).stage_bytes

        sides = self.atom.a, self.atom.b
        return next(k for k in _DEFAULT_KS if 2 * sum(stage_bytes(each, k) for each in sides) <= self._room)

    @classmethod
    def _default(cls, atom: Atom, tokens: int) -> Tile:
        k = cls(atom, warps=(4, 2)).k
        # Only gfx950 has the registers for a full tile on four waves.
        warps = (1, 4) if tokens < 64 else (2, 2) if atom.archs[0] == CDNA4 else (4, 2)
        return cls(atom, (tokens, 128, k), warps)

    @property
    def _most_threads(self) -> int:
        return _MAX_THREADS

    @property
    def _barrier_bytes(self) -> int:
        return 0

    def _check_atom(self) -> None:
        """Every such atom makes a tile."""

    def _check_divides(self) -> None:
        for axis, side, warps in (("M", self.a, self.warps[0]), ("N", self.b, self.warps[1])):
            check_extent(axis, side.rows, warps * side.atom.rows, f"for whole atoms on {warps} waves")
        check_extent("K", self.k, math.lcm(STAGED_PIECE, self.atom.k), "for whole atoms and blocks")
        if self.atom.b.transposed:
            check_extent("N", self.n, STAGED_PIECE, "for whole blocks of a transposed B")

    def _check_registers(self) -> None:
        if self.registers is not None:
            check_sizes(registers=self.registers)
        self._refuse_registers(self._registers_for(1, 1), self._budget)


def _divisors(count: int) -> list[int]:
    return [each for each in range(count, 0, -1) if count % each == 0]


def _split(count: int, size: int) -> list[range]:
    return [range(first, first + size) for first in range(0, count, size)]
