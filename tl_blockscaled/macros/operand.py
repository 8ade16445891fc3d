"""A or B of a `BlockMma`, on its way from global memory through shared memory to registers."""

import math
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout
from tvm.arith import Analyzer
from tvm.tirx import IntImm

from ..atoms.operand import REGISTER_BYTES
from ..layouts import KMAJOR_CHUNK, STAGED_CHUNK, Index
from ..tiling import Tile, TileOperand
from . import assembly
from .buffers import describe, named

_CHUNK_WORDS = math.prod(KMAJOR_CHUNK.tile) // REGISTER_BYTES


@dataclass(frozen=True)
class Operand:
    """Declares the kernel parameters of one operand, and allocates its tile."""

    name: str
    tile: TileOperand
    whole_tile: Tile

    def codes(self, rows: Index, k: int) -> Any:
        """The type of the parameter that takes `QuantizedTensor.codes`."""
        return T.Tensor((rows, self.tile.atom.format.code_bytes(_static_k(k))), "uint8")

    def scales(self, rows: Index, k: int) -> Any:
        """The type of the parameter that takes `QuantizedTensor.scales`."""
        return T.Tensor((KMAJOR_CHUNK.size((rows, self.tile.atom.format.blocks(_static_k(k)))),), "uint8")

    def alloc_shared(self) -> "SharedOperand":
        return SharedOperand(self)


