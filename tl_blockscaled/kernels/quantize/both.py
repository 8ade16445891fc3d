"""Builds the quantizer that reads a matrix once, and writes it and its transpose. No size is compiled in.

A block takes a square, which is whole chunks of scales either way.
"""

from typing import Any

import tilelang.language as T
import torch

from ...formats import Format, Quantizer
from ...formats.quantizer import ROTATION_SIGNS
from ...layouts import KMAJOR_CHUNK
from ...macros.bits import WORD_BITS, WORD_BYTES, elements_of, fold, variable
from ...macros.quantize import SOURCE, hold_tensor_scale, largest_finite, peak_of, quantize_block
from ...macros.stochastic import NoiseOfColumns, kept
from ...macros.stores import store_words
from ...specs.operands import dtype_name
from ...specs.quantize import BothSpec
from ...tiling.walk import PIECE
from .blocks import raise_tensor_scale
from .row_steps import rotate
from .square import PIECES, SIDE, Square, load_square, share_cell_peaks
from .walk import wide

_THREADS_PER_SM = 640
"""This limits their registers, so that some blocks load while the others encode."""
_LINE_STEP = KMAJOR_CHUNK.offset((1, 0), KMAJOR_CHUNK.tile)
# TileLang cannot tell that the threads' stores of scales are apart, and would put a barrier before each.
_PASSES = {"tl.disable_safe_memory_legalize": True, "tl.disable_thread_storage_sync": True}


