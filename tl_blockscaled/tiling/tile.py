"""Describes how atoms cover a thread block."""

import math
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, Literal, Self, get_args

from ..atoms import Atom, AtomOperand
from ..atoms.table import family_of
from ..formats import Format
from ..layouts import STAGED_CHUNK, Digit, Index
from ..toolchain.targets import VECTOR_BYTES, get_arch
from .checks import check_choice, check_counts, check_extent, check_sizes, nearest
from .issue import Issue
from .operand import TileOperand
from .warps import WarpGrid

IssueOrder = Literal["row_major", "serpentine"]

PREFETCH_DEPTH = 2
"""The operands of this many K steps are in registers at once."""

WARPGROUP_THREADS = 128

# Warp specialisation adds a warpgroup of its own to the block, to do the loading.
_MAX_THREADS = 1024 - WARPGROUP_THREADS
_MAX_THREAD_REGISTERS = 255
_MAX_BLOCK_REGISTERS = 65_536
# A pipeline's barriers are few, but the tiles behind them start on such a boundary.
_BARRIER_BYTES = 1024
_DEFAULT_STEPS = 4
MOST_STAGES = 8
"""With more stages in flight, the first one only arrives later."""

_KINDS: dict[str, type["Tile"]] = {}


@dataclass(frozen=True)
class Tile:
    """Describes the M x N x K that a thread block multiplies in one pass of its main loop.

    `shape` is by default 128 x 128 x a few atoms deep. `warps` is a grid over M and N, numbered along N
    first. Shared memory has to hold `stages` passes. A tile that does not divide or fit is refused, with the
    nearest size that would.

    `order` is that of a warp's instructions: "row_major", or CUTLASS's "serpentine", which goes column by
    column, with M reversed in the odd ones.
    """

    atom: Atom
    shape: tuple[int, int, int] = None  # type: ignore[assignment]
    warps: tuple[int, int] = (2, 2)
    stages: int = 2
    order: IssueOrder = "row_major"

    is_transposed: ClassVar[bool] = False
    """It is set where the hardware, and so `grid`, takes B first."""
    by_warpgroups: ClassVar[bool] = False
    """It is set where whole warpgroups hold the sums, and the tensor cores read shared memory."""

    def __new__(cls, atom: Any = None, *args: Any, **kwargs: Any) -> "Tile":
        """The atom's family decides the class."""
        return super().__new__(_KINDS.get(family_of(atom), Tile) if isinstance(atom, Atom) else cls)

    def __init_subclass__(cls, family: str | None = None) -> None:
        if family is not None:
            _KINDS[family] = cls

    @staticmethod
    def default(atom: Atom, m: int | None = None) -> "Tile":
        """Gives a good tile of `atom` for a `Pipeline`. It is narrower if you expect only `m` rows."""
        check_sizes(m=1 if m is None else m)
        tokens = next((each for each in (16, 32, 64) if m is not None and m <= each), 128)
        return type(Tile.__new__(Tile, atom))._default(atom, tokens)

    def __post_init__(self) -> None:
        self._check_atom()
        if self.shape is None:
            object.__setattr__(self, "shape", (128, 128, self._default_k))
        self._check_fields()
        self._check_divides()
        self._check_fits()
        self._check_registers()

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
        """Counts the atoms along K."""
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
        """Counts the accumulator registers in each thread."""
        return self.m * self.n // self.threads

    @property
    def stage_bytes(self) -> int:
        return self.a.stage_bytes + self.b.stage_bytes

    @property
    def shared_bytes(self) -> int:
        """Counts the bytes of the codes and scales of all stages."""
        return self.stages * self.stage_bytes

    @property
    def most_stages(self) -> int:
        """Counts the stages that shared memory has room for."""
        return self.stages_beside(0)

    @property
    def fixed_bytes(self) -> int:
        """Counts the shared memory that a product takes beside its stages."""
        return self._barrier_bytes

    def with_most_stages(self) -> Self:
        return replace(self, stages=min(self.most_stages, MOST_STAGES))

    @cached_property
    def grid(self) -> WarpGrid:
        return WarpGrid(self.atom, self.shape, self.warps)

    @property
    def shared_limit(self) -> int:
        return min(get_arch(arch).shared_bytes for arch in self.atom.archs)

    def stages_beside(self, other_bytes: int) -> int:
        """Counts the stages that fit if the kernel keeps that much shared memory for something else."""
        return max(0, (self._room - other_bytes) // self.stage_bytes)

    def uses_tma(self, k: int) -> bool:
        """Tells whether TMA can address both operands' rows of `k` elements. If not, both go by cp.async."""
        return all(format.code_bytes(k) % VECTOR_BYTES == 0 for format in self._formats)

    def issues(self, a_in_registers: bool = False) -> list[Issue]:
        """Lists the contract: all MMAs of a pass, in program order, as the first block runs them.

        `testing.parse_issues` reads the same list from a generated kernel. Set `a_in_registers` for an A that
        `from_fragment` keeps in registers, which has no offsets in shared memory.
        """
        issues = []
        for step in range(self.steps):
            a = [self.a.use(i, step, self.threads) for i in range(self.a.atoms)]
            a = [use.without_offsets() if a_in_registers else use for use in a]
            b = [self.b.use(j, step, self.threads) for j in range(self.b.atoms)]
            issues += [
                Issue(step, self.grid.first_accumulator(i, j), a[i], b[j], self.atom.instruction)
                for i, j in self._atom_order()
            ]
        return issues

    def accumulator_owner(self, row: Index, col: Index) -> tuple[Index, Index]:
        """Gives the thread, and its accumulator register, that hold [row, col] of the product."""
        return self.grid.c_owner(*self.in_instruction_order(row, col))

    def in_instruction_order(self, a: Any, b: Any) -> tuple[Any, Any]:
        """Puts two things in the order in which the hardware takes A and B."""
        return (b, a) if self.is_transposed else (a, b)

    @classmethod
    def _default(cls, atom: Atom, tokens: int) -> "Tile":
        return cls(atom, (tokens, 128, cls(atom).k), (4, 2) if tokens >= 64 else (1, 8)).with_most_stages()

    @property
    def _default_k(self) -> int:
        return _DEFAULT_STEPS * self.atom.k

    @property
    def _formats(self) -> list[Format]:
        return [side.atom.format for side in (self.a, self.b) if side.has_scales]

    @property
    def _name(self) -> str:
        return "x".join(map(str, self.shape))

    @property
    def _room(self) -> int:
        return self.shared_limit - self.fixed_bytes

    @property
    def _barrier_bytes(self) -> int:
        return _BARRIER_BYTES

    @property
    def _most_threads(self) -> int:
        return _MAX_THREADS

    def _atom_order(self) -> list[tuple[int, int]]:
        rows, cols = range(self.a.atoms), range(self.b.atoms)
        if self.order == "serpentine":
            return [(i, j) for j in cols for i in (reversed(rows) if j % 2 else rows)]
        return [(i, j) for i in rows for j in cols]

    def _check_atom(self) -> None:
        if not isinstance(self.atom, Atom):
            raise TypeError(f"a tile is made of an Atom, such as find_atom returns, not {self.atom!r}")
        if not self.atom.is_scaled:
            raise ValueError(f"a tile stages block scales, and {self.atom} has none; use CooperativeMma")

    def _check_fields(self) -> None:
        check_counts("shape", self.shape, 3)
        check_counts("warps", self.warps, 2)
        check_sizes(stages=self.stages)
        check_choice("order", self.order, get_args(IssueOrder))
        self._check_threads()

    def _check_threads(self) -> None:
        if self.threads > (most := self._most_threads):
            raise ValueError(
                f"warps={self.warps} is {self.threads} threads, and a tile has at most {most}: "
                f"use {most // self.atom.lanes} warps or fewer"
            )

    def _check_divides(self) -> None:
        _check_rows("M", self.m, self.warps[0], self.atom.a)
        _check_rows("N", self.n, self.warps[1], self.atom.b)
        self._check_k(self.atom.k)

    def _check_k(self, step: int) -> None:
        unit = math.lcm(step, *(STAGED_CHUNK.tile[1] * format.block_size for format in self._formats))
        check_extent("K", self.k, unit, "for whole atoms and scale chunks")

    def _check_fits(self) -> None:
        if self.stages > (most := self.most_stages):
            raise ValueError(
                f"stages={self.stages} of a {self._name} tile take {self.shared_bytes:,} bytes of shared "
                f"memory, its barriers {self._barrier_bytes:,}, and a block has {self.shared_limit:,}; "
                f"use {f'stages={most} or ' if most else ''}a smaller tile"
            )

    def _check_registers(self) -> None:
        operands = sum(side.registers + side.words for side in (self.a, self.b))
        registers = self.accumulators + min(PREFETCH_DEPTH, self.steps) * operands
        self._refuse_registers(registers, min(_MAX_THREAD_REGISTERS, _MAX_BLOCK_REGISTERS // self.threads))

    def _refuse_registers(self, registers: int, available: int) -> None:
        if registers > available:
            raise ValueError(
                f"a {self._name} tile on warps={self.warps} takes {registers} registers in each thread, "
                f"which has {available}; use more warps or a smaller tile"
            )


def _check_rows(axis: str, rows: int, warps: int, operand: AtomOperand) -> None:
    unit, chunk = warps * operand.rows, STAGED_CHUNK.tile[0]
    candidates = range(unit, rows + math.lcm(unit, chunk) + 1, unit)
    legal = [count for count in candidates if count % chunk == 0 or chunk % count == 0]
    if rows not in legal:
        raise ValueError(
            f"a tile's {axis} must give each of its {warps} warps a multiple of {operand.rows} rows, and "
            f"divide or be a multiple of {chunk}, not {rows}; "
            f"the nearest legal {axis} is {nearest(rows, legal)}"
        )
