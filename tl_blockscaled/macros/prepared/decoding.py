"""Holds what is common to the GEMMs that decode their weights on the way."""

from typing import Any

import tilelang.language as T
import torch

from ...formats import BFLOAT16
from ...tiling.decoding import FP8_OPERAND, Decoding
from ..instructions import byte_times

MMA_TYPES = {torch.bfloat16: "bf16", torch.float16: "fp16", FP8_OPERAND: "e4m3"}
TOKEN_TYPES = {torch.bfloat16: "bfloat16", torch.float16: "float16", FP8_OPERAND: "uint8"}

_ENTRY_BYTES = 8


def table_param(decoding: Decoding) -> Any:
    """Gives the type of the parameter for the decoding's table. Without a table, that one takes None."""
    return (
        T.Tensor((decoding.table_entries, 2), "uint32") if decoding.uses_table else T.Tensor((1,), "float32")
    )


@T.macro
def stage_table(decoding: Decoding, table: Any) -> Any:
    """Copies the table to shared memory. The caller must then sync its first threads with the readers."""
    staged, thread = T.alloc_shared((decoding.table_entries, 2), "uint32"), T.get_thread_binding()
    if thread < decoding.table_entries:
        staged[thread, 0:2] = T.ldg64(table[thread, 0])
    return staged


def table_entry(staged: Any, word: Any, byte: Any) -> Any:
    """Gives the table's two words for the scale in byte `byte` of `word`."""
    offset = T.cast(byte_times(word, byte, _ENTRY_BYTES), "int32")
    return T.lds64(T.view(staged, (staged.shape[0] * _ENTRY_BYTES,), "uint8")[offset])


def float_scale(decoding: Decoding, word: Any, byte: int) -> Any:
    """Gives the float32 scale of an int4 group, which starts at byte `byte` of `word`."""
    if decoding.format.scale == BFLOAT16:
        return T.reinterpret(word & T.uint32(0xFFFF0000) if byte else word << 16, "float32")
    return T.cast(T.reinterpret(T.cast(word >> 8 * byte, "uint16"), "float16"), "float32")
