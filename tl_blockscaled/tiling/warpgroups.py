"""Describes how Hopper's wgmma covers a thread block. Warps lie side by side along N, each with all of M."""

from functools import cached_property

from ..atoms import Atom, wgmma
from ..layouts import STAGED_CHUNK, Digit
from .checks import nearest
from .issue import Issue
from .operand import TileOperand
from .tile import WARPGROUP_THREADS, Tile
from .warps import WarpGrid

SLAB_K = 64
"""wgmma reads A in slabs of this much K, the width of the widest swizzle."""

BATCH_K = 32
"""B is decoded, and issued, this much K at a time. Two batches are in registers at once."""

OPERAND_BYTES = 2
_MOST_TOKENS = 256
_WARPGROUP_ROWS = 64
# Warp specialisation gives a thread 240 registers. Addresses and decoding take the others.
OPERAND_REGISTERS = 208


class PlainTileOperand(TileOperand):
    """Describes an operand whose rows wgmma takes as they are, with no scales."""

    @property
    def stage_bytes(self) -> int:
        return self.rows * self.k * self.stored_bits // 8


class WarpgroupTile(Tile, family="wgmma"):
    """`Tile` gives this for a wgmma atom. Only the number of `warps` matters, and `order` is ignored."""

    is_transposed = by_warpgroups = True

    @cached_property
    def a(self) -> TileOperand:
        kind = TileOperand if self.decodes_a else PlainTileOperand
        return kind(self.atom.a, self.m, self.k, Digit("thread", self.threads, 1))

    @cached_property
    def b(self) -> TileOperand:
        return TileOperand(self.atom.b, self.n, self.k, Digit("thread", self.atom.lanes, self.warp_count))

    @property
    def decodes_a(self) -> bool:
        return self.atom.a.decoded is not None and not self.atom.a.decoded.per_row

    @property
    def warp_count(self) -> int:
        return self.threads // self.atom.lanes

    @property
    def shared_bytes(self) -> int:
        """Counts the bytes of all stages' codes and scales, and of one tile of A once it is decoded."""
        return super().shared_bytes + self._decoded_bytes

    @property
    def fixed_bytes(self) -> int:
        return super().fixed_bytes + self._decoded_bytes

    def issues(self, a_in_registers: bool = False) -> list[Issue]:
        raise ValueError("wgmma has no selectors, and so no contract; run the kernel with emulate.build")

    @classmethod
    def _default(cls, atom: Atom, tokens: int) -> Tile:
        # A deep K pays for the start and the end of each product.
        shape = (tokens, 256 if tokens > 64 else 128, 2 * SLAB_K * (1 + (atom.a.decoded is not None)))
        return cls(atom, shape, (4, 2), stages=1).with_most_stages()

    @cached_property
    def grid(self) -> WarpGrid:
        return WarpGrid(wgmma.unswapped(self.atom), (self.n, self.m, self.k), (self.warp_count, 1))

    @property
    def _default_k(self) -> int:
        return 2 * SLAB_K

    @property
    def _decoded_bytes(self) -> int:
        return self.m * self.k * OPERAND_BYTES if self.decodes_a else 0

    def _check_atom(self) -> None:
        """Every wgmma atom makes a tile."""

    def _check_divides(self) -> None:
        if self.threads not in (WARPGROUP_THREADS, 2 * WARPGROUP_THREADS):
            raise ValueError(
                f"wgmma takes one or two warpgroups, which is 4 or 8 warps, not warps={self.warps}; "
                "use warps=(2, 2) or (4, 2)"
            )
        # A is decoded in bands of rows as tall as B's atom.
        unit = self.atom.n if self.decodes_a else self.atom.m
        _check_rows("M", self.m, unit, _MOST_TOKENS, scaled=self.decodes_a)
        unit = self.threads // WARPGROUP_THREADS * _WARPGROUP_ROWS
        _check_rows("N", self.n, unit, 4 * unit, scaled=True)
        self._check_k(SLAB_K)

    def _check_registers(self) -> None:
        operands = 2 * BATCH_K // self.atom.k * self.b.registers
        self._refuse_registers(self.accumulators + operands, OPERAND_REGISTERS)


def _check_rows(axis: str, rows: int, unit: int, most: int, scaled: bool) -> None:
    chunk = STAGED_CHUNK.tile[0]
    legal = [n for n in range(unit, most + 1, unit) if not scaled or n % chunk == 0 or chunk % n == 0]
    if rows not in legal:
        chunks = f", and divide or be a multiple of {chunk}" if scaled else ""
        raise ValueError(
            f"on these warps a wgmma tile's {axis} must be a multiple of {unit} up to {most}{chunks}, "
            f"not {rows}; the nearest legal {axis} is {nearest(rows, legal)}"
        )
