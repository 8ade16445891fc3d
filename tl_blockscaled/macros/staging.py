"""Finishes the sums of a fused GEMM by way of shared memory.

Every kernel holds its sums in lanes of its own. From shared memory, one thread finishes adjacent outputs.
"""

import math
from collections.abc import Callable
from functools import partial
from operator import add
from typing import Any, NamedTuple

import tilelang.language as T
from tvm.tirx.script.builder import arg

from ..formats import Quantizer
from ..layouts import KMAJOR_CHUNK
from ..specs.epilogue import ROW_PADDING, EpilogueSpec
from ..toolchain.targets import VECTOR_BYTES
from .bits import variable
from .formula import apply_formula
from .instructions import prefetch_l2
from .jobs import Job, Jobs
from .matrix import QuantizedMatrix
from .stores import cells, zero_scales
from .sums import Sums
from .team import current_role

_MOST_CLEARING_BLOCKS = 128


class _Piece(NamedTuple):
    """Says of some adjacent outputs where their inputs are staged, where they go, and if they are stored."""

    line: Any
    start: Any
    row: Any
    column: Any
    inside: Any
    residual: Any


class Staging:
    """Applies the rest of an epilogue to sums that it has staged in shared memory.

    It appends the parameters that the epilogue needs: `Residual`, `OutScales`, and then `number`, `Given` and
    `Used` for a tensor scale. That scale is `number` if positive, or else `Given[0]`, and is copied to
    `Used`.
    """

    def __init__(
        self,
        epilogue: EpilogueSpec,
        experts: int | None,
        n: int,
        out: Any,
        arch: str | None,
        quantizer: Quantizer | None,
    ) -> None:
        """`arch` is needed only outside a pipeline."""
        self._epilogue, self._experts, self._arch, self._quantizer = epilogue, experts, arch, quantizer
        self._out, self._m, self._n, format = out, out.shape[0], n, epilogue.out_format
        if epilogue.residual:
            self._residual = arg("Residual", T.Tensor((self._m, self._n), epilogue.residual))
        if format:
            self._scales_shape = (self._m, format.blocks(self._n))
            self._scales = arg("OutScales", T.Tensor((T.dynamic("scale_count", "int64"),), "uint8"))
        if format and format.has_tensor_scale:
            self._number = arg("number", T.float32())
            self._given, self._used = (arg(name, T.Tensor((1,), "float32")) for name in ("Given", "Used"))

    @T.inline
    def store(self, sums: Sums, job: Job, inputs: dict[str, Any]) -> None:
        """Stages and finishes a tile a few rows at a time, in shared memory that is the team's own."""
        (tokens, channels), team = sums.tile, sums.team
        lines = math.gcd(tokens, team.staged_rows)
        staged = T.alloc_shared((team.count * lines, channels + ROW_PADDING), "float32")
        # The loop is not unrolled, so that there is one copy of the finish.
        for chunk in T.unroll(tokens // lines, unroll_factor=1):
            top = job.token + chunk * lines
            if top < job.end_row and job.first_row < top + lines:
                pieces = self.begin(staged, lines, lines, partial(add, top), job, team.thread, team.threads)
                team.sync()
                for i in T.unroll(sums.shape[0]):
                    down = sums.first[0] + sums.offset(i, 0)[0]
                    if down // lines == chunk:
                        for j in T.unroll(sums.shape[1]):
                            across = sums.first[1] + sums.offset(i, j)[1]
                            staged[team.index * lines + down % lines, across] = sums.values[
                                sums.register(i, j)
                            ]
                team.sync()
                self.finish(staged, team.index * lines, pieces, **inputs)

    @T.inline
    def prefetch(self, job: Job, tokens: int, channels: int, thread: Any) -> None:
        """Starts a tile's residual on its way to L2, a row for each thread."""
        if self._epilogue.residual is not None and self._is_aligned:
            row, column = job.token + thread, job.column // self._epilogue.arity
            if thread < tokens and row < self._m:
                size = T.min(channels // self._epilogue.arity, self._n - column) * (
                    self._residual.dtype.bits // 8
                )
                prefetch_l2(self._residual[T.int64(row), column], size)

    def begin(
        self,
        staged: Any,
        most: int,
        lines: Any,
        row_of: Callable[[Any], Any],
        job: Job,
        thread: Any,
        threads: int,
    ) -> list[_Piece]:
        """Lists this thread's pieces of the first `lines` staged lines, and starts to load their residuals.

        Line i is row `row_of(i)` of the output, and `lines` is at most `most`.
        """
        epilogue, dealt = self._epilogue, []
        inputs = epilogue.piece * epilogue.arity
        pieces = (int(staged.shape[-1]) - ROW_PADDING) // inputs
        for index in (first + thread for first in range(0, most * pieces, threads)):
            line, start = T.min(index // pieces, most - 1), index % pieces * inputs
            row, column = variable(row_of(line)), variable((job.column + start) // epilogue.arity)
            inside = variable(
                (index // pieces < T.min(lines, most)) & (job.first_row <= row) & (row < job.end_row)
            )
            residual = epilogue.residual and self._load_residual(T.int64(T.min(row, self._m - 1)), column)
            dealt.append(_Piece(line, start, row, column, inside, residual))
        return dealt

    @T.inline
    def finish(
        self, staged: Any, first_line: Any, pieces: list[_Piece], seed: Any = None, block_scales: Any = None
    ) -> None:
        """Finishes the pieces, by whole warps, once they are staged from `first_line` on."""
        epilogue = self._epilogue
        inputs = epilogue.piece * epilogue.arity
        sums, values = T.alloc_local((inputs,), "float32"), T.alloc_local((epilogue.piece,), "float32")
        for piece in pieces:
            for quad in T.unroll(inputs // 4):
                loaded = T.lds128(staged[first_line + piece.line, piece.start + 4 * quad])
                sums[T.Ramp(4 * quad, 1, 4)] = T.reinterpret(loaded, "float32x4")
            for i in T.unroll(epilogue.piece):
                given = [sums[epilogue.arity * i + j] for j in range(epilogue.arity)]
                values[i] = (
                    apply_formula(epilogue.formula, *given) if epilogue.formula is not None else given[0]
                )
                if epilogue.residual is not None:
                    values[i] += T.cast(piece.residual[i], "float32")
            if epilogue.out_format is not None:
                scale = self._tensor_scale() if epilogue.out_format.has_tensor_scale else None
                place, kept = (piece.row, piece.column), piece.inside & (piece.column >= 0)
                self._matrix.store_piece(
                    values, self._out, self._scales, *place, scale, kept, seed=seed, block_scales=block_scales
                )
            elif piece.inside:
                self._store_plain(values, T.int64(piece.row), piece.column)

    @T.inline
    def clear_rest(self, jobs: Jobs, threads: int, whole_rows: bool) -> None:
        """Zeroes the scales that no tile stores, and with `whole_rows` all of the rows beyond the counts."""
        format, clearing = self._epilogue.out_format, T.min(jobs.blocks, _MOST_CLEARING_BLOCKS)
        has_rows = whole_rows and self._experts is not None
        if (has_rows or format is not None) and jobs.block < clearing:
            used = variable(jobs.used_rows() if self._experts else T.max(self._m, 0))
            share = variable(jobs.block * threads + T.get_thread_binding()), variable(clearing * threads)
            if has_rows:
                for row, column in cells(used, self._m, 0, int(self._out.shape[1]), *share):
                    self._out[row, column] = 0
            if format is not None:
                rows, columns = KMAJOR_CHUNK.padded_shape(self._scales_shape)
                for top, bottom, left in ((used, rows, 0), (0, used, self._scales_shape[1])):
                    zero_scales(self._scales, self._scales_shape, top, bottom, left, int(columns), *share)
                if format.has_tensor_scale and share[0] == 0:
                    self._used[0] = self._tensor_scale()

    @property
    def _matrix(self) -> QuantizedMatrix:
        role = current_role()
        arch = role.tile.atom.archs[0] if role else self._arch
        assert arch is not None
        assert self._quantizer is not None
        return QuantizedMatrix(self._quantizer, (self._m, self._n), arch)

    @property
    def _is_aligned(self) -> bool:
        return self._n % self._epilogue.piece == 0

    def _tensor_scale(self) -> Any:
        return T.if_then_else(self._number > 0, self._number, self._given[0])

    @T.inline
    def _load_residual(self, row: Any, column: Any) -> Any:
        piece, width = self._epilogue.piece, VECTOR_BYTES * 8 // T.dtype(self._epilogue.residual).bits
        held = T.alloc_local((piece,), self._epilogue.residual)
        if self._is_aligned:
            for first in tuple(range(0, piece, width)):
                loaded = T.ldg128(self._residual[row, T.max(T.min(column, self._n - piece), 0) + first])
                held[T.Ramp(first, 1, width)] = T.reinterpret(loaded, f"{self._epilogue.residual}x{width}")
        else:
            for i in T.unroll(piece):
                held[i] = self._residual[row, T.max(T.min(column + i, self._n - 1), 0)]
        return held

    @T.inline
    def _store_plain(self, values: Any, row: Any, column: Any) -> None:
        piece, width = self._epilogue.piece, VECTOR_BYTES * 8 // self._out.dtype.bits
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
