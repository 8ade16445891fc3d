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
from . import codes as codecs
from .bits import elements_of, variable
from .buffers import describe, named
from .fragments import (
    PIECE,
    TensorScale,
    encode_piece,
    for_each_piece,
    read_elements,
    scale_of_row,
    tile_shape,
)
from .source import guarded, importing

_CHUNK_WORDS = math.prod(KMAJOR_CHUNK.tile) // REGISTER_BYTES

_STORE_IF = guarded(
    "bs_store_if",
    """
template <class Item>
__device__ __forceinline__ void bs_store_if(bool wanted, void* word, int item, Item value) {
  if (wanted) ((Item*)word)[item] = value;
}""",
)


@dataclass(frozen=True)
class Operand:
    """Declares the kernel parameters of one operand, and allocates its tile."""

    name: str
    tile: TileOperand
    whole_tile: Tile

    def codes(self, rows: Index, k: int) -> Any:
        """The type of the parameter that takes `QuantizedTensor.codes`."""
        return T.Tensor((rows, self.tile.atom.format.code_bytes(static_k(k))), "uint8")

    def scales(self, rows: Index, k: int) -> Any:
        """The type of the parameter that takes `QuantizedTensor.scales`."""
        return T.Tensor((KMAJOR_CHUNK.size((rows, self.tile.atom.format.blocks(static_k(k)))),), "uint8")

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
        self.source: Source | None = None
        self.decoded: Any = None
        """Where wgmma finds the tile, once a product has needed it as bfloat16."""

    def load(self, codes: Any, scales: Any, block: Index, k_tile: Index) -> None:
        """Stages tile [block, k_tile] of a quantized matrix. What lies past its edges counts as zero."""
        tile, format = self.operand.tile, self.operand.tile.atom.format
        rows, row_bytes = self._check_parameters(codes, scales)
        blocks = row_bytes // format.block_bytes
        self.source = Source(block, k_tile, blocks)
        # Seen as a grid of chunks, a tile that overhangs K gets zeros rather than the next rows' scales.
        chunks = T.Tensor((*KMAJOR_CHUNK.tiles((rows, blocks)), _CHUNK_WORDS), "uint32", scales.data)
        first_chunk = block * tile.rows // KMAJOR_CHUNK.tile[0], k_tile * self.scales.shape[-2]
        # Rows that TMA cannot address go by cp.async, and their scales with them: one pipeline, one kind.
        disable_tma = not self.operand.whole_tile.uses_tma(blocks * format.block_size)
        self._copy(codes[block * tile.rows, k_tile * tile.codes_shape[1]], self.codes, disable_tma)
        self._copy(chunks[*first_chunk, 0], self.scales, disable_tma)

    def quantize(self, tile: Any, rule: str | None = None, tensor_scale: TensorScale = None) -> None:
        """In place of `load`: takes a fragment or shared tile of floats. All threads call it together.

        NVFP4's `tensor_scale` is a value, by default one, or a vector with one for each row of the tile.
        """
        self._check_tile(tile)
        format, arch = self.operand.tile.atom.format, self.operand.whole_tile.atom.archs[0]
        chosen = format.resolve_rule(rule)
        format.check_tensor_scale(tensor_scale)
        self.source = Source(0, 0, self.operand.tile.scales_shape[1])

        def visit(values: Any, row: Index, k: Index, kept: Any) -> None:
            row_scale = scale_of_row(tensor_scale, row, self.operand.tile.rows)
            words, scale = encode_piece(format, chosen, arch, values, row_scale)
            first, byte = (
                k // PIECE * (PIECE * format.element.bits // 8),
                k // format.block_size % REGISTER_BYTES,
            )
            with importing(_STORE_IF):
                for n, word in enumerate(elements_of(words)):
                    _store_if(kept, self.codes[row, first + REGISTER_BYTES * n], 0, word)
                _store_if(
                    kept & (k % format.block_size == 0),
                    self._scale_place(row, k),
                    byte,
                    T.cast(scale, "uint8"),
                )

        for_each_piece(tile, visit)
        T.evaluate(T.sync_threads())

    def dequantize(self, tile: Any) -> None:
        """Fills a fragment or shared tile of floats with element x block scale."""
        self._check_tile(tile)
        with importing(codecs.SOURCE), T.Parallel(*tile.shape) as index:
            T.buffer_store(tile, T.cast(self._value(*index), tile.dtype), index)

    def scale_word(self, row: Index, k: int) -> Any:
        """The four scales of a row that include the one at `k`, a multiple of the block."""
        tile = self.operand.tile
        return self.staged().without_padding(self._scale_place(row, k), tile, k // tile.atom.k)

    def staged(self) -> "Source":
        if self.source is None:
            raise ValueError(f"operand {self.operand.name} is multiplied before its `load` or `quantize`")
        return self.source

    def _scale_place(self, row: Index, k: Index) -> Any:
        tile, (chunk_rows, chunk_blocks) = self.operand.tile, STAGED_CHUNK.tile
        row += self.staged().block * tile.rows % tile.scales_shape[0]
        word = STAGED_CHUNK.offset((row % chunk_rows, 0), STAGED_CHUNK.tile) // REGISTER_BYTES
        return self.scales[row // chunk_rows, k // tile.atom.format.block_size // chunk_blocks, word]

    def _value(self, row: Index, k: Index) -> Any:
        tile, source = self.operand.tile, self.staged()
        format, block = tile.atom.format, k // tile.atom.format.block_size
        code = variable(self._scale_place(row, k) >> T.cast(8 * (block % REGISTER_BYTES), "uint32") & 0xFF)
        value = read_elements(format.element, self.codes, row, k)[0] * codecs.decode_scale(format.scale, code)
        return T.Select(source.k_tile * tile.scales_shape[1] + block < source.blocks, value, T.float32(0))

    def _check_tile(self, tile: Any) -> None:
        if tile_shape(tile) != (shape := (self.operand.tile.rows, self.operand.tile.k)):
            raise ValueError(
                f"operand {self.operand.name} is {shape[0]} rows by a K of {shape[1]}, and {tile.name} is "
                f"{list(tile.shape)}; give the two the same shape"
            )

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
        self._shared, self._stage, self._source, self._tile = shared, shared._stage, shared.staged(), tile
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
        tile, first_stage = self._tile, [0] * len(self._stage)
        # Added last, the stage leaves the rest of each address for nvcc to hoist out of the main loop.
        skip = self._stage[0] * math.prod(tile.codes_shape) if self._stage else None
        for register in range(0, tile.registers, tile.load_registers):
            row = self._shared.codes[*first_stage, *tile.load_position(thread, step, register)]
            assembly.emit_ldmatrix(row, self.codes(step)[register], tile.load_registers, skip=skip)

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
class Source:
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


def _store_if(wanted: Any, word: Any, item: Index, value: Any) -> None:
    """With no branch that TileLang can see, since it may put a barrier before any store to shared memory."""
    name = f"bs_store_if<unsigned {'char' if value.dtype == 'uint8' else 'int'}>"
    T.evaluate(
        T.call_extern("handle", name, wanted, T.access_ptr(word, "w", 32 // word.dtype.bits), item, value)
    )


def _alloc_words(name: str, count: int) -> Any:
    return named(name, T.alloc_local((count,), "uint32"))


def static_k(k: int) -> int:
    if not isinstance(k, int) or k <= 0:
        raise ValueError(f"k must be a positive int, not {k!r}; only the rows may be dynamic")
    return k
