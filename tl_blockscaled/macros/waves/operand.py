"""Stages an operand that passes through registers on its way to shared memory, and is decoded there."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import tilelang.language as T

from ...atoms.operand import REGISTER_BITS, REGISTER_BYTES
from ...formats import FORMATS
from ...layouts import Index
from ...tiling.waves import WaveOperand
from ...toolchain.targets import VECTOR_BYTES, get_arch
from .. import codes as codecs
from .. import instructions, passes
from ..bits import elements_of, read_code, span, variable
from ..buffers import alloc_words, named
from ..copies import copy_codes
from ..loads import Window
from ..opaque import STORE_SOURCE, store_shared_if
from ..operand import Operand, SharedOperand, StagedCodes
from ..pieces import operand_words
from ..source import importing
from ..team import current_role
from . import pairs

_ELEMENTS = {format.element.name: format.element for format in FORMATS.values()}


class SharedWaveOperand(SharedOperand):
    """Holds a tile in the type that the instruction takes.

    A pipeline splits each load in two. It calls `fetch`, and later `at(stage).commit`.
    """

    def __init__(self, operand: Operand, stages: tuple[int, ...]) -> None:
        super().__init__(operand, stages)
        assert isinstance(operand.tile, WaveOperand)
        self.tile, (rows, row_bytes) = operand.tile, operand.tile.codes_shape
        words = T.alloc_shared((*stages, rows, row_bytes // REGISTER_BYTES), "uint32")
        # TileLang would give it the layout of any swizzled buffer that has the same name.
        self.codes = named(f"{operand.name}_padded", words)
        if dtype := {"instruction": "uint8", "sums": "float32"}.get(str(self.tile.scales_on)):
            self.scales = named(
                f"sf{operand.name}_shared",
                T.alloc_shared((*stages, math.prod(self.tile.scales_shape)), dtype),
            )

    def alloc_held(self) -> Any:
        """Allocates the registers that hold a thread's share of a tile from `fetch` until `commit`."""
        return self._alloc_held(self.tile.laps)

    def fetch(self, held: Any, window: Window) -> None:
        with self._own_pieces(window) as (first, row, k):
            source = window.row_of(row)[0]
            window.matrix.fetch(window.flat_codes, window.scales, source, window.column + k, held, first)

    def commit(self, held: Any, clears_rows: bool, window: Window) -> None:
        """Moves what `fetch` loaded to shared memory. Rows past the matrix may repeat its last row."""
        self.is_loaded = True
        is_plain = window.block is not None and window.corner is not None and not self.tile.atom.transposed
        with self._own_pieces(window) as (first, row, k):
            kept = None if is_plain and not clears_rows else window.row_of(row)[1]
            self._store(row, k, *window.matrix.fetched(window.column + k, held, first, kept, window.end))

    def can_copy(self, window: Window) -> bool:
        """Tells whether `start_copy` is to do the work of `fetch` and `commit`, as on Ampere and Ada."""
        side, is_aligned = self.tile.atom, window.matrix.row_alignment == VECTOR_BYTES
        is_ready = side.decoded is None or side.decoded.element.name == side.type.name
        suits = is_ready and not self.tile.reads_scales and window.can_be_copied and is_aligned
        return suits and get_arch(self.operand.arch).predates_hopper

    def start_copy(self, window: Window) -> None:
        """Starts the tile on its way by cp.async. The caller waits for it."""
        self.is_loaded = True
        per_word = REGISTER_BITS // window.codes.dtype.bits

        def place_of(row: Index, item: Index) -> Any:
            return self.codes[*self.stage, row, item // per_word]

        with importing(instructions.SOURCE):
            copy_codes(window, place_of, VECTOR_BYTES, T.get_thread_binding(), self.tile.threads)

    def words_at(self, row: Index, byte: Index, count: int) -> Any:
        """Gives `count` registers of the operand's `row`, from that byte of its K on."""
        if not self.tile.atom.transposed:
            return self.codes[*self.stage, row, span(byte // REGISTER_BYTES, count)]
        low, high = (read_code(StagedCodes(self), byte // 2 + n, row, 16) for n in (0, 1))
        return low | high << 16

    def scale_register(self, offset: Index) -> Any:
        """Gives four bytes of the staged scales from `offset` on, as the instruction takes them."""
        return T.reinterpret(self.scales[*self.stage, span(offset, REGISTER_BYTES)], "uint32")

    def scale_of_sums(self, row: Index, k: Index) -> Any:
        return self.scales[*self.stage, self.tile.scale_index(row, k)]

    def _take(self, window: Window) -> None:
        if current_role():
            return super()._take(window)
        self.is_loaded = True
        passes.keep_one_role()
        # This is one statement, which `T.Pipelined` takes for a copy from global to shared memory.
        self._pass_through_registers(window, T.get_thread_binding(), self.tile.threads, T.unroll)

    def _own_pieces(self, window: Window) -> Any:
        return self._each_piece(window.matrix, T.get_thread_binding(), self.tile.threads, T.unroll)

    def _reading(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def _value(self, row: Index, k: Index) -> Any:
        type, tile = self.tile.atom.type, self.tile
        code = read_code(StagedCodes(self), row, k, type.bits)
        if type.bits == 16:
            value = codecs.widen(type.dtype, code)[0]
        else:
            value = codecs.decode_words(_ELEMENTS[type.name], [code], 1)[0]
        if self.scales is None:
            return value
        scale = self.scale_of_sums(row, k)
        if tile.scales_on == "instruction":
            scale = codecs.decode_scale(tile.atom.format.scale, variable(T.cast(scale, "uint32")))
        return value * scale

    def _store(
        self, row: Index, k: Index, words: Sequence[Any], scales: Sequence[Any], kept: Any = True
    ) -> None:
        tile, count = self.tile, len(words) * REGISTER_BITS // self.tile.stored_bits
        words = elements_of(ready := self._decoded(words, scales))
        width = math.gcd(len(words), VECTOR_BYTES // REGISTER_BYTES)
        for n in range(0, len(words), width):
            self._put(self.codes, (row,), k // count * len(words) + n, ready[span(n, width)], width)
        for n, code in enumerate(scales if self.scales is not None else ()):
            on_sums = tile.scales_on == "sums"
            scale = codecs.decode_scale(tile.atom.format.scale, code) if on_sums else T.cast(code, "uint8")
            self._put(self.scales, (), tile.scale_index(row, k + n * count // len(scales)), scale, 1)

    def _decoded(self, words: Sequence[Any], scales: Sequence[Any]) -> Any:
        """Gives a local with the words that the instruction takes."""
        side, arch = self.tile.atom, self.operand.arch
        ready = alloc_words("ready", len(words) * side.type.bits // self.tile.stored_bits)
        decode, source = (
            (operand_words, "") if get_arch(arch).is_amd else (pairs.decode_in_pairs, pairs.SOURCE)
        )
        with importing(codecs.SOURCE, source):
            for n, word in enumerate(decode(side, arch, words, scales)):
                T.buffer_store(ready, word, [n])
        return ready

    def _put(self, buffer: Any, rows: tuple[Index, ...], first: Index, value: Any, count: int) -> None:
        """Stores to a tile. A pipeline's stage hides that from TileLang, as it places its own barriers."""
        if not self.stage:
            T.buffer_store(buffer, value, [*rows, span(first, count)])
            return
        with importing(STORE_SOURCE):
            store_shared_if(True, buffer[*self.stage, *rows, first], 0, value, is_shown=False)
