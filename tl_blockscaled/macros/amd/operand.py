"""Stages A or B of a `BlockMma` on AMD, where it passes through registers on its way to shared memory."""

import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from typing import Any

import tilelang.language as T
from tvm.tirx import IntImm

from ...atoms.operand import REGISTER_BITS, REGISTER_BYTES
from ...formats import FORMATS, FloatScale
from ...layouts import KMAJOR_CHUNK, Index, Layout
from ...tensor import scale_layout
from ...tiling.waves import WaveOperand
from ...toolchain.targets import VECTOR_BYTES
from .. import codes as codecs
from ..bits import bits_of, elements_of, read_code, variable
from ..buffers import check_matrix, describe, is_like, named
from ..cooperative import Order
from ..fragments import TensorScale, encode_piece, for_each_piece, scale_of_row
from ..operand import Operand, SharedOperand, static_k
from ..source import importing
from ..stores import scale_dtype
from .pieces import StoredMatrix, operand_words, span

_ELEMENTS = {format.element.name: format.element for format in FORMATS.values()}


@dataclass(frozen=True)
class AmdOperand(Operand):
    """By default the operand lies in global memory as a `QuantizedTensor` or a plain tensor does."""

    tile: WaveOperand
    order: Order = "row_major"
    byte_layout: Layout = KMAJOR_CHUNK
    """Scales that are bytes lie like this. Float scales are row-major."""

    def matrix(self, rows: Index, k: int) -> StoredMatrix:
        format, k = self.tile.format, static_k(k)
        if format is None:
            return StoredMatrix(self.tile, rows, k, None, self.order)
        layout = scale_layout(format) if isinstance(format.scale, FloatScale) else self.byte_layout
        return StoredMatrix(self.tile, rows, format.padded(k), layout, self.order)

    def codes(self, rows: Index, k: int) -> Any:
        return self.matrix(rows, k).codes_type()

    def scales(self, rows: Index, k: int) -> Any:
        """Gives the scales' parameter type. Without block scales it is never read, and takes None."""
        return self.scales_type(self.matrix(rows, k))

    def scales_type(self, matrix: StoredMatrix) -> Any:
        if self.tile.scales_on is None or matrix.scale_layout is None:
            return T.Tensor((1,), "uint8")
        return T.Tensor((matrix.scale_layout.size(matrix.scales_shape),), scale_dtype(self.tile.atom.format))

    def alloc_stages(self, *stages: int) -> "SharedAmdOperand":
        return SharedAmdOperand(self, stages)