class Result:
    """Holds what a thread needs to write its share of one result. Everything is in that result's terms."""

    def __init__(
        self,
        quantizer: Quantizer,
        arch: str,
        is_staged: bool,
        shape: tuple[Any, Any],
        corner: tuple[Any, Any],
        line: Any,
        seed: Any,
        tensor_scale: Any,
        Codes: Any,
        Scales: Any,
    ) -> None:
        """`line` is the first of the square's lines of which this thread takes a piece."""
        self.quantizer, self.arch, format = quantizer, arch, quantizer.format
        self.tensor_scale, self.Codes, self.Scales, self.line = tensor_scale, Codes, Scales, line
        self.staged = T.alloc_shared((SIDE * self.blocks,), "uint8") if is_staged else None
        """The scales wait here, to be stored as whole chunks."""
        scales, first = (shape[0], format.blocks(shape[1])), corner[1] // format.block_size
        self.first_scale = KMAJOR_CHUNK.offset((wide(corner[0]), first), scales)
        self.scale_bytes = T.min(self.blocks, KMAJOR_CHUNK.padded_shape(scales)[1] - first) * SIDE
        """The square's chunks lie end to end, and the last may lie past the result's."""
        self.row = kept(corner[0] + line)
        self.piece = kept(corner[1] // PIECE + T.get_thread_binding() % PIECES)
        self.noise = NoiseOfColumns(seed, self.piece * PIECE, PIECE) if quantizer.is_stochastic else None
        pieces = format.padded(shape[1]) // PIECE
        self.lines_left = kept(T.Select(self.piece < pieces, shape[0] - self.row, 0))

    @property
    def blocks(self) -> int:
        """Counts those of a line of the square."""
        return SIDE // self.quantizer.format.block_size


def quantize_both_kernel(spec: BothSpec, arch: str) -> Any:
    """Each result has the last five parameters of `quantize_kernel`. The transpose's seed is `~Seed`."""
    square = Square.of(dtype_name(spec.dtype), spec.aligned)
    first, second = spec.quantizers
    rows, k = square.rows, square.k
    row_bytes, column_bytes = T.dynamic("row_bytes"), T.dynamic("column_bytes")
    row_scales, column_scales = T.dynamic("row_scales", "int64"), T.dynamic("column_scales", "int64")
    shares_rows = max(first.block_rows, second.block_rows) > 1
    # A square of float32 takes all the shared memory that some GPUs give a block.
    is_staged = square.per_word > 1

    @T.prim_func
    def quantize_both(
        X: square.type,  # type: ignore[name-defined]
        Seed: T.Tensor((1,), "int64"),  # type: ignore[valid-type]
        number: T.float32,
        Given: T.Tensor((1,), "float32"),  # type: ignore[valid-type]
        Used: T.Tensor((1,), "float32"),  # type: ignore[valid-type]
        Codes: T.Tensor((rows, row_bytes), "uint8"),  # type: ignore[valid-type]
        Scales: T.Tensor((row_scales,), "uint8"),  # type: ignore[valid-type]
        number_t: T.float32,
        GivenT: T.Tensor((1,), "float32"),  # type: ignore[valid-type]
        UsedT: T.Tensor((1,), "float32"),  # type: ignore[valid-type]
        CodesT: T.Tensor((k, column_bytes), "uint8"),  # type: ignore[valid-type]
        ScalesT: T.Tensor((column_scales,), "uint8"),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(_PASSES)
        with T.Kernel(square.grid, threads=square.threads) as block:
            T.import_source(SOURCE)
            T.annotate_min_blocks_per_sm(_THREADS_PER_SM // square.threads)
            shared, values = square.alloc(), T.alloc_local((PIECE,), "float32")
            cells = T.alloc_shared((PIECES, PIECES), "uint32") if shares_rows else None
            top, left = square.corner(block)
            T.pdl_sync()
            T.pdl_trigger()
            held = load_square(square, X, top, left, shared)
            seed = variable(Seed[0]) if first.is_stochastic or second.is_stochastic else None
            scale, scale_t = (
                _tensor_scale(first, number, Given, Used, block),
                _tensor_scale(second, number_t, GivenT, UsedT, block),
            )
            if shares_rows:
                share_cell_peaks(square, _peak_of_words(square, first.format, held, values), cells)
            T.sync_threads()
            along = Result(
                first, arch, is_staged, (rows, k), (top, left), square.first_row(), seed, scale, Codes, Scales
            )
            for turn in T.serial(square.rows_each // 2):
                # Two pieces share the loop's costs, and some of their noise's arithmetic.
                for which in T.unroll(2):
                    square.read_row(shared, 2 * turn + which, values)
                    _quantize_piece(along, 2 * turn + which, values, cells, False)
            if shares_rows:
                # The second result's scales may be given the memory of `cells`.
                T.sync_threads()
            column, seed_t = square.first_word() * square.per_word, None if seed is None else ~seed
            down = Result(
                second, arch, is_staged, (k, rows), (left, top), column, seed_t, scale_t, CodesT, ScalesT
            )
            for turn in T.serial(square.words_each):
                words = square.read_columns(shared, turn)
                for which in tuple(range(square.per_word)):
                    square.widen_column(words, which, values)
                    if spec.rotates:
                        rotate(values, PIECE, ROTATION_SIGNS)
                    _quantize_piece(down, turn * square.per_vector + which, values, cells, True)
            if is_staged:
                T.sync_threads()
                _store_scales(along, square.threads)
                _store_scales(down, square.threads)

    return quantize_both


def both_tensor_scales_kernel(
    dtype: torch.dtype, aligned: bool, rotates: bool, target: float | None, target_t: float | None
) -> Any:
    """Does as `tensor_scale_kernel` does, for each result that has a target."""
    square = Square.of(dtype_name(dtype), aligned)

    @T.prim_func
    def find_tensor_scales(
        X: square.type,  # type: ignore[name-defined]
        Scale: T.Tensor((1,), "float32"),  # type: ignore[valid-type]
        ScaleT: T.Tensor((1,), "float32"),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(square.grid, threads=square.threads) as block:
            shared, values = square.alloc(), T.alloc_local((PIECE,), "float32")
            top, left = square.corner(block)
            T.pdl_sync()
            T.pdl_trigger()
            load_square(square, X, top, left, shared)
            largest, rotated = T.alloc_var("float32"), T.alloc_var("float32")
            largest = 0
            rotated = 0
            T.sync_threads()
            for turn in T.serial(square.words_each):
                words = square.read_columns(shared, turn)
                for which in tuple(range(square.per_word)):
                    square.widen_column(words, which, values)
                    largest = T.max(largest, largest_finite(values))
                    if rotates:
                        rotate(values, PIECE, ROTATION_SIGNS)
                        rotated = T.max(rotated, largest_finite(values))
            if target is not None:
                raise_tensor_scale(Scale, largest, target, square.threads)
            if target_t is not None:
                raise_tensor_scale(ScaleT, rotated if rotates else largest, target_t, square.threads)

    return find_tensor_scales


def _peak_of_words(square: Square, format: Format, held: Any, values: Any) -> Any:
    """Gives the peak of the words in `held`, which it widens into `values` a piece at a time."""
    words, count, found = elements_of(held), PIECE // square.per_word, []
    for start in range(0, len(words), count):
        square.widen(words[start : start + count], values)
        found.append(variable(peak_of(format, values)))
    return variable(fold(T.max, found))


def _shared_peaks(rows: int, line: Any, piece: Any, cells: Any, is_column: bool) -> list[Any] | None:
    """Joins the peaks of the cells of 16x16 that hold this piece of the `rows` lines that share a scale."""
    bands = [line // rows * (rows // PIECE) + n for n in range(rows // PIECE)]
    peaks = [cells[piece, band] if is_column else cells[band, piece] for band in bands]
    return [fold(T.max, peaks)] if peaks else None


def _tensor_scale(quantizer: Quantizer, *arguments: Any) -> Any:
    return _hold_given(*arguments) if quantizer.format.has_tensor_scale else None


@T.macro
def _hold_given(number: Any, Given: Any, Used: Any, block: Any) -> Any:
    given = variable(T.if_then_else(number > 0, number, Given[0]))
    if block == 0 and T.get_thread_binding() == 0:
        Used[0] = given
    return hold_tensor_scale(given)


@T.macro
def _quantize_piece(result: Result, further: Any, values: Any, cells: Any, is_column: bool) -> None:
    """Takes the piece that is `further` lines past the first."""
    quantizer, piece, row = result.quantizer, T.get_thread_binding() % PIECES, result.row + further
    format, lanes = quantizer.format, quantizer.format.block_size // PIECE
    words = T.alloc_local((PIECE * format.element.bits // WORD_BITS,), "uint32")
    bits = None if result.noise is None else result.noise.of_row(row)
    peaks = _shared_peaks(quantizer.block_rows, result.line + further, piece, cells, is_column)
    code = quantize_block(
        quantizer, None, result.arch, values, result.tensor_scale, words, noise=bits, peaks=peaks
    )
    inside = further < result.lines_left
    if inside:
        store_words(words, result.Codes, row, result.piece)
    stored = T.cast(T.Select(inside, code, T.uint32(0)), "uint8")
    # A thread's lines lie within a run of 32, so their offsets add.
    place = KMAJOR_CHUNK.offset((result.line, piece // lanes), (SIDE, result.blocks)) + further * _LINE_STEP
    if piece % lanes == 0:
        if result.staged is not None:
            result.staged[place] = stored
        elif place < result.scale_bytes:
            result.Scales[result.first_scale + place] = stored


@T.macro
def _store_scales(result: Result, threads: int) -> None:
    words = T.view(result.staged, (SIDE * result.blocks // WORD_BYTES,), "uint32")
    start, size = variable(result.first_scale), variable(result.scale_bytes)
    for turn in T.unroll(T.ceildiv(words.shape[0], threads)):
        word = turn * threads + T.get_thread_binding()
        if word * WORD_BYTES < size:
            T.stg32(result.Scales[start + word * WORD_BYTES], words[word])
