"""Builds the quantizer of blocks, and the pass that finds a tensor scale. No size is compiled in."""

from typing import Any

import tilelang.language as T

from ...macros.bits import WARP_LANES
from ...macros.quantize import SOURCE, hold_tensor_scale, largest_finite, quantize_block, tensor_scale_for
from ...macros.stores import stored_scale
from ...specs.quantize import QuantizeSpec
from ...tensor import scale_layout
from .pieces import Input, load_pieces, scales_type, store_codes, widen_piece
from .walk import first_item, wide


def quantize_kernel(spec: QuantizeSpec, arch: str) -> Any:
    """Writes `Codes`, all of `Scales`, and the tensor scales that it used to `Used`.

    A positive `number` is the tensor scale. Otherwise `Given` holds one, or one per row; it may be `Used`.
    For a format without a tensor scale, both are None.
    """
    input, rule = Input.of(spec), spec.rule
    format, walk, layout = input.format, input.walk, scale_layout(input.format)
    matrix, (rows, pieces) = input.matrix()
    lanes = format.block_size // walk.width
    if walk.run % lanes or walk.run * walk.items % (lanes * layout.tile[1]):
        raise ValueError(f"{walk} splits a block of {format!r}, or a chunk of its scales; lengthen its run")
    shape = (rows, pieces // lanes)
    scale_rows, scale_columns = layout.padded_shape(shape)
    code_bytes, given_scales, used_scales = map(T.dynamic, ("code_bytes", "given_scales", "used_scales"))

    @T.prim_func
    def quantize(
        X: matrix,  # type: ignore[valid-type]
        number: T.float32,
        Given: T.Tensor((given_scales,), "float32"),  # type: ignore[valid-type]
        Used: T.Tensor((used_scales,), "float32"),  # type: ignore[valid-type]
        Codes: T.Tensor((rows, code_bytes), "uint8"),  # type: ignore[valid-type]
        Scales: scales_type(format),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(walk.grid((rows, pieces)), threads=walk.threads) as block:
            T.import_source(SOURCE)
            held, values = input.alloc()
            words = T.alloc_local((input.code_words,), "uint32")
            scales = T.alloc_local((walk.items,), "uint32")
            given, place = T.alloc_var("float32"), T.alloc_var("int64")
            row, first = first_item(walk, block, (rows, pieces))
            T.pdl_sync()
            T.pdl_trigger()
            if format.has_tensor_scale:
                own = T.if_then_else(row < T.min(rows, given_scales), row, 0)
                given = T.if_then_else(number > 0, number, Given[own])
            load_pieces(input, X, row, first, held)
            tensor_scale = hold_tensor_scale(given) if format.has_tensor_scale else None
            for item in T.unroll(walk.items):
                inside = row < rows and first + item * walk.run < pieces
                scales[item] = 0
                # Lanes that share blocks can only skip their work as a whole warp.
                if inside if lanes == 1 else T.any_sync(inside) != 0:
                    widen_piece(input, held, item, values)
                    code = quantize_block(format, rule, arch, values, tensor_scale, words)
                    if inside:
                        scales[item] = code
                        store_codes(input, words, Codes, row, first, item)
            if format.has_tensor_scale and first == 0 and row < used_scales:
                Used[row] = given
            if first % lanes == 0 and row < scale_rows:
                place = layout.offset((wide(row), first // lanes), shape)
                for item in T.unroll(walk.items):
                    # An item's columns lie in other digits than the first's, so their offsets add.
                    step = item * (walk.run // lanes)
                    if first // lanes + step < scale_columns:
                        Scales[place + layout.offset((0, step), shape)] = stored_scale(format, scales[item])

    return quantize


def tensor_scale_kernel(spec: QuantizeSpec, target: float) -> Any:
    """Raises the one value in `Scale` to the tensor scale that puts the largest of `X` on `target`."""
    input = Input.of(spec)
    walk, (matrix, shape) = input.walk, input.matrix()

    @T.prim_func
    def find_tensor_scale(X: matrix, Scale: T.Tensor((1,), "float32")) -> None:  # type: ignore[valid-type]
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(walk.grid(shape), threads=walk.threads) as block:
            held, values = input.alloc()
            largest = T.alloc_var("float32")
            row, first = first_item(walk, block, shape)
            largest = 0
            T.pdl_sync()
            T.pdl_trigger()
            load_pieces(input, X, row, first, held)
            for item in T.unroll(walk.items):
                widen_piece(input, held, item, values)
                largest = T.max(largest, largest_finite(values))
            raise_tensor_scale(Scale, largest, target, walk.threads)

    return find_tensor_scale


@T.macro
def raise_tensor_scale(Scale: Any, own: Any, target: float, threads: int) -> None:
    """Raises `Scale[0]` to suit the largest of the magnitudes that a block's threads `own`."""
    warps, thread = threads // WARP_LANES, T.get_thread_binding()
    largest, largest_of_warp = T.alloc_var("float32"), T.alloc_shared((warps,), "float32")
    largest = T.warp_reduce_max(own)
    if thread % WARP_LANES == 0:
        largest_of_warp[thread // WARP_LANES] = largest
    T.sync_threads()
    if thread == 0:
        for warp in T.unroll(warps):
            largest = T.max(largest, largest_of_warp[warp])
        # Positive floats are ordered as their bits are, and only integers have an atomic maximum.
        bits = T.reinterpret(tensor_scale_for(largest, target), "int32")
        T.atomic_max(T.view(Scale, dtype="int32")[0], bits)
