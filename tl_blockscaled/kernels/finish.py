"""A `Fusion`'s output, from float32 values that a GEMM has staged in shared memory.

Every kernel holds its sums in lanes of its own. From shared memory, one thread finishes adjacent outputs.
"""

from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any, NamedTuple

import tilelang.language as T
from tvm.tirx.script.builder import arg

from ..layouts import KMAJOR_CHUNK
from ..macros import quantize
from ..macros.bits import WORD_BITS, variable
from ..macros.formula import apply_formula
from ..macros.instructions import prefetch_l2
from ..macros.source import importing
from ..macros.stores import cells, store_words, zero_scales
from ..toolchain.targets import VECTOR_BYTES
from .fusion import Fusion
from .grid import Place

ROW_PADDING = 4
"""Floats after each staged row, which keep a warp's stores in different banks."""

ONE_ROLE = {"tl.disable_warp_specialized": True}
"""Pass configs of a `T.Pipelined` kernel with a finish, whose work goes by thread index."""

_FRAGMENT_ROWS = 32
_MOST_CLEARING_BLOCKS = 128


def fragment_bytes(tokens: int, channels: int) -> int:
    """The shared memory that `Finish.store_fragment` takes for such a tile."""
    return min(tokens, _FRAGMENT_ROWS) * (channels + ROW_PADDING) * 4


class _Piece(NamedTuple):
    """Adjacent outputs: where their inputs are staged, where they go, and whether they are stored."""

    line: Any
    start: Any
    row: Any
    column: Any
    inside: Any
    residual: Any