class SharedAmdOperand(SharedOperand):
    """With `stages`, a kernel runs its own pipeline: `fetch`, and later `at(stage).commit`."""

    def __init__(self, operand: AmdOperand, stages: tuple[int, ...]) -> None:
        self.operand, self.tile = operand, operand.tile
        self._amd_operand, (rows, row_bytes) = operand, self.tile.codes_shape
        words = T.alloc_shared((*stages, rows, row_bytes // REGISTER_BYTES), "uint32")
        self.codes, self.scales = named(f"{operand.name}_shared", words), None
        if dtype := {"instruction": "uint8", "sums": "float32"}.get(str(self.tile.scales_on)):
            self.scales = named(
                f"sf{operand.name}_shared",
                T.alloc_shared((*stages, math.prod(self.tile.scales_shape)), dtype),
            )

    def load(self, codes: Any, scales: Any, block: Index, k_tile: Index) -> None:
        matrix = self._matrix_of(codes, scales)
        self.is_loaded = True
        # One statement, so that `T.Pipelined` sees a copy from global to shared memory.
        with self._each_piece(matrix) as (_, row, k):
            held = self._alloc_held(1)
            place = block * self.tile.rows + row, k_tile * self.tile.k + k
            matrix.fetch(codes, scales, *place, held, 0)
            self._store(row, k, *matrix.fetched(place[1], held, 0, kept=place[0] < matrix.rows))

    def alloc_held(self) -> Any:
        """Allocates the registers that hold a thread's share of a tile from `fetch` until `commit`."""
        return self._alloc_held(self.tile.laps)

    def fetch(
        self, matrix: StoredMatrix, held: Any, codes: Any, scales: Any, block: Index, k_tile: Index
    ) -> None:
        with self._each_piece(matrix) as (first, row, k):
            matrix.fetch(codes, scales, block * self.tile.rows + row, k_tile * self.tile.k + k, held, first)

    def commit(self, matrix: StoredMatrix, held: Any, k_tile: Index) -> None:
        """Moves what `fetch` loaded to shared memory. Rows past the matrix repeat its last row."""
        self.is_loaded = True
        with self._each_piece(matrix) as (first, row, k):
            self._store(row, k, *matrix.fetched(k_tile * self.tile.k + k, held, first))

    def quantize(self, tile: Any, rule: str | None = None, tensor_scale: TensorScale = None) -> None:
        self._check_tile(tile)
        format, self.is_loaded = self.tile.format, True
        if format is not None:
            format.check_tensor_scale(tensor_scale)
        elif rule is not None or tensor_scale is not None:
            raise ValueError(f"operand {self.operand.name} has no format; leave rule and tensor_scale out")

        def visit(values: Any, row: Index, k: Index, kept: Any) -> None:
            if format is None:
                type = self.tile.atom.type
                codes = [bits_of(T.cast(value, type.dtype)) for value in elements_of(values)]
                words, scales = codecs.join_fields(codes, type.bits), []
            else:
                row_scale, arch = (
                    scale_of_row(tensor_scale, row, self.tile.rows),
                    self.operand.whole_tile.atom.archs[0],
                )
                encoded, scale = encode_piece(format, format.resolve_rule(rule), arch, values, row_scale)
                words, scales = elements_of(encoded), [scale]
            with importing(codecs.SOURCE):
                self._store(row, k, words, scales)

        for_each_piece(tile, visit)
        T.evaluate(T.sync_threads())

    def words_at(self, row: Index, byte: Index, count: int) -> Any:
        return self.codes[*self.stage, row, span(byte // REGISTER_BYTES, count)]

    def scale_register(self, offset: Index) -> Any:
        """Gives four bytes of the staged scales from `offset` on, as the instruction takes them."""
        return T.reinterpret(self.scales[*self.stage, span(offset, REGISTER_BYTES)], "uint32")

    def scale_of_sums(self, row: Index, k: Index) -> Any:
        return self.scales[*self.stage, self.tile.scale_index(row, k)]

    def _reading(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _value(self, row: Index, k: Index) -> Any:
        type, tile = self.tile.atom.type, self.tile
        code = read_code(self.codes, row, k, type.bits)
        if type.bits == 16:
            value = codecs.widen(type.dtype, code)[0]
        else:
            value = codecs.decode_words(_ELEMENTS[type.name], [code], 1)[0]
        if self.scales is None:
            return value
        scale = self.scales[self.tile.scale_index(row, k)]
        if tile.scales_on == "instruction":
            scale = codecs.decode_scale(tile.atom.format.scale, variable(T.cast(scale, "uint32")))
        return value * scale

    def _alloc_held(self, laps: int) -> Any:
        return named(f"{self.operand.name}_held", T.alloc_local((laps * self._held_words,), "uint32"))

    @property
    def _held_words(self) -> int:
        """Counts the words that hold one piece, with a whole vector for its scales if it has any."""
        return self.tile.piece_words + (VECTOR_BYTES // REGISTER_BYTES if self.tile.piece_scales else 0)

    @contextmanager
    def _each_piece(self, matrix: StoredMatrix) -> Iterator[tuple[Index, Index, Index]]:
        """Loops over this thread's pieces, and yields where each is held, its row and its first k."""
        with importing(codecs.SOURCE), T.unroll(self.tile.laps) as lap:
            # Spare threads repeat the first pieces. In a branch, they could miss a barrier of TileLang's.
            yield lap * self._held_words, *matrix.place(lap * self.tile.threads + T.get_thread_binding())

    def _store(self, row: Index, k: Index, codes: Sequence[Any], scales: Sequence[Any]) -> None:
        tile = self.tile
        words, count = operand_words(tile, codes, scales), len(codes) * REGISTER_BITS // tile.stored_bits
        width = math.gcd(len(words), VECTOR_BYTES // REGISTER_BYTES)
        ready = named("ready", T.alloc_local((len(words),), "uint32"))
        for n, word in enumerate(words):
            T.buffer_store(ready, word, [n])
        for n in range(0, len(words), width):
            place = [*self.stage, row, span(k // count * len(words) + n, width)]
            T.buffer_store(self.codes, ready[span(n, width)], place)
        if self.scales is not None:
            on_sums = tile.scales_on == "sums"
            scale = (
                codecs.decode_scale(tile.atom.format.scale, scales[0])
                if on_sums
                else T.cast(scales[0], "uint8")
            )
            T.buffer_store(self.scales, scale, [*self.stage, self.tile.scale_index(row, k)])

    def _matrix_of(self, codes: Any, scales: Any) -> StoredMatrix:
        operand, name = self._amd_operand, self.operand.name
        check_matrix(codes)
        if isinstance(codes.shape[1], IntImm):
            k = int(codes.shape[1]) * codes.dtype.bits // self.tile.stored_bits
            matrix = replace(operand.matrix(codes.shape[0], k), k=k)
            if is_like(codes, operand.codes(codes.shape[0], k)):
                if self.tile.scales_on and not is_like(scales, operand.scales_type(matrix)):
                    raise TypeError(
                        f"declare {scales.name} as mma.{name}.scales(rows, k) with the rows and k of "
                        f"{codes.name}, not {describe(scales)}"
                    )
                return matrix
        raise TypeError(f"declare {codes.name} as mma.{name}.codes(rows, k), not {describe(codes)}")
