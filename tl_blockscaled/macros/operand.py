"""Takes A or B of a `BlockMma` from global memory through shared memory to registers."""

import math
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Self

import tilelang.language as T
from tilelang.layout import make_swizzled_layout
from tvm.tirx import IntImm

from ..atoms.operand import REGISTER_BYTES
from ..layouts import KMAJOR_CHUNK, STAGED_CHUNK, Index
from ..tiling import Tile, TileOperand
from ..tiling.walk import PIECE
from . import codes as codecs
from . import roles
from .bits import WARP_LANES, elements_of, variable
from .buffers import describe, is_like, named
from .fragments import TensorScale, encode_piece, for_each_piece, read_elements, scale_of_row, tile_shape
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
        """Gives the type of the parameter that takes `QuantizedTensor.codes`."""
        return T.Tensor((rows, self.tile.atom.format.code_bytes(static_k(k))), "uint8")

    def scales(self, rows: Index, k: int) -> Any:
        """Gives the type of the parameter that takes `QuantizedTensor.scales`."""
        return T.Tensor((KMAJOR_CHUNK.size((rows, self.tile.atom.format.blocks(static_k(k)))),), "uint8")

    def alloc_shared(self) -> "SharedOperand":
        return self.alloc_stages()

    def alloc_stages(self, *stages: int) -> "SharedOperand":
        """Allocates the tile. A count adds a leading axis of stages, which the kernel pipelines itself."""
        return SharedOperand(self, stages)


