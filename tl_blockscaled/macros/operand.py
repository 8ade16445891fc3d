"""A or B of a `BlockMma`, on its way from global memory through shared memory to registers."""

import math
from dataclasses import dataclass
from typing import Any

import tilelang.language as T
from tilelang.layout import make_swizzled_layout
from tvm.arith import Analyzer
from tvm.script.ir_builder import IRBuilder
from tvm.tirx import IntImm

from ..atoms.atom import REGISTER_BYTES
from ..layouts import KMAJOR_CHUNK, STAGED_CHUNK, Index
from ..tiling import TileOperand
from ..tiling.operand import LOAD_REGISTERS, MATRIX_ROW_BYTES

_CHUNK_WORDS = math.prod(KMAJOR_CHUNK.tile) // REGISTER_BYTES
_TMA_ROW_ALIGNMENT = 16


@dataclass(frozen=True)
class Operand:
    """Declares the kernel parameters of one operand, and allocates its tile."""

    name: str
    tile: TileOperand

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

    def __init__(self, operand: Operand) -> None:
        self.operand = operand
        tile = operand.tile
        self.codes = named(f"{operand.name}_shared", T.alloc_shared(tile.codes_shape, "uint8"))
        chunks = STAGED_CHUNK.tiles(tile.scales_shape)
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
        first_chunk = block * tile.rows // KMAJOR_CHUNK.tile[0], k_tile * self.scales.shape[1]
        # Rows that TMA cannot address go by cp.async, and their scales with them: one pipeline, one kind.
        disable_tma = not tma_can_load(row_bytes)
        _copy(codes[block * tile.rows, k_tile * tile.codes_shape[1]], self.codes, disable_tma)
        _copy(chunks[*first_chunk, 0], self.scales, disable_tma)

    def _check_parameters(self, codes: Any, scales: Any) -> tuple[Index, int]:
        name, format = self.operand.name, self.operand.tile.atom.format
        if codes.dtype != "uint8" or len(codes.shape) != 2 or not isinstance(codes.shape[1], IntImm):
            raise TypeError(f"declare {codes.name} as mma.{name}.codes(rows, k), not {_describe(codes)}")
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
                f"not {_describe(scales)}"
            )
        return rows, row_bytes


class RegisterOperand:
    """A lane's codes and scale words for one K step."""

    def __init__(self, shared: SharedOperand, slot: int) -> None:
        self._shared, self._tile = shared, shared.operand.tile
        name = shared.operand.name
        self.codes = named(f"{name}_local{slot}", T.alloc_local((self._tile.registers,), "uint32"))
        self.words = named(f"sf{name}_local{slot}", T.alloc_local((self._tile.words,), "uint32"))

    def load(self, step: int) -> None:
        thread, source = T.get_thread_binding(), self._shared.source
        if source is None:
            raise ValueError(f"operand {self._shared.operand.name} is multiplied before its `load`")
        for register in range(0, self._tile.registers, LOAD_REGISTERS):
            row = self._shared.codes[self._tile.load_position(thread, step, register)]
            into = T.access_ptr(self.codes[register], "w", extent=LOAD_REGISTERS)
            address = T.access_ptr(row, "r", extent=MATRIX_ROW_BYTES)
            T.evaluate(T.ptx_ldmatrix(T.bool(False), LOAD_REGISTERS, address, into))
        for word in range(self._tile.words):
            offset = self._tile.scale_offset(thread, step, word, source.block) // REGISTER_BYTES
            chunk, columns = offset // _CHUNK_WORDS, self._shared.scales.shape[1]
            value = self._shared.scales[chunk // columns, chunk % columns, offset % _CHUNK_WORDS]
            T.buffer_store(self.words, source.without_padding(value, self._tile, step), [word])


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


def tma_can_load(row_bytes: int) -> bool:
    return row_bytes % _TMA_ROW_ALIGNMENT == 0


def named(name: str, buffer: Any) -> Any:
    """`buffer`, under a name that generated source will show."""
    return IRBuilder.name(name, buffer)


def _copy(source: Any, destination: Any, disable_tma: bool) -> None:
    T.evaluate(T.copy(source, destination, disable_tma=disable_tma))


def _static_k(k: int) -> int:
    if not isinstance(k, int) or k <= 0:
        raise ValueError(f"k must be a positive int, not {k!r}; only the rows may be dynamic")
    return k


def _describe(buffer: Any) -> str:
    return f"{buffer.dtype} {list(buffer.shape)}"