class Finish:
    """Make it before `T.Kernel`. It appends the parameters that its fusion needs, in this order:

    Counts; Residual; OutScales; and as in the quantizer, `number`, `Given` and `Used` for the tensor scale.
    """

    def __init__(self, fusion: Fusion, out: Any, n: int) -> None:
        self._fusion, self._out, self._m, self._n = fusion, out, out.shape[0], n // fusion.arity
        format = fusion.format
        self.counts = (
            arg("Counts", T.Tensor((T.dynamic("count_words"),), "int32")) if fusion.experts else None
        )
        if fusion.residual:
            self._residual = arg("Residual", T.Tensor((self._m, self._n), fusion.residual))
        if format:
            self._scales_shape = (self._m, format.blocks(self._n))
            self._scales = arg("OutScales", T.Tensor((T.dynamic("scale_count", "int64"),), "uint8"))
        if format and format.has_tensor_scale:
            self._number = arg("number", T.float32())
            self._given, self._used = (arg(name, T.Tensor((1,), "float32")) for name in ("Given", "Used"))

    @T.inline
    def prefetch(self, at: Place, tokens: int, channels: int, thread: Any) -> None:
        """Starts a tile's residual on its way to L2, a row for each thread."""
        if self._fusion.residual is not None and self._is_aligned and self._fusion.experts is None:
            row, column = at.token + thread, at.column // self._fusion.arity
            if thread < tokens and row < self._m:
                size = T.min(channels // self._fusion.arity, self._n - column) * (
                    self._residual.dtype.bits // 8
                )
                prefetch_l2(self._residual[T.int64(row), column], size)

    def begin(
        self,
        staged: Any,
        most: int,
        lines: Any,
        row_of: Callable[[Any], Any],
        at: Place,
        thread: Any,
        threads: int,
    ) -> list["_Piece"]:
        """Deals out the first `lines`, up to `most`, of those to be staged. The ith is row `row_of(i)`."""
        fusion, dealt = self._fusion, []
        inputs = fusion.piece * fusion.arity
        pieces = (int(staged.shape[-1]) - ROW_PADDING) // inputs
        for index in (first + thread for first in range(0, most * pieces, threads)):
            line, start = T.min(index // pieces, most - 1), index % pieces * inputs
            row, column = variable(row_of(line)), variable((at.column + start) // fusion.arity)
            inside = variable(
                (index // pieces < T.min(lines, most)) & (at.first_row <= row) & (row < at.end_row)
            )
            residual = fusion.residual and self._load_residual(T.int64(T.min(row, self._m - 1)), column)
            dealt.append(_Piece(line, start, row, column, inside, residual))
        return dealt

    @T.inline
    def store(self, staged: Any, first_line: Any, pieces: list["_Piece"]) -> None:
        """Finishes them, by whole warps, once they are staged from `first_line` on."""
        fusion = self._fusion
        inputs = fusion.piece * fusion.arity
        sums, values = T.alloc_local((inputs,), "float32"), T.alloc_local((fusion.piece,), "float32")
        for piece in pieces:
            for quad in T.unroll(inputs // 4):
                loaded = T.lds128(staged[first_line + piece.line, piece.start + 4 * quad])
                sums[T.Ramp(4 * quad, 1, 4)] = T.reinterpret(loaded, "float32x4")
            for i in T.unroll(fusion.piece):
                given = [sums[fusion.arity * i + j] for j in range(fusion.arity)]
                values[i] = apply_formula(fusion.formula, *given) if fusion.formula is not None else given[0]
                if fusion.residual is not None:
                    values[i] += T.cast(piece.residual[i], "float32")
            if fusion.format is not None:
                with importing(quantize.SOURCE):
                    self._store_quantized(values, piece.row, piece.column, piece.inside)
            elif piece.inside:
                self._store_plain(values, T.int64(piece.row), piece.column)

    @T.inline
    def store_fragment(self, values: Any, at: Place, threads: int) -> None:
        """A whole tile of [tokens, channels], a few rows at a time."""
        tokens, channels = map(int, values.shape)
        rows = min(tokens, _FRAGMENT_ROWS)
        staged = T.alloc_shared((rows, channels + ROW_PADDING), "float32")
        for chunk in T.serial(tokens // rows):
            for i, j in T.Parallel(tokens, channels):
                if i // rows == chunk:
                    staged[i % rows, j] = values[i, j]
            row_of = partial(add, at.token + chunk * rows)
            self.store(staged, 0, self.begin(staged, rows, rows, row_of, at, T.get_thread_binding(), threads))

    @T.inline
    def clear_rest(self, walker: Any, block: Any, blocks: Any, thread: Any, threads: int) -> None:
        """Zeroes what no tile stores: rows beyond the counts, and the scales' padding."""
        fusion, clearing = self._fusion, T.min(blocks, _MOST_CLEARING_BLOCKS)
        if (fusion.experts is not None or fusion.format is not None) and block < clearing:
            used, share = variable(walker.used_rows()), (block * threads + thread, clearing * threads)
            if fusion.experts is not None:
                for row, column in cells(used, self._m, 0, int(self._out.shape[1]), *share):
                    self._out[row, column] = 0
            if fusion.format is not None:
                rows, columns = KMAJOR_CHUNK.padded_shape(self._scales_shape)
                for top, bottom, left in ((used, rows, 0), (0, used, self._scales_shape[1])):
                    zero_scales(self._scales, self._scales_shape, top, bottom, left, int(columns), *share)
                if fusion.format.has_tensor_scale and share[0] == 0:
                    self._used[0] = self._tensor_scale()

    @property
    def _is_aligned(self) -> bool:
        return self._n % self._fusion.piece == 0

    def _tensor_scale(self) -> Any:
        return T.if_then_else(self._number > 0, self._number, self._given[0])

    @T.inline
    def _load_residual(self, row: Any, column: Any) -> Any:
        piece, width = self._fusion.piece, VECTOR_BYTES * 8 // T.dtype(self._fusion.residual).bits
        held = T.alloc_local((piece,), self._fusion.residual)
        if self._is_aligned:
            for first in tuple(range(0, piece, width)):
                loaded = T.ldg128(self._residual[row, T.max(T.min(column, self._n - piece), 0) + first])
                held[T.Ramp(first, 1, width)] = T.reinterpret(loaded, f"{self._fusion.residual}x{width}")
        else:
            for i in T.unroll(piece):
                held[i] = self._residual[row, T.max(T.min(column + i, self._n - 1), 0)]
        return held

    @T.inline
    def _store_plain(self, values: Any, row: Any, column: Any) -> None:
        piece, width = self._fusion.piece, VECTOR_BYTES * 8 // self._out.dtype.bits
        rounded = T.alloc_local((piece,), self._out.dtype)
        for i in T.vectorized(piece):
            rounded[i] = values[i]
        if not self._is_aligned:
            for i in T.unroll(piece):
                if column + i >= 0 and column + i < self._n:
                    self._out[row, column + i] = rounded[i]
        elif column >= 0 and column < self._n:
            for first in tuple(range(0, piece, width)):
                T.stg128(
                    self._out[row, column + first],
                    T.reinterpret(rounded[T.Ramp(first, 1, width)], "uint32x4"),
                )

    @T.inline
    def _store_quantized(self, values: Any, row: Any, column: Any, inside: Any) -> None:
        fusion, format = self._fusion, self._fusion.format
        assert format is not None
        words = T.alloc_local((fusion.piece * format.element.bits // WORD_BITS,), "uint32")
        if self._n % format.block_size != 0:
            for i in T.unroll(fusion.piece):
                values[i] = T.Select(column + i < self._n, values[i], 0.0)
        tensor_scale = quantize.hold_tensor_scale(self._tensor_scale()) if format.has_tensor_scale else None
        code = quantize.quantize_block(format, format.rules[0], fusion.arch, values, tensor_scale, words)
        if inside and column >= 0 and column < format.padded(self._n):
            store_words(words, self._out, row, column // fusion.piece)
            if column % format.block_size == 0:
                cell = (T.int64(row), column // format.block_size)
                self._scales[KMAJOR_CHUNK.offset(cell, self._scales_shape)] = T.cast(code, "uint8")
