"""Stages an operand on NVIDIA's GPUs as it is stored: rows in TMA's swizzle, and scales in their chunks."""

import math
from collections.abc import Sequence
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout

from ..atoms.operand import REGISTER_BYTES
from ..integers import ceil_div
from ..layouts import KMAJOR_CHUNK, STAGED_CHUNK, Index
from ..tiling import TileOperand
from . import codes as codecs
from . import instructions
from .bits import WARP_LANES, WORD_BITS, variable
from .buffers import multiple_of, named
from .copies import copy_codes
from .loads import Window
from .opaque import STORE_SOURCE, store_shared_if
from .operand import Operand, SharedOperand, StagedCodes
from .source import importing
from .stores import read_element
from .team import current_role, current_team

_CHUNK_WORDS = math.prod(KMAJOR_CHUNK.tile) // REGISTER_BYTES


def alloc_swizzled(name: str, shape: Sequence[int], dtype: str) -> Any:
    """Allocates shared memory that is laid out as TMA writes it and as wgmma reads it."""
    buffer = named(name, T.alloc_shared(shape, dtype))
    T.annotate_layout({buffer: make_swizzled_layout(buffer)})
    return buffer


class SwizzledOperand(SharedOperand):
    """Holds a tile as it is stored. One with no scales is only for wgmma, which reads it in place."""

    decoded: Any = None
    """wgmma finds a tile with scales here, once it is decoded to bfloat16."""

    def __init__(self, operand: Operand, stages: tuple[int, ...]) -> None:
        super().__init__(operand, stages)
        name, tile = operand.name, operand.tile
        shape, dtype = (
            (tile.codes_shape, "uint8") if tile.format else (tile.stored_shape, tile.atom.type.dtype)
        )
        self.codes = alloc_swizzled(f"{name}_shared", (*stages, *shape), dtype)
        self.read_asynchronously = not tile.has_scales
        if tile.has_scales:
            chunks = *stages, *STAGED_CHUNK.tiles(tile.scales_shape)
            self.scales = named(f"sf{name}_shared", T.alloc_shared((*chunks, _CHUNK_WORDS), "uint32"))
            self._own_scales = _OwnScales(name, tile)

    def expect(self, window: Window | None) -> None:
        self.is_loaded = True
        if self.scales is None:
            return
        if window is None:
            self._own_scales.note(0, 0, 0)
        else:
            blocks = window.matrix.scales_shape[1]
            self._own_scales.note(window.block, window.k_tile, blocks if isinstance(blocks, int) else 0)

    @classmethod
    def goes_by_tma(cls, window: Window) -> bool:
        return window.suits_tma

    def start_load(self, barrier: Any, window: Window) -> None:
        for first, destination in self._boxes(window):
            start_box(barrier, first, destination, self.stage)

    def carry(self, window: Window, thread: Index, threads: int) -> None:
        if not window.can_be_copied:
            return super().carry(window, thread, threads)
        with importing(instructions.SOURCE):
            copy_codes(window, self._place_of, self._copy_bytes(window), thread, threads)
            if self.scales is not None:
                self._copy_scales(window, thread, threads)

    def scale_word(self, row: Index, k: Index) -> Any:
        """Gives the word of four scales of a row that includes the scale at `k`."""
        word = self._staged_word(self._own_scales.first_row + row, k)
        return self._own_scales.without_padding(word, k // self.operand.tile.atom.format.block_size)

    def lane_scale_word(self, thread: Index, step: int, word: int) -> Any:
        """Gives scale word number `word`, which a thread hands to the MMAs of a K step."""
        tile, columns = self.operand.tile, self.scales.shape[-2]
        offset = tile.scale_offset(thread, step, word, self._own_scales.first_row) // REGISTER_BYTES
        chunk = offset // _CHUNK_WORDS
        value = self.scales[*self.stage, chunk // columns, chunk % columns, offset % _CHUNK_WORDS]
        return self._own_scales.without_padding(value, tile.first_block(step))

    def _take(self, window: Window) -> None:
        if current_role() or not self._takes_boxes(window):
            return super()._take(window)
        # Rows that TMA cannot address go by cp.async, and the other operand's too: one pipeline, one kind.
        uses_tma = window.suits_tma and self.operand.whole_tile.uses_tma(multiple_of(window.matrix.k))
        for first, destination in self._boxes(window):
            T.evaluate(T.copy(first, destination, disable_tma=not uses_tma))
        self.expect(window)

    def _takes_boxes(self, window: Window) -> bool:
        return window.is_box

    def _copy_bytes(self, window: Window) -> int:
        return window.matrix.row_alignment

    def _column(self, item: Index) -> Index:
        """Says where an item of a stored row lies in the staged row."""
        return item

    def _round(self, tile: Any) -> None:
        current_team().sync()
        T.evaluate(T.copy(tile, self.codes))

    def _boxes(self, window: Window) -> list[tuple[Any, Any]]:
        """Lists the first element of each box in global memory, with the buffer that the box goes to."""
        assert window.corner is not None
        codes = window.codes if len(window.corner) > 1 else window.flat_codes
        boxes = [(codes[*window.corner, window.k_tile * self.codes.shape[-1]], self.codes)]
        if self.scales is not None:
            # Seen as a grid of chunks, a tile that overhangs K gets zeros rather than the next rows' scales.
            grid = KMAJOR_CHUNK.tiles(window.matrix.scales_shape)
            chunks = T.Tensor((*grid, _CHUNK_WORDS), "uint32", window.scales.data)
            row = window.block * self.operand.tile.rows // KMAJOR_CHUNK.tile[0]
            boxes.append((chunks[row, window.k_tile * self.scales.shape[-2], 0], self.scales))
        return boxes

    def _place_of(self, row: Index, item: Index) -> Any:
        return self.codes[*self.stage, row, self._column(item)]

    @T.inline
    def _copy_scales(self, window: Window, thread: Index, threads: int) -> None:
        tile, shape = self.operand.tile, window.matrix.scales_shape
        for lap in T.serial(ceil_div(tile.rows, threads)):
            row = lap * threads + thread
            if row < tile.rows:
                source, real = window.row_of(row)
                for word in T.unroll(tile.scales_shape[1] // REGISTER_BYTES):
                    block = window.k_tile * tile.scales_shape[1] + word * REGISTER_BYTES
                    place = (
                        T.int64(T.min(source, shape[0] - 1)),
                        T.min(block, shape[1] - 1) // REGISTER_BYTES * REGISTER_BYTES,
                    )
                    valid = T.Select(real, T.max(T.min(shape[1] - block, REGISTER_BYTES), 0), 0)
                    target = self._staged_word(row, word * REGISTER_BYTES * tile.atom.format.block_size)
                    instructions.copy_async(
                        target, window.scales[KMAJOR_CHUNK.offset(place, shape)], REGISTER_BYTES, valid
                    )

    def _store(
        self, row: Index, k: Index, words: Sequence[Any], scales: Sequence[Any], kept: Any = True
    ) -> None:
        tile, item_bits = self.operand.tile, self.codes.dtype.bits
        count = len(words) * WORD_BITS // tile.stored_bits
        first = k // count * (len(words) * WORD_BITS // item_bits)
        with importing(STORE_SOURCE):
            for n, word in enumerate(words):
                target = self.codes[*self.stage, row, self._column(first + WORD_BITS * n // item_bits)]
                store_shared_if(kept, target, 0, word, n == 0)
            for n, scale in enumerate(scales):
                block = tile.atom.format.block_size
                byte, wanted = (k // block + n) % REGISTER_BYTES, T.And(kept, k % block == 0)
                store_shared_if(wanted, self._staged_word(row, k), byte, T.cast(scale, "uint8"), n == 0)

    def _staged_word(self, row: Index, k: Index) -> Any:
        (chunk_rows, chunk_blocks), format = STAGED_CHUNK.tile, self.operand.tile.atom.format
        word = STAGED_CHUNK.offset((row % chunk_rows, 0), STAGED_CHUNK.tile) // REGISTER_BYTES
        return self.scales[*self.stage, row // chunk_rows, k // format.block_size // chunk_blocks, word]

    def _value(self, row: Index, k: Index) -> Any:
        format = self.operand.tile.format
        if format is None:
            return self.codes[*self.stage, row, k]
        element = read_element(format.element, StagedCodes(self, self._column), row, k)
        if self.scales is None:
            return element
        shift = T.cast(8 * (k // format.block_size % REGISTER_BYTES), "uint32")
        return element * codecs.decode_scale(format.scale, variable(self.scale_word(row, k) >> shift & 0xFF))


def start_box(barrier: Any, first: Any, destination: Any, stage: tuple[Index, ...]) -> None:
    """Starts TMA's copy of the box from the global element `first` on, which fills a stage."""
    box = list(destination.shape)[1:]
    sizes = [1] * (len(first.indices) - len(box)) + box
    source = first.buffer[*(slice(at, at + n) for at, n in zip(first.indices, sizes, strict=True))]
    target = destination[*stage, *(slice(0, n) for n in box)]
    T.evaluate(T.tma_copy(source, target, barrier=barrier, leader_scope_threads=WARP_LANES))


class _OwnScales:
    """Says which staged scales are the tile's own. Whole chunks are staged, and a tile may fill only part.

    Each `load` sets it in registers, so a product follows the load that ran last, however the two were
    traced. Where it is constant the compiler removes it.
    """

    _PART, _LAST_WORD, _LAST_MASK = range(3)

    def __init__(self, name: str, tile: TileOperand) -> None:
        self._tile, self._held = tile, named(f"{name}_place", T.alloc_local((3,), "int32"))

    def note(self, block: Index, k_tile: Index, blocks: int) -> None:
        """Notes that the tile is [block, k_tile] of a matrix with `blocks` scales in a row."""
        rows, columns = self._tile.scales_shape
        last_tile, last_block = divmod(blocks, columns)
        word, valid = divmod(last_block, REGISTER_BYTES)
        mask = T.Select(k_tile == last_tile, (1 << 8 * valid) - 1, -1) if valid else -1
        for item, value in enumerate((block % (rows // self._tile.rows), word, mask)):
            T.buffer_store(self._held, T.cast(value, "int32"), [item])

    @property
    def first_row(self) -> Index:
        parts = self._tile.scales_shape[0] // self._tile.rows
        # The remainder changes nothing, but gives TileLang the bounds.
        return self._held[self._PART] % parts * self._tile.rows if parts > 1 else 0

    @property
    def is_untidy(self) -> Any:
        """Tells whether the chunks hold other rows before the tile's, or scales past K."""
        return T.Or(self._held[self._PART] != 0, self._held[self._LAST_MASK] != -1)

    def without_padding(self, word: Any, block: Index) -> Any:
        """Clears any bytes past K from the word of that block. Their codes are zero, but 0 x NaN is NaN."""
        is_last = self._held[self._LAST_WORD] == block // REGISTER_BYTES
        return word & T.cast(T.Select(is_last, self._held[self._LAST_MASK], -1), "uint32")
