"""Builds the quantizer that reads a transposed matrix once, for formats whose block is a whole row."""

from functools import partial
from typing import Any

import tilelang.language as T

from ...integers import ceil_div
from ...macros import instructions
from ...macros.bits import WARP_LANES, WORD_BITS, fold, fold_lanes, variable
from ...macros.codes import widen
from ...macros.opaque import show_write
from ...macros.passes import OWN_SYNCHRONISATION
from ...macros.quantize import SOURCE, choose_scale, encode_values, peaks_of
from ...macros.rules import BlockScale
from ...macros.stores import store_words, stored_scale
from ...specs.quantize import QuantizeSpec
from ...tiling.walk import PIECE, Panel
from ...toolchain.targets import VECTOR_BYTES
from .pieces import VECTOR_WORDS, Input, scales_type
from .tiles import Tiles
from .walk import wide

_ENDS = _SIGNED, _UNSIGNED = 0, 1
"""As an integer, the largest positive float is the greatest if signed, and the largest negative one if not.

Those two ends have the peaks of their whole row, and 16-bit floats can be compared in pairs to find them.
"""


def quantize_panels_kernel(spec: QuantizeSpec, panel: Panel, arch: str) -> Any:
    """Writes `Codes` in whole pieces, and `Scales`. `X` is a batch of transposes, with aligned lines.

    The blocks of a cluster each copy a part of a panel to shared memory, and tell each other its ends.
    """
    tiles, format = Tiles.of(spec), spec.format
    input, walk = tiles.input, tiles.input.walk
    rows, code_bytes = T.dynamic("rows"), T.dynamic("code_bytes")
    panels, columns = T.ceildiv(tiles.height, panel.rows), panel.rows // walk.items
    line_words, own_words = panel.rows // input.per_word, walk.items // input.per_word
    pieces, at_once = panel.lines // PIECE, walk.threads // columns

    @T.prim_func
    def quantize_panels(
        X: tiles.type,  # type: ignore[name-defined]
        Codes: T.Tensor((rows, code_bytes), "uint8"),  # type: ignore[valid-type]
        Scales: scales_type(format),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        grid = tiles.batch * panels * panel.blocks
        with T.Kernel(grid, threads=walk.threads, cluster_dims=panel.blocks) as block:
            T.import_source(SOURCE + instructions.SOURCE)
            T.annotate_min_blocks_per_sm(panel.per_sm)
            # The padding puts the pieces that adjacent lanes read in different banks.
            part = T.alloc_shared((pieces, PIECE * line_words + VECTOR_WORDS), "uint32")
            heard = T.alloc_barrier([1])
            held = T.alloc_local((PIECE * own_words,), "uint32")
            thread, rank = T.get_thread_binding(), block % panel.blocks
            number, across = (T.cast(each, "uint32") for each in (block // panel.blocks, panels))
            matrix = variable(T.cast(number // across, "int32"))
            top = variable(T.cast(number % across, "int32") * panel.rows)
            # No block may be told anything before its barrier is ready.
            T.cluster_arrive_relaxed()
            T.pdl_sync()
            T.pdl_trigger()
            _start_copies(input, panel, X, (matrix, rank * panel.lines, top), part)
            T.cluster_wait()
            T.ptx_wait_group(0)
            of_block = _exchange(input, panel, _ends_of_warps(input, panel, part), heard, rank)
            column = thread // walk.run % columns
            own = thread // (walk.run * columns) * walk.run + thread % walk.run
            first = rank * pieces + own
            # Aligned lines are whole vectors, so a thread's rows are all inside or all outside.
            if top + column * walk.items < tiles.height:
                first_row = variable(matrix * tiles.height + top + column * walk.items)
                scales = _scales(spec, input, of_block, column * own_words)
                if first == 0:
                    for item, scale in tuple(enumerate(scales)):
                        Scales[first_row + item] = stored_scale(format, scale.code)
                for turn in T.unroll(pieces // at_once, unroll_factor=1):
                    if first + turn * at_once < tiles.pieces:
                        for line in T.unroll(PIECE):
                            for i in T.vectorized(own_words):
                                word = line * line_words + column * own_words + i
                                held[line * own_words + i] = part[own + turn * at_once, word]
                        for item, scale in tuple(enumerate(scales)):
                            # Within one scope, TileLang would take a local's earlier bits for its new ones.
                            values = T.alloc_local((PIECE,), "float32")
                            words = T.alloc_local((input.code_words,), "uint32")
                            tiles.widen(held, item, values)
                            encode_values(format, arch, values, scale, words)
                            store_words(words, Codes, wide(first_row) + item, first + turn * at_once)

    return quantize_panels


def _vectors(input: Input, panel: Panel) -> int:
    """Counts the vectors in a line of the panel. A thread copies the same one of several lines."""
    return panel.rows // (VECTOR_WORDS * input.per_word)


def _copied(input: Input, panel: Panel, turn: Any) -> tuple[Any, Any]:
    """Gives the piece and the word where a thread's vector goes."""
    thread, per_piece = T.get_thread_binding(), _vectors(input, panel) * PIECE
    return thread // per_piece + turn * (input.walk.threads // per_piece), thread % per_piece * VECTOR_WORDS


@T.macro
def _start_copies(input: Input, panel: Panel, X: Any, corner: Any, part: Any) -> None:
    (matrix, first_line, top), thread, vectors = corner, T.get_thread_binding(), _vectors(input, panel)
    line, apart = variable(first_line + thread // vectors), input.walk.threads // vectors
    row = variable(top + thread % vectors * (panel.rows // vectors))
    left = variable(T.Select(row < X.shape[2], X.shape[1] - line, 0))
    show_write(part)
    for turn in T.unroll(panel.lines // apart):
        source = X[wide(matrix), wide(line) + turn * apart, wide(row)]
        valid = T.Select(turn * apart < left, VECTOR_BYTES, 0)
        instructions.copy_async_ahead(part[*_copied(input, panel, turn)], source, valid)
    T.ptx_commit_group()


@T.macro
def _ends_of_warps(input: Input, panel: Panel, part: Any) -> Any:
    """A thread reads only what it copied itself, and so needs no barrier."""
    vectors, threads, thread = _vectors(input, panel), input.walk.threads, T.get_thread_binding()
    of_warp = T.alloc_shared((threads // WARP_LANES, len(_ENDS), vectors * VECTOR_WORDS), "uint32")
    ends = T.alloc_local((len(_ENDS), VECTOR_WORDS), "uint32")
    loaded = T.alloc_local((VECTOR_WORDS,), "uint32")
    T.clear(ends)
    for turn in T.unroll(panel.lines * vectors // threads):
        piece, word = _copied(input, panel, turn)
        loaded[T.Ramp(0, 1, VECTOR_WORDS)] = part[piece, T.Ramp(word, 1, VECTOR_WORDS)]
        for end in _ENDS:
            for i in T.unroll(VECTOR_WORDS):
                ends[end, i] = _greater(input, end, ends[end, i], loaded[i])
    for end in _ENDS:
        for i in T.unroll(VECTOR_WORDS):
            ends[end, i] = fold_lanes(
                partial(_greater, input, end), ends[end, i], WARP_LANES // vectors, vectors
            )
        if thread % WARP_LANES < vectors:
            for i in T.vectorized(VECTOR_WORDS):
                of_warp[thread // WARP_LANES, end, thread % WARP_LANES * VECTOR_WORDS + i] = ends[end, i]
    return of_warp


@T.macro
def _exchange(input: Input, panel: Panel, of_warp: Any, heard: Any, rank: Any) -> Any:
    """Gives the ends that each block found. The cluster's own barrier would cost a fence on global memory."""
    words, thread = int(of_warp.shape[-1]), T.get_thread_binding()
    of_block = T.alloc_shared((panel.blocks, len(_ENDS), words), "uint32")
    show_write(of_block)
    if thread == 0:
        T.mbarrier_arrive_expect_tx(heard[0], panel.blocks * len(_ENDS) * words * WORD_BITS // 8)
    T.sync_threads()
    for turn in T.unroll(ceil_div(panel.blocks * words, input.walk.threads)):
        to, word = (turn * input.walk.threads + thread) // words, thread % words
        if to < panel.blocks:
            for end in _ENDS:
                instructions.send_word(
                    of_block[rank, end, word], _join(input, of_warp, end, word), heard[0], to
                )
    instructions.wait_in_cluster(heard[0], 0)
    return of_block


def _scales(spec: QuantizeSpec, input: Input, of_block: Any, first_word: Any) -> list[BlockScale]:
    """Chooses the scales of a thread's rows."""
    scales = []
    for word in range(input.walk.items // input.per_word):
        joined = [widen(input.dtype, _join(input, of_block, end, first_word + word)) for end in _ENDS]
        for row in zip(*joined, strict=True):
            ends = T.alloc_local((len(_ENDS),), "float32")
            for end, value in enumerate(row):
                T.buffer_store(ends, value, [end])
            peaks = [variable(peak) for peak in peaks_of(spec.format, ends)]
            scales.append(choose_scale(spec.format, spec.rule, peaks))
    return scales


def _join(input: Input, found: Any, end: int, word: Any) -> Any:
    all_found = [found[each, end, word] for each in range(int(found.shape[0]))]
    return variable(fold(partial(_greater, input, end), all_found))


def _greater(input: Input, end: int, a: Any, b: Any) -> Any:
    if input.per_word == 2:
        return instructions.max_halves(a, b, signed=end == _SIGNED)
    dtype = "int32" if end == _SIGNED else "uint32"
    return T.cast(T.max(T.cast(a, dtype), T.cast(b, dtype)), "uint32")
