"""The quantizer, and the pass that finds its tensor scale. No size is compiled in."""

from dataclasses import dataclass
from typing import Any

import tilelang.language as T

from ..formats import Format
from ..layouts import KMAJOR_CHUNK
from ..macros.minifloat import WORD_BITS
from ..macros.quantize import SOURCE, hold_tensor_scale, largest_finite, quantize_block, tensor_scale_for
from ..toolchain.targets import VECTOR_BYTES
from .walk import Walk, first_item

_WARP = 32
_VECTOR_WORDS = VECTOR_BYTES // 4


@dataclass(frozen=True)
class Input:
    """What is compiled in about the matrix to quantize. Its rows may be any distance apart."""

    format: Format
    dtype: str
    aligned: bool
    """Every row starts on a multiple of `VECTOR_BYTES` and fills its last block."""
    walk: Walk = Walk(run=8, items=4, threads=128)

    @property
    def held_dtype(self) -> str:
        """The type in which elements wait in registers."""
        return self.dtype if self.aligned else "float32"

    @property
    def per_word(self) -> int:
        return WORD_BITS // T.dtype(self.held_dtype).bits

    @property
    def block_words(self) -> int:
        return self.format.block_size // self.per_word


def quantize_kernel(input: Input, rule: str, arch: str) -> Any:
    """Writes `Codes`, all of `Scales`, and the tensor scales that it used to `Used`.

    A positive `number` is the tensor scale. Otherwise `Given` holds one, or one per row; it may be `Used`.
    """
    format, walk = input.format, input.walk
    matrix, (rows, blocks) = _matrix(input)
    shape, code_words = (rows, blocks), format.block_bytes // 4
    code_bytes, tensor_scales = T.dynamic("code_bytes"), T.dynamic("tensor_scales")
    scale_bytes = T.dynamic("scale_bytes", "int64")

    @T.prim_func
    def quantize(
        X: matrix,  # type: ignore[valid-type]
        number: T.float32,
        Given: T.Tensor((tensor_scales,), "float32"),  # type: ignore[valid-type]
        Used: T.Tensor((tensor_scales,), "float32"),  # type: ignore[valid-type]
        Codes: T.Tensor((rows, code_bytes), "uint8"),  # type: ignore[valid-type]
        Scales: T.Tensor((scale_bytes,), "uint8"),  # type: ignore[valid-type]
    ) -> None:
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(walk.grid(shape), threads=walk.threads) as block:
            T.import_source(SOURCE)
            held = T.alloc_local((walk.items * input.block_words,), "uint32")
            values = T.alloc_local((format.block_size,), "float32")
            words = T.alloc_local((code_words,), "uint32")
            scales = T.alloc_local((walk.items,), "uint32")
            given = T.alloc_var("float32")
            row, first = first_item(walk, block, shape)
            for item in T.unroll(walk.items):
                scales[item] = 0
            T.pdl_sync()
            T.pdl_trigger()
            if row < rows:
                given = T.if_then_else(number > 0, number, Given[T.if_then_else(tensor_scales > 1, row, 0)])
                _load_blocks(input, X, row, first, held)
                tensor_scale = hold_tensor_scale(given)
                for item in T.unroll(walk.items):
                    col = first + item * walk.run
                    if col < blocks:
                        _widen(input, held, item, values)
                        scales[item] = quantize_block(format, rule, arch, values, tensor_scale, words)
                        T.stg64(Codes[row, col * format.block_bytes], words[T.Ramp(0, 1, code_words)])
                if first == 0 and row < tensor_scales:
                    Used[row] = given
            for item in T.unroll(walk.items):
                col = first + item * walk.run
                if col < KMAJOR_CHUNK.padded_shape(shape)[1]:
                    Scales[KMAJOR_CHUNK.offset((row, col), shape)] = T.cast(scales[item], "uint8")

    return quantize


def tensor_scale_kernel(input: Input) -> Any:
    """Raises the one value in `Scale` to the tensor scale that `X` needs."""
    format, walk = input.format, input.walk
    matrix, (rows, blocks) = _matrix(input)
    warps = walk.threads // _WARP

    @T.prim_func
    def find_tensor_scale(X: matrix, Scale: T.Tensor((1,), "float32")) -> None:  # type: ignore[valid-type]
        T.annotate_pass_configs({"tl.disable_safe_memory_legalize": True})
        with T.Kernel(walk.grid((rows, blocks)), threads=walk.threads) as block:
            held = T.alloc_local((walk.items * input.block_words,), "uint32")
            values = T.alloc_local((format.block_size,), "float32")
            largest = T.alloc_var("float32")
            largest_of_warp = T.alloc_shared((warps,), "float32")
            thread = T.get_thread_binding()
            row, first = first_item(walk, block, (rows, blocks))
            largest = 0
            T.pdl_sync()
            T.pdl_trigger()
            if row < rows:
                _load_blocks(input, X, row, first, held)
                for item in T.unroll(walk.items):
                    if first + item * walk.run < blocks:
                        _widen(input, held, item, values)
                        largest = T.max(largest, largest_finite(values))
            largest = T.warp_reduce_max(largest)
            if thread % _WARP == 0:
                largest_of_warp[thread // _WARP] = largest
            T.sync_threads()
            if thread == 0:
                for warp in T.unroll(warps):
                    largest = T.max(largest, largest_of_warp[warp])
                # Positive floats are ordered as their bits are, and only integers have an atomic maximum.
                bits = T.reinterpret(tensor_scale_for(format, largest), "int32")
                T.atomic_max(T.view(Scale, dtype="int32")[0], bits)

    return find_tensor_scale


def _matrix(input: Input) -> tuple[Any, tuple[Any, Any]]:
    """The input's type, and its shape in blocks."""
    rows, k, stride = T.dynamic("rows"), T.dynamic("k"), T.dynamic("stride", "int64")
    return T.StridedTensor((rows, k), (stride, 1), input.dtype), (rows, input.format.blocks(k))


@T.macro
def _load_blocks(input: Input, X: Any, row: Any, first: Any, held: Any) -> None:
    """Starts the loads of all of a thread's blocks before any is used."""
    size, k = input.format.block_size, X.shape[1]
    for item in T.unroll(input.walk.items):
        col = first + item * input.walk.run
        if col < input.format.blocks(k):
            if input.aligned:
                for vector in T.unroll(input.block_words // _VECTOR_WORDS):
                    word = vector * _VECTOR_WORDS
                    loaded = T.ldg128(X[row, col * size + word * input.per_word])
                    held[T.Ramp(item * input.block_words + word, 1, _VECTOR_WORDS)] = loaded
            else:
                for i in T.unroll(size):
                    value = T.if_then_else(col * size + i < k, T.cast(X[row, col * size + i], "float32"), 0.0)
                    held[item * size + i] = T.reinterpret(value, "uint32")


@T.macro
def _widen(input: Input, held: Any, item: Any, values: Any) -> None:
    for word in T.unroll(input.block_words):
        _store_widened(input.held_dtype, held[item * input.block_words + word], values, word * input.per_word)


def _store_widened(dtype: str, word: Any, values: Any, first: Any) -> None:
    if dtype == "float16":
        halves = [T.reinterpret(T.cast(half, "uint16"), dtype) for half in (word, word >> 16)]
        elements = [T.cast(half, "float32") for half in halves]
    else:
        # A cast of the upper bfloat16 would take two instructions.
        parts = [word << 16, word & T.uint32(0xFFFF0000)] if dtype == "bfloat16" else [word]
        elements = [T.reinterpret(part, "float32") for part in parts]
    for position, element in enumerate(elements):
        T.buffer_store(values, element, [first + position])
