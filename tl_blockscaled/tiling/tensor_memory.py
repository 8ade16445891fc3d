"""Describes how SM100's `tcgen05.mma` covers a thread block. One instruction is as wide as the tile."""

import math
from functools import cached_property

from ..atoms import Atom, tcgen05
from ..atoms.operand import REGISTER_BYTES
from ..atoms.tcgen05 import CHUNK_COLUMNS, CHUNK_LAYOUT, LANES, STEP_BYTES, SharedLayout, TensorAtom
from ..layouts import STAGED_CHUNK, Digit
from .checks import nearest
from .issue import DescriptorUse, TensorIssue
from .operand import TileOperand
from .tile import WARPGROUP_THREADS, Tile
from .warps import WarpGrid

_WARP_THREADS = 32
_WIDEST_SWIZZLE = 128
_WIDTHS = (8, 16, 32, 64, LANES, tcgen05.MOST_N)
"""The instruction's N divides a chunk of scales, or is a multiple of one."""
_MOST_ACCUMULATORS = 128
# Beside the barriers, each buffer that a descriptor points to may be moved up to a multiple of 1,024.
_BARRIER_BYTES = 3 * 1024


class DescribedOperand(TileOperand):
    """Describes an operand that the instruction reads from shared memory, by a descriptor."""

    @property
    def codes_shape(self) -> tuple[int, int]:
        return self.rows, self.k // self.atom.k * STEP_BYTES

    @property
    def layout(self) -> SharedLayout:
        return SharedLayout.swizzled(self._span)

    @property
    def scale_columns(self) -> int:
        """Counts the columns of tensor memory that a stage's scales take."""
        return math.prod(STAGED_CHUNK.tiles(self.scales_shape)) * CHUNK_COLUMNS

    def described(self, step: int) -> DescriptorUse:
        slab, byte = divmod(step * STEP_BYTES, self._span)
        block, rows = self.first_block(step), range(0, self.rows, STAGED_CHUNK.tile[0])
        scale_id = block % REGISTER_BYTES
        return DescriptorUse(
            slab * self.rows * self._span + byte,
            self.layout.descriptor,
            scale_id,
            tuple(STAGED_CHUNK.offset((row, block - scale_id), self.scales_shape) for row in rows),
            CHUNK_LAYOUT.descriptor,
        )

    @property
    def _span(self) -> int:
        """The codes lie in slabs of all rows by this many bytes."""
        return math.gcd(self.codes_shape[1], _WIDEST_SWIZZLE)


class TensorTile(Tile, family=tcgen05.FAMILY):
    """`Tile` gives this for a tcgen05 atom. Only the number of `warps` matters, and `order` is ignored.

    The instruction's A has 128 rows. That is the tile's M if it is 128, and otherwise its N. A thread holds
    the sums of one of those rows, and with eight warps half of them.
    """

    atom: TensorAtom
    by_warpgroups = True

    @property
    def is_transposed(self) -> bool:  # type: ignore[override]
        return self.m != LANES

    @property
    def threads(self) -> int:
        return math.prod(self.warps) * _WARP_THREADS

    @cached_property
    def a(self) -> DescribedOperand:
        return DescribedOperand(self.atom.a, self.m, self.k, Digit("thread", self.threads, 1))

    @cached_property
    def b(self) -> DescribedOperand:
        return DescribedOperand(self.atom.b, self.n, self.k, Digit("thread", self.threads, 1))

    @property
    def sum_columns(self) -> int:
        """Counts the columns of tensor memory that one accumulator takes, which is the instruction's N."""
        return self.m * self.n // LANES

    @property
    def scale_columns(self) -> int:
        return self.a.scale_columns + self.b.scale_columns

    def issues(self, a_in_registers: bool = False) -> list[TensorIssue]:  # type: ignore[override]
        """Lists the contract: the descriptors and scale ids of a pass's MMAs, in program order."""
        if a_in_registers:
            raise ValueError("tcgen05 takes no operand from registers; leave a_in_registers out")
        atom, issues = self._issued_atom, []
        for step in range(self.steps):
            a, b = self.in_instruction_order(self.a.described(step), self.b.described(step))
            issues.append(
                TensorIssue(step, atom.descriptor(self.sum_columns, a.scale_id), a, b, atom.instruction)
            )
        return issues

    @classmethod
    def _default(cls, atom: Atom, tokens: int) -> Tile:
        warps = (4, 2) if tokens == LANES else (4, 1)
        return cls(atom, (tokens, LANES, cls(atom).k), warps).with_most_stages()

    @cached_property
    def grid(self) -> WarpGrid:
        """The warps of this grid are whole warpgroups."""
        return WarpGrid(self._issued_atom, (LANES, self.sum_columns, self.k), (1, self._warpgroups))

    @property
    def _issued_atom(self) -> TensorAtom:
        return self.atom.swapped if self.is_transposed else self.atom

    @property
    def _warpgroups(self) -> int:
        return self.threads // WARPGROUP_THREADS

    @property
    def _barrier_bytes(self) -> int:
        return _BARRIER_BYTES

    def _check_threads(self) -> None:
        if self.threads not in (WARPGROUP_THREADS, 2 * WARPGROUP_THREADS):
            raise ValueError(
                f"tensor memory is read by one or two warpgroups, which is 4 or 8 warps, not "
                f"warps={self.warps}; use warps=(2, 2) or (4, 2)"
            )

    def _check_divides(self) -> None:
        widths = [each for each in _WIDTHS if each >= self._warpgroups * self.atom.n]
        if LANES not in self.shape[:2] or self.sum_columns not in widths:
            narrow, wide = sorted(self.shape[:2])
            other = nearest(narrow if wide <= LANES or narrow != LANES else wide, widths)
            closest = (other, LANES) if other == nearest(self.m, widths) else (LANES, other)
            raise ValueError(
                f"a tcgen05 tile has an M or N of {LANES}, and on these warps the other is one of "
                f"{', '.join(map(str, widths))}, so it cannot be {self.m} x {self.n}; the nearest legal "
                f"shape is {(*closest, self.k)}, and the atom of kind='decoding' takes smaller ones"
            )
        self._check_k(self.atom.k)

    def _check_registers(self) -> None:
        self._refuse_registers(self.accumulators, _MOST_ACCUMULATORS)
