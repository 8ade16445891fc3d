"""Builds the quantizer of formats whose block is a whole row. No size is compiled in."""

from typing import Any

import tilelang.language as T

from ...formats.rules import peak_count
from ...macros.bits import elements_of
from ...macros.quantize import SOURCE, choose_scale, encode_values, peaks_of
from ...macros.stores import stored_scale
from ...specs.quantize import QuantizeSpec
from .pieces import Input, load_pieces, scales_type, store_codes, widen_piece
from .walk import fold_run


def quantize_rows_kernel(spec: QuantizeSpec, arch: str) -> Any:
    """Writes `Scales`, and `Codes` in whole pieces. `walk.run` threads share a row.

    They hold a span of `walk.run * walk.items` pieces in registers, and read a row that fits only once.
    """
    input, rule = Input.of(spec), spec.rule
    format, walk = input.format, input.walk
    if walk.run > walk.threads:
        raise ValueError(f"{walk} spreads a row over more threads than a block has; shorten its run")
    matrix, (rows, pieces) = input.matrix()
    span, block_rows = walk.run * walk.items, walk.threads // walk.run
    spans, code_bytes = T.ceildiv(pieces, span), T.dynamic("code_bytes")

    @T.prim_func
    def quantize_rows(
        X: matrix,  # type: ignore[valid-type]
        Codes: T.Tensor((rows, code_bytes), "uint8"),  # type: ignore[valid-type]
        Scales: scales_type(format),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(T.ceildiv(rows, block_rows), threads=walk.threads) as block:
            T.import_source(SOURCE)
            held, values = input.alloc()
            words = T.alloc_local((input.code_words,), "uint32")
            peaks = T.alloc_local((peak_count(format),), "uint32")
            row, first = T.alloc_var("int32"), T.alloc_var("int32")
            thread = T.get_thread_binding()
            row = block * block_rows + thread // walk.run
            first = thread % walk.run - span
            for which in T.unroll(peak_count(format)):
                peaks[which] = 0
            T.pdl_sync()
            T.pdl_trigger()
            for _ in T.serial(spans):
                first += span
                load_pieces(input, X, row, first, held)
                for item in T.unroll(walk.items):
                    widen_piece(input, held, item, values)
                    for which, peak in tuple(enumerate(peaks_of(format, values))):
                        peaks[which] = T.max(peaks[which], peak)
            joined = [fold_run(walk, T.max, peak) for peak in elements_of(peaks)]
            if row < rows:
                scale = choose_scale(format, rule, joined)
                if thread % walk.run == 0:
                    Scales[row] = stored_scale(format, scale.code)
                # Backwards, since the last span is still in registers and those before it in the cache.
                for turn in T.serial(spans):
                    if turn > 0:
                        first -= span
                        load_pieces(input, X, row, first, held)
                    for item in T.unroll(walk.items):
                        if first + item * walk.run < pieces:
                            widen_piece(input, held, item, values)
                            encode_values(format, arch, values, scale, words)
                            store_codes(input, words, Codes, row, first, item)

    return quantize_rows
