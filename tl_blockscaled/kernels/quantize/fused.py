"""Builds a quantizer with a step before it, which reads its input once. K is compiled in."""

from typing import Any

import tilelang.language as T

from ...formats import Format
from ...formats.rules import tensor_scale_target
from ...macros.bits import as_bits, as_float, fold
from ...macros.quantize import (
    SOURCE,
    choose_scale,
    encode_values,
    hold_tensor_scale,
    largest_finite,
    peaks_of,
    quantize_block,
    tensor_scale_for,
)
from ...macros.stores import stored_scale
from ...specs.operands import dtype_name
from ...specs.quantize import QuantizeSpec
from ...tensor import scale_layout
from .pieces import Input, scales_type, store_codes
from .row_steps import STEPS, Row
from .walk import fold_run, wide


def fused_quantize_kernel(spec: QuantizeSpec, k: int, arch: str) -> Any:
    """The last five parameters are `quantize_kernel`'s. Those that go unused may be None.

    Where a norm or a scale depends on a whole row, `walk.run * walk.items` pieces must cover that row.
    """
    input, rule, per_token = Input.of(spec), spec.rule, spec.tensor_scale == "per_token"
    format, walk, layout = input.format, input.walk, scale_layout(input.format)
    matrix, (rows, pieces) = input.matrix(k)
    block_rows = walk.threads // walk.run
    lanes = 1 if format.per_row else format.block_size // walk.width
    shape = (rows, 1 if format.per_row else pieces // lanes)
    scale_rows, scale_columns = layout.padded_shape(shape)
    spans = 1 if spec.needs_whole_row else T.ceildiv(pieces, walk.run * walk.items)
    given_scales, used_scales = T.dynamic("given_scales"), T.dynamic("used_scales")
    other = T.StridedTensor((rows, k), (T.dynamic("other_stride", "int64"), 1), input.dtype)

    @T.prim_func
    def fused_quantize(
        X: matrix,  # type: ignore[valid-type]
        Other: other,  # type: ignore[valid-type]
        Weight: T.Tensor((1, k), dtype_name(spec.weight_dtype or spec.dtype)),  # type: ignore[valid-type]
        Sum: T.Tensor((rows, k), input.dtype),  # type: ignore[valid-type]
        eps: T.float32,
        number: T.float32,
        Given: T.Tensor((given_scales,), "float32"),  # type: ignore[valid-type]
        Used: T.Tensor((used_scales,), "float32"),  # type: ignore[valid-type]
        Codes: T.Tensor((rows, pieces * 4 * input.code_words), "uint8"),  # type: ignore[valid-type]
        Scales: scales_type(format),  # type: ignore[valid-type]
    ) -> None:
        # Apart, the buffers of two reductions need no barrier between them.
        T.annotate_pass_configs(
            {"tl.disable_safe_memory_legalize": True, "tl.disable_shared_memory_reuse": True}
        )
        with T.Kernel(T.ceildiv(scale_rows, block_rows) * spans, threads=walk.threads) as block:
            T.import_source(SOURCE)
            values = tuple(T.alloc_local((walk.width,), "float32") for _ in range(walk.items))
            words = T.alloc_local((input.code_words,), "uint32")
            row, first = T.alloc_var("int32"), T.alloc_var("int32")
            given, code, place = T.alloc_var("float32"), T.alloc_var("uint32"), T.alloc_var("int64")
            row = T.truncdiv(block, spans) * block_rows + T.get_thread_binding() // walk.run
            first = T.truncmod(block, spans) * (walk.run * walk.items) + T.get_thread_binding() % walk.run
            T.pdl_sync()
            T.pdl_trigger()
            if format.has_tensor_scale and not per_token:
                own = T.if_then_else(row < T.min(rows, given_scales), row, 0)
                given = T.if_then_else(number > 0, number, Given[own])
            STEPS[spec.step](Row(input, row, first, values, X, Other, Weight, Sum, eps), spec)
            if per_token:
                of_thread = largest_finite(*values, peak=as_float(_peaks(format, values)[0]))
                largest = fold_run(walk, T.max, as_bits(of_thread))
                given = tensor_scale_for(as_float(largest), tensor_scale_target(format, rule))
            if format.has_tensor_scale and first == 0 and row < used_scales:
                Used[row] = given
            tensor_scale = hold_tensor_scale(given) if format.has_tensor_scale else None
            row_scale = (
                choose_scale(format, rule, [fold_run(walk, T.max, peak) for peak in _peaks(format, values)])
                if format.per_row
                else None
            )
            place = layout.offset((wide(row), first // lanes), shape)
            for item in tuple(range(walk.items)):
                inside = row < rows and first + item * walk.run < pieces
                code = 0
                # Lanes that share blocks can only skip their work as a whole warp.
                if inside if lanes == 1 else T.any_sync(inside) != 0:
                    if row_scale is None:
                        chosen = quantize_block(format, rule, arch, values[item], tensor_scale, words)
                    else:
                        encode_values(format, arch, values[item], row_scale, words)
                        chosen = row_scale.code
                    if inside:
                        code = chosen
                        store_codes(input, words, Codes, row, first, item)
                # An item's columns lie in other digits than the first's, so their offsets add.
                skip = item * (walk.run // lanes)
                if first % lanes == 0 and row < scale_rows and first // lanes + skip < scale_columns:
                    Scales[place + layout.offset((0, skip), shape)] = stored_scale(format, code)

    return fused_quantize


def _peaks(format: Format, pieces: tuple[Any, ...]) -> list[Any]:
    return [
        fold(T.max, alike) for alike in zip(*(peaks_of(format, values) for values in pieces), strict=True)
    ]
