"""Says how a grid of warps shares out a product, and which thread holds what of it."""

import math

from ..atoms import Atom, AtomOperand
from ..layouts import Index
from .checks import check_counts


class WarpGrid:
    """Lays an M x N x K product on warps that are numbered along N first. Each covers its part with atoms.

    An owner is a thread, and the place of an element among those that the thread holds.
    """

    def __init__(self, atom: Atom, shape: tuple[int, int, int] | None, warps: tuple[int, int]) -> None:
        check_counts("warps", warps, 2)
        unit = (atom.m * warps[0], atom.n * warps[1], atom.k)
        side = math.lcm(*unit[:2])
        shape = (side, side, atom.k) if shape is None else shape
        check_counts("shape", shape, 3)
        if any(extent % size for extent, size in zip(shape, unit, strict=True)):
            nearest = (max(round(extent / size), 1) * size for extent, size in zip(shape, unit, strict=True))
            raise ValueError(
                f"{atom.shape_name} atoms on warps={warps} cover multiples of {unit}, not shape={shape}; "
                f"the nearest legal shape is {tuple(nearest)}"
            )
        self.atom, self.shape, self.warps = atom, shape, warps
        self.threads = math.prod(warps) * atom.lanes
        self.atoms = tuple(extent // size for extent, size in zip(shape, unit, strict=True))
        """Each warp has this many atoms along M, N and K."""

    def a_owner(self, row: Index, k: Index, warp_col: Index = 0) -> tuple[Index, Index]:
        """Gives the owner of A's [row, k]. Every warp in a row of the grid has a copy of A's rows."""
        warp_row, lane, element = self._operand_owner(self.atom.a, self.atoms[0], row, k)
        return self._thread(warp_row, warp_col, lane), element

    def b_owner(self, k: Index, col: Index, warp_row: Index = 0) -> tuple[Index, Index]:
        warp_col, lane, element = self._operand_owner(self.atom.b, self.atoms[1], col, k)
        return self._thread(warp_row, warp_col, lane), element

    def c_owner(self, row: Index, col: Index) -> tuple[Index, Index]:
        lane, element = self.atom.c.owner(row % self.atom.m, col % self.atom.n)
        i, j, (rows, cols, _) = row // self.atom.m, col // self.atom.n, self.atoms
        return self._thread(i // rows, j // cols, lane), self.first_accumulator(i % rows, j % cols) + element

    def c_position(self, thread: Index, register: Index) -> tuple[Index, Index]:
        atom, (rows, cols, _) = self.atom, self.atoms
        warp, index = thread // atom.lanes, register // atom.c.elements
        row, col = atom.c.position(thread % atom.lanes, register % atom.c.elements)
        i, j = warp // self.warps[1] * rows + index // cols, warp % self.warps[1] * cols + index % cols
        return i * atom.m + row, j * atom.n + col

    def operand_slot(self, index: Index, step: Index) -> Index:
        """Gives the place of an atom's operand among all that its warp holds."""
        return index * self.atoms[2] + step

    def first_accumulator(self, i: Index, j: Index) -> Index:
        return (i * self.atoms[1] + j) * self.atom.c.elements

    def _operand_owner(self, operand: AtomOperand, atoms: int, row: Index, k: Index) -> tuple[Index, ...]:
        lane, element = operand.codes.owner(row % operand.rows, k % operand.k)
        slot = self.operand_slot(row // operand.rows % atoms, k // operand.k)
        return row // operand.rows // atoms, lane, slot * operand.elements + element

    def _thread(self, warp_row: Index, warp_col: Index, lane: Index) -> Index:
        return (warp_row * self.warps[1] + warp_col) * self.atom.lanes + lane
