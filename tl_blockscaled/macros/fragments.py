"""Converts between a tile of floats, whichever threads hold it, and packed codes."""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tvm.arith import Analyzer
from tvm.tirx import Buffer

from ..formats import Element, Format
from ..layouts import Index
from ..tiling.walk import PIECE
from .bits import WARP_LANES, WORD_BITS, variable
from .buffers import check_matrix, describe, named
from .codes import decode_words
from .quantize import SOURCE, hold_tensor_scale, quantize_block
from .source import importing

_PASS_ELEMENTS = 4096
# Four floats after each piece and eight after each row spread both reads and writes over the banks.
_PIECE_STRIDE, _ROW_PADDING = PIECE + 4, 8

TensorScale = Any
"""This is a number, a float32 expression, or a vector in global or shared memory with a value per row."""

Visitor = Callable[[Any, Index, Index, Any], None]
"""A visitor takes a piece's float32 local, its row and first column in the tile, and whether to keep it."""


def tile_shape(tile: Any) -> tuple[int, int]:
    check_matrix(tile)
    if "float" not in str(tile.dtype) or not tile.scope().startswith(("local.fragment", "shared")):
        raise TypeError(
            f"{tile.name} must be floats in a fragment or in shared memory, not {describe(tile)} in "
            f"{tile.scope()} memory; T.copy it to a T.alloc_fragment"
        )
    return int(tile.shape[0]), int(tile.shape[1])


def for_each_piece(tile: Any, visit: Visitor) -> None:
    """Deals `tile` out to the block's threads, adjacent pieces to adjacent lanes. Whole warps visit."""
    shape, (threads, *others) = tile_shape(tile), T.get_thread_extents()
    if threads % WARP_LANES or max(others) > 1:
        raise ValueError(
            f"quantizing needs whole warps: make T.Kernel's threads one multiple of {WARP_LANES}, "
            f"not {(threads, *others) if max(others) > 1 else threads}"
        )
    scratch = named("pieces_shared", T.alloc_shared(_scratch_shape(shape), "float32"))
    _visit_in_passes(tile, scratch, shape, int(threads), visit)


def scale_of_row(tensor_scale: TensorScale, row: Index, rows: Index) -> Any:
    if not isinstance(tensor_scale, Buffer):
        return tensor_scale
    shape = tensor_scale.shape
    if (
        len(shape) != 1
        or tensor_scale.scope().startswith("local")
        or not Analyzer().can_prove_equal(shape[0], rows)
    ):
        raise TypeError(
            f"tensor_scale must be one value, such as {tensor_scale.name}[0], or {rows} of them in global or "
            f"shared memory, not {describe(tensor_scale)} in {tensor_scale.scope()} memory"
        )
    return tensor_scale[T.min(row, rows - 1)]


def encode_piece(format: Format, rule: str, arch: str, values: Any, tensor_scale: Any) -> tuple[Any, Any]:
    """Gives a uint32 local with the codes of a piece, and the bits of its block's scale."""
    words = named("words", T.alloc_local((PIECE * format.element.bits // WORD_BITS,), "uint32"))
    with importing(SOURCE):
        T.buffer_store(words, T.uint32(0), [0])
    held = None
    if format.has_tensor_scale:
        held = hold_tensor_scale(T.cast(1.0 if tensor_scale is None else tensor_scale, "float32"))
    return words, quantize_block(format, rule, arch, values, held, words)


def read_elements(kind: Element, codes: Any, row: Index, k: Index, count: int = 1) -> list[Any]:
    """Reads one element or a pair as float32, at a multiple of `count` in a matrix of packed bytes."""
    first, bits = k * kind.bits // 8, count * kind.bits
    window = T.cast(codes[row, first], "uint32")
    if 8 % bits:
        window |= T.cast(codes[row, (k * kind.bits + bits - 1) // 8], "uint32") << 8
    return decode_words(kind, [window >> T.cast(k * kind.bits % 8, "uint32")], count)


def _scratch_shape(shape: tuple[int, int]) -> tuple[int, int]:
    rows, columns = shape
    most = max(1, _PASS_ELEMENTS // columns)
    return max(each for each in range(1, most + 1) if rows % each == 0), _column(columns) + _ROW_PADDING


def _column(k: Index) -> Index:
    return k // PIECE * _PIECE_STRIDE + k % PIECE


@T.macro
def _visit_in_passes(tile: Any, scratch: Any, shape: tuple[int, int], threads: int, visit: Visitor) -> None:
    band, across = int(scratch.shape[0]), shape[1] // PIECE
    values = T.alloc_local((PIECE,), "float32")
    for turn in T.serial(shape[0] // band):
        T.sync_threads()
        for i, j in T.Parallel(*shape):
            if i // band == turn:
                scratch[i % band, _column(j)] = tile[i, j]
        T.sync_threads()
        for lap in T.serial(T.ceildiv(band * across, threads)):
            # Ahead of a pipelined loop its loading threads come here too, and TileLang would not expect them.
            thread = variable(T.cast(T.get_thread_binding(), "uint32"))
            piece = T.cast(lap * threads, "uint32") + thread
            row, column = T.cast(piece // across % band, "int32"), T.cast(piece % across * PIECE, "int32")
            for i in T.vectorized(PIECE):
                values[i] = scratch[row, _column(column) + i]
            visit(values, turn * band + row, column, thread < threads and piece < band * across)