class SharedOperand:
    """Holds one tile of codes and scales in shared memory. `T.Pipelined` gives it a copy for each stage."""

    is_loaded = False
    """This tells whether any `load` or `quantize` has been traced."""
    stage: tuple[Index, ...] = ()
    """If a kernel keeps its own stages, this is the one in use."""

    def __init__(self, operand: Operand, stages: tuple[int, ...]) -> None:
        self.operand, name, tile = operand, operand.name, operand.tile
        self.codes = named(f"{name}_shared", T.alloc_shared((*stages, *tile.codes_shape), "uint8"))
        chunks = *stages, *STAGED_CHUNK.tiles(tile.scales_shape)
        self.scales = named(f"sf{name}_shared", T.alloc_shared((*chunks, _CHUNK_WORDS), "uint32"))
        T.annotate_layout({self.codes: make_swizzled_layout(self.codes)})
        self._place = _Place(name, tile)
        self.decoded: Any = None
        """wgmma finds the tile here, once a product has needed it as bfloat16."""

    def at(self, stage: Index) -> Self:
        """Selects `stage` among the stages that the kernel keeps."""
        self.stage = (stage,)
        return self

    def load(self, codes: Any, scales: Any, block: Index, k_tile: Index) -> None:
        """Stages tile [block, k_tile] of a quantized matrix. What lies past its edges counts as zero."""
        copies = self._copies(codes, scales, block, k_tile)
        # Rows that TMA cannot address go by cp.async, and their scales with them: one pipeline, one kind.
        uses_tma = self.operand.whole_tile.uses_tma(self._k_of(codes))
        for first, destination in copies:
            T.evaluate(T.copy(first, destination, disable_tma=not uses_tma))
        self.expect(codes, scales, block, k_tile)

    def start_load(self, barrier: Any, codes: Any, scales: Any, block: Index, k_tile: Index) -> None:
        """Does a producer's half of `load`, in which its whole warp starts TMA's copies to `stage`."""
        for first, destination in self._copies(codes, scales, block, k_tile):
            box = list(destination.shape)[1:]
            source = first.buffer[*(slice(at, at + n) for at, n in zip(first.indices, box, strict=True))]
            target = destination[*self.stage, *(slice(0, n) for n in box)]
            T.evaluate(T.tma_copy(source, target, barrier=barrier, leader_scope_threads=WARP_LANES))

    def expect(self, codes: Any, scales: Any, block: Index, k_tile: Index) -> None:
        """Does a consumer's half of `load`, which notes where this tile's scales lie in the staged chunks."""
        self.is_loaded = True
        self._place.note(block, k_tile, self.operand.tile.atom.format.blocks(self._k_of(codes)))

    def quantize(self, tile: Any, rule: str | None = None, tensor_scale: TensorScale = None) -> None:
        """Stages a fragment or shared tile of floats, in place of `load`. All threads call it together.

        NVFP4's `tensor_scale` is a value, by default one, or a vector with one for each row of the tile.
        """
        self._check_tile(tile)
        format, arch = self.operand.tile.atom.format, self.operand.whole_tile.atom.archs[0]
        chosen = format.resolve_rule(rule)
        format.check_tensor_scale(tensor_scale)
        self.is_loaded = True
        self._place.note(0, 0, self.operand.tile.scales_shape[1])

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
                    self._staged_word(row, k),
                    byte,
                    T.cast(scale, "uint8"),
                )

        for_each_piece(tile, visit)
        T.evaluate(T.sync_threads())

    def dequantize(self, tile: Any) -> None:
        """Fills a fragment or shared tile of floats with element x block scale."""
        self._check_tile(tile)
        self.check_loaded()
        with self._reading(), importing(codecs.SOURCE), T.Parallel(*tile.shape) as index:
            T.buffer_store(tile, T.cast(self._value(*index), tile.dtype), index)

    def scale_word(self, row: Index, k: Index) -> Any:
        """Gives the word of four scales of a row that includes the scale at `k`."""
        word = self._staged_word(self._place.first_row + row, k)
        return self._place.without_padding(word, k // self.operand.tile.atom.format.block_size)

    def lane_scale_word(self, thread: Index, step: int, word: int) -> Any:
        """Gives scale word number `word`, which a thread hands to the MMAs of a K step."""
        tile, columns = self.operand.tile, self.scales.shape[-2]
        offset = tile.scale_offset(thread, step, word, self._place.first_row) // REGISTER_BYTES
        chunk = offset // _CHUNK_WORDS
        value = self.scales[*self.stage, chunk // columns, chunk % columns, offset % _CHUNK_WORDS]
        return self._place.without_padding(value, tile.first_block(step))

    def check_loaded(self) -> None:
        if not self.is_loaded:
            raise ValueError(f"operand {self.operand.name} is multiplied before its `load` or `quantize`")

    def _reading(self) -> AbstractContextManager[Any]:
        return roles.reading()

    def _copies(self, codes: Any, scales: Any, block: Index, k_tile: Index) -> list[tuple[Any, Any]]:
        """Lists the first element of each box in global memory, with the buffer that the box goes to."""
        tile = self.operand.tile
        rows, row_bytes = self._check_parameters(codes, scales)
        # Seen as a grid of chunks, a tile that overhangs K gets zeros rather than the next rows' scales.
        grid = KMAJOR_CHUNK.tiles((rows, row_bytes // tile.atom.format.block_bytes))
        chunks = T.Tensor((*grid, _CHUNK_WORDS), "uint32", scales.data)
        return [
            (codes[block * tile.rows, k_tile * tile.codes_shape[1]], self.codes),
            (
                chunks[block * tile.rows // KMAJOR_CHUNK.tile[0], k_tile * self.scales.shape[-2], 0],
                self.scales,
            ),
        ]

    def _k_of(self, codes: Any) -> int:
        return int(codes.shape[1]) * 8 // self.operand.tile.atom.format.element.bits

    def _staged_word(self, row: Index, k: Index) -> Any:
        (chunk_rows, chunk_blocks), format = STAGED_CHUNK.tile, self.operand.tile.atom.format
        word = STAGED_CHUNK.offset((row % chunk_rows, 0), STAGED_CHUNK.tile) // REGISTER_BYTES
        return self.scales[row // chunk_rows, k // format.block_size // chunk_blocks, word]

    def _value(self, row: Index, k: Index) -> Any:
        format = self.operand.tile.atom.format
        shift = T.cast(8 * (k // format.block_size % REGISTER_BYTES), "uint32")
        scale = codecs.decode_scale(format.scale, variable(self.scale_word(row, k) >> shift & 0xFF))
        return read_elements(format.element, self.codes, row, k)[0] * scale

    def _check_tile(self, tile: Any) -> None:
        if tile_shape(tile) != (shape := (self.operand.tile.rows, self.operand.tile.k)):
            raise ValueError(
                f"operand {self.operand.name} is {shape[0]} rows by a K of {shape[1]}, and {tile.name} is "
                f"{list(tile.shape)}; give the two the same shape"
            )

    def _check_parameters(self, codes: Any, scales: Any) -> tuple[Index, int]:
        name, format = self.operand.name, self.operand.tile.atom.format
        if codes.dtype != "uint8" or len(codes.shape) != 2 or not isinstance(codes.shape[1], IntImm):
            raise TypeError(f"declare {codes.name} as mma.{name}.codes(rows, k), not {describe(codes)}")
        rows, row_bytes = codes.shape[0], int(codes.shape[1])
        if row_bytes % format.block_bytes:
            raise ValueError(f"rows of {codes.name} must be whole {format} blocks, not {row_bytes} bytes")
        if not is_like(scales, self.operand.scales(rows, self._k_of(codes))):
            raise TypeError(
                f"declare {scales.name} as mma.{name}.scales(rows, k) with the rows and k of {codes.name}, "
                f"not {describe(scales)}"
            )
        return rows, row_bytes


class _Place:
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

    def without_padding(self, word: Any, block: Index) -> Any:
        """Clears any bytes past K from the word of that block. Their codes are zero, but 0 x NaN is NaN."""
        is_last = self._held[self._LAST_WORD] == block // REGISTER_BYTES
        return word & T.cast(T.Select(is_last, self._held[self._LAST_MASK], -1), "uint32")


def _store_if(wanted: Any, word: Any, item: Index, value: Any) -> None:
    """Stores with no branch that TileLang can see, since it may put a barrier before any shared store."""
    name = f"bs_store_if<unsigned {'char' if value.dtype == 'uint8' else 'int'}>"
    T.evaluate(
        T.call_extern("handle", name, wanted, T.access_ptr(word, "w", 32 // word.dtype.bits), item, value)
    )


def static_k(k: int) -> int:
    if not isinstance(k, int) or k <= 0:
        raise ValueError(f"k must be a positive int, not {k!r}; only the rows may be dynamic")
    return k
