"""Quantizes a tile of floats, whichever threads hold it.

The tile goes through shared memory a band of rows at a time. From there each thread takes a piece, which is
16 adjacent elements of a row.
"""

from collections.abc import Callable
from typing import Any

import tilelang.language as T
from tvm.arith import Analyzer
from tvm.tirx import Buffer

from ..formats import Format, Quantizer
from ..formats.rules import peak_count
from ..integers import ceil_div, round_up
from ..layouts import Index
from ..tiling.walk import PIECE
from .bits import WARP_LANES, WORD_BITS, fold, variable
from .buffers import alloc_words, check_matrix, describe, has_shape, named
from .quantize import SOURCE, hold_tensor_scale, quantize_block
from .rules import peaks_of
from .source import importing
from .stochastic import Seed, noise
from .team import current_role

_PASS_ELEMENTS = 4096
# Four floats after each piece and eight after each row spread both reads and writes over the banks.
_PIECE_STRIDE, _ROW_PADDING = PIECE + 4, 8

TensorScale = Any
"""This is a number, a float32 expression, or a vector in global or shared memory with a value per row."""

BlockScales = Any
"""This is a number, a float expression, or a matrix in global or shared memory with a float per block."""

Store = Callable[[Any, Any, Index, Index, Any], None]
"""This takes a piece's words, its scale's bits, its row and column in the tile, and whether to keep it."""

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


def for_each_piece(tile: Any, visit: Visitor, transposed: bool = False) -> None:
    """Calls `visit` for each piece of `tile` or of its transpose. Adjacent lanes get adjacent pieces."""
    threads = _whole_warps()
    _visit_in_passes(tile, transposed, _alloc_scratch(tile, transposed), threads, visit)


