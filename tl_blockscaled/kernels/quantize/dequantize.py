"""The dequantizer. An item is one vector of output, so that stores are dense. No size is compiled in."""

import math
from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ...formats import Format
from ...macros.bits import WORD_BITS, variable
from ...macros.codes import SOURCE, decode_scale, decode_words
from ...macros.stores import scale_code
from ...tensor import scale_layout
from ...toolchain.targets import VECTOR_BYTES
from .pieces import scales_type
from .walk import Walk, first_item, wide


@dataclass(frozen=True)
class Output:
    """What is compiled in about a dequantized matrix."""

    format: Format
    dtype: str
    aligned: bool
    """Every row is whole vectors."""
    scaled: bool
    """Whether to multiply by tensor scales."""
    block_scaled: bool = True
    """Whether to multiply by block scales."""

    @property
    def walk(self) -> Walk:
        return Walk(run=32, items=4, threads=128, width=VECTOR_BYTES * 8 // T.dtype(self.dtype).bits)

    @property
    def item_bits(self) -> int:
        return self.walk.width * self.format.element.bits

    @property
    def item_words(self) -> int:
        """The most words that the codes of one item reach into."""
        latest_start = WORD_BITS - math.gcd(self.item_bits, WORD_BITS)
        return -(-(latest_start + self.item_bits) // WORD_BITS)


def dequantize_kernel(output: Output) -> Any:
    """Writes element x block scale x tensor scale, as `reference.dequantize` does, and zeros past the codes.

    Rows of `Codes` are whole items that start on a word. `TensorScales` holds one value or one per row.
    Scales that are not used may be None.
    """
    format, dtype, walk, layout = output.format, output.dtype, output.walk, scale_layout(output.format)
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
            words = T.alloc_local((walk.items, output.item_words), "uint32")
            scales = T.alloc_local((walk.items,), "uint32")
            vector = T.alloc_local((walk.width,), dtype)
            tensor_scale, stored = T.alloc_var(product_dtype), T.alloc_var("int32")
            row, first = first_item(walk, block, shape)
            stored = stored_k
            T.pdl_sync()
            T.pdl_trigger()
            if row < rows:
                tensor_scale = TensorScales[T.if_then_else(tensor_scales > 1, row, 0)] if output.scaled else 1
                for item in T.unroll(walk.items):
                    start = (first + item * walk.run) * walk.width
                    if start < stored:
                        _load_item(output, Codes, row, first, item, words)
                        if output.block_scaled:
                            place = (wide(row), 0 if format.per_row else start // format.block_size)
                            offset = layout.offset(place, (rows, format.blocks(stored)))
                            scales[item] = scale_code(format, Scales[offset])
                for item in T.unroll(walk.items):
                    start = (first + item * walk.run) * walk.width
                    if start < stored:
                        _decode_item(output, words, first, item, scales[item], tensor_scale, vector)
                    else:
                        for i in T.unroll(walk.width):
                            vector[i] = 0
                    if not output.aligned:
                        for i in T.unroll(walk.width):
                            if start + i < k:
                                Y[wide(row), start + i] = vector[i]
                    elif start < k:
                        T.stg128(
                            Y[wide(row), start], T.reinterpret(vector[T.Ramp(0, 1, walk.width)], "uint32x4")
                        )

    return dequantize


def _load_item(output: Output, Codes: Any, row: Any, first: Any, item: Any, words: Any) -> None:
    """The words that hold an item's first and last bits. A run of items is whole words."""
    first_bit, step = (
        wide(first) * output.item_bits,
        item * (output.walk.run * output.item_bits // 8),
    )
    for word, bit in enumerate((first_bit, first_bit + (output.item_bits - 1))[: output.item_words]):
        T.buffer_store(words, T.ldg32(Codes[wide(row), bit // WORD_BITS * 4 + step]), [item, word])


def _decode_item(
    output: Output, words: Any, first: Any, item: Any, scale_bits: Any, tensor_scale: Any, vector: Any
) -> None:
    format, product_dtype = output.format, tensor_scale.dtype
    shift = T.cast(first, "uint32") * output.item_bits % WORD_BITS
    if output.item_words == 1:
        codes = [variable(words[item, 0] >> shift)]
    else:
        both = variable((T.cast(words[item, 1], "uint64") << 32 | words[item, 0]) >> shift)
        codes = [variable(T.cast(half, "uint32")) for half in (both, both >> 32)]
    scale = variable(decode_scale(format.scale, scale_bits)) if output.block_scaled else T.float32(1)
    for i, element in enumerate(decode_words(format.element, codes, output.walk.width)):
        value = T.cast(element, product_dtype) * T.cast(scale, product_dtype)
        T.buffer_store(vector, T.cast(value * tensor_scale, output.dtype), [i])
