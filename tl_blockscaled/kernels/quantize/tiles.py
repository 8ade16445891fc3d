"""Builds the quantizer in which a thread takes the same piece of several rows. No size is compiled in.

So it reads a transposed matrix in place, and its rows can share scales. It does all that a `Quantizer` asks.
"""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...formats import GIVEN, MXFP8, NVFP4
from ...formats.rules import peak_count
from ...macros.bits import WARP_LANES, WORD_BITS, fold, fold_lanes, variable
from ...macros.codes import widen
from ...macros.quantize import SOURCE, choose_scale, encode_values, hold_tensor_scale, peaks_of
from ...macros.stochastic import noise
from ...macros.stores import store_words, stored_scale
from ...specs.quantize import QuantizeSpec
from ...tensor import scale_layout
from ...tiling.walk import TILE_ROWS
from .pieces import VECTOR_WORDS, Input, scales_type
from .walk import wide


def quantize_tiles_kernel(spec: QuantizeSpec, arch: str) -> Any:
    """Writes `Codes`, and `Scales` but for their padding. `X` is a batch of matrices, or of their transposes.

    `BlockScales` and `Peaks` have a row for each run of rows that share scales. `Peaks` is for formats whose
    block is a whole row. The last five parameters are `quantize_kernel`'s. Any that goes unused may be None.
    """
    tiles = Tiles.of(spec)
    format, walk, layout = spec.format, tiles.input.walk, scale_layout(spec.format)
    rows, bands, blocks, code_bytes = map(T.dynamic, ("rows", "bands", "blocks", "code_bytes"))
    given_scales, used_scales = T.dynamic("given_scales"), T.dynamic("used_scales")

    @T.prim_func
    def quantize_tiles(
        X: tiles.type,  # type: ignore[name-defined]
        Seed: T.Tensor((1,), "int64"),  # type: ignore[valid-type]
        BlockScales: T.Tensor((bands, blocks), "float32"),  # type: ignore[valid-type]
        Peaks: tiles.peaks_type,  # type: ignore[name-defined]
        number: T.float32,
        Given: T.Tensor((given_scales,), "float32"),  # type: ignore[valid-type]
        Used: T.Tensor((used_scales,), "float32"),  # type: ignore[valid-type]
        Codes: T.Tensor((rows, code_bytes), "uint8"),  # type: ignore[valid-type]
        Scales: scales_type(format),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(tiles.grid, threads=walk.threads) as block:
            T.import_source(SOURCE)
            if spec.rounding == "stochastic" and format in (NVFP4, MXFP8) and tiles.input.per_word > 1:
                # Left alone, the compiler holds several rows' noise while it waits for their loads.
                T.annotate_min_blocks_per_sm(3)
            held, values = tiles.input.alloc()
            words = T.alloc_local((tiles.input.code_words,), "uint32")
            matrix, top, piece = _place(tiles, block)
            T.pdl_sync()
            T.pdl_trigger()
            _load(tiles, X, matrix, top, piece, held)
            seed = variable(Seed[0]) if spec.rounding == "stochastic" else None
            shared = (
                _shared_peaks(tiles, held, values) if spec.block_rows > 1 and not format.per_row else None
            )
            column = variable(0 if format.per_row else piece // tiles.lanes)
            first_row = variable(matrix * tiles.height + top)
            has_one = format.has_tensor_scale and spec.tensor_scale == "given"
            given = variable(T.if_then_else(number > 0, number, Given[0])) if has_one else None
            of_tensor = hold_tensor_scale(given) if has_one else None
            if has_one and first_row == 0 and piece == 0:
                Used[0] = given
            for item in T.unroll(walk.items):
                row, band = first_row + item, tiles.band(matrix, top + item)
                by_row = spec.tensor_scale == "given_by_row"
                tensor_scale = hold_tensor_scale(Given[T.min(row, rows - 1)]) if by_row else of_tensor
                tiles.widen(held, item, values)
                if format.per_row:
                    peaks = [variable(Peaks[wide(band), i]) for i in range(peak_count(format))]
                elif shared is not None:
                    peaks = shared
                else:
                    peaks = [fold_lanes(T.max, each, tiles.lanes) for each in peaks_of(format, values)]
                scale = choose_scale(
                    format,
                    spec.rule,
                    peaks,
                    values,
                    tensor_scale,
                    tiles.lanes,
                    BlockScales[wide(band), T.min(column, blocks - 1)] if spec.rule == GIVEN else None,
                )
                bits = None if seed is None else noise(seed, row, piece * walk.width, walk.width)
                encode_values(format, arch, values, scale, words, bits)
                if top + item < tiles.height and piece < tiles.pieces:
                    store_words(words, Codes, wide(first_row) + item, piece)
                    if piece == column * tiles.lanes:
                        place = layout.offset((wide(row), column), (rows, format.blocks(tiles.k)))
                        Scales[place] = stored_scale(format, scale.code)
                    if by_row and piece == 0:
                        Used[row] = Given[row]

    return quantize_tiles


def row_peaks_kernel(spec: QuantizeSpec) -> Any:
    """Raises `Peaks`, which starts as zeros, to the peaks of whole rows or of the runs that share a scale."""
    tiles = Tiles.of(spec)
    walk = tiles.input.walk

    @T.prim_func
    def find_row_peaks(X: tiles.type, Peaks: tiles.peaks_type) -> None:  # type: ignore[name-defined]
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(tiles.grid, threads=walk.threads) as block:
            T.import_source(SOURCE)
            held, values = tiles.input.alloc()
            matrix, top, piece = _place(tiles, block)
            T.pdl_sync()
            T.pdl_trigger()
            _load(tiles, X, matrix, top, piece, held)
            for item in T.unroll(walk.items):
                tiles.widen(held, item, values)
                for which, peak in tuple(enumerate(peaks_of(spec.format, values))):
                    joined = fold_lanes(T.max, peak, walk.run)
                    if piece % walk.run == 0 and top + item < tiles.height:
                        T.atomic_max(Peaks[wide(tiles.band(matrix, top + item)), which], joined)

    return find_row_peaks


@dataclass(frozen=True)
class Tiles:
    """Cuts each matrix into tiles of 128 rows by `walk.run` pieces. A thread takes `walk.items` rows."""

    spec: QuantizeSpec
    input: Input
    batch: Any
    height: Any
    k: Any

    @staticmethod
    def of(spec: QuantizeSpec) -> "Tiles":
        tiles = Tiles(spec, Input.of(spec), *map(T.dynamic, ("batch", "height", "k")))
        if (walk := tiles.input.walk).run % tiles.lanes or walk.run > WARP_LANES:
            raise ValueError(f"the lanes of one warp cannot hold a block of {spec.format!r}")
        return tiles

    @property
    def type(self) -> Any:
        inner = (self.k, self.height) if self.spec.by_columns else (self.height, self.k)
        strides = T.dynamic("batch_stride", "int64"), T.dynamic("stride", "int64"), 1
        return T.StridedTensor((self.batch, *inner), strides, self.input.dtype)

    @property
    def peaks_type(self) -> Any:
        return T.Tensor((T.dynamic("peak_rows"), peak_count(self.spec.format)), "uint32")

    @property
    def lanes(self) -> int:
        return max(1, self.spec.format.block_size // self.input.walk.width)

    @property
    def pieces(self) -> Any:
        return T.ceildiv(self.spec.format.padded(self.k), self.input.walk.width)

    @property
    def counts(self) -> tuple[Any, Any]:
        """Counts a matrix's tiles, down and across."""
        return T.ceildiv(self.height, TILE_ROWS), T.ceildiv(self.pieces, self.input.walk.run)

    @property
    def grid(self) -> Any:
        return self.batch * self.counts[0] * self.counts[1]

    def band(self, matrix: Any, row: Any) -> Any:
        size = self.spec.block_rows
        return matrix * T.ceildiv(self.height, size) + T.min(row, self.height - 1) // size

    def widen(self, held: Any, item: Any, values: Any) -> None:
        input, per_word, walk = self.input, self.input.per_word, self.input.walk
        for i in range(walk.width):
            index = i * walk.items + item if self.spec.by_columns else item * walk.width + i
            word = held[index // per_word] >> T.cast(index % per_word * (WORD_BITS // per_word), "uint32")
            T.buffer_store(values, widen(input.held_dtype, word)[0], [i])


@T.macro
def _place(tiles: Tiles, block: Any) -> Any:
    """Gives this thread's matrix, its first row there and its piece. The last two may lie past the edges."""
    walk, thread = tiles.input.walk, T.get_thread_binding()
    tile, down, across = (T.cast(each, "uint32") for each in (block, *tiles.counts))
    line = variable(tile // across)
    top = T.cast(line % down, "int32") * TILE_ROWS + thread // walk.run * walk.items
    piece = T.cast(tile % across, "int32") * walk.run + thread % walk.run
    return variable(T.cast(line // down, "int32")), variable(top), variable(piece)


@T.macro
def _load(tiles: Tiles, X: Any, matrix: Any, top: Any, piece: Any, held: Any) -> None:
    """Starts all of a thread's loads, and keeps the elements in the order that memory has them in."""
    input, walk, order = tiles.input, tiles.input.walk, -1 if tiles.spec.by_columns else 1
    (line, start), (lines, length) = (top, piece * walk.width)[::order], (walk.items, walk.width)[::order]
    words = min(VECTOR_WORDS, length // input.per_word)
    step = words * input.per_word if input.aligned else 1
    for down in T.unroll(lines):
        for part in T.unroll(length // step):
            inside = line + down < X.shape[1] and start + part * step < X.shape[2]
            index = wide(matrix), wide(line) + down, wide(start) + part * step
            word = (down * length + part * step) // input.per_word
            if input.aligned:
                held[T.Ramp(word, 1, words)] = getattr(T, f"ldg{words * WORD_BITS}")(X[*index], inside)
            else:
                held[word] = T.reinterpret(
                    T.if_then_else(inside, T.cast(X[*index], "float32"), 0.0), "uint32"
                )


@T.macro
def _shared_peaks(tiles: Tiles, held: Any, values: Any) -> Any:
    """Joins the peaks of a thread's rows, then of its warp's lanes, and then of other warps."""
    format, walk, thread = tiles.spec.format, tiles.input.walk, T.get_thread_binding()
    count, threads = peak_count(format), tiles.spec.block_rows // walk.items * walk.run
    peaks = T.alloc_local((count,), "uint32")
    for which in T.unroll(count):
        peaks[which] = 0
    for item in T.unroll(walk.items):
        tiles.widen(held, item, values)
        for which, peak in tuple(enumerate(peaks_of(format, values))):
            peaks[which] = T.max(peaks[which], peak)
    for which in T.unroll(count):
        across = fold_lanes(T.max, peaks[which], tiles.lanes)
        peaks[which] = fold_lanes(T.max, across, min(threads, WARP_LANES) // walk.run, walk.run)
    if threads > WARP_LANES:
        of_thread = T.alloc_shared((count, walk.threads), "uint32")
        for which in T.unroll(count):
            of_thread[which, thread] = peaks[which]
        T.sync_threads()
        first = thread // threads * threads + thread % WARP_LANES
        for which in T.unroll(count):
            peaks[which] = fold(T.max, [of_thread[which, first + at] for at in range(0, threads, WARP_LANES)])
    return [peaks[which] for which in range(count)]
