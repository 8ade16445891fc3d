"""The dequantizer. An item is one vector of output, so that stores are dense. No size is compiled in."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ..formats import Format
from ..layouts import KMAJOR_CHUNK
from ..macros.minifloat import WORD_BITS, decode
from ..toolchain.targets import VECTOR_BYTES
from .walk import Walk, first_item

_WALK = Walk(run=32, items=4, threads=128)


@dataclass(frozen=True)
class Output:
    """What is compiled in about a dequantized matrix."""

    format: Format
    dtype: str
    aligned: bool
    """Every row fills its last block."""
    scaled: bool
    """Whether to multiply by tensor scales."""


def dequantize_kernel(output: Output) -> Any:
    """Writes element x block scale x tensor scale, as `reference.dequantize` does.

    `Codes` starts on a whole word. `TensorScales` holds one value or one per row, or is None if unscaled.
    """
    format, dtype, walk = output.format, output.dtype, _WALK
    width, per_word = VECTOR_BYTES * 8 // T.dtype(dtype).bits, WORD_BITS // format.element.bits
    product_dtype = "float64" if dtype == "float64" else "float32"
    rows, k, code_bytes = T.dynamic("rows"), T.dynamic("k"), T.dynamic("code_bytes")
    scale_bytes, tensor_scales = T.dynamic("scale_bytes", "int64"), T.dynamic("tensor_scales")
    shape = (rows, T.ceildiv(k, width))

    @T.prim_func
    def dequantize(
        Codes: T.Tensor((rows, code_bytes), "uint8"),  # type: ignore[valid-type]
        Scales: T.Tensor((scale_bytes,), "uint8"),  # type: ignore[valid-type]
        TensorScales: T.Tensor((tensor_scales,), "float32"),  # type: ignore[valid-type]
        Y: T.Tensor((rows, k), dtype),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(walk.grid(shape), threads=walk.threads) as block:
            words = T.alloc_local((walk.items,), "uint32")
            scales = T.alloc_local((walk.items,), "uint32")
            vector = T.alloc_local((width,), dtype)
            tensor_scale, scale = T.alloc_var(product_dtype), T.alloc_var("float32")
            row, first = first_item(walk, block, shape)
            T.pdl_sync()
            T.pdl_trigger()
            if row < rows:
                tensor_scale = TensorScales[T.if_then_else(tensor_scales > 1, row, 0)] if output.scaled else 1
                for item in T.unroll(walk.items):
                    start = (first + item * walk.run) * width
                    if start < k:
                        words[item] = T.ldg32(Codes[row, start // per_word * 4])
                        place = (row, start // format.block_size)
                        scales[item] = Scales[KMAJOR_CHUNK.offset(place, (rows, format.blocks(k)))]
                for item in T.unroll(walk.items):
                    start = (first + item * walk.run) * width
                    if start < k:
                        scale = decode(format.scale, scales[item])
                        words[item] >>= T.cast(start % per_word * format.element.bits, "uint32")
                        for i in T.unroll(width):
                            code = words[item] >> T.cast(i * format.element.bits, "uint32")
                            value = T.cast(T.ieee_mul(decode(format.element, code), scale), product_dtype)
                            vector[i] = T.cast(value * tensor_scale, dtype)
                        if output.aligned:
                            T.stg128(Y[row, start], T.reinterpret(vector[T.Ramp(0, 1, width)], "uint32x4"))
                        else:
                            for i in T.unroll(width):
                                if start + i < k:
                                    Y[row, start + i] = vector[i]

    return dequantize