class SharedOperand:
    """One tile of codes and scales in shared memory. `T.Pipelined` gives it a copy for each stage."""

    _stages: tuple[int, ...] = ()
    _stage: tuple[Index, ...] = ()
    """The leading axis of both buffers, and the place on it, where a kernel keeps its own stages."""

    def __init__(self, operand: Operand) -> None:
        self.operand = operand
        tile, stages = operand.tile, self._stages
        self.codes = named(f"{operand.name}_shared", T.alloc_shared((*stages, *tile.codes_shape), "uint8"))
        chunks = *stages, *STAGED_CHUNK.tiles(tile.scales_shape)
        self.scales = named(f"sf{operand.name}_shared", T.alloc_shared((*chunks, _CHUNK_WORDS), "uint32"))
        T.annotate_layout({self.codes: make_swizzled_layout(self.codes)})
        self.source: _Source | None = None

    def load(self, codes: Any, scales: Any, block: Index, k_tile: Index) -> None:
        """Stages tile [block, k_tile] of a quantized matrix. What lies past its edges counts as zero."""
        tile, format = self.operand.tile, self.operand.tile.atom.format
        rows, row_bytes = self._check_parameters(codes, scales)
        blocks = row_bytes // format.block_bytes
        self.source = _Source(block, k_tile, blocks)
        # Seen as a grid of chunks, a tile that overhangs K gets zeros rather than the next rows' scales.
        chunks = T.Tensor((*KMAJOR_CHUNK.tiles((rows, blocks)), _CHUNK_WORDS), "uint32", scales.data)
        first_chunk = block * tile.rows // KMAJOR_CHUNK.tile[0], k_tile * self.scales.shape[-2]
        # Rows that TMA cannot address go by cp.async, and their scales with them: one pipeline, one kind.
        disable_tma = not self.operand.whole_tile.uses_tma(blocks * format.block_size)
        self._copy(codes[block * tile.rows, k_tile * tile.codes_shape[1]], self.codes, disable_tma)
        self._copy(chunks[*first_chunk, 0], self.scales, disable_tma)

    def _copy(self, first: Any, destination: Any, disable_tma: bool) -> None:
        T.evaluate(T.copy(first, destination, disable_tma=disable_tma))

    def _check_parameters(self, codes: Any, scales: Any) -> tuple[Index, int]:
        name, format = self.operand.name, self.operand.tile.atom.format
        if codes.dtype != "uint8" or len(codes.shape) != 2 or not isinstance(codes.shape[1], IntImm):
            raise TypeError(f"declare {codes.name} as mma.{name}.codes(rows, k), not {describe(codes)}")
        rows, row_bytes = codes.shape[0], int(codes.shape[1])
        if row_bytes % format.block_bytes:
            raise ValueError(f"rows of {codes.name} must be whole {format} blocks, not {row_bytes} bytes")
        size = KMAJOR_CHUNK.size((rows, row_bytes // format.block_bytes))
        if (
            scales.dtype != "uint8"
            or len(scales.shape) != 1
            or not Analyzer().can_prove_equal(scales.shape[0], size)
        ):
            raise TypeError(
                f"declare {scales.name} as mma.{name}.scales(rows, k) with the rows and k of {codes.name}, "
                f"not {describe(scales)}"
            )
        return rows, row_bytes


class RegisterOperand:
    """A lane's codes and scale words for the `depth` K steps that are in registers at once."""

    def __init__(self, shared: SharedOperand, depth: int) -> None:
        name, tile = shared.operand.name, shared.operand.tile
        if shared.source is None:
            raise ValueError(f"operand {name} is multiplied before its `load`")
        self._shared, self._stage, self._source, self._tile = shared, shared._stage, shared.source, tile
        word_depth = min(depth, tile.k // tile.atom.k // tile.steps_per_word)
        self._codes = [_alloc_words(f"{name}_local{slot}", tile.registers) for slot in range(depth)]
        self._words = [_alloc_words(f"sf{name}_local{slot}", tile.words) for slot in range(word_depth)]

    def codes(self, step: int) -> Any:
        return self._codes[step % len(self._codes)]

    def words(self, step: int) -> Any:
        return self._words[step // self._tile.steps_per_word % len(self._words)]

    def load(self, step: int) -> None:
        thread = T.get_thread_binding()
        if self._tile.atom.is_widened:
            self._load_widened(thread, step)
        else:
            self._load_matrices(thread, step)
        if step % self._tile.steps_per_word == 0:
            self._load_words(thread, step)

    def _load_matrices(self, thread: Index, step: int) -> None:
        for register in range(0, self._tile.registers, self._tile.load_registers):
            row = self._shared.codes[*self._stage, *self._tile.load_position(thread, step, register)]
            assembly.emit_ldmatrix(row, self.codes(step)[register], self._tile.load_registers)

    def _load_widened(self, thread: Index, step: int) -> None:
        """ldmatrix widens only rows that a sub-byte TMA has padded, which needs K in multiples of 128."""
        size = self._tile.register_bytes
        for register in range(self._tile.registers):
            row, first = self._tile.code_position(thread, step, register)
            # Codes that do not divide a word may end in the next.
            ends = (first, first + size - 1) if REGISTER_BYTES % size else (first,)
            starts = (byte // REGISTER_BYTES * REGISTER_BYTES for byte in ends)
            places = (self._shared.codes[*self._stage, row, start] for start in starts)
            words = [T.access_ptr(place, "r", REGISTER_BYTES) for place in places]
            value = assembly.widen(self._tile.atom, words, first % REGISTER_BYTES)
            T.buffer_store(self.codes(step), value, [register])

    def _load_words(self, thread: Index, step: int) -> None:
        for word in range(self._tile.words):
            offset = self._tile.scale_offset(thread, step, word, self._source.block) // REGISTER_BYTES
            chunk, columns = offset // _CHUNK_WORDS, self._shared.scales.shape[-2]
            value = self._shared.scales[
                *self._stage, chunk // columns, chunk % columns, offset % _CHUNK_WORDS
            ]
            T.buffer_store(self.words(step), self._source.without_padding(value, self._tile, step), [word])


@dataclass(frozen=True)
class _Source:
    """Which tile a `SharedOperand` holds, of a matrix with `blocks` scales in a row."""

    block: Index
    k_tile: Index
    blocks: int

    def without_padding(self, word: Any, tile: TileOperand, step: int) -> Any:
        """`word` with any bytes past K cleared. Their codes are zero, but a NaN times zero is NaN."""
        last_tile, last_block = divmod(self.blocks, tile.scales_shape[1])
        valid = last_block % REGISTER_BYTES
        if valid == 0 or tile.first_block(step) // REGISTER_BYTES != last_block // REGISTER_BYTES:
            return word
        return word & T.Select(self.k_tile == last_tile, T.uint32((1 << 8 * valid) - 1), T.uint32(0xFFFFFFFF))


def _alloc_words(name: str, count: int) -> Any:
    return named(name, T.alloc_local((count,), "uint32"))


def _static_k(k: int) -> int:
    if not isinstance(k, int) or k <= 0:
        raise ValueError(f"k must be a positive int, not {k!r}; only the rows may be dynamic")
    return k
