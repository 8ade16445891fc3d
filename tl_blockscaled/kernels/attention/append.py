# mypy: disable-error-code="valid-type"
"""Builds the kernel that quantizes keys and values into their slots of a paged cache."""

from typing import Any

import tilelang.language as T

from ...integers import ceil_div
from ...layouts.pages import KEYS, VALUES
from ...macros import variable
from ...macros.instructions import wait_for_inputs
from ...macros.passes import OWN_SYNCHRONISATION
from ...macros.quantize import SOURCE, hold_tensor_scale, quantize_block
from ...macros.stores import store_words
from ...runtime import Target
from ...specs.kv_cache import AppendSpec
from ...specs.operands import dtype_name
from ..quantize.pieces import VECTOR_WORDS, load_floats

_THREADS = 128


def append_kernel(spec: AppendSpec, target: Target) -> Any:
    """A thread takes one block of the keys or of the values. A slot that the cache lacks is skipped."""
    format, layout = spec.format, spec.layout
    tokens, pages, in_token = T.dynamic("tokens"), T.dynamic("pages"), layout.heads * layout.blocks
    stored = min(format.block_bytes // 4, VECTOR_WORDS)

    def rows(name: str, dtype: Any) -> Any:
        shape, stride = (tokens, in_token * format.block_size), T.dynamic(f"{name}_stride", "int64")
        return T.StridedTensor(shape, (stride, 1), dtype_name(dtype))

    def load_block(X: Any, token: Any, block: Any) -> Any:
        values = T.alloc_local((format.block_size,), "float32")
        for i, value in enumerate(load_floats(X, token, block * format.block_size, format.block_size)):
            T.buffer_store(values, value, [i])
        return values

    @T.macro
    def append(half: int, X: Any, scale: Any, Slots: Any, Data: Any, token: Any, block: Any) -> None:
        words, part = T.alloc_local((format.block_bytes // 4,), "uint32"), T.alloc_local((stored,), "uint32")
        slot = variable(T.cast(Slots[token], "int64"))
        values = load_block(X, token, block)
        tensor_scale = hold_tensor_scale(scale) if format.has_tensor_scale else None
        code = quantize_block(format, spec.rule, target.arch, values, tensor_scale, words)
        if slot >= 0 and slot < T.int64(pages) * layout.tokens:
            page = variable(slot // layout.tokens)
            place = variable(T.cast(slot % layout.tokens, "int32")), block // layout.blocks
            first = variable(layout.code(half, *place, block % layout.blocks * format.block_bytes))
            for piece in T.unroll(format.block_bytes // 4 // stored):
                for i in T.unroll(stored):
                    part[i] = words[piece * stored + i]
                store_words(part, Data, page, first // (4 * stored) + piece)
            Data[page, layout.scale(half, *place, block % layout.blocks)] = T.cast(code, "uint8")

    @T.prim_func
    def append_to_cache(
        K: rows("k", spec.k_type),
        V: rows("v", spec.v_type),
        Slots: T.Tensor((tokens,), dtype_name(spec.slot_type)),
        Data: T.Tensor((pages, layout.nbytes), "uint8"),
        k_scale: T.float32,
        v_scale: T.float32,
    ) -> None:
        T.annotate_pass_configs(OWN_SYNCHRONISATION)
        blocks = T.cast(ceil_div(T.int64(tokens) * in_token, _THREADS), "int32")
        with T.Kernel(blocks, 2, threads=_THREADS) as (number, half):
            T.import_source(SOURCE)
            index = T.int64(number) * _THREADS + T.get_thread_binding()
            token, block = variable(index // in_token), variable(T.cast(index % in_token, "int32"))
            wait_for_inputs(target.dependent_launch)
            if token < tokens:
                if half == KEYS:
                    append(KEYS, K, k_scale, Slots, Data, token, block)
                else:
                    append(VALUES, V, v_scale, Slots, Data, token, block)

    return append_to_cache
