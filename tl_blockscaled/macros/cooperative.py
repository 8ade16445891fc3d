"""Offers matrices that a block's warps hold and multiply together, so that a kernel never names a lane."""

import itertools
import math
from collections.abc import Callable
from typing import Any, get_args

import tilelang.language as T
from tvm.tirx import IntImm

from ..atoms import Atom
from ..layouts import Index
from ..layouts.layout import Order
from ..tiling.checks import check_choice
from ..tiling.warps import WarpGrid
from . import assembly
from .assembly import Registers
from .buffers import alloc_fragment, check_buffer, check_threads
from .opaque import keep


class CooperativeMma:
    """Adds `a[m, k] @ b[k, n]` to `c[m, n]` on TileLang fragments, by a plain atom. Use it in `T.Kernel`.

    `shape` is (m, n, k), by default the least square: 16x16x16 for f16 and 16x16x8 for tf32. `warps` share
    out M and N. Every matrix is an ordinary fragment, for `T.fill`, `T.copy`, `T.Parallel` and reductions.
    """

    def __init__(
        self, atom: Atom, shape: tuple[int, int, int] | None = None, warps: tuple[int, int] = (1, 1)
    ) -> None:
        if not isinstance(atom, Atom):
            raise TypeError(f"CooperativeMma takes an Atom, such as find_atom returns, not {atom!r}")
        if atom.is_scaled:
            raise ValueError(f"{atom} takes block scales, which a matrix does not have; use BlockMma")
        self.atom = atom
        self._grid = WarpGrid(atom, shape, warps)
        self.shape, self.threads = self._grid.shape, self._grid.threads
        self._matrices: dict[str, list[Any]] = {"a": [], "b": [], "c": []}

    def alloc_a(self) -> Any:
        """Allocates an [m, k] fragment of zeros."""
        m, _, k = self.shape
        layout = T.Fragment((m, k), forward_fn=self._grid.a_owner, replicate=self._grid.warps[1])
        return self._alloc("a", self.atom.a.type.dtype, layout)

    def alloc_b(self) -> Any:
        """Allocates a [k, n] fragment of zeros."""
        _, n, k = self.shape
        layout = T.Fragment((k, n), forward_fn=self._grid.b_owner, replicate=self._grid.warps[0])
        return self._alloc("b", self.atom.b.type.dtype, layout)

    def alloc_c(self) -> Any:
        """Allocates an [m, n] fragment of zeros, whose dtype is `atom.accumulator`."""
        with assembly.declare_mma(self.atom):
            return self._alloc("c", self.atom.accumulator, self._c_layout())

    def fill(self, matrix: Any, value: Any) -> None:
        """Sets every element of `matrix` to `value`."""
        T.evaluate(T.fill(matrix, T.cast(value, matrix.dtype)))

    def load(
        self, matrix: Any, source: Any, offset: Index = 0, stride: Index = None, order: Order = "row_major"
    ) -> None:
        """Reads `matrix` from a buffer in global or shared memory, converting to its dtype.

        `offset` counts the buffer's elements, as if it were flat. `stride` lies between rows, or columns if
        "col_major". By default it is the buffer's last extent, or in a flat buffer the matrix's.
        """
        place = _placement(matrix, source, offset, stride, order, writes=False)
        with T.Parallel(*matrix.shape) as index:
            T.buffer_store(matrix, T.cast(source[place(*index)], matrix.dtype), index)

    def store(
        self, matrix: Any, out: Any, offset: Index = 0, stride: Index = None, order: Order = "row_major"
    ) -> None:
        """Writes `matrix` to a buffer, at the places that `load` would read."""
        place = _placement(matrix, out, offset, stride, order, writes=True)
        with T.Parallel(*matrix.shape) as index:
            T.buffer_store(out, T.cast(matrix[tuple(index)], out.dtype), place(*index))

    def cast(self, c: Any, dtype: str) -> Any:
        """Copies `c` to a new [m, n] fragment of `dtype`. Floats round to nearest, with ties to even."""
        self._check("c", c)
        result = alloc_fragment("c_cast", dtype, self._c_layout())
        with T.Parallel(*c.shape) as index:
            T.buffer_store(result, T.cast(c[tuple(index)], dtype), index)
        return result

    def __call__(self, a: Any, b: Any, c: Any) -> None:
        """Computes `c += a @ b`, on matrices that this object has allocated."""
        for name, matrix in (("a", a), ("b", b), ("c", c)):
            self._check(name, matrix)
            keep(matrix)
        atom, grid = self.atom, self._grid
        rows, cols, steps = grid.atoms
        for step, i, j in itertools.product(range(steps), range(rows), range(cols)):
            assembly.emit_mma(
                atom,
                Registers(a, grid.operand_slot(i, step) * atom.a.registers),
                Registers(b, grid.operand_slot(j, step) * atom.b.registers),
                Registers(c, grid.first_accumulator(i, j)),
            )

    def _c_layout(self) -> Any:
        return T.Fragment(self.shape[:2], forward_fn=self._grid.c_owner)

    def _alloc(self, name: str, dtype: str, layout: Any) -> Any:
        check_threads("this CooperativeMma", self.threads)
        self._matrices[name].append(matrix := alloc_fragment(f"{name}_matrix", dtype, layout))
        return matrix

    def _check(self, name: str, matrix: Any) -> None:
        if not any(own.same_as(matrix) for own in self._matrices[name]):
            raise TypeError(f"matrix {name} must come from this mma.alloc_{name}(), which lays it out")


def _placement(
    matrix: Any, buffer: Any, offset: Index, stride: Index, order: Order, writes: bool
) -> Callable[[Index, Index], tuple[Index, ...]]:
    """Gives the function that maps a row and column of `matrix` to an index of `buffer`."""
    check_buffer(matrix)
    check_buffer(buffer)
    if matrix.scope() != "local.fragment" or len(matrix.shape) != 2:
        raise TypeError(
            f"the matrix comes first, and {matrix.name} is not one of alloc_a, alloc_b or alloc_c"
        )
    check_choice("order", order, get_args(Order))
    lines, length = map(int, matrix.shape if order == "row_major" else reversed(matrix.shape))
    extents = [int(extent) if isinstance(extent, IntImm) else extent for extent in buffer.shape]
    if stride is None:
        stride = extents[-1] if len(extents) > 1 else length
    if writes and isinstance(stride, int) and stride < length:
        raise ValueError(f"lines of {length} would overlap with stride {stride}; make it at least {length}")
    end, size = offset + (lines - 1) * stride + length, math.prod(extents)
    if isinstance(end, int) and isinstance(size, int) and (end > size or offset < 0 or stride < 0):
        raise ValueError(
            f"{lines} lines of {length} from offset {offset} with stride {stride} do not lie within the "
            f"{size} elements of {buffer.name}"
        )

    def place(row: Index, col: Index) -> tuple[Index, ...]:
        flat = offset + (row * stride + col if order == "row_major" else col * stride + row)
        index = []
        for extent in extents[:0:-1]:
            index.append(flat % extent)
            flat = flat // extent
        return (flat, *reversed(index))

    return place
