"""What the GEMMs that decode their weights on the way have in common."""

from typing import Any

import tilelang.language as T
import torch

from ...formats import BFLOAT16
from ...macros.instructions import byte_times
from ...tiling.decoding import FP8_OPERAND, Decoding

MMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8_OPERAND: "e4m3"}
TOKEN_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", FP8_OPERAND: "uint8"}

_ENTRY_BYTES = 8


def table_param(decoding: Decoding) -> Any:
    """The type of the parameter that takes the decoding's table, or None if it has none."""
    return (
        T.Tensor((decoding.table_entries, 2), "uint32") if decoding.uses_table else T.Tensor((1,), "float32")
    )


@T.macro
def stage_table(decoding: Decoding, table: Any) -> Any:
    """The table in shared memory, once the caller has synchronised its first threads with its readers."""
    staged, thread = T.alloc_shared((decoding.table_entries, 2), "uint32"), T.get_thread_binding()
    if thread < decoding.table_entries:
        staged[thread, 0:2] = T.ldg64(table[thread, 0])
    return staged


def table_entry(staged: Any, word: Any, byte: Any) -> Any:
    """The two words for the scale in that byte of `word`."""
    offset = T.cast(byte_times(word, byte, _ENTRY_BYTES), "int32")
    return T.lds64(T.view(staged, (staged.shape[0] * _ENTRY_BYTES,), "uint8")[offset])


def float_scale(decoding: Decoding, word: Any, byte: int) -> Any:
    """The scale of an int4 group, from its first byte in a word."""
    if decoding.format.scale == BFLOAT16:
        return T.reinterpret(word & T.uint32(0xFFFF0000) if byte else word << 16, "float32")
    return T.cast(T.reinterpret(T.cast(word >> 8 * byte, "uint16"), "float16"), "float32")
