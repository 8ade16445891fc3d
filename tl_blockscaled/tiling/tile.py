"""How atoms cover a thread block."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

from ..atoms import Atom, AtomOperand
from ..layouts import STAGED_CHUNK, Digit, Index
from ..toolchain.targets import get_arch
from .issue import Issue
from .operand import LOAD_REGISTERS, TileOperand

Order = Literal["row_major", "serpentine"]

PREFETCH_DEPTH = 2
"""K steps whose operands are in registers at once."""

WARPGROUP_THREADS = 128

# Warp specialisation adds a warpgroup of its own to the block, to do the loading.
_MAX_THREADS = 1024 - WARPGROUP_THREADS
_MAX_THREAD_REGISTERS = 255
_MAX_BLOCK_REGISTERS = 65_536


@dataclass(frozen=True)
class Tile:
    """The M x N x K that a thread block multiplies per turn of its main loop, on a grid of warps.

    Warps are numbered along N first. `stages` is how many turns shared memory has to hold. `order` is
    "row_major", or CUTLASS's "serpentine": column by column, with M reversed in the odd ones.
    """

    atom: Atom
    shape: tuple[int, int, int] = (128, 128, 256)
    warps: tuple[int, int] = (2, 2)
    stages: int = 2
    order: Order = "row_major"

    def __post_init__(self) -> None:
        self._check_fields()
        self._check_divides()
        self._check_fits()

    @property
    def m(self) -> int:
        return self.shape[0]

    @property
    def n(self) -> int:
        return self.shape[1]

    @property
    def k(self) -> int:
        return self.shape[2]

    @property
    def threads(self) -> int:
        return math.prod(self.warps) * self.atom.lanes

    @property
    def steps(self) -> int:
        """Atoms along K."""
        return self.k // self.atom.k

    @cached_property
    def a(self) -> TileOperand:
        warp = Digit("thread", self.atom.lanes * self.warps[1], self.warps[0])
        return TileOperand(self.atom.a, self.m, self.k, warp)

    @cached_property
    def b(self) -> TileOperand:
        return TileOperand(self.atom.b, self.n, self.k, Digit("thread", self.atom.lanes, self.warps[1]))

    @property
    def accumulators(self) -> int:
        """Accumulator registers in each thread."""
        return self.m * self.n // self.threads

    @property
    def shared_bytes(self) -> int:
        """Codes and scales of all stages."""
        return self.stages * (self.a.stage_bytes + self.b.stage_bytes)

    def issues(self) -> list[Issue]:
        """The selector contract: every MMA of one turn, in program order, as the first block runs it."""
        issues = []
        for step in range(self.steps):
            a = [self.a.use(i, step, self.threads) for i in range(self.a.atoms)]
            b = [self.b.use(j, step, self.threads) for j in range(self.b.atoms)]
            issues += [Issue(step, self._first_accumulator(i, j), a[i], b[j]) for i, j in self._atom_order()]
        return issues

    def accumulator_owner(self, row: Index, col: Index) -> tuple[Index, Index]:
        """The thread, and its accumulator register, that hold [row, col] of the product."""
        lane, element = self.atom.c.owner(row % self.atom.m, col % self.atom.n)
        warp = row // self.a.warp_rows * self.a.warp.step + col // self.b.warp_rows * self.b.warp.step
        i, j = row % self.a.warp_rows // self.atom.m, col % self.b.warp_rows // self.atom.n
        return warp + lane, self._first_accumulator(i, j) + element

    def _first_accumulator(self, i: Index, j: Index) -> Index:
        return (i * self.b.atoms + j) * self.atom.c.elements

    def _atom_order(self) -> list[tuple[int, int]]:
        rows, cols = range(self.a.atoms), range(self.b.atoms)
        if self.order == "serpentine":
            return [(i, j) for j in cols for i in (reversed(rows) if j % 2 else rows)]
        return [(i, j) for i in rows for j in cols]

    def _check_fields(self) -> None:
        if not isinstance(self.atom, Atom):
            raise TypeError(f"a tile is made of an Atom, such as find_atom returns, not {self.atom!r}")
        for name, value, length in (("shape", self.shape, 3), ("warps", self.warps, 2)):
            if not isinstance(value, tuple) or len(value) != length or not all(map(_is_count, value)):
                raise ValueError(f"{name} must be a tuple of {length} positive ints, not {value!r}")
        if not _is_count(self.stages):
            raise ValueError(f"stages must be a positive int, not {self.stages!r}")
        if self.order not in get_args(Order):
            raise ValueError(f"order must be one of {get_args(Order)}, not {self.order!r}")
        if self.threads > _MAX_THREADS:
            raise ValueError(
                f"warps={self.warps} is {self.threads} threads, and a tile has at most {_MAX_THREADS}: "
                f"use {_MAX_THREADS // self.atom.lanes} warps or fewer"
            )

    def _check_divides(self) -> None:
        _check_rows("M", self.m, self.warps[0], self.atom.a)
        _check_rows("N", self.n, self.warps[1], self.atom.b)
        chunk_k = (STAGED_CHUNK.tile[1] * side.format.block_size for side in (self.atom.a, self.atom.b))
        unit = math.lcm(self.atom.k, *chunk_k)
        if self.k % unit:
            raise ValueError(
                f"a tile's K must be a multiple of {unit}, for whole atoms and scale chunks, not {self.k}; "
                f"the nearest legal K is {_nearest(self.k, range(unit, self.k + unit, unit))}"
            )

    def _check_fits(self) -> None:
        name = "x".join(map(str, self.shape))
        limit = min(get_arch(arch).shared_bytes for arch in self.atom.archs)
        if self.shared_bytes > limit:
            most = limit * self.stages // self.shared_bytes
            raise ValueError(
                f"stages={self.stages} of a {name} tile take {self.shared_bytes:,} bytes of shared memory, "
                f"and a block has {limit:,}; use {f'stages={most} or ' if most else ''}a smaller tile"
            )
        operands = sum(side.registers + side.words for side in (self.a, self.b))
        registers = self.accumulators + min(PREFETCH_DEPTH, self.steps) * operands
        available = min(_MAX_THREAD_REGISTERS, _MAX_BLOCK_REGISTERS // self.threads)
        if registers > available:
            raise ValueError(
                f"a {name} tile on warps={self.warps} takes {registers} registers in each thread, which has "
                f"{available}; use more warps or a smaller tile"
            )


def _check_rows(axis: str, rows: int, warps: int, operand: AtomOperand) -> None:
    warp_unit = math.lcm(operand.rows, operand.rows * LOAD_REGISTERS // operand.registers)
    unit, chunk = warps * warp_unit, STAGED_CHUNK.tile[0]
    candidates = range(unit, rows + math.lcm(unit, chunk) + 1, unit)
    legal = [count for count in candidates if count % chunk == 0 or chunk % count == 0]
    if rows not in legal:
        raise ValueError(
            f"a tile's {axis} must give each of its {warps} warps a multiple of {warp_unit} rows, and divide "
            f"or be a multiple of {chunk}, not {rows}; the nearest legal {axis} is {_nearest(rows, legal)}"
        )


def _nearest(value: int, choices: Iterable[int]) -> int:
    return min(choices, key=lambda choice: abs(choice - value))


def _is_count(value: object) -> bool:
    return isinstance(value, int) and value > 0