def quantize_tile(
    quantizer: Quantizer,
    arch: str,
    tile: Any,
    store: Store,
    tensor_scale: TensorScale = None,
    *,
    seed: Seed = None,
    block_scales: BlockScales = None,
    origin: tuple[Index, Index] = (0, 0),
    shape: tuple[Index, Index] | None = None,
) -> None:
    """Does all that `quantizer` asks to a tile of whole blocks, and stores each piece. All threads call it.

    The tile starts at `origin` of a larger input, which places its random bits. If that input's `shape` is
    given, what lies past it counts as zero, and the given scales are the input's rather than the tile's.
    """
    quantizer.check_inputs(tensor_scale, seed, block_scales)
    check_whole_blocks(quantizer, tile, origin)
    threads, scratch = _whole_warps(), _alloc_scratch(tile, quantizer.transposed)
    (top, left), extent = quantizer.oriented(*origin), quantizer.oriented(*shape or tile_shape(tile))
    first = (0, 0) if shape is None else (top, left)
    shared = None
    if quantizer.block_rows > 1:
        shared = _shared_peaks(quantizer, tile, scratch, (extent[0] - first[0], extent[1] - first[1]))

    def visit(values: Any, row: Index, k: Index, kept: Any) -> None:
        place = first[0] + row, first[1] + k
        row_scale = scale_of_row(tensor_scale, place[0], extent[0], quantizer.block_rows)
        zero_past(values, place[1], extent[1], quantizer.format.block_size)
        peaks = None
        if shared is not None:
            peaks = [shared[i, row // quantizer.block_rows, k // PIECE] for i in range(int(shared.shape[0]))]
        given = scale_of_block(quantizer, block_scales, place, extent)
        inputs = {"seed": seed, "place": (top + row, left + k), "block_scale": given, "peaks": peaks}
        store(*encode_piece(quantizer, None, arch, values, row_scale, **inputs), row, k, kept)

    _visit_in_passes(tile, quantizer.transposed, scratch, threads, visit)


def check_whole_blocks(quantizer: Quantizer, tile: Any, origin: tuple[Index, Index]) -> None:
    format, block, block_rows = quantizer.format, quantizer.format.block_size, quantizer.block_rows
    (rows, columns), (top, left) = quantizer.oriented(*tile_shape(tile)), quantizer.oriented(*origin)
    (lines, others), long = quantizer.oriented("rows", "columns"), quantizer.oriented("wide", "tall")[0]
    if columns % block:
        raise ValueError(
            f"{lines} of {tile.name} must be whole {format} blocks of {block}, not {columns} "
            f"elements; make them {round_up(columns, block)} {long}"
        )
    if rows % block_rows:
        raise ValueError(
            f"{block_rows} {lines} share a scale, so {tile.name} must have a multiple of that, not {rows}"
        )
    if _is_never_a_multiple(left, block):
        raise ValueError(f"a tile must start on a {format} block of {block}, not at {left} {others} in")
    if _is_never_a_multiple(top, block_rows):
        raise ValueError(f"{block_rows} {lines} share a scale, so a tile cannot start {top} {lines} in")


def zero_past(values: Any, col: Index, k: Index, block: int) -> None:
    """Zeroes the part of a piece from `col` on that pads the last block of a row of `k`."""
    if not isinstance(k, int) or k % block:
        with T.unroll(PIECE) as i:
            T.buffer_store(values, T.Select(col + i < k, values[i], T.float32(0)), [i])


def scale_of_block(
    quantizer: Quantizer, scales: BlockScales, place: tuple[Index, Index], shape: tuple[Index, Index]
) -> Any:
    """Gives the scale that the caller chose for the element at `place` in a result of `shape`, if any."""
    if not isinstance(scales, Buffer):
        return None if scales is None else T.cast(scales, "float32")
    sizes = quantizer.block_rows, quantizer.format.block_size
    grid = [ceil_div(extent, size) for extent, size in zip(shape, sizes, strict=True)]
    if "float" not in str(scales.dtype) or not _is_readable(scales, grid):
        raise TypeError(
            f"block_scales must be one value, or floats of shape {grid} in global or shared memory, not "
            f"{describe(scales)} in {scales.scope()} memory"
        )
    index = (T.min(at // size, count - 1) for at, size, count in zip(place, sizes, grid, strict=True))
    return T.cast(scales[*index], "float32")


def scale_of_row(tensor_scale: TensorScale, row: Index, rows: Index, block_rows: int = 1) -> Any:
    if not isinstance(tensor_scale, Buffer):
        return tensor_scale
    if block_rows > 1:
        raise ValueError(
            f"rows that share scales share a tensor scale too; pass one, as {tensor_scale.name}[0]"
        )
    if not _is_readable(tensor_scale, [rows]):
        raise TypeError(
            f"tensor_scale must be one value, such as {tensor_scale.name}[0], or {rows} of them in global or "
            f"shared memory, not {describe(tensor_scale)} in {tensor_scale.scope()} memory"
        )
    return tensor_scale[T.min(row, rows - 1)]


def encode_piece(
    format: Format | Quantizer,
    rule: str | Quantizer | None,
    arch: str,
    values: Any,
    tensor_scale: Any,
    *,
    seed: Seed = None,
    place: tuple[Index, Index] | None = None,
    block_scale: Any = None,
    peaks: list[Any] | None = None,
) -> tuple[Any, Any]:
    """Gives a uint32 local with the codes of a piece, and the bits of its block's scale.

    Stochastic rounding needs a `seed`, and the piece's `place` in the result. See `quantize_block`.
    """
    quantizer = Quantizer.of(format, rule)
    words = alloc_words("words", PIECE * quantizer.format.element.bits // WORD_BITS)
    with importing(SOURCE):
        T.buffer_store(words, T.uint32(0), [0])
    held = bits = None
    if quantizer.format.has_tensor_scale:
        held = hold_tensor_scale(T.cast(1.0 if tensor_scale is None else tensor_scale, "float32"))
    if seed is not None:
        if place is None:
            raise ValueError("a seed needs the piece's row and column; pass them as place=")
        bits = noise(seed, *place, PIECE)
    inputs = {"noise": bits, "block_scale": block_scale, "peaks": peaks}
    return words, quantize_block(quantizer, None, arch, values, held, words, **inputs)


def _whole_warps() -> int:
    if role := current_role():
        return role.team.threads
    threads, *others = T.get_thread_extents()
    if threads % WARP_LANES or max(others) > 1:
        raise ValueError(
            f"quantizing needs whole warps: make T.Kernel's threads one multiple of {WARP_LANES}, "
            f"not {(threads, *others) if max(others) > 1 else threads}"
        )
    return int(threads)


def _is_readable(buffer: Any, shape: list[Index]) -> bool:
    """Tells whether a buffer has that shape, and lies where any thread can read it."""
    return has_shape(buffer, shape) and not buffer.scope().startswith("local")


def _is_never_a_multiple(index: Index, size: int) -> bool:
    return index % size != 0 if isinstance(index, int) else Analyzer().can_prove(index % size != 0)


def _shape_of(tile: Any, transposed: bool) -> tuple[int, int]:
    rows, columns = tile_shape(tile)
    return (columns, rows) if transposed else (rows, columns)


def _alloc_scratch(tile: Any, transposed: bool) -> Any:
    rows, columns = _shape_of(tile, transposed)
    band = max(each for each in range(1, max(1, _PASS_ELEMENTS // columns) + 1) if rows % each == 0)
    return named("pieces_shared", T.alloc_shared((band, _column(columns) + _ROW_PADDING), "float32"))


def _column(k: Index) -> Index:
    return k // PIECE * _PIECE_STRIDE + k % PIECE


@T.macro
def _stage_band(tile: Any, transposed: bool, scratch: Any, turn: Any) -> None:
    band = int(scratch.shape[0])
    T.sync_threads()
    for i, j in T.Parallel(*tile_shape(tile)):
        if transposed:
            if j // band == turn:
                scratch[j % band, _column(i)] = tile[i, j]
        elif i // band == turn:
            scratch[i % band, _column(j)] = tile[i, j]
    T.sync_threads()


@T.macro
def _shared_peaks(quantizer: Quantizer, tile: Any, scratch: Any, left: tuple[Index, Index]) -> Any:
    """Finds the peaks of each piece's column in each run of `block_rows` rows, in a pass of its own.

    Only the rows and columns that are `left` of the input count.
    """
    format, height, band = quantizer.format, quantizer.block_rows, int(scratch.shape[0])
    rows, columns = _shape_of(tile, quantizer.transposed)
    count, across = peak_count(format), columns // PIECE
    of_piece = T.alloc_shared((count, rows, across), "uint32")
    shared = T.alloc_shared((count, rows // height, across), "uint32")
    values = T.alloc_local((PIECE,), "float32")
    for turn in T.serial(rows // band):
        _stage_band(tile, quantizer.transposed, scratch, turn)
        with importing(SOURCE):
            for row, piece in T.Parallel(band, across):
                for i in T.unroll(PIECE):
                    inside = (turn * band + row < left[0]) & (piece * PIECE + i < left[1])
                    values[i] = T.Select(inside, scratch[row, piece * _PIECE_STRIDE + i], T.float32(0))
                for which, peak in tuple(enumerate(peaks_of(format, values))):
                    of_piece[which, turn * band + row, piece] = peak
    T.sync_threads()
    for which, run, piece in T.Parallel(*shared.shape):
        column = [of_piece[which, run * height + row, piece] for row in range(height)]
        shared[which, run, piece] = variable(fold(T.max, column))
    return shared


@T.macro
def _visit_in_passes(tile: Any, transposed: bool, scratch: Any, threads: int, visit: Visitor) -> None:
    rows, columns = _shape_of(tile, transposed)
    band, across = int(scratch.shape[0]), columns // PIECE
    values = T.alloc_local((PIECE,), "float32")
    for turn in T.serial(rows // band):
        _stage_band(tile, transposed, scratch, turn)
        for lap in T.serial(T.ceildiv(band * across, threads)):
            # Ahead of a pipelined loop its loading threads come here too, and TileLang would not expect them.
            thread = variable(T.cast(T.get_thread_binding(), "uint32"))
            piece = T.cast(lap * threads, "uint32") + thread
            row, column = T.cast(piece // across % band, "int32"), T.cast(piece % across * PIECE, "int32")
            for i in T.vectorized(PIECE):
                values[i] = scratch[row, _column(column) + i]
            visit(values, turn * band + row, column, thread < threads and piece < band * across)
