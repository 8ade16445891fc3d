"""Builds the dequantizer. An item is one vector of output, so stores are dense. No size is compiled in."""

import math
from typing import Any

import tilelang.language as T

from ...macros.bits import WORD_BITS, variable
from ...macros.codes import SOURCE, decode_scale, decode_words, decode_zero_point
from ...macros.stores import scale_code
from ...specs.operands import dtype_name
from ...specs.quantize import DequantizeSpec
from ...tensor import scale_layout
from ...tiling.walk import Walk
from ...toolchain.targets import VECTOR_BYTES
from .pieces import scales_type
from .walk import first_item, wide


def dequantize_kernel(spec: DequantizeSpec) -> Any:
    """Writes element x block scale x tensor scale, as `reference.dequantize` does, and zeros past the codes.

    Rows of `Codes` are whole items that start on a word. `TensorScales` holds one value or one per row.
    Scales that are not used may be None.
    """
    format, dtype, walk, layout = spec.format, dtype_name(spec.dtype), _walk(spec), scale_layout(spec.format)
    product_dtype = "float64" if dtype == "float64" else "float32"
    rows, k, code_bytes, tensor_scales = map(T.dynamic, ("rows", "k", "code_bytes", "tensor_scales"))
    shape = (rows, T.ceildiv(k, walk.width))
    stored_k = T.cast(wide(code_bytes) * 8 // format.element.bits, "int32")

    @T.prim_func
    def dequantize(
        Codes: T.Tensor((rows, code_bytes), "uint8"),  # type: ignore[valid-type]
        Scales: scales_type(format),  # type: ignore[valid-type]
        TensorScales: T.Tensor((tensor_scales,), "float32"),  # type: ignore[valid-type]
        Y: T.Tensor((rows, k), dtype),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(walk.grid(shape), threads=walk.threads) as block:
            T.import_source(SOURCE)
            words = T.alloc_local((walk.items, _item_words(spec)), "uint32")
            scales = T.alloc_local((walk.items,), "uint32")
            vector = T.alloc_local((walk.width,), dtype)
            tensor_scale, stored = T.alloc_var(product_dtype), T.alloc_var("int32")
            row, first = first_item(walk, block, shape)
            stored = stored_k
            T.pdl_sync()
            T.pdl_trigger()
            if row < rows:
                tensor_scale = (
                    TensorScales[T.if_then_else(tensor_scales > 1, row, 0)] if spec.tensor_scaled else 1
                )
                for item in T.unroll(walk.items):
                    start = (first + item * walk.run) * walk.width
                    if start < stored:
                        _load_item(spec, Codes, row, first, item, words)
                        if spec.block_scaled or format.has_zero_points:
                            place = (wide(row), 0 if format.per_row else start // format.block_size)
                            offset = layout.offset(place, (rows, format.blocks(stored)))
                            scales[item] = scale_code(format, Scales[offset])
                for item in T.unroll(walk.items):
                    start = (first + item * walk.run) * walk.width
                    if start < stored:
                        _decode_item(spec, words, first, item, scales[item], tensor_scale, vector)
                    else:
                        for i in T.unroll(walk.width):
                            vector[i] = 0
                    if not spec.aligned:
                        for i in T.unroll(walk.width):
                            if start + i < k:
                                Y[wide(row), start + i] = vector[i]
                    elif start < k:
                        T.stg128(
                            Y[wide(row), start], T.reinterpret(vector[T.Ramp(0, 1, walk.width)], "uint32x4")
                        )

    return dequantize


def _walk(spec: DequantizeSpec) -> Walk:
    return Walk(run=32, items=4, threads=128, width=VECTOR_BYTES // spec.dtype.itemsize)


def _item_bits(spec: DequantizeSpec) -> int:
    return _walk(spec).width * spec.format.element.bits


def _item_words(spec: DequantizeSpec) -> int:
    """The codes of one item reach into at most this many words."""
    latest_start = WORD_BITS - math.gcd(_item_bits(spec), WORD_BITS)
    return -(-(latest_start + _item_bits(spec)) // WORD_BITS)


def _load_item(spec: DequantizeSpec, Codes: Any, row: Any, first: Any, item: Any, words: Any) -> None:
    """Loads the words that hold an item's first and last bits. A run of items is whole words."""
    first_bit, step = (
        wide(first) * _item_bits(spec),
        item * (_walk(spec).run * _item_bits(spec) // 8),
    )
    for word, bit in enumerate((first_bit, first_bit + (_item_bits(spec) - 1))[: _item_words(spec)]):
        T.buffer_store(words, T.ldg32(Codes[wide(row), bit // WORD_BITS * 4 + step]), [item, word])


def _decode_item(
    spec: DequantizeSpec, words: Any, first: Any, item: Any, scale_bits: Any, tensor_scale: Any, vector: Any
) -> None:
    format, product_dtype = spec.format, tensor_scale.dtype
    shift = T.cast(first, "uint32") * _item_bits(spec) % WORD_BITS
    if _item_words(spec) == 1:
        codes = [variable(words[item, 0] >> shift)]
    else:
        both = variable((T.cast(words[item, 1], "uint64") << 32 | words[item, 0]) >> shift)
        codes = [variable(T.cast(half, "uint32")) for half in (both, both >> 32)]
    scale = variable(decode_scale(format.scale, scale_bits)) if spec.block_scaled else T.float32(1)
    elements = decode_words(format.element, codes, _walk(spec).width)
    if format.has_zero_points:
        zero_point = variable(decode_zero_point(scale_bits))
        elements = [element - zero_point for element in elements]
    for i, element in enumerate(elements):
        value = T.cast(element, product_dtype) * T.cast(scale, product_dtype)
        T.buffer_store(vector, T.cast(value * tensor_scale, vector.dtype), [i])
